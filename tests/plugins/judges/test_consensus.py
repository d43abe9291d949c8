import pytest

from si2ca import BadInput, CodeTask, Tests
from si2ca._plugins.judges.generated_tests import extract_assertions, extract_io_pairs
from support.scripted import Script, get_turn_index, make_code_reply, register_tasks
from support.toy_tasks import curate_with_script, make_addition_task, read_episodes

TASK = make_addition_task(2, examples=[], reference="# CANARY", tests=["assert add(50) == 52"])
GENERATED_TESTS = make_code_reply("assert add(1) == 3\nassert add(2) == 4\nassert add(0) == 9")


def run_consensus(run_directory, solutions, tests_reply, task=TASK, **options):
    """Return the episode and the judge model's calls."""
    policy = Script(lambda _, index: make_code_reply(solutions[index]))
    judge = Script(lambda *_: tests_reply)
    options = {"mode": "answer", "judge": "consensus", "judge_model": judge.spec} | options
    options.setdefault("strategy", f"full:k={len(solutions)}")
    curate_with_script([task], policy, run_directory, **options)
    return read_episodes(run_directory)[0], judge.calls


def make_solutions(*expressions):
    return [f"def add(x): return {expression}" for expression in expressions]


def test_candidates_that_pass_tests_and_agree_win_without_the_reference(tmp_path):
    solutions = [*make_solutions("9", "1 // 0", "x + 2", "2 + x", "3 * x"), "def add(x:"]

    episode, calls = run_consensus(tmp_path, solutions, GENERATED_TESTS)

    values = [candidate.score.value for candidate in episode.turns[0].candidates]
    assert episode.outcome.resolved
    assert min(values[2:4]) > values[0] > max(values[1], values[5])
    assert [draws for _, draws in calls] == [range(4), range(4, 8), range(8, 12)]
    assert "CANARY" not in repr(calls) and "add(50)" not in repr(calls)


def test_agreement_on_outputs_decides_if_every_expected_value_is_wrong(tmp_path):
    solutions = make_solutions("x", "x + 2", "x * 7", "x + 2")
    episode, _ = run_consensus(tmp_path, solutions, "assert add(1) == 100")
    assert (episode.outcome.resolved, episode.turns[0].winner) == (True, 1)


def test_a_public_example_outranks_the_generated_tests(tmp_path):
    solutions = make_solutions("9", "8 + 1", "x + 2")
    episode, calls = run_consensus(tmp_path, solutions, "assert add(0) == 9", make_addition_task(2))
    assert (episode.turns[0].winner, calls) == (2, [])


def test_programs_are_run_on_generated_inputs(tmp_path):
    task = CodeTask(id="double", instruction="Print twice the input.", tests=[("21\n", "42\n")])
    solutions = ["print(input())", "print(2 * int(input()))", "print(0)"]
    episode, _ = run_consensus(tmp_path, solutions, "```input\n3\n```\n```output\n6\n```", task)
    assert (episode.outcome.resolved, episode.turns[0].winner) == (True, 1)


def test_without_tests_similarity_decides_and_the_run_says_so(tmp_path):
    solutions = make_solutions("None", "x + 2", "x + 2 + 0", "x + 1")
    episode, calls = run_consensus(tmp_path, solutions, "I cannot.")
    assert episode.turns[0].winner == 1
    assert sum(len(draws) for _, draws in calls) == 32
    assert any("wrote no usable test" in path.read_text() for path in tmp_path.glob("*.jsonl"))


def test_functions_that_return_nothing_do_not_support_each_other(tmp_path):
    solutions = ["def add(x): pass", "def add(x): ...", "def add(x): x + 2", "def add(x): return 7"]
    episode, _ = run_consensus(tmp_path, solutions, "assert add(1) == 100")
    assert episode.turns[0].winner == 3


@pytest.mark.parametrize(
    ("tests_reply", "expected_reply_count"), [(GENERATED_TESTS, 4), ("assert add(1) == 100", 32)]
)
def test_disagreement_stops_requesting_tests_once_they_confirm_the_leader(
    tests_reply, expected_reply_count, tmp_path
):
    solutions = make_solutions("9", "x + 2", "2 + x", "3 * x")
    episode, calls = run_consensus(tmp_path, solutions, tests_reply, strategy="disagreement:k=4")
    assert episode.outcome.resolved
    assert sum(len(draws) for _, draws in calls) == expected_reply_count


def test_tests_are_generated_and_charged_once_for_all_turns(tmp_path):
    policy = Script(
        lambda request, index: make_code_reply(
            f"def add(x): return -{get_turn_index(request)}{index}"
        )
    )
    judge = Script(lambda *_: GENERATED_TESTS)
    options = {"strategy": "full", "judge": "consensus:samples=2", "judge_model": judge.spec}

    result = curate_with_script([make_addition_task(2)], policy, tmp_path, **options)

    assert (result.mean_turns, len(judge.calls)) == (3, 1)
    assert result.cost["judge"] == result.spent["judge"]


@pytest.mark.parametrize(
    ("judge", "task", "mode"),
    [
        ("consensus", TASK, "shell"),
        ("tests", make_addition_task(2), "shell"),
        ("tests", TASK, None),
    ],
)
def test_a_judge_that_cannot_work_is_refused_before_any_request(judge, task, mode, tmp_path):
    script = Script(lambda *_: "unused")
    with pytest.raises(BadInput, match=f"the judge {judge} cannot work .*mode answer or repair"):
        curate_with_script(register_tasks([task]), script, tmp_path / "run", judge=judge, mode=mode)
    assert not script.calls
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("```python\nassert f( 1 )==2, 'why'\n```", ["assert f(1) == 2"]),
        ("def test():\r\n    assert f([1,\r\n 2]) == 3\r\n", ["assert f([1, 2]) == 3"]),
        ("assert f(1) == 2\nassert f([1, ", ["assert f(1) == 2"]),
        ("assert abs(f(1) - 0.5) < 1e-6", ["assert abs(f(1) - 0.5) < 1e-06"]),
        ("assert Stack().pop(n=1) is None", ["assert Stack().pop(n=1) is None"]),
        ("assert True\nassert ____ == f(1)", []),
        ("assert open('x')\nassert eval('1')\nassert __import__('os')", []),
        ("assert f.__globals__\nassert f().__class__()\nassert f(lambda: 1)", []),
        ("assert f(9 ** 9 ** 9)\nassert f([0] * 99999999999)\nassert (f := g())", []),
        ("assert f(" + "[" * 900 + "]" * 900 + ")\nassert f('\0')", []),
    ],
)
def test_only_complete_plain_assertions_are_extracted(text, expected):
    assert list(extract_assertions(text)) == expected


def test_an_input_without_an_output_is_skipped():
    text = (
        "```input\n1\n```\n```input\n2 3\n4\n```\n```output\n5\n```\n```input\n6\n```\n```output\n"
    )
    assert list(extract_io_pairs(text)) == [("2 3\n4\n", "5\n")]


def test_candidates_may_use_the_imports_of_the_prompt(tmp_path):
    task = TASK.replace(tests=Tests(code=TASK.tests.code, preamble="import operator"))
    solutions = make_solutions("9", "operator.add(x, 2)")
    episode, _ = run_consensus(tmp_path, solutions, GENERATED_TESTS, task)
    assert (episode.outcome.resolved, episode.turns[0].winner) == (True, 1)
