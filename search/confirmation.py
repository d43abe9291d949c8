"""Compares the best candidate with standard sampling on the held-out confirmation tasks."""

import math
from statistics import NormalDist

from si2ca._search.evaluation.batch_scheduler import BudgetScheduler
from si2ca._search.evaluation.evaluator import EpisodeKey
from si2ca._search.evaluation.history import COST, RESOLVED, TOKENS, TURNS, FloatArray
from si2ca._search.evaluation.retries import RetryMeasurement
from si2ca._search.results import ArmResult, Verdict
from si2ca._search.surrogate.model import SurrogateModel
from si2ca.core.interfaces.episode import Arm
from si2ca.core.metrics.intervals import (
    Interval,
    compute_bonett_price_bounds,
    compute_paired_difference,
    compute_wilson_interval,
)

FALSE_CLAIM_RATE = 0.05
"""The probability of any false `better` verdict among all searches in one run directory."""

_MIN_GAIN_TO_DETECT, _MAX_GAIN_TO_DETECT = 0.02, 0.1
_Z_POWER = 0.84
# The fraction of the remaining budget that each successive batch may use.
_BATCH_BUDGET_FRACTIONS = (0.5, 0.7, 0.7)
_RETRY_BUDGET_FRACTION = 0.15
_MAX_RETRIES_PER_ROUND, _MAX_TASKS_WITHOUT_CANDIDATE = 80, 100


async def run_confirmation(
    scheduler: BudgetScheduler,
    model: SurrogateModel,
    retries: RetryMeasurement,
    candidate: Arm | None,
    tasks: range,
) -> None:
    """Run `candidate` and standard sampling on as many of `tasks` as the budget allows.

    Standard sampling also retries its failures in the first batch. The stopping rule does not
    depend on rewards, so it does not bias the intervals.
    """
    arms = [arm for arm in (candidate, scheduler.history.standard) if arm]
    remaining_tasks = tasks if candidate else tasks[:_MAX_TASKS_WITHOUT_CANDIDATE]
    retry_tokens = _RETRY_BUDGET_FRACTION * scheduler.get_remaining_tokens()
    for batch_index, fraction in enumerate(_BATCH_BUDGET_FRACTIONS):
        token_limit = fraction * scheduler.get_remaining_tokens()
        task_tokens = model.estimate_task_tokens(arms)
        count = scheduler.limit_task_count(len(remaining_tasks), task_tokens, token_limit)
        count = count if batch_index else max(count, 1)
        batch, remaining_tasks = remaining_tasks[:count], remaining_tasks[count:]
        keys = (EpisodeKey(arm, index) for index in batch for arm in arms)
        await scheduler.run_batch(keys, "confirmation")
        retries.add_tasks(batch)
        if not batch_index:
            await retries.run_retries(batch, _MAX_RETRIES_PER_ROUND, retry_tokens)


def get_confidence(test_number: int) -> float:
    """Return the two-sided level of a run directory's test number `test_number`, counted from 1.

    The first test spends half of `FALSE_CLAIM_RATE`, and the later ones share the other half.
    """
    share = 1 if test_number == 1 else 1 / (test_number * (test_number - 1))
    return 1 - FALSE_CLAIM_RATE * share


def compare_with_standard(
    model: SurrogateModel, arm: Arm, tasks: range, confidence: float = 0.95
) -> ArmResult:
    """Measure `arm` against standard sampling, paired by task. This uses no model estimate."""
    rows, standard_rows = model.history.get_paired_rows(arm, tasks)

    def compute_ratio(column: int) -> float:
        standard_total = standard_rows[:, column].sum()
        return float(rows[:, column].sum() / standard_total) if standard_total else 1

    def compute_relative_deltas(column: int) -> FloatArray:
        standard_mean = standard_rows[:, column].sum() / max(len(rows), 1)
        deltas: FloatArray = (rows[:, column] - standard_rows[:, column]) / (standard_mean or 1)
        return deltas

    gain = objective = Interval(estimate=0, low=0, high=0)
    if arm != model.history.standard:
        pairs = zip(rows[:, RESOLVED].tolist(), standard_rows[:, RESOLVED].tolist(), strict=True)
        gain = compute_paired_difference(pairs, confidence)
        differences = rows[:, RESOLVED] - standard_rows[:, RESOLVED]
        differences -= model.objective.turn_weight * compute_relative_deltas(TURNS)
        if model.objective.is_yield:
            differences -= model.objective.compute_cost_penalties([compute_ratio(COST)])
        else:
            differences -= model.objective.cost_weight * compute_relative_deltas(COST)
        low, high = compute_bonett_price_bounds(differences.tolist(), confidence)
        estimate = float(differences.mean()) if len(rows) else 0
        # Penalties can put the estimate outside [-1, 1], and so outside the adjusted bounds.
        objective = Interval(estimate=estimate, low=min(low, estimate), high=max(high, estimate))
    return ArmResult(
        strategy=arm.strategy,
        judge=arm.judge,
        tasks=len(rows),
        resolve_rate=compute_wilson_interval(int(rows[:, RESOLVED].sum()), len(rows)),
        gain=gain,
        objective=objective,
        token_ratio=compute_ratio(TOKENS),
        cost_ratio=compute_ratio(COST),
        turn_ratio=compute_ratio(TURNS),
        tokens=int(rows[:, TOKENS].sum()),
    )


def get_verdict(result: ArmResult, is_yield: bool) -> Verdict:
    """Classify `result` by its intervals. A significantly negative objective is always `worse`."""
    if result.objective.high < 0:
        return "worse"
    if result.objective.low > 0 or (result.gain.low > 0 and not is_yield):
        return "better"
    return "no detectable difference"


def estimate_required_tasks(result: ArmResult, confidence: float) -> tuple[int, float]:
    """Return the task count that detects a gain with 80% power, and that gain.

    The gain is the observed one, clamped to a plausible range. The count is rounded up to two
    significant digits.
    """
    z_confidence = NormalDist().inv_cdf((1 + confidence) / 2)
    gain = min(max(result.gain.estimate, _MIN_GAIN_TO_DETECT), _MAX_GAIN_TO_DETECT)
    standard_error = (result.gain.high - result.gain.low) / 2 / z_confidence
    task_count = (result.tasks + 2) * ((z_confidence + _Z_POWER) * standard_error / gain) ** 2
    rounding_unit = 10 ** max(0, int(math.log10(task_count)) - 1)
    return rounding_unit * math.ceil(task_count / rounding_unit), gain
