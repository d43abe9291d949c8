"""The `replay` model: replies with recorded solutions."""

from collections import defaultdict
from functools import cached_property
from pathlib import Path

from pydantic import Field

from si2ca.core.errors import InfrastructureError
from si2ca.core.files.reading import read_nonempty_rows
from si2ca.core.interfaces.model import Message, Model, Reply, Request
from si2ca.core.interfaces.usage import Usage
from si2ca.core.tasks.deduplication import get_problem_id
from si2ca.core.tasks.solutions import SolutionRow
from si2ca.core.text.code_blocks import extract_code, format_code_block
from si2ca.core.values import compute_hash


class ReplayModel(Model):
    """Replays a file of `task_id` and `solution` rows. A task's nth row is its nth reply."""

    main_option = "path"

    path: Path = Field(description="File of recorded solutions.")

    @cached_property
    def _solutions(self) -> dict[str, list[str]]:
        solutions = defaultdict(list)
        for row in read_nonempty_rows(self.path, record_kind="solution"):
            solution_row = row.parse_as(SolutionRow)
            solutions[solution_row.task_id].append(solution_row.solution or "")
        return dict(solutions)

    @cached_property
    def _ids_by_problem(self) -> dict[str, list[str]]:
        task_ids = defaultdict(list)
        for task_id in self._solutions:
            task_ids[get_problem_id(task_id)].append(task_id)
        return dict(task_ids)

    def get_revision(self) -> str:
        return compute_hash(*self._solutions.items())

    async def generate(self, request: Request, draws: range) -> list[Reply]:
        task_id = request.task_id
        task_ids = (
            [task_id]
            if task_id in self._solutions
            else self._ids_by_problem.get(get_problem_id(task_id), [])
        )
        if len(task_ids) != 1:
            raise InfrastructureError(f"{self.path} has no solution for task {task_id}")
        solutions = self._solutions[task_ids[0]]
        turn = sum(message.role == "assistant" for message in request.messages)
        solution = solutions[min(turn, len(solutions) - 1)]
        content = (
            solution
            if extract_code(solution) or not solution.strip()
            else format_code_block(solution)
        )
        return [Reply(message=Message(role="assistant", content=content))] * len(draws)

    def compute_price(self, usage: Usage) -> float:
        return 0
