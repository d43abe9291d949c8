import json
import pickle
import re
import shutil
from collections import Counter
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from si2ca._plugins.tasks.swe import Swe
from si2ca.core.errors import BadInput
from si2ca.core.tasks.repository.patches import reverse_patch
from support.mock_hub import hub  # noqa: F401
from support.small_repository import BUG_PATCH, TASK_ROW, make_task, write_task_file


def load_first_task(path):
    return next(Swe(path=str(path)).tasks())


@pytest.mark.parametrize(
    ("file", "source", "image", "workdir"),
    [
        (
            "marshmallow_2.jsonl",
            "SWE-bench",
            "swebench/sweb.eval.x86_64.marshmallow-code_1776_marshmallow-1359:latest",
            "/testbed",
        ),
        (
            "swegym_5.jsonl",
            "SWE-Gym",
            "xingyaoww/sweb.eval.x86_64.getmoto_s_moto-7365:latest",
            "/testbed",
        ),
        (
            "swesmith_pandas_pr_53652.json",
            "SWE-smith",
            "swebench/swesmith.x86_64.pandas-dev_1776_pandas.95280573",
            "/testbed",
        ),
        (
            "swerebench_v2_sample.json",
            "SWE-rebench-V2",
            "docker.io/swerebenchv2/unidata-netcdf-c:1925-ad6bff3",
            "/netcdf-c",
        ),
    ],
)
def test_rows_of_the_public_datasets_load(shared_data, file, source, image, workdir):
    task = load_first_task(shared_data / "swe" / file)
    assert (task.source, task.repository.image, task.repository.workdir) == (source, image, workdir)
    assert task.fail_to_pass and task.reference
    assert bool(task.repository.bug_patch) == (source == "SWE-smith")
    assert task.flag == ("unsupported test runner" if "netcdf" in task.id else None)


@pytest.mark.parametrize("metadata", [{"bug_patch": BUG_PATCH}, {}])
def test_swe_smith_row_of_the_trajectory_dataset_loads_from_parquet(tmp_path, metadata):
    row = {
        "instance_id": "a__b.1234.func__x",
        "source_dataset": "SWE-smith",
        "problem_statement": "Wrong.",
        "base_commit": None,
        "gold_patch": reverse_patch(BUG_PATCH),
        "test_patch": None,
        "test_cmd": "pytest -v",
        "fail_to_pass": '["t.py::a"]',
        "pass_to_pass": "[]",
        "image": "an/image",
        "workdir": "/code",
        "extra_metadata": json.dumps(metadata),
    }
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "tasks.parquet")
    task = load_first_task(tmp_path / "tasks.parquet")
    assert (task.repository.bug_patch, task.reference) == (BUG_PATCH, reverse_patch(BUG_PATCH))
    assert (task.repository.workdir, task.suite.command) == ("/code", "pytest -v")


def test_django_rows_run_the_modules_of_their_test_patch(tmp_path):
    test_patch = BUG_PATCH.replace("src/shop/price.py", "tests/forms/test_a.py")
    task = make_task(tmp_path, repo="django/django", test_patch=test_patch, FAIL_TO_PASS=["a (b)"])
    assert task.suite.command.endswith("--parallel 1 forms.test_a") and task.flag is None


def test_every_verified_row_has_a_command_or_a_flag(shared_data):
    tasks = {
        task.id.partition("__")[2]: task
        for task in Swe(path=str(shared_data / "swe/swebench_verified.parquet")).tasks()
    }
    assert Counter(task.flag for task in tasks.values()) == {
        None: 491,
        "needs a network": 8,
        "the reference adds a dependency": 1,
    }
    for task in tasks.values():
        assert re.search(r"python (-m pytest|tests/runtests.py|bin/test)", task.suite.command)
        assert task.flag or not re.search(r"^git |pip install", task.suite.command, re.MULTILINE)
    assert "export SETUPTOOLS_USE_DISTUTILS=stdlib\n" in tasks["astropy-8872"].suite.command
    assert "[100%]" not in tasks["pytest-7521"].pass_to_pass


def test_rust_row_is_flagged_and_swe_gym_row_needs_no_subset(shared_data):
    rust_task = load_first_task(shared_data / "swe/swebench_multilingual_rust_row.jsonl")
    assert rust_task.flag == "unsupported test runner"
    gym_task = load_first_task(shared_data / "swe/swegym_hub_schema_row.jsonl")
    assert gym_task.repository.image == "xingyaoww/sweb.eval.x86_64.getmoto_s_moto-6920:latest"


