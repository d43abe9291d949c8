import json
import sys

import pytest

import si2ca
from si2ca import BadInput, InfrastructureError
from si2ca.cli import run_command_line
from si2ca.core.text.code_blocks import format_code_block
from support.scripted import PLUGIN, Script, get_turn_index, make_code_reply, register_tasks
from support.toy_tasks import (
    make_addition_task,
    make_correct_reply,
    make_incorrect_reply,
    read_episodes,
)


def run_competition(tasks, teachers, out, **options):
    specs = [getattr(teacher, "spec", teacher) for teacher in teachers]
    tasks = tasks if isinstance(tasks, str) else register_tasks(tasks)
    return si2ca.compete(tasks, teacher=specs, plugin=PLUGIN, out=out, **options)


def read_rows(curriculum):
    return [json.loads(line) for line in curriculum.path.read_text().splitlines()]


def get_task_number(request):
    return int(request.task_id.removeprefix("add-"))


def test_teachers_are_ranked_after_correction_and_insignificant_differences_are_ties(tmp_path):
    slow_teacher = Script(
        lambda request, _: (
            "Sorry!\n" + make_correct_reply(request)
            if get_turn_index(request) == 2
            else make_incorrect_reply(get_turn_index(request))
        )
    )
    strong_teacher = Script(
        lambda request, _: (
            make_correct_reply(request) if get_task_number(request) else make_incorrect_reply(0)
        )
    )
    weak_teacher = Script(
        lambda request, _: (
            make_correct_reply(request) if get_task_number(request) < 5 else "I cannot."
        )
    )
    result = run_competition(
        [make_addition_task(n) for n in range(20)],
        [weak_teacher, strong_teacher, slow_teacher],
        tmp_path,
    )
    assert [
        (entry.teacher, entry.solved, entry.solved_one_shot, entry.tied_with_next)
        for entry in result.ranking
    ] == [
        (slow_teacher.spec, 20, 0, True),
        (strong_teacher.spec, 19, 19, False),
        (weak_teacher.spec, 5, 5, False),
    ]
    assert result.ranking[2].code_rate.estimate == 5 / 50

    union, intersection = (
        read_rows(result.curricula["union"]),
        read_rows(result.curricula["intersection"]),
    )
    assert (len(union), len(intersection)) == (20, 4 * 3)
    assert all(len(row["messages"]) == 2 for row in union + intersection)
    assert "Sorry" not in json.dumps(union + intersection)


def test_a_hidden_test_failure_is_reported_without_revealing_the_test(tmp_path):
    task = make_addition_task(2, tests=["assert add(987654) == 987656"])
    teacher = Script(
        lambda request, _: (
            make_correct_reply(request)
            if get_turn_index(request)
            else make_code_reply("def add(x): return 3")
        )
    )
    result = run_competition([task], [teacher], tmp_path)
    assert (result.ranking[0].solved, result.ranking[0].solved_one_shot) == (1, 0)
    assert "hidden test" in teacher.calls[1][0].messages[-1].content
    assert "98765" not in repr(teacher.calls) + result.curricula["union"].path.read_text()


def test_a_provider_error_is_not_scored_and_a_teacher_can_join_later(tmp_path):
    def reply_or_fail(request, _):
        if get_task_number(request) == 0:
            raise InfrastructureError("overloaded")
        return make_correct_reply(request)

    tasks, first, second = (
        register_tasks([make_addition_task(n) for n in range(3)]),
        Script(reply_or_fail),
        Script(reply_or_fail),
    )
    result = run_competition(tasks, [first], tmp_path)
    assert (result.ranking[0].tasks, result.ranking[0].errors, result.complete) == (2, 1, False)
    first.reply = second.reply = lambda request, _: make_correct_reply(request)
    first.calls.clear()
    result = run_competition(tasks, [first, second], tmp_path)
    assert ([entry.solved for entry in result.ranking], result.complete) == ([3, 3], True)
    assert len(first.calls) == 1


TEACHER_SCRIPT = """
import os, re, sys
prompt = sys.argv[1] if sys.argv[1:] else sys.stdin.read()
assert not os.listdir() and "$(touch x)" in prompt
if "fails the example" in prompt:
    print("```python\\ndef add(x): return x + 2\\n```")
else:
    print("```python\\ndef add(x): return 0\\n```")
"""


