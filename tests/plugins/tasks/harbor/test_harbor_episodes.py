"""Episodes of Harbor tasks: judging, resuming, regrading and the agent's timeout."""

from pathlib import Path

import pytest

from si2ca import BadInput, InfrastructureError, Judge, Score, curate, hookimpl
from si2ca.core.store import Store
from support.harbor_tasks import NAMED_IMAGE, make_test_script, write_task
from support.scripted import PLUGIN, Script, get_turn_index
from support.small_repository import SUBMIT_COMMAND, make_bash_reply

pytestmark = pytest.mark.usefixtures("docker_image", "working_directory")


class TrialJudge(Judge):
    """Prefers the candidates that succeed in a copy of the container, and needs the reference."""

    async def score(self, case):
        assert "touch done" in case.reference
        return [
            Score(value=-(await case.try_action(action)).exit_code) for _, action in case.candidates
        ]


@hookimpl
def si2ca_judges():
    return {"trial": TrialJudge}


def run_script(tmp_path, script, **options):
    """Run `curate` on the task in `tmp_path`, and return its result and its only episode."""
    options = {"strategy": "standard", "executor": "docker", "plugin": [PLUGIN, __file__]} | options
    result = curate("harbor:task", model=script.spec, out="run", **options)
    with Store(tmp_path / "run") as store:
        (episode,) = map(store.episode, list(store.outcomes()))
    return result, episode


def make_script(*commands):
    return Script(lambda request, _: make_bash_reply(commands[get_turn_index(request)]))


def test_a_resumed_judged_episode_is_graded_with_its_files_and_processes(tmp_path):
    commands = [
        ["touch /etc/wrong; false", "touch /etc/right"],
        ["sleep 601 >/dev/null 2>&1 &"] * 2,
        ["false", "pgrep -f '^sleep 601' >/dev/null && touch done"],
        [SUBMIT_COMMAND] * 2,
    ]

    def reply(request, sample_index):
        assert "touch done" not in request.messages[1].content
        if get_turn_index(request) == failing_turn:
            raise InfrastructureError("the endpoint is down")
        return make_bash_reply(commands[get_turn_index(request)][sample_index % 2])

    condition = "[ -e done -a -e /etc/right -a ! -e /etc/wrong ] && pgrep -f '^sleep 601' >&2"
    solution = "touch done /etc/right; sleep 601 >/dev/null 2>&1 &"
    files = {"tests/test.sh": make_test_script(condition), "solution/solve.sh": solution}
    write_task(tmp_path / "task", files)
    script = Script(reply)
    for failing_turn in (3, None):  # noqa: B007 (`reply` reads it)
        result, episode = run_script(tmp_path, script, strategy="full:k=2", judge="trial")
    assert result.resolved == 1
    assert [turn.observation.mutated for turn in episode.turns] == [False, False, True, False]


def test_edited_tests_regrade_an_episode_without_a_request(tmp_path):
    script = make_script("echo 2 >>done", SUBMIT_COMMAND)
    for expected_lines, is_resolved in (("3", False), ("1 2", True)):
        condition = f'[ "$(xargs <done)" = "{expected_lines}" ]'
        files = {"environment/done": "1\n", "tests/test.sh": make_test_script(condition)}
        write_task(tmp_path / "task", files | {"solution/solve.sh": None})
        _, episode = run_script(tmp_path, script)
        assert episode.outcome.resolved == is_resolved
    assert len(script.calls) == 2 and episode.turns[0].observation.edited


def test_the_tests_see_the_episodes_own_container_and_never_a_different_replay(tmp_path):
    script = make_script("date +%N | tee done", SUBMIT_COMMAND)
    files = {"solution/solve.sh": None, "tests/test.sh": make_test_script("cat done >&2; false")}
    write_task(tmp_path / "task", files)
    _, episode = run_script(tmp_path, script)
    assert episode.grade.output.strip() in episode.turns[0].observation.text.split()
    write_task(tmp_path / "task", {"solution/solve.sh": None})
    result, new_episode = run_script(tmp_path, script)
    assert result.resolved == 1 and new_episode.turns[0].observation != episode.turns[0].observation


def test_the_agents_timeout_ends_the_episode_and_grades_its_state(tmp_path):
    write_task(tmp_path / "task", {"task.toml": NAMED_IMAGE + "[agent]\ntimeout_sec = 2\n"})
    result, episode = run_script(tmp_path, make_script("touch done; sleep 600", "rm done"))
    assert result.resolved == len(episode.turns) == 1
    assert "time limit" in episode.turns[0].observation.text


def test_a_custom_mode_and_a_system_prompt_apply(tmp_path):
    write_task(tmp_path / "task", {})
    Path("prompt.txt").write_text("Work carefully.")
    script = make_script("touch done", SUBMIT_COMMAND)
    plugins = [PLUGIN, str(Path(__file__).parents[4] / "examples/file_editing.py")]
    options = {"mode": "file-editing", "plugin": plugins, "system_prompt": "prompt.txt"}
    result, episode = run_script(tmp_path, script, **options)
    assert result.resolved == 1 and len(episode.tools) == 2
    assert episode.opening[0].content.startswith("Work carefully.")


def test_another_executor_is_rejected_before_any_request(tmp_path):
    write_task(tmp_path / "task", {})
    script = make_script(SUBMIT_COMMAND)
    with pytest.raises(BadInput, match="needs --executor docker"):
        run_script(tmp_path, script, executor="subprocess")
    assert not script.calls
