"""`si2ca report`: write an HTML report of one or more runs."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Literal, Unpack

from pydantic import Field

from si2ca.commands.keyword_types import ReportKeywords
from si2ca.core.errors import BadInput
from si2ca.core.files.writing import write_atomically
from si2ca.core.runs.options import Options, Result

REPORT_FILE_NAME = "report.html"


class ReportOptions(Options):
    """The options of `si2ca report`."""

    runs: tuple[Path, ...] = Field((), description="Run directories.")
    out: Path | None = Field(
        None, description=f"Output file (default: {REPORT_FILE_NAME} in the first run directory)."
    )
    trajectories: int = Field(
        100, ge=0, le=1000, description="Maximum number of trajectories to include."
    )
    task: tuple[str, ...] = Field(
        (), description="Include this task's trajectories instead of a sample. May be repeated."
    )
    test_output: Literal["repository", "all", "none"] = Field(
        "repository",
        description="Which failing tests' messages and output to include. They can quote hidden "
        "tests. `all` adds those of function and program tests.",
    )


class ReportResult(Result):
    """The path of the report and its episode counts."""

    out: Path
    episodes: int
    trajectories: int
    """The number of episodes that the report shows turn by turn."""


def report(
    runs: str | Path | Sequence[str | Path] | None = None, **options: Unpack[ReportKeywords]
) -> ReportResult:
    """Write a self-contained HTML report of one or more runs.

    Args:
        runs: One or more run directories. The runs may still be in progress.
        **options: The fields of `ReportOptions`, and `config`, a TOML file of them.

    Returns:
        The path of the report, and how many episodes and trajectories it covers.

    Raises:
        BadInput: An option is invalid, a run cannot be read, or `out` is an existing file
            without an HTML suffix.
    """
    # Imported lazily: these load Jinja and the other commands, which `--help` does not need.
    from si2ca.commands.result_types import RESULT_TYPES
    from si2ca.reporting.page import ReportPage
    from si2ca.reporting.run_reader import open_runs

    report_options = ReportOptions.load(runs=runs, **options)
    if not report_options.runs:
        raise BadInput("runs is empty; pass at least one run directory")
    output_path = (report_options.out or report_options.runs[0] / REPORT_FILE_NAME).expanduser()
    if output_path.is_file() and output_path.suffix.lower() not in (".html", ".htm"):
        raise BadInput(f"--out {output_path} would overwrite a non-HTML file; use an .html path")
    with ExitStack() as stack:
        readers = open_runs(report_options.runs, RESULT_TYPES, stack)
        page = ReportPage(
            readers, report_options.trajectories, report_options.task, report_options.test_output
        )
        with write_atomically(output_path) as temporary_path:
            temporary_path.write_text(page.render_html(), "utf-8", errors="replace")
    return ReportResult(
        out=output_path, episodes=page.episode_count, trajectories=len(page.trajectories)
    )
