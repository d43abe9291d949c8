"""A judge and a task source in one file, for `--plugin judge_and_source.py`."""

from collections.abc import Iterator

from si2ca import Case, CodeTask, Judge, Score, TaskSource, Tests, hookimpl


class Shortest(Judge):
    """Prefer the shortest action."""

    async def score(self, case: Case) -> list[Score]:
        return [Score(value=-len(action.text)) for _, action in case.candidates]


class Sums(TaskSource):
    """Functions that add a constant."""

    main_option = "count"
    count: int = 10

    def tasks(self) -> Iterator[CodeTask]:
        for n in range(self.count):
            example = f"assert add(1) == {1 + n}"
            yield CodeTask(
                id=f"add-{n}",
                instruction=f"Write a function add(x) that adds {n} to x.\n{example}",
                examples=Tests.of(example),
                tests=Tests.of([f"assert add(5) == {5 + n}", f"assert add(-{n}) == 0"]),
                reference=f"def add(x):\n    return x + {n}",
            )


@hookimpl
def si2ca_judges() -> dict[str, type[Judge]]:
    return {"shortest": Shortest}


@hookimpl
def si2ca_task_sources() -> dict[str, type[TaskSource]]:
    return {"sums": Sums}
