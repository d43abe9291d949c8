"""An option that a later version adds must not detach users from their existing runs."""

import asyncio

import pytest

import si2ca
from si2ca.commands.curate import CurateOptions
from si2ca.core.runs.run import open_run
from support.scripted import PLUGIN, register_tasks
from support.toy_tasks import make_addition_task, make_random_script


class LaterCurateOptions(CurateOptions):
    later_option: tuple[int, ...] = (1, 2)


def open_later_run(**options):
    async def get_directory():
        async with open_run("curate", LaterCurateOptions.load(**options)) as run:
            return run.store.directory

    return asyncio.run(get_directory())


@pytest.fixture
def options(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return {
        "tasks": register_tasks([make_addition_task(1)]),
        "model": make_random_script().spec,
        "judge": "tests",
        "plugin": [PLUGIN],
    }


def test_a_later_option_changes_the_default_directory_only_when_it_is_set(options):
    directory = si2ca.curate(**options).out

    assert open_later_run(**options) == directory
    assert open_later_run(**options, later_option=(3,)) != directory


def test_a_run_that_predates_an_option_rejects_another_value_than_its_default(options):
    si2ca.curate(**options, out="run")

    with pytest.raises(si2ca.BadInput, match=r"later_option = \[1, 2\], not \[3\]"):
        open_later_run(**options, out="run", later_option=(3,))
