"""One turn's sampling and selection, without an environment."""

import random
from collections import Counter

import pytest

from si2ca import BadInput, Branch, Strategy
from support.single_turn import run_turn


def read_confidence(draft):
    return draft.mean_logprob


class FixedResample(Strategy):
    result: object

    def plan(self, progress):
        return Branch(k=2, phase="planned")

    def resample(self, progress, drafts):
        return self.result


class IndirectReader(FixedResample):
    def widen(self, progress, draft):
        return Branch(k=2) if read_confidence(draft) else None


@pytest.mark.parametrize(
    ("result", "expected_count", "expected_label"),
    [
        (None, 2, "planned:score_comparison"),
        (Branch(k=1, use_judge=False), 2, "planned:score_comparison"),
        (Branch(k=2, use_judge=False, phase="vote"), 2, "vote:majority_vote"),
        (Branch(k=4), 4, "score_comparison"),
    ],
)
def test_resample_replaces_the_plan_unless_its_k_is_smaller(result, expected_count, expected_label):
    turn, _ = run_turn(FixedResample(result=result), "abcd")
    assert (len(turn.candidates), turn.label) == (expected_count, expected_label)


def test_a_resample_result_of_the_wrong_type_is_reported():
    with pytest.raises(BadInput, match=r"FixedResample\.resample returned int; expected Branch"):
        run_turn(FixedResample(result=3), "abcd")


def test_a_strategy_needs_logprobs_if_a_function_that_it_calls_reads_them():
    assert IndirectReader(result=None).needs_logprobs
    assert not FixedResample(result=None).needs_logprobs


@pytest.mark.parametrize(
    ("spec", "commands", "expected_count", "expected_decision"),
    [
        ("disagreement", "aaabcdef", 3, "identical_command"),
        ("disagreement", "baaaacde", 5, "majority_vote"),
        ("disagreement", "abcdefgh", 8, "score_comparison"),
        ("disagreement", "---aaabc", 6, "identical_command"),
        ("disagreement:k=2", "abaaaaaa", 2, "score_comparison"),
        ("disagreement:lead=2", "abaabbbb", 4, "majority_vote"),
        ("rules:draw 5 if agreement<1", "aabcd", 2, "identical_command"),
        ("rules:draw 5 if agreement<1", "abcde", 5, "score_comparison"),
        ("rules:draw 5 if agreement<1", "--abc", 5, "score_comparison"),
        ("rules:draw 5 if agreement<=0.5", "baaaa", 5, "majority_vote"),
        ("rules:draw 5 if agreement<1 and turn>0", "abcde", 1, "single_candidate"),
        ("rules:draw 5 if agreement<0.5; draw 3", "abcde", 5, "score_comparison"),
        ("rules:draw 5 if agreement<1 and not writes", "abcde", 5, "score_comparison"),
        ("rules:draw 5 if entropy<9; draw 4 if entropy>=0", "abcde", 1, "single_candidate"),
    ],
)
def test_votes_decide_how_many_candidates_are_sampled(
    spec, commands, expected_count, expected_decision
):
    turn, cases = run_turn(spec, commands)
    assert (len(turn.candidates), turn.decision) == (expected_count, expected_decision)
    assert len(cases) == (expected_decision == "score_comparison")


def test_disagreement_stops_at_the_first_clear_lead_and_otherwise_gives_the_judge_all_votes():
    generator = random.Random(0)
    for _ in range(60):
        commands = "".join(generator.choices("abc-", weights=(5, 2, 1, 1), k=8))
        votes_by_count = {
            count: Counter(commands[:count].replace("-", "")) for count in range(1, 9)
        }
        clear_counts = [
            count
            for count, votes in votes_by_count.items()
            if (ranked := [0, 0, *sorted(votes.values())])[-1] - ranked[-2] >= 3
        ]

        turn, cases = run_turn("disagreement", commands)

        votes = votes_by_count[min(clear_counts, default=8)]
        assert len(turn.candidates) == min(clear_counts, default=8), commands
        if clear_counts:
            assert not cases
            assert turn.candidates[turn.winner].command == votes.most_common(1)[0][0]
        else:
            actions = [action.text for _, action in cases[0].candidates]
            assert dict(zip(actions, cases[0].vote_counts, strict=True)) == votes
