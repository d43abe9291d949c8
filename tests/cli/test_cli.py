import json
import subprocess
import sys

import pytest

from si2ca.cli import COMMANDS, run_command_line
from support.scripted import PLUGIN, register_tasks
from support.toy_tasks import make_addition_task, make_random_script


@pytest.fixture
def run_curate(tmp_path):
    tasks = register_tasks([make_addition_task(n) for n in range(4)])
    arguments = [
        "curate",
        tasks,
        "--model",
        make_random_script().spec,
        "--plugin",
        PLUGIN,
        "--out",
        str(tmp_path / "run"),
    ]
    return lambda *extra_arguments: run_command_line([*arguments, *map(str, extra_arguments)])


def test_json_is_one_object_on_stdout_and_progress_goes_to_stderr(run_curate, capsys):
    assert run_curate("--judge", "tests", "--json") == 0
    stdout, stderr = capsys.readouterr()
    assert (json.loads(stdout)["episodes"], json.loads(stdout)["errors"]) == (4, 0)
    assert "4/4" in stderr


def test_an_incomplete_run_exits_with_1_and_prints_the_reason(run_curate, capsys):
    assert run_curate("--budget-tokens", 10) == 1
    assert "raise --budget-tokens" in capsys.readouterr().out


def test_the_command_line_overrides_a_config_saved_on_windows(run_curate, tmp_path, capsys):
    config = tmp_path / "c.toml"
    config.write_bytes(b'\xef\xbb\xbfStrategy = "full"\r\njudge = "random"\r\nmax-turns = 1\r\n')
    assert run_curate("--config", config, "--judge", "tests", "--json") == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["strategy"], result["judge"], result["mean_turns"]) == ("full", "tests", 1)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--workers", "many"], "workers: Input should be a valid integer"),
        (["--strategy", "nope"], "'nope' is none of the strategies"),
        (["--config", "missing.toml"], "missing.toml: No such file"),
        (["--config", __file__], "line 1"),
        (["--nope"], "No such option"),
    ],
)
def test_bad_input_exits_with_2_and_one_line(
    run_curate, capsys, tmp_path, arguments, expected_message
):
    assert run_curate(*arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert expected_message in line
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command, capsys):
    assert run_command_line([*command.split(), "--help"]) == 0
    assert "--json" in capsys.readouterr().out


def test_listing_plugins_loads_no_heavy_library():
    script = "import sys, si2ca.cli; si2ca.cli.run_command_line(['plugins']); print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    loaded_modules = set(output.splitlines()[-1].split())
    heavy_modules = {"litellm", "optuna", "torch", "numpy", "pyarrow", "scipy", "docker"}
    assert not loaded_modules & heavy_modules


def test_a_toml_table_option_has_no_flag(capsys):
    assert run_command_line(["improve", "--help"]) == 0
    assert "--search" not in capsys.readouterr().out
