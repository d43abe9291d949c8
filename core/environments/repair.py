"""The `answer` and `repair` modes, in which the policy replies with a complete Python file."""

import ast
import copy
from collections.abc import Sequence

from si2ca.core.grading import Grade, Tests
from si2ca.core.interfaces.environment import Action, Environment, EpisodeConfig, Observation
from si2ca.core.interfaces.executor import Executor
from si2ca.core.interfaces.model import Message
from si2ca.core.text.parsing import PYTHON_PARSE_ERRORS, parse_python
from si2ca.core.text.solution_block import select_solution_block
from si2ca.core.text.templates import render_prompt
from si2ca.core.values import compute_hash

DEFAULT_REPAIR_TURNS = 3


class RepairEnvironment(Environment):
    """Runs each version of the code on the public examples, and submits the first that passes.

    In `answer` mode, and for a task without examples, the first version is submitted untested.
    """

    def __init__(
        self,
        instruction: str,
        examples: Tests,
        hidden_tests: Tests,
        config: EpisodeConfig,
        executor: Executor,
    ) -> None:
        self._allows_revision = config.mode == "repair"
        self.max_turns = (config.max_turns or DEFAULT_REPAIR_TURNS) if self._allows_revision else 1
        self._prompt = render_prompt(
            __package__, "code_task", instruction=instruction, stdin=bool(hidden_tests.io)
        )
        self.reads_stdin = bool(hidden_tests.io)
        self._examples = examples
        self._test_code = hidden_tests.code
        self._preamble = hidden_tests.preamble
        self._executor = executor
        self._versions: list[Action] = []

    @property
    def supports_examples(self) -> bool:
        return bool(self._examples)

    @property
    def supports_lookahead(self) -> bool:
        return self.supports_examples

    def get_initial_messages(self) -> Sequence[Message]:
        return [Message(role="user", content=self._prompt)]

    def parse_action(self, reply: Message) -> Action | None:
        code = select_solution_block(reply.separate_reasoning().content, self._test_code)
        if code is None:
            return None
        return Action(commands=(code,), normalized_hash=_compute_ast_hash(code), writes=True)

    def format_observation(
        self, reply: Message, observation: Observation | None
    ) -> Sequence[Message]:
        if observation is None:
            return [Message(role="user", content=render_prompt(__package__, "no_code"))]
        if observation.submitted:
            return []
        text = render_prompt(__package__, "revise", failure=observation.outputs[0])
        return [Message(role="user", content=text)]

    async def step(self, action: Action) -> Observation:
        previous_hash = self._versions[-1].normalized_hash if self._versions else None
        self._versions.append(action)
        failure = await self.get_failure_message(action) if self._allows_revision else None
        return Observation(
            outputs=(failure or "",),
            exit_code=int(failure is not None),
            mutated=action.normalized_hash != previous_hash,
            edited=previous_hash not in (None, action.normalized_hash),
            submitted=failure is None,
        )

    async def try_action(self, action: Action) -> Observation:
        trial = copy.copy(self)
        trial._versions = list(self._versions)
        return await trial.step(action)

    async def get_failure_message(self, action: Action) -> str | None:
        """Return the feedback for the policy on the code in `action`, or None to submit it."""
        grade = await self.try_examples(action)
        for result in () if grade is None else grade.results:
            if result.verdict not in ("passed", "no_tests"):
                return f"That code fails the example:\n{result.detail or result.verdict}"
        return None

    async def get_submission(self) -> str:
        return self._versions[-1].text if self._versions else ""

    async def try_examples(self, action: Action) -> Grade | None:
        return await self._executor.verify(action.text, self._examples) if self._examples else None

    async def try_tests(self, action: Action, tests: Tests) -> Grade:
        # The examples are public, and their settings define how this task's output is compared.
        settings = self._examples.model_dump(include={"setup", "tolerance", "ignore_case"})
        settings["preamble"] = self._preamble  # A solution may rely on the prompt's imports.
        overrides = tests.model_dump(exclude_defaults=True)
        return await self._executor.verify(action.text, Tests(**settings | overrides))

    def get_action_submission(self, action: Action) -> str:
        return action.text


def _compute_ast_hash(code: str) -> str:
    """Hash the syntax tree, so that comments and formatting do not affect the hash."""
    try:
        return compute_hash(ast.dump(parse_python(code)))
    except PYTHON_PARSE_ERRORS:
        return compute_hash(code)
