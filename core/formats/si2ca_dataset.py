"""Writes episodes as a dataset with the layout of SI2CA-Training-Trajectories."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from si2ca.core.errors import BadInput
from si2ca.core.files.writing import write_atomically
from si2ca.core.formats.export_filter import ExportFilter
from si2ca.core.formats.si2ca_tasks import TASK_FIELDS, build_task_row
from si2ca.core.formats.si2ca_trajectories import (
    CONFIG_NAMES,
    build_trajectory_row,
    get_config_name,
)
from si2ca.core.interfaces.episode import Arm
from si2ca.core.metrics.summary import Summary
from si2ca.core.text.templates import render_prompt

_ROWS_PER_GROUP = 64
_STRING, _INT64 = pyarrow.string(), pyarrow.int64()
_MESSAGE_FIELDS = ("role", "content", "reasoning_content", "tool_calls", "tool_call_id", "name")
_TASK_SCHEMA = pyarrow.schema(dict.fromkeys(TASK_FIELDS, _STRING))
_TRAJECTORY_SCHEMA = pyarrow.schema(
    dict.fromkeys(("instance_id", "curation_strategy", "generator", "source_dataset"), _STRING)
    | dict.fromkeys(("source_raw", "repo", "image"), _STRING)
    | {
        "messages": pyarrow.list_(pyarrow.struct(dict.fromkeys(_MESSAGE_FIELDS, _STRING))),
        "tools": _STRING,
    }
    | {"resolved": pyarrow.bool_(), "reward": pyarrow.float64()}
    | dict.fromkeys(("agent_exit_code", "n_assistant_turns", "n_messages"), _INT64)
    | {"model_patch": _STRING, "patch_applied": pyarrow.bool_(), "diff_len": _INT64}
    | {"elapsed_sec": pyarrow.float64(), "gen_node": _STRING, "self_judgement_log": _STRING}
    | dict.fromkeys(("n_steps_logged", "n_branched_steps", "n_judged_steps"), _INT64)
    | {"n_harness_error_msgs": _INT64}
)


def write_dataset(export_filter: ExportFilter, output_path: Path) -> int:
    """Write one dataset config per strategy, a `tasks` config and a dataset card.

    Args:
        export_filter: The episodes to write.
        output_path: The output directory, or a `.parquet` file for the trajectories only.

    Returns:
        The number of trajectory rows written.

    Raises:
        BadInput: Two arms map to the same config, or `output_path` has an unrelated README.md.
    """
    is_single_file = output_path.suffix.lower() == ".parquet"
    configs = _list_configs(export_filter.included_arms)
    with ExitStack() as stack:
        if is_single_file:
            tables = dict.fromkeys(
                configs, stack.enter_context(_open_table(output_path, _TRAJECTORY_SCHEMA))
            )
        else:
            _write_card(
                export_filter,
                configs,
                stack.enter_context(write_atomically(_get_card_path(output_path))),
            )
            schemas = dict.fromkeys(configs, _TRAJECTORY_SCHEMA) | {"tasks": _TASK_SCHEMA}
            tables = {
                config: stack.enter_context(
                    _open_table(output_path / config / "train.parquet", schema)
                )
                for config, schema in schemas.items()
            }
        written_task_ids: set[str] = set()
        for store, episode in export_filter:
            task = build_task_row(store.get_task(episode.outcome.task_id))
            tables[get_config_name(episode.outcome.arm)].add_row(
                build_trajectory_row(episode, task)
            )
            if not is_single_file and task["instance_id"] not in written_task_ids:
                written_task_ids.add(task["instance_id"])
                tables["tasks"].add_row(task)
    if not is_single_file:
        _remove_other_configs(output_path, configs)
    return len(export_filter.included)


def _remove_other_configs(directory: Path, written_configs: Collection[str]) -> None:
    """Delete the trajectory tables of an earlier export, which `import` would also read."""
    for config in CONFIG_NAMES:
        if config not in written_configs:
            (directory / config / "train.parquet").unlink(missing_ok=True)


def _list_configs(arms: Collection[Arm]) -> list[str]:
    """Return the sorted config names of `arms`, or raise `BadInput` if two are equal."""
    arms_by_config: dict[str, Arm] = {}
    for arm in arms:
        if (other := arms_by_config.setdefault(get_config_name(arm), arm)) != arm:
            arm_names = " and ".join(
                sorted(f"'{a.model} {a.strategy} {a.judge}'" for a in (arm, other))
            )
            raise BadInput(
                f"{arm_names} map to the same dataset config {get_config_name(arm)}; "
                "select one with --strategy, --judge or --model"
            )
    return sorted(arms_by_config)


def _get_card_path(output_path: Path) -> Path:
    """Return the dataset card's path, unless writing it would overwrite an unrelated README."""
    card_path = output_path / "README.md"
    if card_path.is_file() and b"curation_strategy" not in card_path.read_bytes():
        raise BadInput(
            f"{card_path}: exists and is not an exported dataset card; choose another --out"
        )
    return card_path


def _write_card(export_filter: ExportFilter, configs: Collection[str], path: Path) -> None:
    outcomes = [outcome for _, outcome in export_filter.included]
    arms = sorted({o.arm for o in outcomes}, key=lambda arm: (get_config_name(arm), arm.model))
    rows = [
        (get_config_name(arm), arm, Summary.from_outcomes(o for o in outcomes if o.arm == arm))
        for arm in arms
    ]
    text = render_prompt(
        __package__, "card", configs=configs, rows=rows, dropped=export_filter.dropped
    )
    path.write_text(text, encoding="utf-8")


class _BufferedTableWriter:
    """Buffers rows, and writes them as Parquet row groups."""

    def __init__(self, writer: Any) -> None:
        self._writer = writer
        self._rows: list[Mapping[str, Any]] = []

    def add_row(self, row: Mapping[str, Any]) -> None:
        self._rows.append(row)
        if len(self._rows) == _ROWS_PER_GROUP:
            self.flush()

    def flush(self) -> None:
        if self._rows:
            self._writer.write_table(pyarrow.Table.from_pylist(self._rows, self._writer.schema))
            self._rows.clear()


@contextmanager
def _open_table(path: Path, schema: Any) -> Iterator[_BufferedTableWriter]:
    with (
        write_atomically(path) as temporary_path,
        pyarrow.parquet.ParquetWriter(temporary_path, schema, compression="zstd") as writer,
    ):
        table = _BufferedTableWriter(writer)
        yield table
        table.flush()
