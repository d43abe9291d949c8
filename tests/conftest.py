from pathlib import Path

import pytest
from hypothesis import settings

pytest_plugins = ["support.docker_engine", "support.executor_fixtures", "support.sandbox_fixtures"]

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def shared_data():
    """The public datasets, which are stored outside the checkout and never committed."""
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("the public data is not in ../shared/data")
    return directory


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """An empty working directory, since task flags are stored there."""
    monkeypatch.chdir(tmp_path)
