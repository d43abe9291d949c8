"""A simulation of agent episodes in which the true value of every strategy is known.

An episode follows the template of a recorded run: its turns, token counts, writes and failures. At
a relevant turn, selecting a better candidate adds to the episode's quality gain. The episode is
resolved if the task's easiness, the weighted quality gain and a noise term sum to more than 0.
Selecting any action other than the first sample's starts a new path, on which all later samples
and the noise are independent of the old path, as with a real model.
"""

import hashlib
import re
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from statistics import NormalDist
from typing import Literal, NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import ndtr

from si2ca import Draft, Progress, Strategy
from si2ca.core.files.reading import read_rows

RelevantTurns = Literal["nowhere", "early", "late", "after_failures"]

STANDARD_RESOLVE_RATE = 0.467
DUPLICATE_PROBABILITY = 0.2
"""The probability that a sample has the same action as the first sample."""
EASINESS_STD = 2.86
"""With unit noise, two runs of a task then have different results 15% of the time."""
JUDGE_BIAS_STD, JUDGE_NOISE_STD = 0.6, 0.7
"""The judge's per-action bias and per-sample noise. Action quality has unit variance."""
EXTRA_TURN_FRACTION = 0.15
"""The mean fraction of unproductive turns at the end of an episode. Quality gain reduces it."""
DEFAULT_JUDGE_SAMPLES, JUDGE_REPLY_TOKENS = 3, 250
MAX_K, MAX_JUDGE_SAMPLES, ROW_COUNT = 8, 8, 4093

_WRITE_COMMAND = re.compile(
    r"\bsed -i|\btee\b|\brm\b|\bgit (apply|checkout)|(?<![\d&-])> *(?!/dev)[\w./]"
)
_NONZERO_EXIT_CODE = re.compile(r"<returncode>(?!0<)")
_TOTAL_STD = (EASINESS_STD**2 + 1) ** 0.5
_MEAN_EASINESS = NormalDist().inv_cdf(STANDARD_RESOLVE_RATE) * _TOTAL_STD

# Precomputed random tables. Each turn of each path is hashed to one row.
_rng = np.random.default_rng(0)
_ACTION_IDS = np.where(_rng.random((ROW_COUNT, MAX_K)) < DUPLICATE_PROBABILITY, 0, np.arange(MAX_K))
_QUALITIES = _rng.normal(size=(ROW_COUNT, MAX_K))
_BASE_SCORES = _rng.normal(6, JUDGE_BIAS_STD, (ROW_COUNT, MAX_K, 1)) + _rng.normal(
    0, JUDGE_NOISE_STD, (ROW_COUNT, MAX_K, MAX_JUDGE_SAMPLES)
)


class TurnTemplate(NamedTuple):
    """One turn of an episode template."""

    progress: Progress
    draft: Draft
    prompt_tokens: int
    generated_tokens: int
    fails: bool

    @property
    def judge_prompt_tokens(self) -> int:
        return 3 * self.prompt_tokens // 4 + 1500


class EpisodeTemplate(NamedTuple):
    """The turns of a recorded run, followed by the maximum number of unproductive turns."""

    turns: list[TurnTemplate]
    recorded_count: int


class TurnPlan(NamedTuple):
    """A strategy's decision at one turn."""

    initial_k: int
    """The number of samples requested before the draft is known."""
    k: int
    judge_samples: int


class ExpectedMetrics(NamedTuple):
    """The true means over episodes."""

    resolve_rate: float
    tokens: float
    turns: float


@cache
def load_templates(runs_path: Path) -> list[EpisodeTemplate]:
    """Return a template for each run in a file of mini-swe-agent runs."""
    templates = []
    for row in read_rows(runs_path):
        messages, recorded_turns = row.fields["messages"], []
        for message, observation in zip(messages, [*messages[1:], {"content": ""}], strict=True):
            if message["role"] == "assistant":
                usage, command = message["usage"], message["content"].partition("```")[2]
                token_counts = usage["prompt_tokens"], usage["completion_tokens"]
                fails = bool(_NONZERO_EXIT_CODE.match(observation["content"]))
                recorded_turns.append((bool(_WRITE_COMMAND.search(command)), *token_counts, fails))
        extra_turns = [(False, *recorded_turns[-1][1:3], False)] * (len(recorded_turns) // 2)
        turns, progress = [], Progress()
        for writes, *token_counts, fails in recorded_turns + extra_turns:
            draft = Draft(command="act", writes=writes)
            turns.append(TurnTemplate(progress, draft, *token_counts, fails))
            progress = Progress(
                turn=progress.turn + 1,
                observations=progress.turn + 1,
                mutations=progress.mutations + writes,
                last_exit_code=int(fails),
                failures=progress.failures + 1 if fails else 0,
            )
        templates.append(EpisodeTemplate(turns, len(recorded_turns)))
    return templates


def sample_normal(*key: object) -> float:
    """Return a standard normal variate seeded by `key`. Changing a key changes all results."""
    bits = int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=6).digest())
    return NormalDist().inv_cdf((bits + 0.5) / 2**48)


