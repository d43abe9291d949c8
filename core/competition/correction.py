"""Self-correction: the teacher is told that a hidden test failed, but not which one."""

from typing import ClassVar

from si2ca.core.environments.repair import RepairEnvironment
from si2ca.core.interfaces.environment import Action, Environment, EpisodeConfig
from si2ca.core.interfaces.executor import Executor
from si2ca.core.tasks.code_task import CodeTask


class SelfCorrectionTask(CodeTask):
    """A task whose `repair` episodes continue until the hidden tests also pass."""

    grading_fields: ClassVar[frozenset[str]] = frozenset()

    def create_environment(self, config: EpisodeConfig, executor: Executor) -> Environment:
        if config.mode != "repair":
            return super().create_environment(config, executor)
        return _SelfCorrectionEnvironment(self, config, executor)


class _SelfCorrectionEnvironment(RepairEnvironment):
    def __init__(self, task: CodeTask, config: EpisodeConfig, executor: Executor) -> None:
        super().__init__(task.instruction, task.examples, task.tests, config, executor)
        self._task = task

    async def get_failure_message(self, action: Action) -> str | None:
        grade = await self._task.grade_submission(action.text, self._executor)
        if grade.passed:
            return None
        # Omit `grade.detail`: it quotes the test, which the teacher could then hard-code.
        verdict = grade.verdict.replace("_", " ")
        return (
            await super().get_failure_message(action)
            or f"That code fails a hidden test: {verdict}."
        )
