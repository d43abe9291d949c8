"""Runs mypy on calls of the public API, as a user's project would."""

import inspect
import re
import runpy
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest

import si2ca
from si2ca.cli import COMMANDS, import_command_module

ROOT = Path(__file__).parents[2]
CLI_COMMANDS = [import_command_module(name).command for name in COMMANDS]
VALID_CALLS = [
    'si2ca.curate("starter", model="m", limit=8, temperature=1, mode="shell", out="run")',
    'si2ca.curate(config=Path("best.toml"), only=["a", "b"], plugin=Path("plugin.py"))',
    'si2ca.search("starter", model="m", strategy="window", judge=("tests", "rubric"))',
    'si2ca.verify("starter", Path("solutions.jsonl"), workers=None)',
    'si2ca.compete("starter", teacher=["a", "b"])',
    'si2ca.export(["a", Path("b")], out="sft.jsonl", keep="solved", align=False)',
    'si2ca.import_runs("logs", out=Path("run"))',
    'si2ca.train("sft", Path("sft.jsonl"), model=Path("base"), validation=Path("rows.jsonl"))',
    'si2ca.eval("starter", model=Path("student"), base="none", only={"a"})',
    'si2ca.improve("improve.toml", search={"cycles": 1})',
    'si2ca.report("run", task="a")',
    'si2ca.check_tasks("starter", heldout="mbpp:test.jsonl")',
    'si2ca.build_tasks(Path("repository"), out="tasks.jsonl")',
    'si2ca.screen("run", top=3)',
    'si2ca.plugins(plugin=["a.py", Path("b.py")])',
    'si2ca.doctor(model="m")',
    *(f"si2ca.{name}" for name in dir(si2ca)),
]
INVALID_CALLS = {
    'si2ca.curate("starter", modle="x")': "call-arg",
    'si2ca.curate("starter", limit="8")': "arg-type",
    'si2ca.export("run", format="csv")': "arg-type",
    'si2ca.curate("starter").resolvd': "attr-defined",
    'si2ca.curat("starter")': "attr-defined",
} | {f"si2ca.{command.function.__name__}(unknown=1)": "call-arg" for command in CLI_COMMANDS}


def read_documented_calls():
    """Return the lines in the docs' code blocks that call a command function."""
    pages = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    pattern = re.compile(r"^(?:\w+ = )?(si2ca\.\w+\((?:.*|\n(?:    .*\n)+)\))$", re.MULTILINE)
    return [" ".join(call.split()) for page in pages for call in pattern.findall(page.read_text())]


@pytest.fixture(scope="module")
def error_codes_by_call(tmp_path_factory):
    calls = [*VALID_CALLS, *read_documented_calls(), *INVALID_CALLS]
    lines = ["from pathlib import Path", "import si2ca", *calls]
    path = tmp_path_factory.mktemp("mypy") / "calls.py"
    path.write_text("\n".join(lines))
    # Running in the repository root reuses the configuration and the cache of `make lint`.
    process = subprocess.run(
        [sys.executable, "-m", "mypy", path], cwd=ROOT, capture_output=True, text=True
    )
    assert process.returncode == 1, process.stdout + process.stderr
    errors = re.findall(r"calls\.py:(\d+): error: .*\[([\w-]+)\]$", process.stdout, re.MULTILINE)
    return {lines[int(line_number) - 1]: code for line_number, code in errors}


def test_the_keyword_types_are_current():
    generator = runpy.run_path(str(ROOT / "docs" / "make_keyword_types.py"))
    expected = generator["generate_module"]()
    assert generator["OUTPUT_PATH"].read_text() == expected, "run docs/make_keyword_types.py"


@pytest.mark.parametrize("command", CLI_COMMANDS, ids=COMMANDS)
def test_a_function_has_the_positional_arguments_and_the_options_of_its_command(command):
    *positional, keywords = inspect.signature(command.function).parameters.values()
    assert tuple(parameter.name for parameter in positional) == command.positional_names
    (keyword_type,) = get_args(keywords.annotation)
    option_names = {*command.positional_names, *keyword_type.__annotations__}
    assert option_names == {"config", *command.options_class.model_fields}


def test_mypy_rejects_exactly_the_invalid_calls(error_codes_by_call):
    assert read_documented_calls()
    assert error_codes_by_call == INVALID_CALLS
