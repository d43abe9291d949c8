"""The `starter` source: small tasks that ship with si2ca."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Literal

from pydantic import Field

from si2ca._plugins.tasks.swe import Swe
from si2ca.core.grading import Tests
from si2ca.core.interfaces.task import Task, TaskSource
from si2ca.core.runs.options import read_toml
from si2ca.core.tasks.code_task import CodeTask
from si2ca.core.text.code_blocks import format_code_block
from si2ca.core.text.templates import render_prompt

_DATA_DIRECTORY = Path(__file__).parent / "starter_bank"
_FUNCTIONS_PER_PROGRAM = 4


class Starter(TaskSource):
    """Small model-written tasks that need no download."""

    main_option = "kind"

    kind: Literal["code", "repositories"] = Field(
        "code", description="Functions and programs, or bugs in a small repository."
    )

    def tasks(self) -> Iterator[Task]:
        if self.kind == "repositories":
            yield from Swe(path=str(_DATA_DIRECTORY / "pantry.jsonl")).tasks()
            return
        # Interleave the two kinds, so that the first few tasks are representative.
        functions = _load_function_tasks()
        for program in _load_program_tasks():
            yield from islice(functions, _FUNCTIONS_PER_PROGRAM)
            yield program
        yield from functions

    def files(self) -> list[Path]:
        return [_DATA_DIRECTORY]


def _load_function_tasks() -> Iterator[CodeTask]:
    for name, entry in read_toml(_DATA_DIRECTORY / "functions.toml").items():
        example, *hidden_tests = entry["tests"]
        yield CodeTask(
            id=name,
            instruction=render_prompt(
                __package__, "function", text=entry["text"], example=format_code_block(example)
            ),
            tests=Tests.of(hidden_tests),
            examples=Tests.of([example]),
            reference=entry["reference"],
            source="starter",
        )


def _load_program_tasks() -> Iterator[CodeTask]:
    for name, entry in read_toml(_DATA_DIRECTORY / "programs.toml").items():
        example, *hidden_tests = [(f"{stdin}\n", f"{stdout}\n") for stdin, stdout in entry["tests"]]
        stdin, stdout = map(str.strip, example)
        yield CodeTask(
            id=f"stdin_{name}",
            instruction=render_prompt(
                __package__, "program", text=entry["text"], stdin=stdin, stdout=stdout
            ),
            tests=Tests.of(hidden_tests),
            examples=Tests.of([example]),
            reference=entry["reference"],
            source="starter",
        )
