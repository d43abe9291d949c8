"""Grades the references of published code datasets, and compares HumanEval+ grades with EvalPlus.

The comparison uses CodeGen-16B's samples, and needs `--evalplus-python`, an interpreter that has
the `evalplus` package.
"""

import argparse
import json
import re
import subprocess
from collections import Counter
from pathlib import Path

from si2ca import Sandbox
from si2ca._plugins.tasks.mbpp import Mbpp
from si2ca.core.files.reading import read_rows

EVALPLUS_SCRIPT = """
import copy, json, sys
from evalplus.eval import untrusted_check
for row, code in json.load(sys.stdin):
    inputs, namespace = row["base_input"] + row["plus_input"], {}
    exec(row["prompt"] + row["canonical_solution"], namespace)
    expected = [namespace[row["entry_point"]](*copy.deepcopy(arguments)) for arguments in inputs]
    times = [0] * len(inputs)
    status, _ = untrusted_check(
        "humaneval", code, inputs, row["entry_point"], expected, row["atol"], times, True
    )
    print(status)
"""


def grade_references(sandbox: Sandbox, data: Path) -> None:
    for path in sorted((data / "code_benchmarks").glob("*.jsonl")):
        tasks = [task for task in Mbpp(rows=str(path)).tasks() if task.reference]
        grades = sandbox.verify_many((task.reference, task.tests) for task in tasks)
        runners = dict(Counter(grade.runner for grade in grades))
        print(f"{path.name}: {sum(map(bool, grades))} of {len(tasks)} references pass {runners}")


def compare_with_evalplus(sandbox: Sandbox, data: Path, python: str, sample_count: int) -> None:
    path = data / "code_benchmarks/humaneval_plus_release.jsonl"
    samples_path = data / "samples/humaneval_codegen16b_solutions.jsonl.gz"
    # The samples' prompts omit the examples, so they are matched by function name.
    samples = {
        re.findall(r"def (\w+)", row.fields["prompt"])[-1]: row.fields["samples"]
        for row in read_rows(samples_path)
    }
    jobs = [
        (row.fields, task, task.instruction + re.split(r"\n(?:class|def|#|if|print)", sample)[0])
        for row, task in zip(read_rows(path), Mbpp(rows=str(path)).tasks(), strict=True)
        for sample in samples[row.fields["entry_point"]][:sample_count]
    ]
    grades = sandbox.verify_many((code, task.tests) for _, task, code in jobs)
    request = json.dumps([(row, code) for row, _, code in jobs])
    output = subprocess.check_output([python, "-c", EVALPLUS_SCRIPT], input=request, text=True)
    pairs = Counter(zip(map(bool, grades), (s == "pass" for s in output.split()), strict=True))
    print(
        f"HumanEval+: {pairs[True, True] + pairs[False, False]} of {len(jobs)} verdicts equal "
        f"EvalPlus's; {pairs[True, True]} pass in both"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[2] / "shared/data")
    parser.add_argument("--evalplus-python")
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    with Sandbox(cpu_seconds=1, patience_seconds=1) as sandbox:
        if options.evalplus_python:
            sample_count = 3 if options.quick else 20
            compare_with_evalplus(sandbox, options.data, options.evalplus_python, sample_count)
    with Sandbox() as sandbox:
        grade_references(sandbox, options.data)


if __name__ == "__main__":
    main()
