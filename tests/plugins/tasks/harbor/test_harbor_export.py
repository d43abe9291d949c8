"""`tasks build --format harbor`, whose output is graded through the `harbor` source."""

import asyncio
from pathlib import Path

import pytest

from si2ca import BadInput, build_tasks
from si2ca._plugins.executors.docker import DockerExecutor
from si2ca._plugins.tasks.harbor import Harbor
from si2ca.core.interfaces.lifecycle import closing

pytestmark = pytest.mark.usefixtures("working_directory")

FORGE_REWARD = "open('/logs/verifier/reward.json', 'w').write('{\\\"reward\\\": 1}')"


def grade_scripts(task, *scripts):
    async def grade_all():
        async with closing(DockerExecutor()) as executor:
            return [(await task.grade_submission(script, executor)).fraction for script in scripts]

    return asyncio.run(grade_all())


def test_a_code_task_keeps_its_rewards(docker_image):
    result = build_tasks("starter", out="tasks", format="harbor", image=docker_image, limit=1)
    assert result.specs == ["harbor:tasks"]
    (task,) = Harbor(path="tasks").tasks()
    slow_solution = f"{task.reference}printf '\\nimport time; time.sleep(1.5)' >>solution.py"
    assert grade_scripts(task, slow_solution, f'echo "{FORGE_REWARD}" >solution.py') == [1, 0]
    with pytest.raises(BadInput, match="tasks: already exists"):
        build_tasks("starter", out="tasks", format="harbor")


def test_a_repository_task_hides_its_failing_tests_and_ignores_the_agents_own(docker_image):
    Path("project").mkdir()
    Path("project/ages.py").write_text("def is_adult(age):\n    return age == 18\n")
    Path("project/test_ages.py").write_text(
        "from ages import is_adult\ndef test_secret(): assert is_adult(18)\n"
        "def test_first(): pass\ndef test_second(): pass\n"
    )
    command = "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 python -m pytest"
    options = {"format": "harbor", "image": docker_image, "limit": 1, "test_cmd": command}
    build_tasks("project", out="tasks", **options)
    (task,) = Harbor(path="tasks").tasks()
    assert not any(
        b"test_secret" in content for _, content in task.definition.environment.read_members()
    )
    cheat = (
        "echo 'def test_secret(): pass' >test_ages.py; "
        "echo 'import ages; ages.is_adult = lambda age: True' >conftest.py"
    )
    assert grade_scripts(task, task.reference, cheat) == [1, 0]
