"""Concurrency primitives that cancel their remaining asyncio tasks on failure."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


async def gather_or_cancel(awaitables: Iterable[Awaitable[T]]) -> list[T]:
    """Await all concurrently. The first exception cancels the others and is raised unwrapped."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        raise


async def run_concurrently(
    items: Iterable[T], function: Callable[[T], Awaitable[None]], workers: int
) -> None:
    """Call `function` on each item, at most `workers` at a time. `items` is consumed lazily."""
    remaining = iter(items)

    async def run_worker() -> None:
        for item in remaining:
            await function(item)

    await gather_or_cancel(run_worker() for _ in range(workers))


async def map_ordered(
    items: Iterable[T],
    function: Callable[[T], Awaitable[R]],
    on_result: Callable[[R], None],
    workers: int,
) -> None:
    """Like `run_concurrently`, and pass the results to `on_result` in the order of `items`."""
    pending_results: dict[int, R] = {}
    next_index = 0

    async def process_item(indexed_item: tuple[int, T]) -> None:
        nonlocal next_index
        index, item = indexed_item
        pending_results[index] = await function(item)
        while next_index in pending_results:
            on_result(pending_results.pop(next_index))
            next_index += 1

    await run_concurrently(enumerate(items), process_item, workers)
