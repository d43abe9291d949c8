"""A run of the paper's size with a scripted model: its memory, time and disk, and its readers."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from si2ca.cli.output import print_line, print_table
from si2ca.core.store import FILE_NAME

PLUGIN = Path(__file__).with_name("scale_plugin.py")


class Measurement(NamedTuple):
    result: dict
    started: float
    seconds: float
    cpu_seconds: float
    megabytes: float
    messages: str


def measure_command(*arguments: object) -> Measurement:
    command_line = [sys.executable, "-m", "si2ca", *map(str, arguments), "--json"]
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        started = time.time()
        process = subprocess.Popen(command_line, stdout=out, stderr=err)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.time() - started
        out.seek(0)
        err.seek(0)
        if status:
            raise SystemExit(err.read())
        cpu = usage.ru_utime + usage.ru_stime
        return Measurement(
            json.load(out), started, seconds, cpu, usage.ru_maxrss / 1024, err.read()
        )


def measure_curation(out: Path, episodes: int, turns: int) -> Measurement:
    plugin_arguments = [
        f"simulated-agent:turns={turns}",
        "--model=scripted-agent",
        f"--plugin={PLUGIN}",
    ]
    return measure_command(
        "curate", *plugin_arguments, "--strategy=standard", f"--limit={episodes}", f"--out={out}"
    )


def write_runs(directory: Path, episodes: int) -> None:
    """Write runs of three sizes, and rename the largest to `complete` once it has finished."""
    shutil.rmtree(directory, ignore_errors=True)
    rows = []
    for count, turns in [(episodes // 20, 60), (episodes // 40, 120), (episodes, 60)]:
        out = directory / f"{count}x{turns}"
        run = measure_curation(out, count, turns)
        turn_count = run.result["episodes"] * run.result["mean_turns"]
        disk = sum(file.stat().st_size for file in out.iterdir())
        per_turn = [f"{run.cpu_seconds / turn_count * 1e6:.0f}", f"{disk / turn_count:.0f}"]
        rows.append([count, f"{turn_count:,.0f}", *per_turn, f"{run.megabytes:.0f}"])
    columns = ["episodes", "turns", "CPU µs a turn", "bytes a turn", "peak MB"]
    print_table([f">{column}" for column in columns], rows)
    print_line("Targets: under 1,024 MB, and the same cost a turn at every size.")
    out.rename(directory / "complete")


def evict_from_page_cache(path: Path) -> None:
    """Remove a file from the page cache, as a restart of the machine would."""
    with path.open("rb") as file:
        os.fsync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def time_readers(out: Path, episodes: int) -> None:
    directory = out.parent
    evict_from_page_cache(out / FILE_NAME)
    resumed = measure_curation(out, episodes + 1, 60)
    first_request_time = float(re.search(r"first request at (\S+)", resumed.messages)[1])
    print_line(f"Resume to first request: {first_request_time - resumed.started:.1f} s")
    for name, file, *extra_arguments in [
        ("export", "sft.jsonl", "--format=sft"),
        ("report", "page.html"),
    ]:
        step = measure_command(name, out, *extra_arguments, f"--out={directory / file}")
        size = (directory / file).stat().st_size / 1e6
        print_line(
            f"{name}: {step.seconds:.1f} s, peak {step.megabytes:.0f} MB, writes {size:,.0f} MB"
        )
    page_load_command = [sys.executable, PLUGIN.with_name("page_load.py"), directory / "page.html"]
    subprocess.run(page_load_command, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a twentieth of the size")
    exclusive_options = parser.add_mutually_exclusive_group()
    exclusive_options.add_argument("--write-only", action="store_true", help="keep the run (5 GB)")
    exclusive_options.add_argument(
        "--read-only", action="store_true", help="time what --write-only has written"
    )
    arguments = parser.parse_args()
    episodes = 1617 if arguments.quick else 32_340
    directory = Path("runs", f"scale-{episodes}")
    if not arguments.read_only:
        write_runs(directory, episodes)
    elif not (directory / "complete").exists():
        parser.error(f"--write-only has left no complete run in {directory}")
    if not arguments.write_only:
        try:
            time_readers(directory / "complete", episodes)
        finally:
            shutil.rmtree(directory)


if __name__ == "__main__":
    main()
