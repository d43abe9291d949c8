"""`si2ca search`: run the strategy search, then write its HTML report."""

from pathlib import Path
from typing import Unpack

from si2ca._search.options import SearchOptions
from si2ca._search.results import SearchResult
from si2ca._search.runner import run_search
from si2ca.commands.keyword_types import SearchKeywords
from si2ca.commands.report import report


class SearchResultWithReport(SearchResult):
    """A search result with the path of its HTML report."""

    report: Path


def search(tasks: str | None = None, **options: Unpack[SearchKeywords]) -> SearchResultWithReport:
    """Find the turns at which sampling several candidates raises the resolve rate.

    Selects a strategy and a judge on 60% of the tasks and confirms them on the rest, where it
    also measures plain retries. Writes `best.toml` and an HTML report to the run directory. The
    same call resumes a stopped search.

    Args:
        tasks: The spec of a task source, such as `"starter"`.
        **options: The fields of `SearchOptions`, and `config`, a TOML file of them.

    Returns:
        The selected strategy, its gain over standard sampling, and the cost of the search. If the
        search stopped early, `complete` is false and `stopped` gives the reason.

    Raises:
        BadInput: An option or spec is invalid, a requested judge is incompatible with its model,
            or there are fewer than 2 distinct problems.
    """
    result = run_search(SearchOptions.load(tasks=tasks, **options))
    return SearchResultWithReport(**dict(result), report=report(result.out).out)
