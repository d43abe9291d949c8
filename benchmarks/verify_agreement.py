"""Compares verdicts with those published for 1,500 solutions, and grades MBPP's 974 references.

Each solution whose verdicts differ also runs in a standalone interpreter, to show which is correct.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from si2ca import Sandbox, Tests
from si2ca.core.files.reading import read_rows


def run_standalone(row: dict) -> bool:
    program = f"{row['solution']}\n{row['test']}"
    return not subprocess.run([sys.executable, "-c", program], capture_output=True).returncode


def compare_published_verdicts(sandbox: Sandbox, data: Path, step: int) -> None:
    files = sorted((data / "solutions").glob("*.jsonl.gz"))
    rows = [row.fields | {"file": file.name} for file in files for row in read_rows(file)][::step]
    grades = sandbox.verify_many((row["solution"], row["test"]) for row in rows)
    mismatches = [(r, g) for r, g in zip(rows, grades, strict=True) if g.passed != r["is_solved"]]
    for row, grade in mismatches:
        error_lines = next((r.detail.split("\n")[1:2] for r in grade.results if r.detail), [])
        print(
            f"  {row['file']} {row['task_id']}: published {row['is_solved']}, "
            f"si2ca {grade.passed}, standalone python {run_standalone(row)}",
            *error_lines,
        )
    match_count = len(rows) - len(mismatches)
    agreement = match_count / len(rows)
    print(f"solutions: {match_count} of {len(rows)} as published, {agreement:.2%} (target 99%)")


def grade_references(sandbox: Sandbox, data: Path, step: int) -> None:
    rows = [row.fields for row in read_rows(data / "mbpp/mbpp.jsonl")][::step]
    grades = sandbox.verify_many(
        (row["code"], Tests(code=row["test_list"], setup=row["test_setup_code"])) for row in rows
    )
    for row, grade in zip(rows, grades, strict=True):
        if not grade.passed:
            print(f"  {row['task_id']}: {[r.detail for r in grade.results if r.detail]}")
    print(f"references: {sum(grade.passed for grade in grades)} of {len(rows)} pass (target all)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[2] / "shared/data")
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    with Sandbox() as sandbox:
        for run_benchmark in (grade_references, compare_published_verdicts):
            run_benchmark(sandbox, options.data, 10 if options.quick else 1)


if __name__ == "__main__":
    main()
