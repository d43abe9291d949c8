import runpy
from pathlib import Path

import pytest

import si2ca

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"


@pytest.fixture(scope="module")
def api_reference():
    return runpy.run_path(str(DOCS_DIRECTORY / "make_api.py"))["generate_api_reference"]()


def test_the_api_reference_is_current(api_reference):
    actual = (DOCS_DIRECTORY / "api.md").read_text(encoding="utf-8")
    assert actual == api_reference, "run docs/make_api.py"


def test_the_api_reference_has_every_public_name(api_reference):
    assert [name for name in dir(si2ca) if f"\n### `{name}`\n" not in api_reference] == []


def test_the_api_reference_describes_methods_arguments_and_fields(api_reference):
    trainer_section = api_reference.split("\n### `Trainer`\n")[1].split("\n### ")[0]
    assert "@abstractmethod\ndef train(self, job: TrainingJob" in trainer_section
    assert "\n- `job`: " in trainer_section
    assert "\n- `example_kind: " in trainer_section
