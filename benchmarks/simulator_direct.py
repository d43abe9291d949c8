"""Runs simulated episodes without the rollout loop, which is several hundred times faster.

tests/search/test_simulator.py checks that the outcomes and token counts equal the plugin's.
Every token has the same cost. Agreement between candidates is not simulated.
"""

import math
from collections.abc import Sequence
from functools import cache

import simulator_world as sim

from si2ca import Judge, Strategy
from si2ca._search.evaluation.evaluator import EpisodeMetrics, LoggedTurn
from si2ca._search.evaluation.turn_features import compute_margin
from si2ca.core.interfaces.episode import Arm
from si2ca.core.runs.run_plugins import RunPlugins


class DirectEvaluator:
    """Implements the search's `Evaluator`, and models the run store's request cache."""

    def __init__(
        self,
        scenario: sim.Scenario,
        plugins: RunPlugins,
        seed: int,
        task_numbers: Sequence[int],
        budget_tokens: float = math.inf,
    ) -> None:
        self.spent_tokens = 0
        self.charged_tokens = 0
        """The tokens that the episodes would use without any cache hit."""
        self._scenario, self._plugins, self._seed = scenario, plugins, seed
        self._task_numbers, self._budget_tokens = task_numbers, budget_tokens
        self._cached_sample_counts: dict[tuple[int, int], int] = {}
        self._cached_judge_masks: dict[tuple[int, int, int], int] = {}

    async def run_episodes(self, keys, stage):
        plans = {arm: self.get_plans(arm) for arm in {key.arm for key in keys}}
        metrics = [self._run_episode(plans[key.arm], key) for key in keys]
        self.charged_tokens += sum(episode.tokens for episode in metrics)
        return metrics

    def register_test(self, test_id):
        return 1

    def get_turns(self, key):
        log = []
        self._run_episode(self.get_plans(key.arm), key, log)
        judged_sizes = [
            (turn.prompt_tokens + turn.generated_tokens) * plan.k * bool(judge_tokens)
            for turn, plan, judge_tokens, _ in log
        ]
        total_judge_tokens = sum(judge_tokens for _, _, judge_tokens, _ in log)
        judge_token_ratio = total_judge_tokens / (sum(judged_sizes) or 1)
        return [
            LoggedTurn(
                turn.progress,
                turn.draft,
                turn.prompt_tokens + turn.generated_tokens,
                (plan.k - 1) * turn.generated_tokens + judge_token_ratio * size,
                _get_margin(*judge_inputs) if judge_tokens else 0,
                plan.judge_samples if judge_tokens else 0,
            )
            for (turn, plan, judge_tokens, judge_inputs), size in zip(
                log, judged_sizes, strict=True
            )
        ]

    def get_remaining_tokens(self, step_id):
        return self._budget_tokens - self.spent_tokens

    def get_plans(self, arm: Arm) -> list[list[sim.TurnPlan]]:
        judge = self._plugins.get_instance(Judge, arm.judge)
        strategy = self._plugins.get_instance(Strategy, arm.strategy)
        judge_samples = getattr(judge, "samples", sim.DEFAULT_JUDGE_SAMPLES)
        return sim.compute_plans(self._scenario.runs_path, strategy, judge_samples)

    def _run_episode(self, plans, key, log=None) -> EpisodeMetrics:
        scenario, task_number = self._scenario, self._task_numbers[key.task_index]
        sample_counts, judge_masks = self._cached_sample_counts, self._cached_judge_masks
        template_index, path_id = scenario.start_episode(self._seed, task_number)
        path_id = sim.start_attempt(path_id, key.attempt)
        turns, recorded_count = scenario.templates[template_index]
        is_relevant = scenario.relevance_masks[template_index]
        turn_count, quality_gain = len(turns), 0.0
        charged_tokens = kept_tokens = spent_tokens = decided_turns = 0
        for index, (turn, plan) in enumerate(zip(turns, plans[template_index], strict=True)):
            if index == recorded_count:
                turn_count = scenario.get_turn_count(template_index, path_id, quality_gain)
            if index == turn_count:
                break
            (initial_k, k, judge_samples), (_, _, prompt_tokens, generated_tokens, _) = plan, turn
            cached_count = sample_counts.get((path_id, index), 0)
            charged_tokens += prompt_tokens * (1 + (k > initial_k)) + k * generated_tokens
            kept_tokens += prompt_tokens + generated_tokens
            if k > cached_count:
                spent_tokens += prompt_tokens * (1 + (cached_count < initial_k < k))
                spent_tokens += (k - cached_count) * generated_tokens
                sample_counts[path_id, index] = k
            judge_tokens, judge_inputs = 0, None
            if k > 1:
                is_informative = is_relevant[index] or scenario.uniform_margins
                judge_inputs = sim.get_row_index(path_id, index), k, judge_samples, is_informative
                action_id, judged_mask, action_gain = _select_action(*judge_inputs)
                request_tokens = turn.judge_prompt_tokens + judge_samples * sim.JUDGE_REPLY_TOKENS
                cached_mask = judge_masks.get((path_id, index, judge_samples), 0)
                judge_masks[path_id, index, judge_samples] = cached_mask | judged_mask
                judge_tokens = request_tokens * judged_mask.bit_count()
                charged_tokens += judge_tokens
                spent_tokens += request_tokens * (judged_mask & ~cached_mask).bit_count()
                decided_turns += judged_mask > 0
                if action_id:
                    quality_gain += action_gain * is_relevant[index]
                    path_id = sim.get_next_path_id(path_id, index, action_id)
            if log is not None:
                log.append((turn, plan, judge_tokens, judge_inputs))
        self.spent_tokens += spent_tokens
        resolved = scenario.is_resolved(self._seed, task_number, path_id, quality_gain)
        return EpisodeMetrics(
            resolved, turn_count, *[charged_tokens, kept_tokens] * 2, decided_turns
        )


@cache
def _select_action(
    row: int, k: int, judge_samples: int, is_informative: bool
) -> tuple[int, int, float]:
    """Return the selected action, the bit mask of the judged actions, and the quality gain."""
    selected, judged_masks = sim.select_actions(k, judge_samples, is_informative)
    return int(selected[row]), int(judged_masks[row]), sim.get_quality_gain(row, selected[row])


@cache
def _get_margin(row: int, k: int, judge_samples: int, is_informative: bool) -> float:
    candidate_scores = [
        sim.get_judge_scores(row, sim.get_action_id(row, index), is_informative)[:judge_samples]
        for index in range(k)
    ]
    return compute_margin([(sum(scores) / judge_samples, scores) for scores in candidate_scores])
