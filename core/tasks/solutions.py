"""Reads files of recorded solutions, which `verify` grades and the `replay` model returns."""

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from si2ca.core.files.reading import TaskId
from si2ca.core.interfaces.task import Task
from si2ca.core.tasks.code_task import CodeTask
from si2ca.core.text.code_blocks import extract_code, find_code_blocks
from si2ca.core.text.parsing import PYTHON_PARSE_ERRORS, parse_python
from si2ca.core.text.reasoning import split_reasoning
from si2ca.core.text.solution_block import is_program_block, select_solution_block
from si2ca.core.verifier.cpp import CPP_LANGUAGE_TAGS, is_cpp_program


class SolutionRow(BaseModel):
    """One row of a solutions file. Unknown fields are ignored."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, defer_build=True)

    task_id: TaskId = Field(validation_alias=AliasChoices("task_id", "instance_id"))
    solution: str | None = Field(
        validation_alias=AliasChoices("solution", "completion", "model_patch", "patch")
    )


def extract_submission(task: Task, solution: str) -> str:
    """Return the text to grade from a patch, source code, a model reply or a function body."""
    if not isinstance(task, CodeTask):
        is_patch = solution.lstrip().startswith(("diff ", "--- ", "From ", "Index: "))
        return solution if is_patch else split_reasoning(solution).answer
    if (answer := split_reasoning(solution).answer) != solution and not _is_valid_python(solution):
        solution = answer
    # Valid code may contain a fence in a docstring, so only text that does not parse is unwrapped.
    if "```" in solution and not _is_valid_python(solution):
        block = select_solution_block(solution, task.tests.code)
        if task.tests.io and not (block and _is_valid_python(block) and is_program_block(block)):
            cpp_blocks = filter(is_cpp_program, find_code_blocks(solution, CPP_LANGUAGE_TAGS)[::-1])
            block = next(cpp_blocks, block)
        solution = block or solution
    if solution.lstrip("\r\n")[:1] in (" ", "\t") and not _is_valid_python(solution):
        # This is the body of the function whose signature ends the prompt, or its last block.
        prefixes = (task.instruction, f"{extract_code(task.instruction) or ''}\n")
        candidates = (*(prefix + solution for prefix in prefixes), solution.lstrip())
        return next(filter(_is_valid_python, candidates), solution)
    return solution


def _is_valid_python(code: str) -> bool:
    try:
        parse_python(code)
    except PYTHON_PARSE_ERRORS:
        return False
    return True
