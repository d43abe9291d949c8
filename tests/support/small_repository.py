"""A small repository with an injected bug, and scripted agents that work on it."""

import json
import subprocess

from si2ca import Message
from si2ca._plugins.tasks.swe import Swe
from si2ca.core.environments.shell import SUBMIT_MARKER
from si2ca.core.interfaces.environment import EpisodeConfig
from si2ca.core.interfaces.model import ToolCall
from support.json_lines import write_rows
from support.scripted import get_turn_index

FILES = {
    "src/shop/__init__.py": "",
    "src/shop/price.py": "def total(a, b):\n    return a + b\n\n\ndef half(a):\n    return a / 2\n",
    "tests/test_total.py": (
        "import pytest\nfrom shop.price import total\n\n\n"
        "@pytest.mark.parametrize('b', [1, 2], ids=['one thing', 'two things'])\n"
        "def test_total(b):\n    assert total(5, b) == 5 + b\n"
    ),
    "tests/test_half.py": "from shop.price import half\ndef test_half(): assert half(4) == 2\n",
    "setup.cfg": "[metadata]\nname = shop\n",
    ".gitignore": "*.log\n",
}
BUG_PATCH = """--- a/src/shop/price.py
+++ b/src/shop/price.py
@@ -1,3 +1,3 @@
 def total(a, b):
-    return a + b
+    return a - b
\x20
"""
FIX_COMMAND = "sed -i 's/a - b/a + b/' src/shop/price.py"
SUBMIT_COMMAND = f"echo {SUBMIT_MARKER}"
TASK_ROW = {
    "instance_id": "shop-1",
    "problem_statement": "Totals are too low.",
    "repo_path": "shop",
    "bug_patch": BUG_PATCH,
    "FAIL_TO_PASS": [
        "tests/test_total.py::test_total[one thing]",
        "tests/test_total.py::test_total[two things]",
    ],
    "PASS_TO_PASS": ["tests/test_half.py::test_half"],
    "env": {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
}


def run_git(directory, *arguments):
    identity = ["-c", "user.name=t", "-c", "user.email=t@localhost"]
    return subprocess.check_output(["git", "-C", directory, *identity, *arguments]).decode()


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def commit_files(directory, files):
    """Write and commit `files`, initializing the repository if necessary. Return the commit id."""
    write_files(directory, files)
    run_git(directory, "init", "-q")
    run_git(directory, "add", "-A")
    run_git(directory, "commit", "-qm", "Work")
    return run_git(directory, "rev-parse", "HEAD").strip()


def write_task_file(directory, files=None, **columns):
    """Create the repository with the extra `files`, and return a task file with its row."""
    if not (directory / "shop").exists():
        commit_files(directory / "shop", FILES | (files or {}))
    return write_rows(directory / "tasks.jsonl", [TASK_ROW | columns])


def make_task(directory, files=None, **columns):
    (task,) = Swe(path=str(write_task_file(directory, files, **columns))).tasks()
    return task


def make_append_patch(path, text):
    """Return a patch that appends `text` to the file `path` of `FILES`."""
    lines = FILES[path].splitlines()
    added_lines = text.splitlines()
    return (
        f"--- a/{path}\n+++ b/{path}\n@@ -{len(lines)} +{len(lines)},{len(added_lines) + 1} @@\n"
        f" {lines[-1]}\n" + "".join(f"+{line}\n" for line in added_lines)
    )


def make_bash_reply(*commands):
    """Return a reply that calls the bash tool once for each command."""
    calls = [
        ToolCall(id=f"call{index}", name="bash", arguments=json.dumps({"command": command}))
        for index, command in enumerate(commands)
    ]
    return Message(role="assistant", tool_calls=calls)


def make_scripted_agent(commands):
    """Return a reply function for a scripted model that sends one command per turn."""
    return lambda request, sample_index: make_bash_reply(commands[get_turn_index(request)])


async def run_commands(task, executor, *commands, timeout=60):
    """Run one command per turn, and return the observations and the submission."""
    environment = task.create_environment(
        EpisodeConfig(mode="shell", command_timeout=timeout), executor
    )
    try:
        observations = [
            await environment.step(environment.parse_action(make_bash_reply(command)))
            for command in commands
        ]
        return observations, await environment.get_submission()
    finally:
        await environment.close()
