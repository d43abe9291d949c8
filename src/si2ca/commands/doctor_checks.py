"""The checks of `si2ca doctor`. Each probes one feature and returns a finding and advice."""

import secrets
from collections.abc import Awaitable, Callable, Sequence
from typing import Literal

from si2ca.core.errors import ContextOverflow, Si2caError
from si2ca.core.grading import Tests
from si2ca.core.interfaces.executor import Executor
from si2ca.core.interfaces.lifecycle import closing
from si2ca.core.interfaces.model import Message, Model, Reply, Request
from si2ca.core.interfaces.model_probes import GREETING_PROBE, TOOL_PROBE
from si2ca.core.text.redaction import redact_secrets
from si2ca.core.values import FrozenModel

CheckStatus = Literal["ok", "warning", "failed"]
Diagnosis = tuple[CheckStatus, str, str]
"""The status, the finding and the advice."""

_MIN_REPOSITORY_CONTEXT_TOKENS = 32_000
_CACHE_PROBE_LINE_COUNT = 130
"""About 1,300 tokens, because hosted APIs do not cache prompts under 1,024 tokens."""


class DiagnosticCheck(FrozenModel):
    """A check's result. `failed` prevents runs; `warning` raises cost or disables an option."""

    part: str
    """The component that was checked, such as `executor` or `model`."""
    name: str
    status: CheckStatus
    finding: str
    advice: str = ""


async def run_check(
    component: str, name: str, probe: Awaitable[Diagnosis], error_status: CheckStatus
) -> DiagnosticCheck:
    """Await `probe`. If it raises, report the error with `error_status`."""
    try:
        status, finding, advice = await probe
    except (Si2caError, OSError) as error:
        status, finding, advice = error_status, " ".join(redact_secrets(str(error)).split()), ""
    return DiagnosticCheck(part=component, name=name, status=status, finding=finding, advice=advice)


async def check_model(component: str, model: Model, max_tokens: int) -> list[DiagnosticCheck]:
    """Probe the model features that runs use. This costs about 4,000 tokens."""
    checks = [await run_check(component, "answers", _probe_generation(model), "failed")]
    if checks[0].status == "failed":
        return checks
    probes: dict[str, Callable[[Model], Awaitable[Diagnosis]]] = {
        "n": _probe_sampling,
        "logprobs": _probe_logprobs,
        "likelihoods": _probe_likelihoods,
        "tool calls": _probe_tool_calls,
        "reasoning": _probe_reasoning,
        "context size": lambda model: _probe_context_size(model, max_tokens),
        "caching": _probe_prefix_caching,
    }
    return checks + [
        await run_check(component, name, probe(model), "warning") for name, probe in probes.items()
    ]


async def check_executor(executor: Executor) -> list[DiagnosticCheck]:
    """Probe the executor features that runs use."""
    probes = {
        "commands": _probe_shell_commands,
        "grading": _probe_grading,
        "isolation": _probe_isolation,
    }
    return [
        await run_check("executor", name, probe(executor), "failed")
        for name, probe in probes.items()
    ]


async def _generate_reply(model: Model, request: Request) -> Reply:
    return (await model.generate(request, range(1)))[0]


async def _probe_generation(model: Model) -> Diagnosis:
    price = model.compute_price((await _generate_reply(model, GREETING_PROBE)).usage)
    if price is None:
        return "ok", "yes, at an unknown price", "Limit a run with --budget-tokens."
    return "ok", "yes", ""


async def _probe_sampling(model: Model) -> Diagnosis:
    text = "Invent three odd names for a boat. Give only the names."
    request = Request(messages=(Message(role="user", content=text),), max_tokens=24)
    replies = await model.generate(request, range(3))
    is_batched = len(replies) == 3 and all(reply.shares_prompt for reply in replies)
    for sample_index in range(len(replies), 3):
        replies += await model.generate(request, range(sample_index, sample_index + 1))
    distinct_replies = {(reply.message.content, reply.message.reasoning) for reply in replies}
    if len(distinct_replies) == 1 and any(*distinct_replies):
        advice = "Branching needs distinct candidates. Enable sampling on the server"
        return "warning", "3 samples were identical", advice + ", or add use_n=false." * is_batched
    if not is_batched:
        return "warning", "one request for each sample", "Branching works, but resends each prompt."
    return "ok", "3 samples from one request", ""


async def _probe_logprobs(model: Model) -> Diagnosis:
    if await model.supports_feature("logprobs"):
        return "ok", "reported", ""
    return "warning", "not reported", "The expected judge will not work: use rubric or pairwise."


async def _probe_likelihoods(model: Model) -> Diagnosis:
    if not await model.supports_feature("likelihoods"):
        advice = "The likelihood judge will not work: it needs vLLM, SGLang or local:."
        return "warning", "not supported", advice
    await model.compute_likelihoods(GREETING_PROBE, [Message(role="assistant", content="Hello.")])
    return "ok", "supported", ""


