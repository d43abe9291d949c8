"""`si2ca export`: write runs as training data."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal, Unpack

from pydantic import Field

from si2ca.commands.keyword_types import ExportKeywords
from si2ca.core.errors import BadInput
from si2ca.core.events import emit_event
from si2ca.core.files.output_paths import check_output_paths
from si2ca.core.files.writing import write_json_lines
from si2ca.core.formats import atif
from si2ca.core.formats.export_filter import ExportFilter, KeepMode
from si2ca.core.formats.preference_filter import PreferenceFilter
from si2ca.core.formats.schema_ordering import order_for_schema_inference
from si2ca.core.formats.training_rows import build_episode_row, build_preference_rows
from si2ca.core.interfaces.episode import Arm, Episode
from si2ca.core.interfaces.plugin import get_spec_name, parse_spec
from si2ca.core.runs.options import Options, Result
from si2ca.core.store import FILE_NAME, Store

_ROW_BUILDERS: dict[str, Callable[[Episode], dict[str, Any]]] = {
    "sft": build_episode_row,
    "atif": atif.build_atif_trajectory,
}


class AllEpisodesExcludedError(BadInput):
    """The runs have episodes, but none passes the filters."""


class ExportOptions(Options):
    """The options of `si2ca export`."""

    runs: tuple[Path, ...] = Field((), description="Run directories.")
    format: Literal["sft", "preference", "si2ca", "atif"] = Field(
        "sft", description="The output format."
    )
    out: Path = Field(
        description="A .jsonl or .jsonl.gz file. The si2ca and atif formats also take a directory."
    )
    keep: KeepMode | None = Field(
        None,
        description="Which episodes to export (default: clean; solved for a run with retries; "
        "all for preference and atif).",
    )
    one_per_task: bool = Field(
        True,
        description="In the sft format, export only the shortest success of each task and arm. "
        "No effect with --keep all.",
    )
    align: bool = Field(True, description="Export only the tasks for which every arm has a row.")
    include_flagged: bool = Field(
        False, description="Also export the tasks that were flagged or deleted after the run."
    )
    include_noisy_pairs: bool = Field(
        False,
        description="In the preference format, also export the pairs whose margin may be noise. "
        "A pair that execution contradicts is never exported.",
    )
    strategy: str | None = Field(None, description="Export only the arms with this strategy.")
    judge: str | None = Field(None, description="Export only the arms with this judge.")
    model: str | None = Field(None, description="Export only the arms with this model.")

    def matches_arm(self, arm: Arm) -> bool:
        """Return whether `arm` passes the `strategy`, `judge` and `model` filters."""
        pairs = ((self.strategy, arm.strategy), (self.judge, arm.judge), (self.model, arm.model))
        return all(pattern is None or _matches_spec(pattern, spec) for pattern, spec in pairs)


class ExportResult(Result):
    """The counts of the exported rows and episodes."""

    format: str
    out: Path
    rows: int
    episodes: int
    dropped: dict[str, int]
    """Number of excluded episodes, keyed by reason."""
    dropped_pairs: dict[str, int] = {}
    """Number of excluded preference pairs, keyed by reason."""


def export(
    runs: str | Path | Sequence[str | Path] | None = None, **options: Unpack[ExportKeywords]
) -> ExportResult:
    """Write the episodes of `runs` as training data, without loading them all into memory.

    Args:
        runs: Run directories. Required unless `config` sets them.
        **options: The fields of `ExportOptions`, and `config`, a TOML file of them.

    Returns:
        The output path and the counts of exported and excluded episodes.

    Raises:
        BadInput: An option is invalid, a run cannot be read, or no episode passes the filters.
    """
    return _export_runs(ExportOptions.load(runs=runs, **options))


def _export_runs(options: ExportOptions) -> ExportResult:
    if not options.runs:
        raise BadInput("RUNS is required: pass a run directory to export")
    if options.out.suffix.lower() == ".parquet" and options.format != "si2ca":
        raise BadInput(
            f"{options.out}: {options.format} is written as JSON Lines; set --out to a .jsonl file"
        )
    if not options.out.is_dir():
        check_output_paths([options.out], [directory / FILE_NAME for directory in options.runs])
    keep_mode = options.keep or ("all" if options.format in ("preference", "atif") else None)
    one_per_task = options.one_per_task and options.format == "sft" and keep_mode != "all"
    with ExitStack() as stack:
        stores = [stack.enter_context(Store(directory)) for directory in options.runs]
        for store in filter(Store.has_unversioned_grades, stores):
            emit_event(
                "outdated_grades",
                message=f"{store.directory}: an earlier version graded this run, and some grades "
                "may be wrong; repeat its command to regrade it without a model request",
            )
        export_filter = ExportFilter(
            stores,
            keep_mode,
            options.align,
            options.matches_arm,
            options.include_flagged,
            one_per_task,
            # Preference rows end before an episode's first faulty turn.
            include_faulty_turns=options.keep == "all" or options.format == "preference",
        )
        dropped = export_filter.dropped
        if not export_filter.included:
            reasons = ", ".join(f"{reason} {count}" for reason, count in dropped.items())
            raise AllEpisodesExcludedError(
                f"every episode was excluded ({reasons}); "
                "see --keep, --no-align and --include-flagged"
            )
        if options.format == "preference":
            row_count, dropped_pairs = _write_preference_rows(export_filter, options)
        else:
            row_count, dropped_pairs = _write_rows(export_filter, options), {}
    return ExportResult(
        format=options.format,
        out=options.out,
        rows=row_count,
        episodes=len(export_filter.included),
        dropped=export_filter.dropped,
        dropped_pairs=dropped_pairs,
    )


def _matches_spec(pattern: str, spec: str) -> bool:
    """Compare two specs. A `pattern` without options matches every spec of that plugin."""
    return parse_spec(pattern) == parse_spec(spec) or pattern.lower() == get_spec_name(spec)


def _write_preference_rows(
    export_filter: ExportFilter, options: ExportOptions
) -> tuple[int, dict[str, int]]:
    """Return the number of rows written, and the number of excluded pairs by reason."""
    pair_filter = PreferenceFilter(
        (store.episode(outcome) for store, outcome in export_filter.included),
        options.include_noisy_pairs,
    )
    rows = (
        row for _, episode in export_filter for row in build_preference_rows(episode, pair_filter)
    )
    row_count = write_json_lines(options.out.expanduser(), order_for_schema_inference(rows))
    return row_count, pair_filter.dropped


def _write_rows(export_filter: ExportFilter, options: ExportOptions) -> int:
    output_path = options.out.expanduser()
    episodes = (episode for _, episode in export_filter)
    if options.format == "si2ca":
        from si2ca.core.formats.si2ca_dataset import write_dataset

        return write_dataset(export_filter, output_path)
    if options.format == "sft":
        episodes = (segment for episode in episodes for segment in episode.split_segments())
    rows = map(_ROW_BUILDERS[options.format], episodes)
    if options.format != "atif" or (output_path.suffix and not output_path.is_dir()):
        return write_json_lines(output_path, order_for_schema_inference(rows))
    atif.write_atif_directory(output_path, rows)
    return len(export_filter.included)
