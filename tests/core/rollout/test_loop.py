import pytest

from si2ca import ContextOverflow, InfrastructureError
from support.scripted import PLUGIN, Script, get_turn_index, make_code_reply, register_tasks
from support.toy_tasks import (
    curate_with_script,
    make_addition_task,
    make_correct_reply,
    make_incorrect_reply,
    make_random_script,
    read_episodes,
)


def get_labels(run_directory):
    return [turn.label for turn in read_episodes(run_directory)[0].turns]


def test_repair_shows_the_failed_example_and_accepts_a_revision(tmp_path):
    script = Script(
        lambda request, _: (
            make_correct_reply(request) if get_turn_index(request) else make_incorrect_reply(0)
        )
    )
    result = curate_with_script([make_addition_task(2)], script, tmp_path, strategy="standard")
    (episode,) = read_episodes(tmp_path)
    assert (result.episodes, result.resolved, result.errors) == (1, 1, 0)
    assert [m.role for m in episode.messages] == ["user", "assistant", "user", "assistant"]
    assert "add(1)" in episode.messages[2].content
    assert episode.outcome.status == "submitted"


def test_answer_mode_grades_the_first_reply(tmp_path):
    script = Script(
        lambda request, _: (
            make_correct_reply(request) if get_turn_index(request) else make_incorrect_reply(0)
        )
    )
    result = curate_with_script(
        [make_addition_task(2)], script, tmp_path, strategy="standard", mode="answer"
    )
    assert (result.resolved, result.mean_turns) == (0, 1)


def test_passing_only_the_public_example_does_not_resolve_the_task(tmp_path):
    result = curate_with_script(
        [make_addition_task(2)],
        Script(lambda *_: make_code_reply("def add(x): return 3")),
        tmp_path,
    )
    assert (result.resolved, result.statuses) == (0, {"submitted": 1})


def test_window_branches_from_the_first_observation_until_the_third_mutation(tmp_path):
    script = Script(
        lambda request, sample_index: make_incorrect_reply(
            10 * get_turn_index(request) + sample_index
        )
    )
    curate_with_script([make_addition_task(2)], script, tmp_path, strategy="window", max_turns=4)
    assert get_labels(tmp_path) == [
        "gated:skip_before_first_observation",
        "branch_after_first_mutation:random_tie",
        "branch_after_second_mutation:random_tie",
        "gated:skip_after_third_mutation",
    ]


def test_code_that_differs_only_in_comments_is_not_a_mutation(tmp_path):
    script = Script(
        lambda request, _: make_code_reply(f"# try {get_turn_index(request)}\ndef add(x): return 0")
    )
    curate_with_script([make_addition_task(2)], script, tmp_path, strategy="standard")
    progress = read_episodes(tmp_path)[0].turns[-1].at
    assert (progress.turn, progress.mutations, progress.failures, progress.repeats) == (2, 1, 2, 1)


@pytest.mark.parametrize(
    ("replies", "label", "expected_winners"),
    [
        ([make_incorrect_reply(0), "CORRECT"], "score_comparison", {1}),
        ([make_incorrect_reply(0), make_incorrect_reply(1)], "random_tie", {0, 1}),
        ([make_code_reply("x=1"), make_code_reply("x = 1  # same")], "identical_command", {0, 1}),
        (["no code", make_incorrect_reply(0)], "only_valid_toolcall", {1}),
        (["no code", "```python\ncut off"], "both_invalid", {0}),
    ],
)
def test_each_selection_case_has_its_label_and_ties_are_broken_randomly(
    tmp_path, replies, label, expected_winners
):
    script = Script(
        lambda r, sample_index: (
            make_correct_reply(r) if replies[sample_index] == "CORRECT" else replies[sample_index]
        )
    )
    curate_with_script(
        [make_addition_task(n) for n in range(12)], script, tmp_path, strategy="full", mode="answer"
    )
    turns = [episode.turns[0] for episode in read_episodes(tmp_path)]
    assert {turn.label for turn in turns} == {label}
    assert {turn.winner for turn in turns} == expected_winners


def test_unparsable_judge_reply_selects_the_first_candidate(tmp_path):
    script = Script(lambda _, sample_index: make_incorrect_reply(sample_index))
    curate_with_script(
        [make_addition_task(2)], script, tmp_path, strategy="full", judge="rubric", mode="answer"
    )
    (turn,) = read_episodes(tmp_path)[0].turns
    assert (turn.label, turn.winner) == ("parse_fallback", 0)


