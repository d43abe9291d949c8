"""Validation of `Sandbox` arguments, such as those that `subprocess.run` would accept."""

import pytest

from si2ca import BadInput, Sandbox


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (
            lambda sandbox: sandbox.run(["ls", "-l"]),
            "command: expected a bash command as str, got list",
        ),
        (lambda sandbox: sandbox.run("ls", timeout=None), "timeout: expected a number"),
        (lambda sandbox: sandbox.verify_many(("x = 1", "assert x")), r"\(code, tests\) pairs"),
    ],
)
def test_error_names_the_invalid_argument(invalid_call, message):
    with Sandbox() as sandbox, pytest.raises(BadInput, match=message):
        invalid_call(sandbox)


def test_star_import_exports_public_names_and_does_not_shadow_eval():
    namespace = {}
    exec("from si2ca import *", namespace)
    assert "Sandbox" in namespace
    assert "eval" not in namespace
