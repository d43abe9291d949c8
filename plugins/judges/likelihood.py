"""The `likelihood` judge: scores candidates by their likelihood given the reference solution."""

from collections.abc import Sequence
from math import isfinite
from typing import Literal

from pydantic import Field

from si2ca._plugins.judges.privileged import PrivilegedJudge
from si2ca.core.concurrency import gather_or_cancel
from si2ca.core.interfaces.judge import Case, Score
from si2ca.core.interfaces.model import Message, Model, Request
from si2ca.core.text.code_blocks import format_code_block
from si2ca.core.text.templates import render_prompt


class LikelihoodJudge(PrivilegedJudge):
    """Select the candidate with the lowest mean token loss given the reference solution."""

    gain: bool = Field(False, description="Score by how much the reference lowers the loss.")
    placement: Literal["task", "candidate"] = Field(
        "task",
        description="Insert the reference after the task, or just before the candidate.",
        json_schema_extra={"search": False},
    )

    async def score(self, case: Case) -> Sequence[Score | None]:
        messages = case.request.messages
        reference = self.get_reference(case)
        if reference is None:
            values = await _compute_log_likelihoods(case, messages)
        elif self.gain:
            contexts = (self._insert_reference(messages, reference), messages)
            with_reference, without_reference = await gather_or_cancel(
                _compute_log_likelihoods(case, context) for context in contexts
            )
            values = [
                after - before
                for after, before in zip(with_reference, without_reference, strict=True)
            ]
        else:
            values = await _compute_log_likelihoods(
                case, self._insert_reference(messages, reference)
            )
        return [Score(value=value) if isfinite(value) else None for value in values]

    async def check_compatibility(self, model: Model) -> str | None:
        if await model.supports_feature("likelihoods"):
            return None
        return "the likelihood judge needs a model that scores given text: local:, vLLM or SGLang"

    def _insert_reference(
        self, messages: tuple[Message, ...], reference: str
    ) -> tuple[Message, ...]:
        """Append `reference` to the message that `placement` selects."""
        # Extending an existing message preserves the role order that chat templates require.
        index = len(messages) - 1
        if self.placement == "task":
            index = next((i - 1 for i, m in enumerate(messages) if m.role == "assistant"), index)
        language = "diff" if reference.startswith(("diff ", "--- ")) else "python"
        content = render_prompt(
            __package__,
            "reference_solution",
            message=messages[index].content,
            reference=format_code_block(reference, language),
        )
        return (*messages[:index], messages[index].replace(content=content), *messages[index + 1 :])


async def _compute_log_likelihoods(case: Case, messages: tuple[Message, ...]) -> list[float]:
    # Scoring is deterministic, so the request omits the seed and all seeds share one cache entry.
    policy_request = case.request
    request = Request(
        messages=messages, tools=policy_request.tools, max_tokens=1, task_id=policy_request.task_id
    )
    likelihoods = await case.model.compute_likelihoods(
        request, [reply for reply, _ in case.candidates]
    )
    return [-likelihood.loss for likelihood in likelihoods]
