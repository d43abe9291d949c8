"""Each common mistake in a plugin gives a one-line error that says what to change."""

import pytest

import si2ca
from si2ca import BadInput
from support.scripted import PLUGIN, register_tasks
from support.toy_tasks import make_addition_task, make_random_script

PLUGIN_TEMPLATE = """
import random
from si2ca import Branch, CodeTask, Judge, Strategy, TaskSource, hookimpl
class Mine({base}):
    {body}
@hookimpl
def {hook}(): return {hook_result}
"""
KINDS = {
    "strategy": ("Strategy", "si2ca_strategies"),
    "judge": ("Judge", "si2ca_judges"),
    "tasks": ("TaskSource", "si2ca_task_sources"),
}
NONDETERMINISTIC_TASKS = (
    "def tasks(self): yield CodeTask(id=str(random.random()), instruction='', tests='assert 1')"
)


def curate_with_plugin(
    directory, option, body="pass", hook=None, hook_result="{'mine': Mine}", spec="mine"
):
    base, default_hook = KINDS[option]
    file = directory / "mine.py"
    file.write_text(
        PLUGIN_TEMPLATE.format(
            base=base, body=body, hook=hook or default_hook, hook_result=hook_result
        )
    )
    options = {"tasks": register_tasks([make_addition_task(1)]), option: spec}
    si2ca.curate(
        **options, model=make_random_script().spec, plugin=[PLUGIN, file], out=directory / "run"
    )


@pytest.mark.parametrize(
    ("option", "body", "expected_error"),
    [
        ("strategy", "pass", r"Mine needs the method `def plan\(self, progress\)`"),
        ("strategy", "def plan(self): ...", r"`def plan\(self, progress\)`"),
        ("strategy", "async def plan(self, progress): ...", r"`def plan\(self, progress\)`"),
        (
            "strategy",
            "def plan(self, progress): Branch(k=0)",
            r"mine.py:5: Branch: k: .* equal to 1$",
        ),
        (
            "strategy",
            "def plan(self, progress): self.seen = 1",
            "mine.py:5: Mine: seen: cannot be set",
        ),
        ("judge", "def score(self, case): ...", r"`async def score\(self, case\)`"),
        ("tasks", "def tasks(self): ...", "Mine.tasks produced NoneType"),
        ("tasks", "def tasks(self): yield {}", "Mine.tasks produced dict"),
        ("tasks", NONDETERMINISTIC_TASKS, "the same tasks on every call"),
        (
            "tasks",
            f"{NONDETERMINISTIC_TASKS}\n    def files(self): return 'a.jsonl'",
            "a list of paths",
        ),
    ],
)
def test_invalid_plugin_class_is_reported(tmp_path, option, body, expected_error):
    with pytest.raises(BadInput, match=expected_error):
        curate_with_plugin(tmp_path, option, body)


@pytest.mark.parametrize(
    ("overrides", "expected_error"),
    [
        ({"hook": "si2ca_strategy"}, "'si2ca_strategy'; the hooks are .*si2ca_strategies"),
        ({"hook": "si2ca_judges"}, "si2ca_judges: 'mine' must be a subclass of si2ca.Judge"),
        ({"hook_result": "[Mine]"}, 'must return {"name": class}'),
        ({"spec": "mine.py"}, "load mine.py with --plugin"),
        ({"spec": "rubric"}, "it is one of the judges"),
    ],
)
def test_invalid_hook_or_spec_is_reported(tmp_path, overrides, expected_error):
    with pytest.raises(BadInput, match=expected_error):
        curate_with_plugin(tmp_path, "strategy", **overrides)