@pytest.mark.parametrize("argument", ["", "{prompt}"])
def test_a_program_is_a_teacher_and_gets_the_prompt_as_text(tmp_path, monkeypatch, argument):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "teacher.py").write_text(TEACHER_SCRIPT)
    task = make_addition_task(2, instruction="Add 2. $(touch x)")
    result = run_competition(
        [task], [f"command:{sys.executable} teacher.py {argument}"], tmp_path / "run"
    )
    assert (result.ranking[0].solved, result.ranking[0].cost.money) == (1, None)


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [("true", "printed nothing"), ("sleep 9,timeout=0.1", "no reply")],
)
def test_a_program_without_output_is_an_error_and_is_not_scored(
    tmp_path, command, expected_message
):
    result = run_competition([make_addition_task(2)], [f"command:{command}"], tmp_path)
    assert (result.ranking[0].tasks, result.ranking[0].errors) == (0, 1)
    assert expected_message in read_episodes(tmp_path)[0].outcome.error


def test_recorded_solutions_are_read_again_when_their_file_changes(tmp_path):
    solutions_path, tasks = tmp_path / "answers.jsonl", register_tasks([make_addition_task(2)])
    for addend, solved in [(1, 0), (2, 1)]:
        row = {"task_id": "add-2", "solution": f"def add(x): return x + {addend}"}
        solutions_path.write_text(json.dumps(row))
        assert (
            run_competition(tasks, [f"replay:{solutions_path}"], tmp_path / "run").ranking[0].solved
            == solved
        )


def test_a_missing_or_duplicate_teacher_is_bad_input(tmp_path):
    with pytest.raises(BadInput, match="--teacher"):
        run_competition([make_addition_task(2)], [], tmp_path)
    with pytest.raises(BadInput, match="--teacher lists 'command:true' more than once"):
        run_competition([make_addition_task(2)], ["command:true", "command:true"], tmp_path)
    with pytest.raises(BadInput, match="no such program"):
        run_competition([make_addition_task(2)], ["command:no-such-teacher"], tmp_path)


def test_replayed_models_reproduce_their_published_counts(shared_data, tmp_path, capsys):
    # Under CPython, 11 of GPT-3.5's published passes fail and 2 of its failures pass.
    published = {"gpt-3.5-turbo-0613": 338 - 11 + 2, "starcoder": 258, "codellama": 256}
    expected_counts = {
        f"replay:{shared_data}/solutions/mbpp_{n}.jsonl.gz": count for n, count in published.items()
    }
    tasks = next(iter(expected_counts)).replace("replay", "mbpp", 1)
    teachers = [argument for spec in reversed(expected_counts) for argument in ("--teacher", spec)]
    options = ["--mode=answer", "--executor=subprocess:cpu_seconds=1,patience_seconds=1", "--json"]
    assert run_command_line(["compete", tasks, *teachers, *options, f"--out={tmp_path}"]) == 0
    ranking = json.loads(capsys.readouterr().out)["ranking"]
    assert "gpt-3.5" in ranking[0]["teacher"]
    assert [entry["tied_with_next"] for entry in ranking] == [False, True, False]
    for entry in ranking:
        assert entry["solved"] == pytest.approx(expected_counts[entry["teacher"]], rel=0.01)


def test_a_shell_episode_with_a_truncated_turn_is_not_in_a_curriculum(tmp_path):
    command = format_code_block("echo 'def add(x): return x + 1' > solution.py", "bash")
    truncating_teacher = Script(
        lambda request, _: command if get_turn_index(request) else "<think>First"
    )
    options = {"mode": "shell", "tool_calls": "fenced", "max_turns": 2}

    result = run_competition(
        [make_addition_task(1)],
        [truncating_teacher, Script(lambda *_: command)],
        tmp_path,
        **options,
    )

    assert [entry.solved for entry in result.ranking] == [1, 1]
    (row,) = read_rows(result.curricula["union"])
    assert row["messages"][2]["content"] == command
    assert not read_rows(result.curricula["intersection"])
