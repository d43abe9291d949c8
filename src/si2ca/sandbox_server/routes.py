"""The HTTP routes: SandboxFusion's protocol, si2ca's own grade, and slime's remote reward."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Literal, TypeVar

from aiohttp import web
from pydantic import AliasChoices, BaseModel, Field

from si2ca.core.errors import BadInput, InfrastructureError
from si2ca.core.events import emit_event
from si2ca.core.grading import Grade
from si2ca.core.interfaces.executor import Executor
from si2ca.core.reward import compute_reward
from si2ca.core.serving.access import HttpError
from si2ca.core.serving.http_server import make_json_response, read_model
from si2ca.core.tasks.code_task import CodeTask
from si2ca.core.tasks.solutions import extract_submission
from si2ca.core.tasks.test_formats import parse_tests
from si2ca.core.text.reasoning import get_trailing_opening_tag
from si2ca.core.verifier.cpp import CompilerUnavailableError
from si2ca.sandbox_server.request_queue import RETRY_STATUS, RequestQueue, respond_with_keepalive
from si2ca.sandbox_server.run_code import CodeRunner, RunCodeRequest, make_error_response

T = TypeVar("T")

_NOT_IMPLEMENTED_STATUS = 501


class VerifyRequest(BaseModel):
    """A solution, as source code or as a model's reply, and its tests."""

    code: str = Field(validation_alias=AliasChoices("code", "solution"))
    tests: Any
    language: Literal["python", "cpp"] | None = None
    """The language is detected from `code`. The field exists so that others are refused."""


class RewardRequest(BaseModel):
    """slime's request. `label` is the tests."""

    prompt: Any = None
    response: str
    label: Any


class SandboxRoutes:
    """The handlers of all routes, which share one executor and one queue."""

    def __init__(self, executor: Executor, queue: RequestQueue) -> None:
        self._executor, self._queue = executor, queue
        self._code_runner = CodeRunner(executor)

    def list_routes(self) -> list[web.RouteDef]:
        return [
            web.get("/v1/ping", self._handle_ping),
            web.post("/run_code", self._handle_run_code),
            web.post("/verify", self._handle_verify),
            web.post("/reward", self._handle_reward),
        ]

    async def _handle_ping(self, request: web.Request) -> web.Response:
        return make_json_response("pong")

    async def _handle_run_code(self, request: web.Request) -> web.StreamResponse:
        body = await read_model(request, RunCodeRequest)

        async def run_code() -> dict[str, Any]:
            try:
                return await self._code_runner.run_request(body)
            except CompilerUnavailableError as error:
                emit_event("request_failed", message=str(error))
                return make_error_response(str(error))

        result = self._run_job(request, run_code)
        return await respond_with_keepalive(request, result, make_error_response)

    async def _handle_verify(self, request: web.Request) -> web.Response:
        body = await read_model(request, VerifyRequest)
        grade, reward = await self._grade_reply(request, body.code, body.tests)
        names = ("passed", "verdict", "detail", "tests_passed", "tests_total", "results")
        return make_json_response(
            {"reward": reward} | {name: getattr(grade, name) for name in names}
        )

    async def _handle_reward(self, request: web.Request) -> web.Response:
        body = await read_model(request, RewardRequest)
        opening_tag = isinstance(body.prompt, str) and get_trailing_opening_tag(body.prompt)
        reply = (opening_tag or "") + body.response
        grade, reward = await self._grade_reply(request, reply, body.label)
        if reward is None:
            raise HttpError(422, f"label gives no grade: {grade.detail}")
        return make_json_response(reward)

    async def _grade_reply(
        self, request: web.Request, reply: str, tests: Any
    ) -> tuple[Grade, float | None]:
        try:
            task = CodeTask(id="request", instruction="", tests=parse_tests(tests))
        except BadInput as error:
            raise HttpError(400, str(error)) from None
        job = partial(task.grade_submission, extract_submission(task, reply), self._executor)
        grade = await self._run_job(request, job)
        return grade, compute_reward(task, grade)

    async def _run_job(self, request: web.Request, job: Callable[[], Awaitable[T]]) -> T:
        try:
            return await self._queue.run_job(request, job)
        except InfrastructureError as error:
            emit_event("request_failed", message=f"a request failed: {error}")
            is_permanent = isinstance(error, CompilerUnavailableError)
            status = _NOT_IMPLEMENTED_STATUS if is_permanent else RETRY_STATUS
            raise HttpError(status, str(error)) from None