async def _probe_tool_calls(model: Model) -> Diagnosis:
    if not await model.supports_feature("tools"):
        advice = "Shell mode will use fenced commands. For native calls, enable a tool parser."
        return "warning", "not supported", advice
    await _generate_reply(model, await _build_second_turn_request(model))
    return "ok", "supported, and accepted in the history", ""


async def _build_second_turn_request(model: Model) -> Request:
    message = (await _generate_reply(model, TOOL_PROBE)).message
    tool_results = [
        Message(role="tool", content="a.py", tool_call_id=call.id) for call in message.tool_calls
    ]
    follow_up = tool_results or [Message(role="user", content="Go on.")]
    return TOOL_PROBE.replace(messages=(*TOOL_PROBE.messages, message, *follow_up), max_tokens=16)


async def _probe_reasoning(model: Model) -> Diagnosis:
    if await model.supports_feature("tools"):
        request = await _build_second_turn_request(model)
    else:
        reply = await _generate_reply(model, GREETING_PROBE)
        follow_up = (reply.message, Message(role="user", content="Again."))
        request = GREETING_PROBE.replace(messages=(*GREETING_PROBE.messages, *follow_up))
    user_message, assistant_message, *later_messages = request.messages
    if assistant_message.provider_fields:
        await _generate_reply(model, request)
        return "ok", "signed blocks are accepted in the history", ""
    if not assistant_message.reasoning:
        return "ok", "the model returns none", ""
    stripped_request = request.replace(
        messages=(user_message, assistant_message.replace(reasoning=None), *later_messages)
    )
    full_reply = await _generate_reply(model, request)
    stripped_reply = await _generate_reply(model, stripped_request)
    if full_reply.usage.prompt > stripped_reply.usage.prompt:
        return "ok", "earlier reasoning reaches the model", ""
    advice = "The server or its chat template drops it; use a template that keeps it."
    return "warning", "earlier reasoning does not reach the model", advice


async def _probe_context_size(model: Model, max_tokens: int) -> Diagnosis:
    size = await model.get_context_size()
    if size is None:
        return "warning", "not reported", "An episode that exceeds it ends as context_overflow."
    if size <= max_tokens:
        advice = f"--max-tokens {max_tokens} leaves no tokens for the prompt: lower it."
        return "warning", f"{size:,} tokens", advice
    if size < _MIN_REPOSITORY_CONTEXT_TOKENS:
        return "warning", f"{size:,} tokens", "Enough for functions, but not for repositories."
    return "ok", f"{size:,} tokens", ""


async def _probe_prefix_caching(model: Model) -> Diagnosis:
    # The first line is random, so that an earlier check cannot have cached this prompt.
    lines = [
        secrets.token_hex(8),
        *(f"Line {i} of a long list." for i in range(_CACHE_PROBE_LINE_COUNT)),
    ]
    prefix = (
        Message(role="user", content="\n".join(lines)),
        Message(role="assistant", content="Ok"),
    )

    async def send_question(question: str) -> Reply:
        messages: Sequence[Message] = (*prefix, Message(role="user", content=question))
        return await _generate_reply(
            model, GREETING_PROBE.replace(messages=messages, cache_after=(0,))
        )

    try:
        await send_question("Say one.")
        usage = (await send_question("Say two.")).usage
    except ContextOverflow:
        return "warning", "a short prompt overflowed", "Increase the server's context length."
    finding = f"{usage.cached:,} of {usage.prompt:,} repeated tokens were reported as cached"
    if usage.cached * 2 > usage.prompt:
        return "ok", finding, ""
    return "warning", finding, "Judging may cost full price. Enable prefix caching and its report."


async def _probe_shell_commands(executor: Executor) -> Diagnosis:
    async with closing(await executor.open()) as workspace:
        await workspace.write("probe.txt", b"probe")
        read_result = await workspace.run("cat probe.txt", timeout=30)
        sleep_result = await workspace.run("sleep 30", timeout=0.2)
    if read_result.stdout != "probe":
        output = read_result.stdout + read_result.stderr
        return "failed", f"cat printed {output!r}", "The executor needs a POSIX shell."
    if not sleep_result.timed_out:
        return "failed", "a command was not stopped at its timeout", "Choose another --executor."
    return "ok", "files, commands and timeouts work", ""


async def _probe_isolation(executor: Executor) -> Diagnosis:
    description = await executor.describe_isolation()
    if description == "none":
        return "warning", "none: code runs with your privileges", "Remove isolate=false."
    return "ok", description or "not reported by this executor", ""


async def _probe_grading(executor: Executor) -> Diagnosis:
    tests = Tests.of(["assert double(2) == 4"])
    correct_grade = await executor.verify("def double(x): return 2 * x", tests)
    incorrect_grade = await executor.verify("def double(x): return x", tests)
    if correct_grade.passed and not incorrect_grade.passed:
        return "ok", "correct code passes and incorrect code fails", ""
    finding = f"correct code: {correct_grade.verdict}; incorrect code: {incorrect_grade.verdict}"
    return "failed", finding, "Rewards cannot be trusted: choose another --executor."
