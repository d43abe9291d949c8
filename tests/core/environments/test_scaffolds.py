import json
import shutil
from pathlib import Path

import pytest

import si2ca
from si2ca.core.environments.shell import ShellEnvironment
from si2ca.core.environments.system_prompt import SystemPromptWrapper
from si2ca.proxy.options import ProxyOptions
from support.loopback_server import LoopbackServer

EXAMPLES = Path(__file__).parents[3] / "examples"
SUBMIT_COMMAND = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"


def make_tool_reply(name, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"content": "", "tool_calls": [{"id": "call", "type": "function", "function": function}]}


def reply_with_edits(body, seed):
    """A scripted policy that writes a wrong file, corrects it and submits."""
    constant = next((n for n in range(9) if f"adds {n} " in str(body["messages"])), 0)
    replies = [
        {"old_text": "", "new_text": f"def add(x):\n    return x - {constant}  # '{seed}' $x\n"},
        {"old_text": "x - ", "new_text": "x + "},
    ]
    turn = sum(message["role"] == "assistant" for message in body["messages"])
    if turn < len(replies):
        return make_tool_reply("edit_file", path="solution.py", **replies[turn])
    return make_tool_reply("bash", command=SUBMIT_COMMAND)


@pytest.fixture
def server():
    with LoopbackServer(reply_with_edits) as server:
        yield server


@pytest.fixture
def options(server, tmp_path):
    plugins = [
        EXAMPLES / "judge_and_source.py",
        shutil.copy(EXAMPLES / "file_editing.py", tmp_path),
    ]
    endpoint = {"model": "openai/scripted", "api_base": server.url, "tool_calls": "native"}
    return endpoint | {"plugin": plugins, "mode": "file-editing", "out": tmp_path / "run"}


def test_the_example_scaffold_works_with_curate_eval_and_export(options, tmp_path):
    result = si2ca.curate("sums:2", strategy="full", judge="shortest", **options)
    assert result.resolved == 2
    si2ca.export(result.out, out=tmp_path / "rows.jsonl")
    row = json.loads((tmp_path / "rows.jsonl").read_text().splitlines()[0])
    assert [tool["function"]["name"] for tool in row["tools"]] == ["bash", "edit_file"]
    assert row["messages"][2]["tool_calls"][0]["function"]["name"] == "edit_file"
    assert "Edited." in row["messages"][3]["content"]
    assert si2ca.eval("sums:1", **options | {"out": tmp_path / "eval"}).complete


def test_editing_a_scaffold_runs_its_episodes_again(options, server):
    si2ca.curate("sums:1", strategy="standard", **options)
    path = Path(options["plugin"][1])
    path.write_text(path.read_text().replace("Edited.", "Saved."))
    si2ca.curate("sums:1", strategy="standard", **options)
    assert "Saved." in server.bodies[-1]["messages"][3]["content"]


def test_search_passes_the_scaffold_and_the_system_prompt_on(options, server, tmp_path):
    (tmp_path / "prompt.txt").write_text("Be brief.")
    search_options = {"cycles": 1, "candidates": 1, "judge": "shortest"}
    result = si2ca.search(
        "sums:4", system_prompt=tmp_path / "prompt.txt", **search_options, **options
    )
    curated = si2ca.curate(
        "sums:1", config=result.out / "best.toml", api_base=server.url, out=tmp_path / "curate"
    )
    assert curated.resolved == 1
    assert ProxyOptions.load(result.out / "best.toml").strategy == curated.strategy
    assert server.bodies[-1]["messages"][0] == {"role": "system", "content": "Be brief."}


def test_a_run_is_tied_to_the_text_of_its_system_prompt(options, server, tmp_path):
    path = tmp_path / "prompt.txt"
    options |= {"mode": "shell", "system_prompt": path, "strategy": "standard", "max_turns": 1}
    path.write_bytes(b"\xef\xbb\xbfUse {{ bash }}.\r\nBe brief.\r\n")
    si2ca.curate("sums:1", **options)
    path.write_text("Use {{ bash }}.\nBe brief.")
    si2ca.curate("sums:1", **options)
    (body,) = server.bodies
    assert [message["role"] for message in body["messages"]] == ["system", "user"]
    assert body["messages"][0]["content"] == "Use {{ bash }}.\nBe brief."
    path.write_text("Another prompt.")
    with pytest.raises(si2ca.BadInput, match="this run has system_prompt"):
        si2ca.curate("sums:1", **options)


@pytest.mark.parametrize(
    ("mode", "content", "expected_message"),
    [
        ("shell", b" \n", "the file is empty"),
        ("shell", "text".encode("utf-16"), "not UTF-8"),
        (None, b"text", "pass --mode shell"),
        ("chat", b"text", "'chat' is none of the modes: answer, repair, shell, file-editing"),
    ],
)
def test_bad_input_is_refused_before_a_run_exists(
    options, tmp_path, mode, content, expected_message
):
    (tmp_path / "prompt.txt").write_bytes(content)
    with pytest.raises(si2ca.BadInput, match=expected_message):
        si2ca.curate("sums:1", system_prompt=tmp_path / "prompt.txt", **options | {"mode": mode})
    assert not options["out"].exists()


def test_a_wrapper_keeps_the_overrides_of_the_environment_that_it_wraps():
    class TruncationTolerantEnvironment(si2ca.EnvironmentWrapper):
        tools = ()
        max_turns = 3

        def parse_reply(self, reply):
            return si2ca.make_shell_action([reply.message.content])

        async def try_tests(self, action, tests):
            return None

    class OwnParserEnvironment(si2ca.EnvironmentWrapper):
        def parse_action(self, reply):
            return si2ca.make_shell_action(["own"])

    shell = ShellEnvironment("Task.", si2ca.EpisodeConfig(mode="shell"), open_workspace=None)
    environment = SystemPromptWrapper(TruncationTolerantEnvironment(shell), "Prompt.")
    reply = si2ca.Reply(message=si2ca.Message(role="assistant", content="ls"))
    assert environment.parse_reply(reply.replace(finish_reason="length")).text == "ls"
    assert (environment.tools, environment.max_turns, environment.supports_tests) == ((), 3, True)
    assert OwnParserEnvironment(environment).parse_reply(reply).text == "own"
