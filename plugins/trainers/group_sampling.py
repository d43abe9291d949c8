"""Samples GRPO's groups of episodes, computes their rewards and replaces uninformative groups."""

import random
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import NamedTuple

from si2ca._plugins.trainers.episode_batch import SampledEpisode
from si2ca._plugins.trainers.grpo import Grpo
from si2ca.core.interfaces.task import Task
from si2ca.core.reward import compute_reward


class GroupBatch(NamedTuple):
    """The episodes to train on, group by group, and the metrics of all that were sampled."""

    episodes: list[SampledEpisode]
    metrics: dict[str, float]


def compute_episode_reward(sampled: SampledEpisode, options: Grpo) -> float | None:
    """Return the reward of an episode, or None if it has no grade."""
    turns, grade = sampled.episode.turns, sampled.episode.grade
    if grade is None or not turns:
        return None
    bonus = options.format_bonus * fmean(turn.observation is not None for turn in turns)
    return compute_reward(sampled.task, grade, bonus, options.partial_credit)


def sample_groups(
    tasks: Sequence[Task],
    all_tasks: Sequence[Task],
    run_episodes: Callable[[Sequence[Task]], list[SampledEpisode]],
    options: Grpo,
    generator: random.Random,
) -> GroupBatch:
    """Sample one group per task, and replace the groups whose rewards are all equal.

    Args:
        tasks: The tasks of one optimizer step.
        all_tasks: The tasks from which replacements are drawn.
        run_episodes: Runs one episode per given task.
        options: Provides the group size, the rewards and `replacement_rounds`.
        generator: Draws the replacement tasks.
    """
    size = options.generations

    def run_groups(group_tasks: Sequence[Task]) -> list[list[SampledEpisode]]:
        episodes = run_episodes([task for task in group_tasks for _ in range(size)])
        return [episodes[start : start + size] for start in range(0, len(episodes), size)]

    def has_equal_rewards(group: Sequence[SampledEpisode]) -> bool:
        return len({compute_episode_reward(sampled, options) for sampled in group} - {None}) < 2

    groups = run_groups(tasks)
    sampled_groups = list(groups)
    for _ in range(options.replacement_rounds):
        equal_indices = [index for index, group in enumerate(groups) if has_equal_rewards(group)]
        if not equal_indices:
            break
        used_ids = {group[0].task.id for group in sampled_groups}
        candidates = generator.sample(all_tasks, min(len(all_tasks), len(used_ids) + len(tasks)))
        candidates.sort(key=lambda task: task.id in used_ids)
        new_groups = run_groups(candidates[: len(equal_indices)])
        sampled_groups += new_groups
        for index, group in zip(equal_indices, new_groups, strict=True):
            groups[index] = group

    episodes = [sampled for group in sampled_groups for sampled in group]
    metrics = {
        "equal_groups": fmean(map(has_equal_rewards, sampled_groups)),
        "replaced_groups": len(sampled_groups) - len(groups),
        "errors": fmean(sampled.episode.outcome.status == "error" for sampled in episodes),
    }
    # Replacement depends on the rewards, so only the first round estimates the policy's mean.
    rewards = [
        compute_episode_reward(sampled, options) for sampled in episodes[: len(tasks) * size]
    ]
    if graded_rewards := [reward for reward in rewards if reward is not None]:
        metrics["reward"] = fmean(graded_rewards)
    if turns := [turn for sampled in episodes for turn in sampled.episode.turns]:
        replies = (turn.candidates[0].reply for turn in turns)
        metrics["cut_off"] = fmean(reply.finish_reason == "length" for reply in replies)
        metrics["turns"] = len(turns) / sum(bool(sampled.episode.turns) for sampled in episodes)
    return GroupBatch([sampled for group in groups for sampled in group], metrics)
