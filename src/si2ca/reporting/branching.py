"""Candidate counts by turn index for each arm. Sampled, because it must load whole episodes."""

from collections.abc import Sequence
from itertools import chain
from math import ceil
from typing import NamedTuple

from si2ca.reporting.statistics import ArmStatistics

MAX_EPISODES_PER_ARM = 100

_TARGET_TOTAL_EPISODES, _MIN_EPISODES_PER_ARM = 600, 10
_MAX_BINS = 25


class TurnBin(NamedTuple):
    """An inclusive range of turn indices, and the candidate count of each turn in that range."""

    first_turn: int
    last_turn: int
    candidate_counts: list[int]


class BranchingProfile(NamedTuple):
    """One arm's candidate counts in a sample of its episodes. All arms share the bin edges."""

    arm_statistics: ArmStatistics
    episode_count: int
    bins: list[TurnBin]


def compute_branching_profiles(arms: Sequence[ArmStatistics]) -> list[BranchingProfile]:
    """Return a profile for each arm that sampled more than one candidate in any turn."""
    arms = [a for a in arms if a.decisions["single_candidate"] < a.decisions.total()]
    episode_limit = min(
        max(_TARGET_TOTAL_EPISODES // max(len(arms), 1), _MIN_EPISODES_PER_ARM),
        MAX_EPISODES_PER_ARM,
    )
    candidate_counts = {
        arm: [
            [len(turn.candidates) for turn in arm.run.read_episode(outcome).turns]
            for outcome in arm.sampled_outcomes[:episode_limit]
        ]
        for arm in arms
    }
    max_turn_count = max(map(len, chain(*candidate_counts.values())), default=0)
    bin_width = ceil(max_turn_count / _MAX_BINS) or 1
    bounds = [
        (start, min(start + bin_width, max_turn_count))
        for start in range(0, max_turn_count, bin_width)
    ]
    return [
        BranchingProfile(
            arm, len(episodes), [_build_bin(episodes, start, stop) for start, stop in bounds]
        )
        for arm, episodes in candidate_counts.items()
    ]


def _build_bin(episodes: list[list[int]], start: int, stop: int) -> TurnBin:
    return TurnBin(start, stop - 1, [count for turns in episodes for count in turns[start:stop]])
