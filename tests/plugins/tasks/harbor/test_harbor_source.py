"""Reading Harbor tasks, which needs no Docker engine."""

import pickle
import shutil

import pytest

from si2ca import BadInput, InfrastructureError
from si2ca._plugins.tasks.harbor import Harbor
from si2ca._plugins.tasks.harbor.rewards import parse_rewards
from si2ca.core.grading import Grade
from support.harbor_tasks import EXAMPLE_TASKS, NAMED_IMAGE, write_task


def load_task(directory, files, **options):
    (task,) = Harbor(path=write_task(directory, files), **options).tasks()
    return task


def test_tasks_are_found_at_any_depth_and_only_a_leading_canary_is_removed(tmp_path):
    instruction = "# CANARY 1\n<!-- canary 2 -->\n\n# Title\n# canary 3"
    for name in ("b/hash/inner", "a", ".hidden"):
        write_task(tmp_path / name, {"instruction.md": instruction, "tests/data/task.toml": ""})
    tasks = list(Harbor(path=tmp_path).tasks())
    assert [task.id for task in tasks] == ["a", "b/hash/inner"]
    assert tasks[0].instruction == "# Title\n# canary 3"
    assert tasks[0].reference == "#!/bin/bash\ntouch done\n"


def test_a_task_saved_on_windows_in_another_directory_is_the_same_task(tmp_path):
    task = load_task(tmp_path / "clean/task", {})
    directory = shutil.copytree(tmp_path / "clean/task", tmp_path / "windows/task")
    for path in directory.rglob("*.*"):
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    assert [item.digest for item in Harbor(path=directory).tasks()] == [task.digest]


def test_a_portable_task_has_its_files(tmp_path):
    task = load_task(tmp_path / "task", EXAMPLE_TASKS["pytest"].files)
    portable = pickle.loads(pickle.dumps(task.to_portable()))
    shutil.rmtree(tmp_path / "task")
    assert portable.digest == task.digest
    assert [item.header.name for item in portable.tests.read_members()] == [
        "test.sh",
        "test_stats.py",
    ]


@pytest.mark.parametrize(
    ("files", "expected_flag"),
    [
        ({"environment/docker-compose.yaml": ""}, "unsupported: docker-compose.yaml"),
        ({"task.toml": "environment.gpus = 1"}, "unsupported: gpus"),
        ({"task.toml": NAMED_IMAGE + "gpus = 0\nmcp_servers = []"}, None),
        ({"task.toml": '[[environment.mcp_servers]]\nname = "a"'}, "unsupported: mcp_servers"),
        ({"task.toml": '[[steps]]\nname = "a"', "instruction.md": None}, "unsupported: steps"),
        ({"task.toml": 'environment.os = "Windows"'}, "unsupported: os = windows"),
        ({"task.toml": 'artifacts = [{source = "/a", service = "db"}]'}, "unsupported: service"),
        (
            {"task.toml": NAMED_IMAGE + '[verifier.env]\nKEY = "${HOME}"'},
            "needs host variables: set them and add host_variables=HOME",
        ),
    ],
)
def test_a_task_that_cannot_run_is_flagged_with_the_cause(tmp_path, files, expected_flag):
    assert load_task(tmp_path, files).flag == expected_flag


@pytest.mark.parametrize(
    ("line", "network", "expected"),
    [("", False, False), ("", True, True), ("allow_internet = false", True, False)],
)
def test_a_network_needs_both_the_user_and_the_task(tmp_path, line, network, expected):
    task = load_task(tmp_path, {"task.toml": NAMED_IMAGE + line}, network=network)
    assert task.definition.make_container_spec("agent").has_network == expected


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"task.toml": "\n[agent"}, r"task\.toml: .*end of document"),
        ({"task.toml": "agent.timeout_sec = -1"}, r"task\.toml: agent\.timeout_sec: "),
        ({"task.toml": 'environment.memory = "lots"'}, "memory must be a size"),
        ({"task.toml": ""}, "needs environment/Dockerfile"),
        ({"instruction.md": None}, r"instruction\.md: No such file"),
        ({"tests/test.sh": None}, r"tests/test\.sh: no such file"),
    ],
)
def test_a_malformed_task_is_reported_with_its_file(tmp_path, files, message):
    with pytest.raises(BadInput, match=message):
        load_task(tmp_path, files)


def test_a_link_cannot_make_a_host_file_the_instruction(tmp_path):
    directory = write_task(tmp_path / "task", {"instruction.md": None})
    (tmp_path / "private").write_text("secret")
    (directory / "instruction.md").symlink_to(tmp_path / "private")
    with pytest.raises(BadInput, match="leaves the task's directory"):
        list(Harbor(path=directory).tasks())


@pytest.mark.parametrize(
    ("name", "content", "fraction"),
    [
        ("reward.txt", b" 0.25\r\n", 0.25),
        ("reward.txt", b"-3", 0),
        ("reward.txt", b"7", 1),
        ("reward.json", b'{"reward": 1, "seconds": 0}', 1),
        ("reward.json", b'{"style": 0, "correct": true}', 0.5),
    ],
)
def test_rewards_become_a_fraction(name, content, fraction):
    grade = Grade.from_rewards(parse_rewards(name, content))
    assert (grade.fraction, grade.passed) == (fraction, fraction == 1)


@pytest.mark.parametrize("content", [b"", b"nan", b"{}", b'{"a": "1"}', b'{"a": 1e999}', b"\xff"])
@pytest.mark.parametrize("name", ["reward.txt", "reward.json"])
def test_an_invalid_reward_is_an_error(name, content):
    with pytest.raises(InfrastructureError, match="invalid reward file"):
        parse_rewards(name, content)
