import json
import re
import runpy
import shlex
from itertools import takewhile
from pathlib import Path

import pytest

import si2ca
from si2ca._plugins.tasks.starter import Starter
from si2ca.cli import COMMANDS, run_command_line
from si2ca.core.text.code_blocks import find_code_blocks
from support.loopback_server import LoopbackServer, get_message_text

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
HOW_TO_PAGES = ["quickstart", "curate", "search", "judges", "own-agent"]
for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def read_code_blocks(page, language):
    return find_code_blocks((ROOT / page).read_text(), [language])


def read_command_lines(page):
    lines = "\n".join(read_code_blocks(page, "sh")).replace("\\\n", " ").splitlines()
    matches = (re.match(r"(?:\w+=\S+ )*(?:\.venv/bin/)?si2ca (.*)", line) for line in lines)
    return [shlex.split(match[1], comments=True) for match in matches if match]


def make_scripted_reply(tasks):
    """Return a server script that submits at once in shell mode, and otherwise is often correct."""

    def reply(body, seed):
        prompt = "".join(map(get_message_text, body["messages"]))
        if body.get("tools"):
            arguments = json.dumps({"command": "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"})
            function = {"name": "bash", "arguments": arguments}
            return {"tool_calls": [{"id": "call", "type": "function", "function": function}]}
        references = (task.reference for task in tasks if task.instruction in prompt)
        return f"```python\n{next(references, 'pass') if seed % 4 else 'pass'}\n```"

    return reply


def redirect_to_server(arguments, url):
    """Return the command line with every model on the server at `url`, and at most four tasks."""
    if arguments[0] not in {"curate", "search", "compete", "doctor"} or len(arguments) == 1:
        return arguments
    arguments = [re.sub("^local:", "openai/", argument) for argument in arguments]
    task_count = 1 if "starter:repositories" in arguments else 4
    return [*arguments, "--api-base", url, "--limit", str(task_count)]


def test_the_reference_is_current():
    generated = runpy.run_path(str(ROOT / "docs" / "make_reference.py"))["generate_reference"]()
    assert (ROOT / "docs" / "reference.md").read_text() == generated, "run docs/make_reference.py"


def test_the_reference_names_only_public_functions_and_real_defaults():
    reference = runpy.run_path(str(ROOT / "docs" / "make_reference.py"))["generate_reference"]()
    function_names = re.findall(r"In Python: `si2ca\.(\w+)`", reference)
    assert len(function_names) == len(COMMANDS)
    assert set(function_names) <= set(dir(si2ca))
    assert "PydanticUndefined" not in reference
    assert "`--search`" not in reference


@for_each_page
def test_link_targets_exist(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked_path = page.parent / (target or page.name)
        assert linked_path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", linked_path.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles
            ]


@for_each_page
def test_every_command_line_uses_options_that_exist(page, capsys):
    for arguments in read_command_lines(page):
        assert run_command_line([*arguments, "--help"]) == 0, capsys.readouterr().err


def test_the_tutorial_shows_the_example_files_and_its_commands_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    strategy, judge_and_source = read_code_blocks("docs/plugins.md", "python")
    examples = ROOT / "examples"
    assert strategy == (examples / "after-failure" / "si2ca_after_failure.py").read_text().strip()
    assert judge_and_source == (examples / "judge_and_source.py").read_text().strip()
    Path("si2ca_after_failure.py").write_text(strategy)
    Path("judge_and_source.py").write_text(judge_and_source)
    with LoopbackServer(lambda _, seed: f"```python\nx = {seed}\n```") as server:
        for arguments in read_command_lines("docs/plugins.md"):
            assert (
                run_command_line(
                    [*arguments, "--model", "openai/scripted", "--api-base", server.url]
                )
                == 0
            )
    assert {body.get("n", 1) for body in server.bodies} == {1, 2, 3}


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in HOW_TO_PAGES)])
def test_the_how_to_commands_run_in_order(page, working_directory, capsys):
    Path("examples").symlink_to(ROOT / "examples")
    Path("tasks.jsonl").write_text(read_code_blocks("docs/quickstart.md", "json")[0])
    Path("prompt.txt").write_text(read_code_blocks("docs/own-agent.md", "text")[0])
    # The proxy runs until it gets a signal, so tests/proxy covers it and the export of its run.
    command_lines = list(takewhile(lambda line: line[0] != "serve", read_command_lines(page)))
    assert command_lines
    with LoopbackServer(make_scripted_reply(list(Starter().tasks()))) as server:
        for arguments in command_lines:
            exit_status = run_command_line(redirect_to_server(arguments, server.url))
            assert exit_status == 0, (arguments, capsys.readouterr())


def test_the_example_trainer_saves_a_model_with_a_lower_loss(working_directory):
    from support.json_lines import write_rows
    from support.random_answer_model import make_chat_row
    from support.tiny_models import save_tiny_model

    save_tiny_model(Path("base").absolute())
    write_rows(Path("sft.jsonl"), [make_chat_row(f"t{n}", "Hi", "Hello") for n in range(4)])
    options = {"plugin": [ROOT / "examples" / "custom_trainer.py"], "validation_share": 0}
    first = si2ca.train("full-text", "sft.jsonl", model="base", out="first", **options)
    second = si2ca.train("full-text", "sft.jsonl", model=first.model, out="second", **options)
    assert second.curve[0]["loss"] < first.curve[0]["loss"]


@pytest.mark.parametrize("page", ["README.md", "docs/sandbox.md"])
def test_the_sandbox_examples_run(page):
    example = next(block for block in read_code_blocks(page, "python") if "with Sandbox" in block)
    namespace = {}
    exec(example, namespace)
    assert (namespace["grade"].fraction, namespace["grade"].verdict) == (0.5, "wrong_answer")


def test_every_public_name_can_be_imported():
    assert all(callable(getattr(si2ca, name)) for name in dir(si2ca))