def get_row_index(path_id: int, turn: int) -> int:
    """Return the row of the random tables for a turn of a path."""
    return hash((path_id, turn)) % ROW_COUNT


def start_attempt(path_id: int, attempt: int) -> int:
    """Return the initial path of a task's attempt, given that of its first attempt."""
    return hash((path_id, attempt, -1)) if attempt else path_id


def get_next_path_id(path_id: int, turn: int, action_id: int) -> int:
    """Return the path that follows an action."""
    return hash((path_id, turn, action_id)) if action_id else path_id


def get_action_id(row: int, sample_index: int) -> int:
    """Return `sample_index`, or 0 if that sample duplicates the first."""
    return int(_ACTION_IDS[row, sample_index])


def get_quality_gain(row: int, action_id: int) -> float:
    """Return the quality of an action minus that of the first sample."""
    return float(_QUALITIES[row, action_id] - _QUALITIES[row, 0])


def get_judge_scores(row: int, action_id: int, is_informative: bool) -> list[float]:
    """Return the judge's sampled scores. They depend on quality only if `is_informative`."""
    return (_BASE_SCORES[row, action_id] + is_informative * _QUALITIES[row, action_id]).tolist()


@cache
def select_actions(
    k: int, judge_samples: int, is_informative: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each row, the selected action and the bit mask of the judged actions."""
    scores = _BASE_SCORES[:, :k, :judge_samples].mean(2) + is_informative * _QUALITIES[:, :k]
    is_distinct = _ACTION_IDS[:, :k] == np.arange(k)
    masks = is_distinct @ (1 << np.arange(k))
    return np.where(is_distinct, scores, -np.inf).argmax(1), np.where(masks > 1, masks, 0)


@cache
def _compute_turn_moments(k: int, judge_samples: int) -> tuple[float, float, float]:
    """Return the mean and variance of a turn's quality gain, and its mean judged action count."""
    selected, judged_masks = select_actions(k, judge_samples, True)
    gains = _QUALITIES[np.arange(ROW_COUNT), selected] - _QUALITIES[:, 0]
    return gains.mean(), gains.var(), np.bitwise_count(judged_masks).mean()


@cache
def compute_plans(runs_path: Path, strategy: Strategy, judge_samples: int) -> list[list[TurnPlan]]:
    """Return the decision of `strategy` at each turn of each template."""
    interned_plans: dict[tuple[int, int, int], TurnPlan] = {}

    def plan_turn(turn: TurnTemplate) -> TurnPlan:
        initial_branch = branch = strategy.plan(turn.progress)
        widened_branch = strategy.widen(turn.progress, turn.draft)
        if widened_branch is not None and widened_branch.k > initial_branch.k:
            branch = widened_branch
        key = initial_branch.k, branch.k, branch.samples or judge_samples
        return interned_plans.get(key) or interned_plans.setdefault(key, TurnPlan(*key))

    return [[plan_turn(turn) for turn in template.turns] for template in load_templates(runs_path)]


@dataclass(frozen=True)
class Scenario:
    """The turns at which judging helps, and the resulting gain of `full` with k=2."""

    runs_path: Path
    relevant_turns: RelevantTurns
    full_gain: float
    uniform_margins: bool = False
    """Whether the judge's margins are as large at irrelevant turns as at relevant ones."""

    @cached_property
    def templates(self) -> list[EpisodeTemplate]:
        return load_templates(self.runs_path)

    @cached_property
    def relevance_masks(self) -> list[list[bool]]:
        """For each turn of each template, whether the selected action affects the result."""

        def is_relevant(progress: Progress) -> bool:
            return {
                "nowhere": False,
                "early": progress.turn >= 1 and progress.mutations < 3,
                "late": progress.mutations >= 3,
                "after_failures": progress.failures > 0,
            }[self.relevant_turns]

        return [
            [turn.progress.turn < recorded_count and is_relevant(turn.progress) for turn in turns]
            for turns, recorded_count in self.templates
        ]

    @cached_property
    def quality_weight(self) -> float:
        """The weight of the quality gain, calibrated so that `full` gains `full_gain`."""
        if self.relevant_turns == "nowhere":
            return 0
        full_plan = TurnPlan(2, 2, DEFAULT_JUDGE_SAMPLES)
        moments = self._compute_gain_moments(
            [[full_plan] * len(template.turns) for template in self.templates]
        )

        def compute_residual(weight: float) -> float:
            resolve_rate = self._compute_resolve_rate(weight, *moments)
            return resolve_rate - STANDARD_RESOLVE_RATE - self.full_gain

        return brentq(compute_residual, 0, 50)

    @cached_property
    def _full_quality_gain(self) -> float:
        """The mean quality gain of a `full` episode, and at least 1."""
        relevant_count = np.mean([sum(mask) for mask in self.relevance_masks])
        return max(relevant_count * _compute_turn_moments(2, DEFAULT_JUDGE_SAMPLES)[0], 1)

    def start_episode(self, seed: int, task_index: int) -> tuple[int, int]:
        """Return a task's template index and initial path id."""
        path_id = hash((seed, task_index, 1))
        return hash((path_id,)) % len(self.templates), path_id

    def get_turn_count(self, template_index: int, path_id: int, quality_gain: float) -> int:
        """Return an episode's length, given its state after the recorded turns."""
        turns, recorded_count = self.templates[template_index]
        scale = 1 + sample_normal("detour", path_id) / 2 - quality_gain / self._full_quality_gain
        extra_count = round(EXTRA_TURN_FRACTION * recorded_count * scale)
        return min(recorded_count + max(0, extra_count), len(turns))

    def is_resolved(self, seed: int, task_index: int, path_id: int, quality_gain: float) -> bool:
        easiness = _MEAN_EASINESS + EASINESS_STD * sample_normal("ease", seed, task_index)
        return easiness + self.quality_weight * quality_gain + sample_normal("luck", path_id) > 0

    def compute_expected_metrics(self, plans: list[list[TurnPlan]]) -> ExpectedMetrics:
        """Return the true means, using a normal approximation of the episode's quality gain."""
        means, variances = self._compute_gain_moments(plans)
        total_tokens = total_turns = 0.0
        full_gain = self._full_quality_gain
        for (turns, recorded_count), turn_plans, mean, variance in zip(
            self.templates, plans, means, variances, strict=True
        ):
            # A turn is reached if `scale` in `get_turn_count` exceeds its threshold.
            extra_counts = np.arange(len(turns)) - recorded_count + 0.5
            thresholds = extra_counts / (EXTRA_TURN_FRACTION * recorded_count)
            scale_std = (0.25 + variance / full_gain**2) ** 0.5
            probabilities = ndtr((1 - mean / full_gain - thresholds) / scale_std)
            probabilities[:recorded_count] = 1
            total_tokens += probabilities @ [
                _compute_expected_tokens(turn, plan)
                for turn, plan in zip(turns, turn_plans, strict=True)
            ]
            total_turns += probabilities.sum()
        resolve_rate = self._compute_resolve_rate(self.quality_weight, means, variances)
        return ExpectedMetrics(resolve_rate, total_tokens / len(plans), total_turns / len(plans))

    def _compute_gain_moments(self, plans: list[list[TurnPlan]]) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the variance of the episode's quality gain, for each template."""
        totals = []
        for turn_plans, mask in zip(plans, self.relevance_masks, strict=True):
            turn_moments = [
                _compute_turn_moments(plan.k, plan.judge_samples)[:2]
                for plan, is_relevant in zip(turn_plans, mask, strict=True)
                if is_relevant
            ]
            totals.append(np.sum([(0, 0), *turn_moments], 0))
        return tuple(np.array(totals, dtype=float).T)

    @staticmethod
    def _compute_resolve_rate(weight: float, means: np.ndarray, variances: np.ndarray) -> float:
        standard_deviations = np.sqrt(_TOTAL_STD**2 + weight**2 * variances)
        return float(ndtr((_MEAN_EASINESS + weight * means) / standard_deviations).mean())


def _compute_expected_tokens(turn: TurnTemplate, plan: TurnPlan) -> float:
    request_count = 1 + (plan.k > plan.initial_k)
    policy_tokens = turn.prompt_tokens * request_count + plan.k * turn.generated_tokens
    judged_count = _compute_turn_moments(plan.k, plan.judge_samples)[2]
    judge_tokens = turn.judge_prompt_tokens + plan.judge_samples * JUDGE_REPLY_TOKENS
    return policy_tokens + judged_count * judge_tokens
