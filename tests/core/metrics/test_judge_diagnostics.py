"""The error rates of the judge's statistics, on simulated judges."""

import random
from collections import Counter
from statistics import fmean

from si2ca import Message, Progress, Reply, Score
from si2ca.core.interfaces.episode import Arm, Candidate, Outcome, Turn
from si2ca.core.interfaces.judge import JudgeSample
from si2ca.core.metrics.judge_counts import count_judge_results, get_sample_differences
from si2ca.core.metrics.judge_diagnostics import compute_judge_diagnostics
from si2ca.core.metrics.judge_noise import JudgeNoise

ARM = Arm(model="model", strategy="full", judge="judge")
REPLY = Reply(message=Message(role="assistant", content="text"))
TRIAL_COUNT = 100


def simulate_turn(generator, signal, k=3):
    """Each candidate passes with probability 0.5, and scores `signal` more if it does."""
    candidates = []
    for index in range(k):
        resolved = generator.random() < 0.5
        totals = [signal * resolved + generator.gauss() for _ in range(3)]
        score = Score(value=fmean(totals), samples=[JudgeSample(total=total) for total in totals])
        candidates.append(
            Candidate(reply=REPLY, command=str(index), score=score, resolved=resolved)
        )
    winner = max(range(k), key=lambda index: candidates[index].score.value)
    return Turn(at=Progress(), candidates=candidates, winner=winner, decision="score_comparison")


def make_outcome(task_index, turn):
    return Outcome(
        arm=ARM,
        task_id=str(task_index),
        seed=0,
        status="submitted",
        labels={turn.label: 1},
        judge_counts=count_judge_results([turn]),
    )


def simulate_outcomes(generator, signal):
    return [make_outcome(index, simulate_turn(generator, signal)) for index in range(20)]


def test_a_noise_judge_is_rarely_called_better_and_a_good_judge_usually_is():
    generator = random.Random(0)
    noise_results, good_results = (
        [
            compute_judge_diagnostics(simulate_outcomes(generator, signal))
            for _ in range(TRIAL_COUNT)
        ]
        for signal in (0, 2)
    )
    assert Counter(result.verdict for result in noise_results)["better"] <= 5
    assert sum(result.gain.low <= 0 <= result.gain.high for result in noise_results) >= 93
    assert Counter(result.verdict for result in good_results)["better"] >= 95


def test_repeating_the_episodes_of_a_task_does_not_narrow_the_intervals():
    outcomes = simulate_outcomes(random.Random(0), signal=1)
    once, repeated = compute_judge_diagnostics(outcomes), compute_judge_diagnostics(outcomes * 4)
    assert (repeated.accuracy, repeated.pairs) == (once.accuracy, 4 * once.pairs)


def test_an_episode_without_a_judged_turn_has_no_diagnostics():
    turn = simulate_turn(random.Random(0), signal=0, k=1).replace(decision="single_candidate")
    assert compute_judge_diagnostics([make_outcome(0, turn)]) is None


def test_a_noise_judge_rarely_has_any_significant_margin():
    generator, false_discovery_count = random.Random(0), 0
    for trial in range(TRIAL_COUNT):
        turns = [simulate_turn(generator, signal=0) for _ in range(1 + trial % 20)]
        noise = JudgeNoise()
        noise.add_turns(turns)
        false_discovery_count += any(
            noise.is_significant(get_sample_differences(turn.candidates[turn.winner], candidate))
            for turn in turns
            for candidate in turn.candidates
        )
    assert false_discovery_count <= 8
