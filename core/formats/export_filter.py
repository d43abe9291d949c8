"""Selects the episodes to export, and counts the excluded ones by reason."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from si2ca.core.errors import BadInput
from si2ca.core.events import report_progress
from si2ca.core.interfaces.episode import Arm, Episode, Outcome
from si2ca.core.rollout.turn_faults import find_episode_fault
from si2ca.core.runs.regrading import find_outdated_outcomes
from si2ca.core.runs.removed_tasks import find_removed_task_ids
from si2ca.core.store import Store
from si2ca.core.tasks.flags import TaskFlagStore

KeepMode = Literal["clean", "solved", "all"]

RETRIES_METADATA_KEY = "has_retries"
"""Set in a `curate` run that retries. Its models are one arm for the purpose of alignment."""


class ExportFilter:
    """The exportable episodes of one or more runs. Iteration loads them one at a time.

    Args:
        stores: The runs' stores.
        keep: "clean" for submitted episodes, "solved" for resolved ones among those, or "all".
            None means "solved" for a run with retries, and "clean" for any other.
        align: Whether to include only tasks that have an eligible episode in every arm.
        arm_filter: Returns whether to export an arm. Alignment considers all arms regardless.
        include_flagged: Whether to include tasks that were flagged or deleted after the run.
        one_per_task: Whether to include only one episode per task and arm: the shortest
            resolved one, or else the shortest one.
        include_faulty_turns: Whether to include episodes that have a truncated or empty turn.

    Raises:
        BadInput: No episode matches `arm_filter`.
    """

    def __init__(
        self,
        stores: Sequence[Store],
        keep: KeepMode | None,
        align: bool,
        arm_filter: Callable[[Arm], bool],
        include_flagged: bool = False,
        one_per_task: bool = False,
        include_faulty_turns: bool = False,
    ) -> None:
        self.dropped: Counter[str] = Counter()
        self.included: list[tuple[Store, Outcome]] = []
        self.included_arms: set[Arm] = set()
        """The arms of `included`, where a fallback model counts as its run's first model."""
        eligible_task_ids: dict[Arm, set[str]] = defaultdict(set)
        candidates = []
        groups: dict[tuple[object, ...], list[tuple[Store, Outcome]]] = defaultdict(list)
        flag_store = None if include_flagged else TaskFlagStore()
        for store in stores:
            outcomes = list(store.outcomes())
            flag_reasons = _get_flag_reasons(store, outcomes, flag_store) if flag_store else {}
            outdated_keys = find_outdated_outcomes(store, outcomes)
            has_retries = store.get_metadata(RETRIES_METADATA_KEY)
            keep_mode = keep or ("solved" if has_retries else "clean")
            primary_model = store.get_metadata("settings")["model"] if has_retries else None
            for outcome in outcomes:
                reason = flag_reasons.get(outcome.task_id)
                reason = reason or _get_exclusion_reason(outcome, keep_mode)
                if (outcome.arm.digest, outcome.task_id, outcome.seed) in outdated_keys:
                    reason = reason or "outdated"
                if reason is None and not include_faulty_turns:
                    reason = find_episode_fault(store.episode(outcome))
                arm = outcome.arm.replace(model=primary_model) if primary_model else outcome.arm
                task_ids = eligible_task_ids[arm]
                if reason is None:
                    task_ids.add(outcome.task_id)
                if arm_filter(outcome.arm):
                    candidates.append((store, outcome, arm, reason))
        if not candidates:
            arms = (
                "; ".join(f"{arm.model} {arm.strategy} {arm.judge}" for arm in eligible_task_ids)
                or "none"
            )
            raise BadInput(f"no episode to export; the arms of these runs are: {arms}")
        common_task_ids = set.intersection(*eligible_task_ids.values())
        included_keys = set()
        for store, outcome, arm, reason in candidates:
            key = (outcome.arm.digest, outcome.task_id, outcome.seed)
            if reason is None and align and outcome.task_id not in common_task_ids:
                reason = "missing_in_another_arm"
            if reason is None and key in included_keys:
                reason = "in_an_earlier_run"
            if reason is None:
                included_keys.add(key)
                self.included_arms.add(arm)
                self.included.append((store, outcome))
                # A proxy episode without a task id is its own task, whatever id another run uses.
                own_seed = outcome.seed if outcome.task_id == outcome.episode_id else None
                groups[arm, outcome.source, outcome.task_id, own_seed].append((store, outcome))
            else:
                self.dropped[reason] += 1
        if one_per_task and (surplus_count := len(self.included) - len(groups)):
            self.dropped["another_episode_of_the_task"] = surplus_count
            self.included = [_select_shortest(group) for group in groups.values()]

    def __iter__(self) -> Iterator[tuple[Store, Episode]]:
        for exported_count, (store, outcome) in enumerate(self.included, 1):
            yield store, store.episode(outcome)
            report_progress("export", exported_count, len(self.included))


def _select_shortest(entries: list[tuple[Store, Outcome]]) -> tuple[Store, Outcome]:
    """Return the resolved entry, if any, whose conversation has the fewest characters."""
    entries = [entry for entry in entries if entry[1].resolved] or entries
    if len(entries) == 1:
        return entries[0]

    def count_characters(entry: tuple[Store, Outcome]) -> int:
        store, outcome = entry
        messages = store.episode(outcome).messages
        return sum(len(message.model_dump_json(exclude_defaults=True)) for message in messages)

    return min(entries, key=count_characters)


def _get_flag_reasons(
    store: Store, outcomes: Sequence[Outcome], flag_store: TaskFlagStore
) -> dict[str, str]:
    """Return the exclusion reason by task id, for tasks flagged or deleted after they ran."""
    reasons = dict.fromkeys(store.get_metadata("flagged") or (), "flagged")
    reasons |= dict.fromkeys(find_removed_task_ids(store), "task_deleted")
    for task_id in {outcome.task_id for outcome in outcomes}:
        if task_flag := flag_store.get_stored_task_flag(store, task_id):
            reasons[task_id] = f"flagged: {task_flag.flag}"
    return reasons


def _get_exclusion_reason(outcome: Outcome, keep: KeepMode) -> str | None:
    if not outcome.is_final:
        return "error" if outcome.status == "error" else "unjudged"
    if keep != "all" and outcome.status != "submitted":
        return outcome.status
    if keep == "solved" and not outcome.resolved:
        return "unsolved" if outcome.graded else "ungraded"
    return None
