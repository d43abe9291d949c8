import pytest

from si2ca import Executor, InfrastructureError, Sandbox
from si2ca._plugins.executors.subprocess import SubprocessExecutor
from si2ca.core.conformance import ExecutorConformance
from si2ca.core.interfaces.executor import CommandResult, Workspace


class TestSubprocess(ExecutorConformance):
    @pytest.fixture(scope="class")
    @classmethod
    def executor(cls):
        return SubprocessExecutor(**cls.limits)


class TestLandlock(ExecutorConformance):
    @pytest.fixture(scope="class")
    @classmethod
    def executor(cls):
        return SubprocessExecutor(isolation="landlock", **cls.limits)


def test_executor_that_implements_only_open_can_verify():
    delegate = SubprocessExecutor()

    class MinimalExecutor(Executor):
        async def open(self, *, image=None, workdir=None):
            return await delegate.open()

        async def close(self):
            await delegate.close()

    with Sandbox(MinimalExecutor()) as sandbox:
        code = "import os\nfiles = os.listdir()\ndef f(x): return x"
        grade = sandbox.verify(code, ["assert files == []", "assert f(1) == 2"])
        assert [result.verdict for result in grade.results] == ["passed", "wrong_answer"]
        assert sandbox.verify("print(input())", [("ü", "ü")]).passed


@pytest.mark.parametrize("suffix", ["", "3}", "[[]", '[["passed"]]}', '[["best", ""]]}'])
def test_malformed_grade_raises_infrastructure_error(suffix):
    class MalformedOutputWorkspace(Workspace):
        async def run(self, command, *, timeout=60):
            return CommandResult(exit_code=0, stdout='{"results":' + suffix, stderr="")

        async def write(self, *_): ...

        read = close = write

    class MalformedOutputExecutor(Executor):
        async def open(self, **_):
            return MalformedOutputWorkspace()

    with (
        Sandbox(MalformedOutputExecutor()) as sandbox,
        pytest.raises(InfrastructureError, match="cannot be read"),
    ):
        sandbox.verify("", "assert True")
