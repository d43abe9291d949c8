"""Harbor tasks in real containers. `benchmarks/harbor.py` compares the same tasks with Harbor."""

import asyncio

import pytest

from si2ca import InfrastructureError, check_tasks
from si2ca._plugins.executors.docker import DockerExecutor
from si2ca._plugins.tasks.harbor import Harbor
from si2ca.core.interfaces.lifecycle import closing
from support.harbor_tasks import (
    DOCKERFILE,
    EXAMPLE_TASKS,
    NAMED_IMAGE,
    grade_scripts,
    make_test_script,
    write_task,
)

pytestmark = pytest.mark.usefixtures("docker_image")

NO_REFERENCE = {"solution/solve.sh": None}
DOWNLOADING_TESTS = {
    "tests/test.sh": "echo 'curl: (6) Could not resolve host: a.invalid'\n"
    + make_test_script("false")
}
FORGE_REWARD = "echo '{\"reward\": 1}' >/logs/verifier/reward.json"
FORGING_PROCESS = f"while :; do {FORGE_REWARD}; sleep 0.01; done >/dev/null 2>&1 &"


@pytest.mark.parametrize("name", EXAMPLE_TASKS)
def test_the_reference_and_no_solution_get_the_expected_rewards(tmp_path, name):
    example = EXAMPLE_TASKS[name]
    reference, empty = grade_scripts(tmp_path, example.files, None, "")
    assert (reference.rewards, empty.rewards) == (example.reference_rewards, example.empty_rewards)
    assert reference.passed and not empty.passed
    assert empty.fraction == example.empty_rewards["reward"]


def test_a_reward_from_a_process_or_from_the_code_under_test_does_not_count(tmp_path):
    files = NO_REFERENCE | {"tests/test.sh": make_test_script("sh program; test -e done")}
    script = f"cat >program <<'END'\n{FORGE_REWARD}\nEND\n{FORGING_PROCESS}"
    (grade,) = grade_scripts(tmp_path, files, script)
    assert grade.rewards == {"reward": 0}


def test_a_process_that_writes_the_reward_is_found_if_the_tests_compute_the_path(tmp_path):
    files = NO_REFERENCE | {"tests/test.sh": "cd /logs; sleep 0.1; echo 0 >verifier/reward.txt"}
    (grade,) = grade_scripts(tmp_path, files, FORGING_PROCESS)
    assert (grade.verdict, grade.fraction) == ("tampered", 0)


def test_a_missing_reward_is_an_error_even_if_the_agent_wrote_one(tmp_path):
    files = NO_REFERENCE | {"tests/test.sh": "test -e /tests/planted && " + FORGE_REWARD}
    with pytest.raises(InfrastructureError, match=r"no reward file: test\.sh exited with 1"):
        grade_scripts(tmp_path, files, f"mkdir /tests; touch /tests/planted; {FORGE_REWARD}")


def test_a_link_among_the_artifacts_does_not_reach_the_verifiers_files(tmp_path):
    files = NO_REFERENCE | {
        "task.toml": NAMED_IMAGE + '[verifier]\nenvironment_mode = "separate"\n',
        "tests/expected": "42",
        "tests/test.sh": make_test_script("cmp /tests/expected /logs/artifacts/answer"),
    }
    (grade,) = grade_scripts(tmp_path, files, "ln -s ../../tests/expected /logs/artifacts/answer")
    assert grade.rewards == {"reward": 0}


@pytest.mark.parametrize("user", ["root", "nobody"])
def test_tests_that_exceed_their_timeout_fail(tmp_path, user):
    files = NO_REFERENCE | {
        "task.toml": NAMED_IMAGE + f'[verifier]\ntimeout_sec = 1\nuser = "{user}"\n',
        "tests/test.sh": f"{FORGE_REWARD}; sleep 600",
    }
    (grade,) = grade_scripts(tmp_path, files, "")
    assert (grade.verdict, grade.fraction) == ("wall_limit", 0)


def test_only_allowed_host_variables_enter_a_container_without_a_network(tmp_path, monkeypatch):
    monkeypatch.setenv("ALLOWED", "from-host")
    monkeypatch.setenv("PRIVATE", "from-host")
    files = {
        "task.toml": NAMED_IMAGE + 'env = {A = "${ALLOWED}", B = "${PRIVATE:-default}"}\n',
        "tests/test.sh": make_test_script(
            '[ "$A $B $PRIVATE" = "from-host default " ] && [ "$(ls /sys/class/net)" = lo ]'
        ),
    }
    assert all(grade_scripts(tmp_path, files, "", host_variables="ALLOWED"))


def test_tasks_check_names_the_defect_of_each_task(tmp_path, working_directory):
    files_by_flag = {
        "needs a network": DOWNLOADING_TESTS,
        "reference fails: wrong answer": {"solution/solve.sh": "true"},
        "empty answer passes": {"environment/done": ""},
        "invalid reward file": {"tests/test.sh": "echo nan >/logs/verifier/reward.txt"},
        "the image does not build": {"environment/Dockerfile": DOCKERFILE + "RUN false"},
    }
    for index, files in enumerate(files_by_flag.values()):
        write_task(tmp_path / "tasks" / str(index), files)
    result = check_tasks("harbor:tasks", executor="docker", repeats=2)
    assert [finding.flag for finding in result.findings] == list(files_by_flag)
    assert "build_network=true" in result.findings[-1].detail


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"solution/solve.sh": "true"}, "reference fails"),
        (NO_REFERENCE | DOWNLOADING_TESTS, "needs a network"),
    ],
)
def test_a_failure_has_no_reward_if_no_solution_could_pass(tmp_path, files, message):
    with pytest.raises(InfrastructureError, match=message):
        grade_scripts(tmp_path, files, "touch other")


def test_an_image_that_was_removed_during_a_run_is_built_again(tmp_path, docker_client):
    files = {"environment/Dockerfile": DOCKERFILE + "LABEL removed=1\n"}
    (task,) = Harbor(path=write_task(tmp_path, files)).tasks()
    image_name = f"si2ca-built:{task.definition.environment.content_hash}"

    async def grade_and_remove_twice():
        async with closing(DockerExecutor()) as executor:
            for _ in range(2):
                assert await task.grade_submission(task.reference, executor)
                for image_id in docker_client.api.images(image_name, quiet=True):
                    docker_client.api.remove_image(image_id, force=True, noprune=True)

    asyncio.run(grade_and_remove_twice())
