"""Search storage in a real PostgreSQL server, on a Unix socket in a temporary directory."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import optuna
import pytest

import si2ca
from support import seeded_model

PASSWORD = "canary-password"


@pytest.fixture
def database_url():
    pg_ctl = shutil.which("pg_ctl") or max(
        Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"), default=None
    )
    if not pg_ctl:
        (pytest.fail if os.environ.get("SI2CA_REQUIRE_POSTGRES") else pytest.skip)("no PostgreSQL")
    owner = "nobody" if os.geteuid() == 0 else None  # The server refuses to run as root.
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "password").write_text(PASSWORD)
        if owner:
            shutil.chown(directory, owner)

        def run_pg_ctl(*arguments):
            argv = [pg_ctl, "--pgdata", f"{directory}/data", "--silent", *arguments]
            subprocess.run(argv, user=owner, cwd=directory, check=True)

        run_pg_ctl(
            "init", "-o", "--username=si2ca --auth=scram-sha-256 --pwfile=password --no-sync"
        )
        run_pg_ctl("start", "--log=log", "-o", f"-k {directory} -h '' -F")
        try:
            yield f"postgresql+psycopg://si2ca:{PASSWORD}@/postgres?host={directory}"
        finally:
            run_pg_ctl("stop", "--mode=immediate")


def test_search_stores_studies_in_postgresql_and_never_stores_the_password(database_url, tmp_path):
    options = {"model": "dice", "plugin": seeded_model.__file__, "judge": "tests", "cycles": 2}
    for _ in ("first run", "resumed run"):
        result = si2ca.search("dice:24", storage=database_url, out=tmp_path, **options)
        studies = optuna.get_all_study_summaries(database_url)
        assert result.complete
        assert [study.study_name.split(" ", 1)[1] for study in studies][-2:] == [
            "cycle 1",
            "cycle 2",
        ]
        assert all(study.n_trials for study in studies)
    assert not any(PASSWORD.encode() in file.read_bytes() for file in tmp_path.iterdir())
