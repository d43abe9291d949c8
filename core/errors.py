"""The exception hierarchy, and one-line formatting of exceptions."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class Si2caError(Exception):
    """The base class of every exception that si2ca raises deliberately."""

    http_status: int | None = None
    """The status of the model server's response that caused the error, if there was one."""


class BadInput(Si2caError, ValueError):
    """A file, spec or option is invalid, and the user must fix it.

    The message is one line that names the input, the invalid value and the fix.
    """


class InfrastructureError(Si2caError):
    """A model endpoint or an executor failed, possibly transiently.

    The episode gets the status `error` instead of a reward, and is retried on resume.
    """


class TaskDefectError(InfrastructureError):
    """A task gives no trustworthy reward in this environment. `tasks check` flags it.

    Args:
        flag: The kind of defect, in a few words.
        detail: One line about this occurrence.
        output: The output of the command that failed.
    """

    def __init__(self, flag: str, detail: str, output: str = "") -> None:
        super().__init__(flag, detail, output)
        self.flag, self.detail, self.output = flag, detail, output

    def __str__(self) -> str:
        return f"{self.flag}: {self.detail}"


class UnsolvableTaskError(TaskDefectError):
    """A task fails in this environment whatever the submission, as its reference solution does.

    A run excludes the task and counts it as flagged. It checks the task again on resume.
    """


class ContextOverflow(Si2caError):
    """The request exceeds the model's context length, so retrying it cannot succeed."""


class RunStoppedError(Si2caError):
    """The run cannot continue now. Repeating the command resumes it."""


class BudgetExceededError(RunStoppedError):
    """The next request could exceed the token or money budget."""


def format_validation_error(error: "ValidationError") -> str:
    """Return one line with the first three fields that failed validation, and the reasons."""
    messages = []
    for detail in error.errors(include_url=False)[:3]:
        field = ".".join(map(str, detail["loc"]))
        reason = detail["msg"].removeprefix("Value error, ")
        if detail["type"] == "extra_forbidden":
            reason = "no such option"
        elif detail["type"] == "frozen_instance":
            reason = "cannot be set, since instances are frozen"
        messages.append(f"{field}: {reason}" if field else reason)
    return "; ".join(messages)


def format_exception(error: BaseException) -> str:
    """Return a one-line description of an exception that a plugin raised."""
    from pydantic import ValidationError

    if isinstance(error, ValidationError):
        return f"{error.title}: {format_validation_error(error)}"
    prefix = "" if isinstance(error, Si2caError) else f"{type(error).__name__}: "
    # pydantic ends its messages with a link to its documentation.
    return " ".join(f"{prefix}{error}".partition("For further information visit")[0].split())
