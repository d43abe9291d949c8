"""The episodes of a search, and paired statistics over them."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from si2ca._search.evaluation.evaluator import EpisodeKey, EpisodeMetrics
from si2ca.core.interfaces.episode import Arm

FloatArray = NDArray[np.float64]
IntArray = NDArray[np.int64]

COLUMN_COUNT = len(EpisodeMetrics._fields)
RESOLVED, TURNS, TOKENS, KEPT_TOKENS, COST, KEPT_COST = range(6)

_MIN_UNPARSED_TURNS_TO_EXCLUDE = 3
_MIN_UNDECIDED_TURNS_TO_EXCLUDE = 30
# The prior on a judge's share of the oracle's gain, and its weight in turns of oracle gain.
_PRIOR_JUDGE_SKILL, _PRIOR_JUDGE_SKILL_WEIGHT, _MIN_JUDGE_SKILL = 0.5, 2, 0.05


class EpisodeTable(NamedTuple):
    """Every episode that has a reward. The arrays have one entry per episode."""

    metrics: FloatArray
    arm_indices: IntArray
    block_indices: IntArray


class EpisodeHistory:
    """Episodes in blocks. A block is a task and an attempt, and arms are compared within it."""

    def __init__(self, standard: Arm) -> None:
        self.standard = standard
        self.episodes: dict[EpisodeKey, EpisodeMetrics | None] = {}
        """None for an episode without a reward."""
        self.arms: dict[Arm, int] = {}
        """The index of each arm that has been run."""
        self.block_weights: list[float] = []
        """How much a gain on each block's task exceeds that on an average task, by block index."""
        self.attempt_counts: Counter[int] = Counter()
        """The number of blocks of each task."""
        self.outcome_counts: dict[int, list[int]] = defaultdict(lambda: [0, 0])
        """Each task's numbers of resolved and unresolved episodes, over all arms."""
        self._blocks: dict[tuple[int, int], int] = {}
        self.table = EpisodeTable(np.empty((0, COLUMN_COUNT)), *np.empty((2, 0), dtype=np.int64))

    def add_block(self, task_index: int, attempt: int, weight: float = 1) -> int:
        """Return the index of a block. `weight` applies only if the block is new."""
        if (task_index, attempt) not in self._blocks:
            self._blocks[task_index, attempt] = len(self._blocks)
            self.block_weights.append(weight)
            self.attempt_counts[task_index] = max(self.attempt_counts[task_index], attempt + 1)
        return self._blocks[task_index, attempt]

    def add_episodes(self, episodes: Iterable[tuple[EpisodeKey, EpisodeMetrics | None]]) -> None:
        rows = []
        for key, metrics in episodes:
            self.episodes[key] = metrics
            arm_index = self.arms.setdefault(key.arm, len(self.arms))
            block_index = self.add_block(key.task_index, key.attempt)
            if metrics is not None:
                rows.append((metrics, arm_index, block_index))
                self.outcome_counts[key.task_index][not metrics.resolved] += 1
        if rows:
            columns = zip(self.table, zip(*rows, strict=True), strict=True)
            self.table = EpisodeTable(*(np.concatenate([old, new]) for old, new in columns))

    def get_episodes(self, arm: Arm) -> dict[EpisodeKey, EpisodeMetrics]:
        """Return the episodes of `arm` that have a reward, in the order in which they ran."""
        return {
            key: metrics for key, metrics in self.episodes.items() if metrics and key.arm == arm
        }

    def get_rows(self, arm: Arm) -> FloatArray:
        rows: FloatArray = self.table.metrics[self.table.arm_indices == self.arms.get(arm)]
        return rows

    def get_paired_rows(self, arm: Arm, tasks: Iterable[int]) -> tuple[FloatArray, FloatArray]:
        """Return the first attempts of `arm` and of standard sampling, where both have a reward."""
        pairs = [
            [self.episodes.get(EpisodeKey(pair_arm, index)) for pair_arm in (arm, self.standard)]
            for index in tasks
        ]
        rows = np.array([pair for pair in pairs if all(pair)], dtype=float)
        rows = rows.reshape(-1, 2, COLUMN_COUNT)
        return rows[:, 0], rows[:, 1]

    def get_mean(self, column: int) -> float:
        """Return the mean of `column` over all episodes, or 1 if that is not positive."""
        values = self.table.metrics[:, column]
        return float(values.mean()) if values.any() else 1

    def sum_by_arm(self, column: int) -> FloatArray:
        """Return the total of `column` for each of `arms`."""
        values = self.table.metrics[:, column]
        return np.bincount(self.table.arm_indices, values, len(self.arms)).astype(float)

    def find_ineffective_judges(self) -> dict[str, str]:
        """Return the judges that never decide or are mostly unparsable, each with the reason."""
        reasons = {}
        for judge, totals in self._sum_by_judge().items():
            decided, unparsed = int(totals.decided_turns), int(totals.unparsed_turns)
            judged = decided + int(totals.tied_turns) + unparsed
            if unparsed >= max(_MIN_UNPARSED_TURNS_TO_EXCLUDE, 0.75 * judged):
                reasons[judge] = f"no reply could be parsed at {unparsed} of {judged} turns"
            elif judged >= _MIN_UNDECIDED_TURNS_TO_EXCLUDE and not decided:
                reasons[judge] = f"it preferred no candidate at any of {judged} turns"
        return reasons

    def estimate_judge_skills(self) -> dict[str, float]:
        """Return each judge's share of the oracle's gain over a random pick, relative to the best.

        Every judge has the skill 1 unless the candidates of branched turns were graded.
        """
        skills = {
            judge: max(
                _MIN_JUDGE_SKILL,
                (totals.judge_gain + _PRIOR_JUDGE_SKILL * _PRIOR_JUDGE_SKILL_WEIGHT)
                / (totals.oracle_gain + _PRIOR_JUDGE_SKILL_WEIGHT),
            )
            for judge, totals in self._sum_by_judge().items()
        }
        return {judge: skill / max(skills.values()) for judge, skill in skills.items()}

    def _sum_by_judge(self) -> dict[str, EpisodeMetrics]:
        totals_by_arm = np.column_stack([self.sum_by_arm(index) for index in range(COLUMN_COUNT)])
        totals: dict[str, FloatArray] = defaultdict(lambda: np.zeros(COLUMN_COUNT))
        for arm, row in zip(self.arms, totals_by_arm, strict=True):
            if arm != self.standard:
                totals[arm.judge] += row
        return {judge: EpisodeMetrics(*row.tolist()) for judge, row in totals.items()}