def test_judge_failure_keeps_the_episode_and_is_retried_on_resume(tmp_path):
    def fail_request(*_):
        raise InfrastructureError("judge down")

    policy, judge = (
        Script(lambda _, sample_index: make_incorrect_reply(sample_index)),
        Script(fail_request),
    )
    options = {"strategy": "full", "judge": "rubric", "judge_model": judge.spec, "mode": "answer"}
    tasks = register_tasks([make_addition_task(2)])
    first = curate_with_script(tasks, policy, tmp_path, **options)
    assert (first.episodes, first.unjudged, first.complete) == (1, 1, False)
    assert get_labels(tmp_path) == ["teacher_unavailable"]
    judge.reply = lambda *_: "unreadable"
    second = curate_with_script(tasks, policy, tmp_path, **options)
    assert (second.episodes, second.unjudged, second.complete) == (1, 0, True)
    assert len(policy.calls) == 1


def test_three_turns_without_an_action_end_the_episode(tmp_path):
    result = curate_with_script(
        [make_addition_task(2)], Script(lambda *_: "Hmm."), tmp_path, max_turns=9
    )
    assert (result.statuses, result.mean_turns, result.resolved) == ({"format_error": 1}, 3, 0)


def test_context_overflow_ends_the_episode_with_status_context_overflow(tmp_path):
    def make_reply(request, _):
        if get_turn_index(request):
            raise ContextOverflow("too long")
        return make_incorrect_reply(0)

    result = curate_with_script([make_addition_task(2)], Script(make_reply), tmp_path)
    assert (result.statuses, result.errors, result.complete) == ({"context_overflow": 1}, 0, True)


def test_first_candidate_equals_the_standard_sample_and_judging_resolves_more(tmp_path):
    tasks, script = [make_addition_task(n) for n in range(30)], make_random_script()
    standard = curate_with_script(tasks, script, tmp_path / "a", strategy="standard", mode="answer")
    full = curate_with_script(tasks, script, tmp_path / "b", strategy="full:k=4", mode="answer")
    for standard_episode, full_episode in zip(
        read_episodes(tmp_path / "a"), read_episodes(tmp_path / "b"), strict=True
    ):
        expected = standard_episode.turns[0].candidates[0].reply
        assert full_episode.turns[0].candidates[0].reply == expected
    assert full.resolved > standard.resolved
    assert full.cost["discarded"].generated > 0 == standard.cost["discarded"].tokens


def test_model_with_one_sample_per_request_branches_and_is_billed_for_each_prompt(tmp_path):
    script = Script(
        lambda _, sample_index: make_incorrect_reply(sample_index), one_draw_a_request=True
    )
    result = curate_with_script(
        [make_addition_task(2)], script, tmp_path, strategy="full:k=3", mode="answer"
    )
    assert len(read_episodes(tmp_path)[0].turns[0].candidates) == 3
    assert result.cost["discarded"].prompt == 2 * result.cost["kept"].prompt
    assert result.charged == result.spent["policy"]


SPY_STRATEGY_SOURCE = """
from pathlib import Path
from si2ca import Branch, Strategy, hookimpl

class Spy(Strategy):
    def plan(self, progress):
        return Branch()

    def widen(self, progress, draft):
        with Path(__file__).with_suffix(".log").open("a") as log:
            print(repr(progress), repr(draft), file=log)
        return Branch(k=2)

@hookimpl
def si2ca_strategies():
    return {"spy": Spy}
"""


@pytest.mark.parametrize("mode", ["repair", "shell"])
def test_no_reference_hidden_test_or_judge_text_reaches_the_policy_or_a_strategy(tmp_path, mode):
    (tmp_path / "spy.py").write_text(SPY_STRATEGY_SOURCE)
    task = make_addition_task(
        2, reference="# CANARY_REFERENCE", tests=["assert add(5) == 'CANARY_TEST'"]
    )
    items = ", ".join(f'"{item}": 7' for item in ("R1", "R2", "R3", "A1", "A2", "A3", "A4", "G1"))
    judge = Script(lambda *_: f'{{"justification": "CANARY_JUDGE", "scores": {{{items}}}}}')

    def make_reply(request, sample_index):
        number = 10 * get_turn_index(request) + sample_index
        return (
            make_incorrect_reply(number)
            if mode == "repair"
            else f"```bash\ngrep -r . .; echo {number}\n```"
        )

    policy = Script(make_reply)
    curate_with_script(
        [task],
        policy,
        tmp_path / "run",
        strategy="spy",
        judge="rubric",
        judge_model=judge.spec,
        plugin=[PLUGIN, tmp_path / "spy.py"],
        mode=mode,
        tool_calls="fenced",
        max_turns=3,
    )
    (episode,) = read_episodes(tmp_path / "run")
    assert [len(turn.candidates) for turn in episode.turns] == [2, 2, 2]
    assert "CANARY_JUDGE" in episode.model_dump_json()
    assert "CANARY_REFERENCE" in repr(judge.calls)
    assert "CANARY_TEST" not in repr(judge.calls)
    strategy_inputs = (tmp_path / "spy.log").read_text()
    assert strategy_inputs.count("Draft(") == 3
    assert "CANARY" not in repr(policy.calls) + strategy_inputs + repr(episode.messages)
