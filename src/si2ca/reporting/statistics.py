"""Computes the statistics of each arm of a run in one pass over its outcomes."""

from bisect import insort
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from statistics import fmean, median, quantiles

from si2ca.core.interfaces.episode import Arm, Outcome
from si2ca.core.metrics.intervals import Interval, compute_wilson_interval
from si2ca.core.metrics.summary import Summary
from si2ca.core.values import compute_hash
from si2ca.reporting.run_reader import RunReader

_MAX_ERRORS = 5


@dataclass
class OutcomeStatistics:
    """One row of the statistics table. It excludes episodes that ended in an error."""

    turn_counts: list[int] = field(default_factory=list)
    graded_count: int = 0
    resolved_count: int = 0
    has_repeated_tasks: bool = False
    """Whether a task has several episodes, which would make a per-episode interval too narrow."""
    _last_task_id: str | None = None

    def add_outcome(self, outcome: Outcome) -> None:
        """Add an outcome. Outcomes must arrive sorted by task id."""
        self.has_repeated_tasks |= outcome.task_id == self._last_task_id
        self._last_task_id = outcome.task_id
        self.turn_counts.append(outcome.turns)
        self.graded_count += outcome.graded
        self.resolved_count += outcome.resolved

    @property
    def resolve_rate(self) -> Interval:
        return compute_wilson_interval(self.resolved_count, self.graded_count)

    @property
    def turn_statistics(self) -> tuple[float, float, float]:
        """The mean, the median and the 90th percentile, interpolated as NumPy does."""
        turns = self.turn_counts
        p90 = quantiles(turns, n=10, method="inclusive")[-1] if len(turns) > 1 else turns[0]
        return fmean(turns), median(turns), p90


class ArmStatistics:
    """Statistics of one arm of a run, a sample of its outcomes, and those of `task_ids`."""

    def __init__(
        self,
        run: RunReader,
        arm: Arm,
        outcomes: Iterable[Outcome],
        sample_size: int,
        task_ids: set[str],
    ) -> None:
        self.run, self.arm = run, arm
        self.overall = OutcomeStatistics()
        self.by_source: dict[str, OutcomeStatistics] = defaultdict(OutcomeStatistics)
        self.errors: list[Outcome] = []
        """The first `_MAX_ERRORS` outcomes that ended in an error."""
        self.requested_outcomes: list[Outcome] = []
        self._sample_size, self._task_ids = sample_size, task_ids
        self._sample: list[tuple[int, str, Outcome]] = []
        self.summary = Summary.from_outcomes(map(self._record_outcome, outcomes))

    def _record_outcome(self, outcome: Outcome) -> Outcome:
        if outcome.status == "error":
            self.errors += [outcome][: _MAX_ERRORS - len(self.errors)]
        else:
            self.overall.add_outcome(outcome)
            self.by_source[outcome.source].add_outcome(outcome)
            # Sort by task id hash, so that arms which ran the same tasks get the same sample.
            entry = outcome.seed, compute_hash(outcome.task_id), outcome
            insort(self._sample, entry, key=lambda item: item[:2])
            del self._sample[self._sample_size :]
        if outcome.task_id in self._task_ids:
            self.requested_outcomes.append(outcome)
        return outcome

    @property
    def sampled_outcomes(self) -> list[Outcome]:
        """The sampled outcomes, in an order that is independent of their results."""
        return [outcome for *_, outcome in self._sample]

    @property
    def decisions(self) -> Counter[str]:
        """The number of turns by decision, summed over phases."""
        decisions: Counter[str] = Counter()
        for label, turns in self.summary.labels.items():
            gated = label.startswith("gated:")
            decisions["single_candidate" if gated else label.rpartition(":")[2]] += turns
        return decisions


def select_judged_arms(arms: Iterable[ArmStatistics]) -> list[ArmStatistics]:
    """Return the arm with the most judged turns for each run, model and judge.

    Arms are not pooled, because they share cached samples, which would be counted repeatedly.
    """
    selected: dict[tuple[str, str, str], tuple[int, ArmStatistics]] = {}
    for statistics in arms:
        if diagnostics := statistics.summary.judge_diagnostics:
            key = statistics.run.name, statistics.arm.model, statistics.arm.judge
            if key not in selected or diagnostics.judged_turns > selected[key][0]:
                selected[key] = diagnostics.judged_turns, statistics
    return [statistics for _, statistics in selected.values()]


def compute_arm_statistics(
    run: RunReader, sample_size: int, task_ids: Collection[str]
) -> Iterator[ArmStatistics]:
    """Yield the statistics of each arm, with at most `sample_size` sampled outcomes."""
    for arm, outcomes in groupby(run.read_outcomes(), key=lambda outcome: outcome.arm):
        yield ArmStatistics(run, arm, outcomes, sample_size, set(task_ids))
