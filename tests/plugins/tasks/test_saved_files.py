"""Task, solution and config files written by other programs or edited manually."""

import json
import math
from pathlib import Path

import pytest

import si2ca
from si2ca import BadInput
from si2ca._plugins.tasks.mbpp import Mbpp
from si2ca._plugins.tasks.swe import Swe
from si2ca.core.runs.options import TaskOptions
from support.json_lines import write_rows

pytestmark = pytest.mark.usefixtures("working_directory")

FUNCTION_ROW = {"task_id": 17, "instruction": "Write f.", "tests": "assert f() == 1"}
CORRECT_SOLUTION = "def f(): return 1"
REPOSITORY_ROW = {
    "instance_id": "a",
    "problem_statement": "Bad.",
    "image": "i",
    "fail_to_pass": ["t::t"],
}


def test_nan_values_and_float_ids_from_a_data_frame_are_normalized():
    write_rows(
        "tasks.jsonl", [FUNCTION_ROW | {"task_id": 17.0, "flag": math.nan, "code": math.nan}]
    )
    write_rows("references.jsonl", [{"task_id": 17.0, "code": CORRECT_SOLUTION}])
    (task,) = Mbpp(rows="tasks.jsonl", references="references.jsonl").tasks()
    assert (task.id, task.flag, task.reference) == ("17", None, CORRECT_SOLUTION)


def test_predictions_can_be_keyed_by_task_id():
    write_rows("tasks.jsonl", [FUNCTION_ROW])
    Path("preds.json").write_text(
        json.dumps({"17": {"instance_id": "17", "model_patch": CORRECT_SOLUTION}})
    )
    assert si2ca.verify("mbpp:tasks.jsonl", "preds.json").passed == 1


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "rows.jsonl: contains no task"),
        (
            [REPOSITORY_ROW, REPOSITORY_ROW],
            "rows.jsonl:2: the id 'a' is already used at rows.jsonl:1",
        ),
        (
            [REPOSITORY_ROW | {"fail_to_pass": "[" * 5000}],
            "rows.jsonl:1: fail_to_pass: recursion limit",
        ),
        (
            [REPOSITORY_ROW | {"repo_path": "~nobody-here/a"}],
            "rows.jsonl:1: repo_path: .* not a directory",
        ),
    ],
)
def test_invalid_repository_task_file_is_reported_with_its_location(rows, message):
    with pytest.raises(BadInput, match=message):
        list(Swe(path=write_rows("rows.jsonl", rows)).tasks())


def test_local_directory_is_not_treated_as_a_hub_dataset():
    Path("data/swe").mkdir(parents=True)
    with pytest.raises(BadInput, match="data/swe: Is a directory"):
        list(Swe(path="data/swe").tasks())


@pytest.mark.parametrize(
    ("text", "message"),
    [("include-flagged = true\ninclude_flagged = false", "twice"), ("#" * (17 << 20), "16 MiB")],
    ids=["twice", "huge"],
)
def test_invalid_config_is_reported_with_its_path(text, message):
    Path("a.toml").write_text(text)
    with pytest.raises(BadInput, match=f"a.toml: .*{message}"):
        TaskOptions.load("a.toml", tasks="starter")
