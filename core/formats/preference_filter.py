"""Selects the preference pairs that neither execution nor the judge's noise puts in doubt."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from si2ca.core.interfaces.episode import Arm, Candidate, Episode, Outcome, Turn
from si2ca.core.metrics.judge_counts import get_sample_differences
from si2ca.core.metrics.judge_diagnostics import JudgeDiagnostics, compute_judge_diagnostics
from si2ca.core.metrics.judge_noise import JudgeNoise


class _JudgeEvidence(NamedTuple):
    noise: JudgeNoise
    diagnostics: JudgeDiagnostics | None


class PreferenceFilter:
    """Decides which pairs to export, and counts the excluded ones by reason in `dropped`.

    Args:
        episodes: All episodes of the export, from which each arm's judge is measured.
        include_noisy: Whether to exclude only the pairs that execution contradicts.
    """

    def __init__(self, episodes: Iterable[Episode], include_noisy: bool) -> None:
        self.dropped: Counter[str] = Counter()
        self._include_noisy = include_noisy
        outcomes: dict[Arm, list[Outcome]] = defaultdict(list)
        noise_by_arm: dict[Arm, JudgeNoise] = defaultdict(JudgeNoise)
        for episode in () if include_noisy else episodes:
            outcomes[episode.outcome.arm].append(episode.outcome)
            noise_by_arm[episode.outcome.arm].add_turns(episode.turns)
        self._evidence_by_arm = {
            arm: _JudgeEvidence(noise, compute_judge_diagnostics(outcomes[arm]))
            for arm, noise in noise_by_arm.items()
        }

    def accept_pair(self, episode: Episode, turn: Turn, rejected: Candidate) -> bool:
        """Return whether to export the pair of `turn`'s selected candidate and `rejected`."""
        reason = self._get_exclusion_reason(episode, turn, rejected)
        if reason:
            self.dropped[reason] += 1
        return reason is None

    def _get_exclusion_reason(
        self, episode: Episode, turn: Turn, rejected: Candidate
    ) -> str | None:
        chosen, outcome = turn.candidates[turn.winner], episode.outcome
        grade_margin = None
        if chosen.fraction is not None and rejected.fraction is not None:
            grade_margin = chosen.fraction - rejected.fraction
            if grade_margin < 0:
                return "contradicted_by_execution"
        if self._include_noisy:
            return None
        could_be_graded = outcome.graded and outcome.mode in ("answer", "repair")
        # Only version 0.1 stored no `normalized_hash`. A later run has graded all that it can.
        predates_grading = rejected.normalized_hash is None
        is_known_to_pass = outcome.resolved and turn is episode.turns[-1]
        if grade_margin is None and could_be_graded and predates_grading and not is_known_to_pass:
            return "ungraded_candidates"
        noise, diagnostics = self._evidence_by_arm[outcome.arm]
        differences = get_sample_differences(chosen, rejected)
        if differences and noise.is_measured and not noise.is_significant(differences):
            return "within_judge_noise"
        if grade_margin:
            return None
        if diagnostics and diagnostics.accuracy:
            return None if diagnostics.verdict == "better" else "judge_not_better_than_random"
        # A judge that records no samples is taken to be deterministic.
        return "judge_noise_unknown" if differences and not noise.is_measured else None
