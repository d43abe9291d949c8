"""A task whose reference fails enters no resolve rate, costs no request and blocks no run."""

import pytest

import si2ca
from support.scripted import PLUGIN, Script, register_tasks
from support.small_repository import FIX_COMMAND, SUBMIT_COMMAND, make_bash_reply, make_task


@pytest.fixture
def tasks(tmp_path):
    task = make_task(tmp_path)
    wrong_reference = task.reference.replace("+    return a + b", "+    return a * b")
    return [task, task.replace(id="unsolvable", reference=wrong_reference)]


def make_script():
    """Return a script that resolves only the task whose reference fails."""

    def reply(request, sample_index):
        command = FIX_COMMAND if request.task_id == "unsolvable" else "true"
        return make_bash_reply(f"{command} && {SUBMIT_COMMAND}")

    return Script(reply)


def test_eval_excludes_the_task_and_completes(tasks, tmp_path):
    script = make_script()
    options = {"model": script.spec, "plugin": PLUGIN, "out": tmp_path / "run"}

    result = si2ca.eval(register_tasks(tasks), samples=2, **options)

    assert (result.episodes, result.resolved, result.pass_at[1].estimate) == (2, 0, 0)
    assert result.complete and result.tasks == 1
    assert result.flagged == {"reference fails: wrong answer": 1}
    assert {request.task_id for request, _ in script.calls} == {"shop-1"}


def test_a_run_with_no_solvable_task_is_incomplete(tasks, tmp_path):
    options = {"model": make_script().spec, "plugin": PLUGIN, "out": tmp_path / "run"}
    result = si2ca.curate(register_tasks(tasks[1:]), strategy="standard", **options)
    assert (result.complete, result.resolved, result.errors) == (False, 0, 1)