@pytest.mark.parametrize(
    ("project", "test", "expected_command", "expected_test"),
    [
        ("mido__mido", "../dev/tests/t.py::a", "-c /dev/null --rootdir=.", "tests/t.py::a"),
        ("pydantic__pydantic", "t.py::a", "uv run --no-sync pytest", "t.py::a"),
        ("python__mypy", "t.py::S::a.test::testB", "-n0 -k testB", "t.py::S::a.test::testB"),
        ("tornadoweb__tornado", "test_a (t.T)", "tornado.test --verbose", "test_a (t.T)"),
    ],
)
def test_swe_smith_projects_get_their_own_commands(
    tmp_path, project, test, expected_command, expected_test
):
    columns = {"instance_id": f"{project}.1234.x", "repo": f"swesmith/{project}.1234"}
    task = make_task(tmp_path, FAIL_TO_PASS=[test], PASS_TO_PASS=[], **columns)
    assert task.suite.command.endswith(expected_command)
    assert (task.fail_to_pass, task.flag) == ((expected_test,), None)


def test_files_lists_the_task_file_and_the_repository(tmp_path):
    file = write_task_file(tmp_path)
    assert list(Swe(path=str(file)).files()) == [file, tmp_path / "shop"]


@pytest.mark.parametrize(
    ("columns", "flag"),
    [
        ({"problem_statement": " "}, "no problem statement"),
        ({"FAIL_TO_PASS": "[]"}, "no test fails at the start"),
        ({"repo_path": None, "image_name": None}, "no image"),
        ({"FAIL_TO_PASS": ["TestGo"]}, "unsupported test runner"),
    ],
)
def test_row_that_cannot_be_graded_reliably_is_flagged(tmp_path, columns, flag):
    assert make_task(tmp_path, **columns).flag == flag


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"repo_path": "elsewhere"}, "is not a directory"),
        ({"repo_path": None}, "either image or repo_path is required"),
        ({"FAIL_TO_PASS": "[oops"}, "fail_to_pass"),
        ({"env": {"A; rm": "x"}}, "env"),
    ],
)
def test_invalid_row_error_has_line_number_and_reason(tmp_path, columns, message):
    file = write_task_file(tmp_path)
    file.write_text(f"{json.dumps(TASK_ROW)}\n{json.dumps(TASK_ROW | columns)}\n")
    with pytest.raises(BadInput, match=f"tasks.jsonl:2: .*{message}"):
        list(Swe(path=str(file)).tasks())


def test_row_with_image_and_directory_runs_without_docker(tmp_path, run_in_subprocess):
    task = make_task(tmp_path, image="an/image")
    assert run_in_subprocess(
        lambda executor: task.grade_submission(task.reference, executor)
    ).passed


def test_row_with_only_an_image_requires_docker(tmp_path, run_in_subprocess):
    task = make_task(tmp_path, image="an/image", repo_path=None)
    with pytest.raises(BadInput, match="docker"):
        run_in_subprocess(lambda executor: task.grade_submission("", executor))


def test_task_hash_depends_on_file_content_and_not_on_timestamps(tmp_path):
    before = make_task(tmp_path)
    (tmp_path / "shop/setup.cfg").touch()
    assert make_task(tmp_path).digest == before.digest
    (tmp_path / "shop/setup.cfg").write_text("")
    assert make_task(tmp_path).digest != before.digest


def test_portable_task_is_graded_without_its_directory(tmp_path, run_in_subprocess):
    task = make_task(tmp_path)
    unpickled = pickle.loads(pickle.dumps(task.to_portable()))
    shutil.rmtree(tmp_path / "shop")
    assert unpickled.digest == task.digest
    assert run_in_subprocess(
        lambda executor: unpickled.grade_submission(task.reference, executor)
    ).passed


def test_hub_rows_load_but_may_not_reference_a_local_directory(hub):  # noqa: F811
    rows = f"{json.dumps(TASK_ROW | {'repo_path': None, 'image': 'i'})}\n{json.dumps(TASK_ROW)}\n"
    hub.files["SWE-bench/SWE-bench_Lite"] = {"README.md": b"", "data/test-0.jsonl": rows.encode()}
    tasks = Swe(path="lite").tasks()
    assert next(tasks).id == "shop-1"
    with pytest.raises(BadInput, match="from the hub"):
        next(tasks)


def test_files_lists_an_installed_copy_of_the_package(tmp_path):
    file = write_task_file(tmp_path, {"src/pyarrow/__init__.py": ""})
    assert Path(pyarrow.__file__).parent in Swe(path=str(file)).files()
