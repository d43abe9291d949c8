import pytest

from si2ca import Message, curate
from si2ca.core.errors import BadInput
from si2ca.core.interfaces.environment import EpisodeConfig
from si2ca.core.interfaces.model import ToolCall
from si2ca.core.store import Store
from si2ca.core.tasks.code_task import CodeTask
from si2ca.core.text.code_blocks import format_code_block
from support.scripted import PLUGIN, Script, get_turn_index, register_tasks
from support.small_repository import (
    FIX_COMMAND,
    SUBMIT_COMMAND,
    make_bash_reply,
    make_scripted_agent,
    make_task,
    run_commands,
    write_task_file,
)

DOUBLE_TASK = CodeTask(id="double", instruction="Write double(x).", tests=["assert double(2) == 4"])


def run_single_episode(tasks, reply, output_directory, **options):
    script = Script(reply)
    options = {"strategy": "standard", "judge": "random", "plugin": PLUGIN} | options
    result = curate(tasks, model=script.spec, out=output_directory, **options)
    with Store(output_directory) as store:
        (episode,) = map(store.episode, store.outcomes())
    return result, episode, script


def test_a_long_episode_gets_the_published_sequence_of_window_labels(tmp_path):
    before, first, second = (
        f"branch_{when}_mutation:identical_command"
        for when in ("before_first", "after_first", "after_second")
    )
    turns = [
        ("ls > /dev/null", "gated:skip_before_first_observation"),
        ("cat src/shop/price.py", before),
        ("python -m pytest -q", before),
        ("sed -i s/absent/x/ src/shop/price.py; touch setup.cfg", before),
        ("echo x > notes", before),
        ("git add -A && git commit -qm notes", first),
        (FIX_COMMAND, first),
        ("python -c 'import shop.price'", second),
        ("python -c 'import os; os.remove(\"notes\")'", second),
        ("git diff", "gated:skip_after_third_mutation"),
        (SUBMIT_COMMAND, "gated:skip_after_third_mutation"),
    ]
    commands, labels = zip(*turns, strict=True)
    tasks = f"swe:{write_task_file(tmp_path)}"
    result, episode, _ = run_single_episode(
        tasks, make_scripted_agent(commands), tmp_path / "run", strategy="window"
    )
    assert tuple(turn.label for turn in episode.turns) == labels
    assert (episode.turns[-1].at.mutations, episode.turns[-1].at.edits) == (3, 1)
    assert (result.resolved, episode.outcome.status) == (1, "submitted")


@pytest.mark.parametrize("tool_calls", ["native", "fenced"])
def test_a_function_task_is_solved_in_the_shell(tmp_path, tool_calls):
    commands = ["echo 'def double(x): return 2 * x' > solution.py", "python -c 'import solution'"]
    commands += ["echo > scratch", SUBMIT_COMMAND]

    def reply(request, sample_index):
        command = commands[get_turn_index(request)]
        return (
            make_bash_reply(command)
            if request.tools
            else f"Next:\n{format_code_block(command, 'bash')}"
        )

    options = {"mode": "shell", "tool_calls": tool_calls}
    result, episode, _ = run_single_episode(
        register_tasks([DOUBLE_TASK]), reply, tmp_path, **options
    )
    assert result.resolved == 1
    changes = [(turn.observation.mutated, turn.observation.edited) for turn in episode.turns]
    assert changes == [(True, True), (False, False), (True, False), (False, False)]
    assert episode.turns[0].response[0].role == ("tool" if tool_calls == "native" else "user")


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("bash", '{"command": "ec'),
        ("bash", '{"command": ["ls"]}'),
        ("bash", '{"command": " "}'),
        ("bash", "[]"),
        ("python", '{"command": "ls"}'),
    ],
)
def test_malformed_call_invalidates_the_reply_and_every_call_gets_a_response(name, arguments):
    environment = DOUBLE_TASK.create_environment(EpisodeConfig(mode="shell"), executor=None)
    calls = (*make_bash_reply("ls").tool_calls, ToolCall(id="bad", name=name, arguments=arguments))
    reply = Message(role="assistant", tool_calls=calls)
    assert environment.parse_action(reply) is None
    responses = [
        (message.role, message.tool_call_id)
        for message in environment.format_observation(reply, None)
    ]
    assert responses == [("tool", "call0"), ("tool", "bad")]


def test_three_replies_without_a_complete_command_end_the_episode(tmp_path):
    options = {"mode": "shell", "tool_calls": "fenced"}
    _, episode, _ = run_single_episode(
        register_tasks([DOUBLE_TASK]), lambda *_: "```bash\nls", tmp_path, **options
    )
    assert (episode.outcome.status, episode.outcome.turns) == ("format_error", 3)


def test_calls_run_in_order_until_one_submits(tmp_path):
    calls = (
        "echo 1 > solution.py",
        f"{SUBMIT_COMMAND}; false",
        f"echo; echo no; {SUBMIT_COMMAND}",
        SUBMIT_COMMAND,
        "rm *.py",
    )
    _, episode, _ = run_single_episode(
        register_tasks([DOUBLE_TASK]), lambda *_: make_bash_reply(*calls), tmp_path, mode="shell"
    )
    (turn,) = episode.turns
    assert [message.content.startswith("Not run") for message in turn.response] == [False] * 4 + [
        True
    ]
    assert episode.submission == "1\n"


def test_observation_has_exit_status_and_head_and_tail_of_merged_output(run_in_each_executor):
    commands = ("echo a; echo b >&2; printf 'c\\351'; exit 3", "seq 100000", "echo so far; sleep 9")
    observations, _ = run_in_each_executor(
        lambda executor: run_commands(DOUBLE_TASK, executor, *commands, timeout=1)
    )
    merged, truncated, timed_out = (observation.outputs[0] for observation in observations)
    assert merged == "Exit status 3\na\nb\nc\ufffd"
    assert truncated.startswith("Exit status 0\n1\n2\n") and truncated.endswith("\n100000")
    assert "578895 characters left out" in truncated and len(truncated) < 10_200
    assert timed_out == "Exit status 124: stopped after 1 seconds\nso far"


def test_repository_task_rejects_other_modes(tmp_path):
    with pytest.raises(BadInput, match="--mode shell"):
        make_task(tmp_path).create_environment(EpisodeConfig(mode="repair"), executor=None)
