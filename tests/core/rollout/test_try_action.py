"""`Case.try_action`, and the forks and background processes of shell episodes."""

import asyncio
from pathlib import Path

import pytest

from si2ca import InfrastructureError, Judge, Score, curate, hookimpl
from si2ca.core.interfaces.environment import EpisodeConfig
from si2ca.core.interfaces.workspace_templates import MAX_UNUSED_TEMPLATES
from si2ca.core.tasks.code_task import CodeTask
from si2ca.core.tasks.repository.checkout import Repository
from support.scripted import PLUGIN, Script, get_turn_index, register_tasks
from support.small_repository import FIX_COMMAND, SUBMIT_COMMAND, make_bash_reply, make_task

TASK = CodeTask(id="double", instruction="Write double(x).", tests=["assert double(2) == 4"])


class ExitCodeJudge(Judge):
    """Prefers the candidates that succeed, and records their output."""

    log_file: Path

    async def score(self, case):
        observations = await asyncio.gather(*(case.try_action(a) for _, a in case.candidates))
        with self.log_file.open("a") as file:
            print([observation.outputs for observation in observations], file=file)
        return [Score(value=-observation.exit_code) for observation in observations]


@hookimpl
def si2ca_judges():
    return {"exit-code": ExitCodeJudge}


def test_judge_sees_cached_results_of_candidates_that_leave_no_changes(tmp_path):
    def reply(request, sample_index):
        if get_turn_index(request) == failing_turn:
            raise InfrastructureError("the endpoint is down")
        commands = [
            ["echo 'def double(x): return 2 * x' >solution.py"] * 2,
            ["echo raise >>solution.py; false", "date +%N; python solution.py"],
            [SUBMIT_COMMAND] * 2,
        ]
        return make_bash_reply(commands[get_turn_index(request)][sample_index % 2])

    tasks, script, log_file = register_tasks([TASK]), Script(reply), tmp_path / "log"
    options = {"strategy": "full:k=2", "judge": f"exit-code:log_file={log_file}", "mode": "shell"}
    options |= {"model": script.spec, "plugin": [PLUGIN, __file__], "out": tmp_path / "run"}
    # The second run replays turn 0 before its trials, and the third repeats the judge's call.
    for failing_turn in (1, 2, None):  # noqa: B007 (`reply` reads it)
        result = curate(tasks, **options)
    assert result.resolved == 1
    first_call, second_call = log_file.read_text().splitlines()
    assert first_call == second_call and "Exit status 1" in first_call


async def try_commands(environment, steps, trials):
    def parse_command(command):
        return environment.parse_action(make_bash_reply(command))

    try:
        for command in steps[:-1]:
            await environment.step(parse_command(command))
        observations = await asyncio.gather(
            *(environment.try_action(parse_command(command)) for command in trials)
        )
        return [*observations, await environment.step(parse_command(steps[-1]))]
    finally:
        await environment.close()


def test_trial_equals_the_step_and_does_not_change_the_repository(tmp_path, run_in_each_executor):
    task, config = make_task(tmp_path), EpisodeConfig(mode="shell")
    fix = f"{FIX_COMMAND}; cat notes"
    fix_trial, delete_trial, step = run_in_each_executor(
        lambda executor: try_commands(
            task.create_environment(config, executor), ["echo 1 >notes", fix], [fix, "rm -r src"]
        )
    )
    assert fix_trial == step
    assert step.edited and delete_trial.edited and delete_trial.state != step.state


def test_server_answers_in_the_next_turn_and_in_a_trial(run_in_each_executor):
    start = "echo served >page; python -m http.server -b 127.0.0.1 8123 & echo started"
    call = (
        "until exec 3<>/dev/tcp/127.0.0.1/8123; do sleep 0.1; done 2>/dev/null; "
        r"printf 'GET /page HTTP/1.0\r\n\r\n' >&3; tail -n 1 <&3"
    )
    observations = run_in_each_executor(
        lambda executor: try_commands(
            TASK.create_environment(EpisodeConfig(mode="shell"), executor), [start, call], [call]
        )
    )
    assert [o.outputs for o in observations] == [("Exit status 0\nserved",)] * 2


@pytest.fixture
def prepared_workspaces(monkeypatch):
    """The workspaces in which a repository has been set up."""
    workspaces, prepare_workspace = [], Repository._prepare_workspace

    async def record_workspace(*arguments):
        workspace, excluded_files = await prepare_workspace(*arguments)
        workspaces.append(workspace)
        return workspace, excluded_files

    monkeypatch.setattr(Repository, "_prepare_workspace", record_workspace)
    return workspaces


def test_one_setup_serves_forks_with_and_without_the_hidden_files(
    tmp_path, run_in_each_executor, prepared_workspaces
):
    repository, hidden_paths = make_task(tmp_path).repository, ["tests/test_total.py", "absent"]

    async def describe_workspaces(executor):
        workspaces = await asyncio.gather(
            repository.fork_workspace(executor, hidden_paths),
            repository.fork_workspace(executor, hidden_paths, restore_hidden=True),
        )
        assert len(prepared_workspaces) == 1
        await prepared_workspaces[0].close()
        workspaces.append(await repository.fork_workspace(executor, hidden_paths))
        workspaces.append(await repository.open_workspace(executor))
        command = "git rev-parse HEAD; git status --short; ls tests; ls .git/*.tar"
        descriptions = [(await workspace.run(command)).stdout for workspace in workspaces]
        await asyncio.gather(*(workspace.close() for workspace in workspaces))
        return descriptions

    hidden, restored, prepared_again, complete = run_in_each_executor(describe_workspaces)
    assert "test_total" not in hidden and "test_total" in restored
    assert (hidden, restored) == (prepared_again, complete)


def test_only_unused_templates_beyond_the_limit_are_closed(run_in_subprocess):
    async def list_closed_templates(executor):
        async def prepare_workspace():
            workspace = await executor.open()
            return workspace, workspace

        templates = []
        for key in range(MAX_UNUSED_TEMPLATES + 3):
            fork, template = await executor.templates.fork_template(key, prepare_workspace)
            templates.append(template)
            if key:
                await fork.close()
        return [index for index, template in enumerate(templates) if template.closed]

    assert run_in_subprocess(list_closed_templates) == [1]
