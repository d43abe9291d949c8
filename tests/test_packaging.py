import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE_BY_DIRECTORY = {
    "core": "si2ca/core",
    "plugins": "si2ca/_plugins",
    "search": "si2ca/_search",
    "src/si2ca": "si2ca",
}


def build_wheel(project, directory):
    project_copy = directory / "project"

    def list_ignored_names(parent, names):
        # Only the top-level runs/ holds output; core/runs/ is a package.
        top_level_patterns = ["runs", "build"] if Path(parent) == project else []
        patterns = [".*", "*.egg-info", "__pycache__", *top_level_patterns]
        return shutil.ignore_patterns(*patterns)(parent, names)

    shutil.copytree(project, project_copy, symlinks=True, ignore=list_ignored_names)
    build_script = "import setuptools.build_meta as backend; backend.build_wheel('..')"
    subprocess.run(
        [sys.executable, "-c", build_script], cwd=project_copy, check=True, capture_output=True
    )
    return project_copy, zipfile.ZipFile(next(directory.glob("*.whl")))


def test_the_wheel_contains_every_source_file_and_only_the_si2ca_package(tmp_path):
    project_copy, wheel = build_wheel(ROOT, tmp_path)
    source_files = {
        f"{package}/{Path(parent, name).relative_to(project_copy / directory)}"
        for directory, package in PACKAGE_BY_DIRECTORY.items()
        for parent, _, names in os.walk(project_copy / directory)
        for name in names
    }
    assert {name for name in wheel.namelist() if ".dist-info/" not in name} == source_files


def test_search_tunes_the_example_plugin_once_it_is_installed(tmp_path):
    _, wheel = build_wheel(ROOT / "examples" / "after-failure", tmp_path)
    wheel.extractall(tmp_path / "site")
    script = """
import si2ca
from support.scripted import PLUGIN, register_tasks
from support.toy_tasks import make_addition_task, make_random_script
result = si2ca.search(
    register_tasks([make_addition_task(n) for n in range(60)]),
    model=make_random_script(0.2).spec,
    plugin=PLUGIN, strategy="after-failure", judge="tests", out="run",
)
print(result.model_dump_json())
"""
    python_path = os.pathsep.join([str(tmp_path / "site"), str(ROOT / "tests")])
    output = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path, env=os.environ | {"PYTHONPATH": python_path}
    )
    assert json.loads(output)["strategy"].startswith("after-failure")
    assert b"after-failure:" in output
