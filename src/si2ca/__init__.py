"""Better training data for coding agents: branch, self-judge, verify by execution."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from si2ca.commands.build_tasks import build_tasks as build_tasks
    from si2ca.commands.check_tasks import check_tasks as check_tasks
    from si2ca.commands.compete import compete as compete
    from si2ca.commands.curate import curate as curate
    from si2ca.commands.doctor import doctor as doctor
    from si2ca.commands.evaluate import eval as eval
    from si2ca.commands.export import export as export
    from si2ca.commands.import_runs import import_runs as import_runs
    from si2ca.commands.improve import improve as improve
    from si2ca.commands.plugins import plugins as plugins
    from si2ca.commands.report import report as report
    from si2ca.commands.screen import screen as screen
    from si2ca.commands.search import search as search
    from si2ca.commands.serve_proxy import serve_proxy as serve_proxy
    from si2ca.commands.serve_sandbox import serve_sandbox as serve_sandbox
    from si2ca.commands.train import train as train
    from si2ca.commands.verify import verify as verify
    from si2ca.core.async_sandbox import AsyncSandbox as AsyncSandbox
    from si2ca.core.environments.shell import make_shell_action as make_shell_action
    from si2ca.core.errors import BadInput as BadInput
    from si2ca.core.errors import ContextOverflow as ContextOverflow
    from si2ca.core.errors import InfrastructureError as InfrastructureError
    from si2ca.core.errors import Si2caError as Si2caError
    from si2ca.core.grading import Grade as Grade
    from si2ca.core.grading import Tests as Tests
    from si2ca.core.hookspecs import hookimpl as hookimpl
    from si2ca.core.interfaces.environment import Action as Action
    from si2ca.core.interfaces.environment import Environment as Environment
    from si2ca.core.interfaces.environment import EpisodeConfig as EpisodeConfig
    from si2ca.core.interfaces.environment import Observation as Observation
    from si2ca.core.interfaces.executor import CommandResult as CommandResult
    from si2ca.core.interfaces.executor import Executor as Executor
    from si2ca.core.interfaces.executor import Workspace as Workspace
    from si2ca.core.interfaces.judge import Case as Case
    from si2ca.core.interfaces.judge import Judge as Judge
    from si2ca.core.interfaces.judge import Score as Score
    from si2ca.core.interfaces.model import Likelihood as Likelihood
    from si2ca.core.interfaces.model import Message as Message
    from si2ca.core.interfaces.model import Model as Model
    from si2ca.core.interfaces.model import Reply as Reply
    from si2ca.core.interfaces.model import Request as Request
    from si2ca.core.interfaces.model import ToolCall as ToolCall
    from si2ca.core.interfaces.scaffold import EnvironmentWrapper as EnvironmentWrapper
    from si2ca.core.interfaces.scaffold import Scaffold as Scaffold
    from si2ca.core.interfaces.strategy import Branch as Branch
    from si2ca.core.interfaces.strategy import Draft as Draft
    from si2ca.core.interfaces.strategy import Progress as Progress
    from si2ca.core.interfaces.strategy import Strategy as Strategy
    from si2ca.core.interfaces.task import Task as Task
    from si2ca.core.interfaces.task import TaskSource as TaskSource
    from si2ca.core.interfaces.trainer import Trainer as Trainer
    from si2ca.core.interfaces.trainer import TrainerOutput as TrainerOutput
    from si2ca.core.interfaces.trainer import TrainingJob as TrainingJob
    from si2ca.core.interfaces.usage import Usage as Usage
    from si2ca.core.reward import ExecutionReward as ExecutionReward
    from si2ca.core.sandbox import Sandbox as Sandbox
    from si2ca.core.tasks.code_task import CodeTask as CodeTask
    from si2ca.core.tool_environment import ShellEnvironmentFactory as ShellEnvironmentFactory
    from si2ca.core.training.conversations import Conversation as Conversation

# Names are imported on first use, so that `from si2ca import Sandbox` loads only the sandbox.
_EXPORTS_BY_MODULE = {
    "commands.build_tasks": "build_tasks",
    "commands.check_tasks": "check_tasks",
    "commands.compete": "compete",
    "commands.curate": "curate",
    "commands.doctor": "doctor",
    "commands.evaluate": "eval",
    "commands.export": "export",
    "commands.import_runs": "import_runs",
    "commands.improve": "improve",
    "commands.plugins": "plugins",
    "commands.report": "report",
    "commands.screen": "screen",
    "commands.search": "search",
    "commands.serve_proxy": "serve_proxy",
    "commands.serve_sandbox": "serve_sandbox",
    "commands.train": "train",
    "commands.verify": "verify",
    "core.environments.shell": "make_shell_action",
    "core.errors": "BadInput ContextOverflow InfrastructureError Si2caError",
    "core.grading": "Grade Tests",
    "core.hookspecs": "hookimpl",
    "core.interfaces.environment": "Action Environment EpisodeConfig Observation",
    "core.interfaces.executor": "CommandResult Executor Workspace",
    "core.interfaces.judge": "Case Judge Score",
    "core.interfaces.model": "Likelihood Message Model Reply Request ToolCall",
    "core.interfaces.scaffold": "EnvironmentWrapper Scaffold",
    "core.interfaces.strategy": "Branch Draft Progress Strategy",
    "core.interfaces.task": "Task TaskSource",
    "core.interfaces.trainer": "Trainer TrainerOutput TrainingJob",
    "core.interfaces.usage": "Usage",
    "core.reward": "ExecutionReward",
    "core.async_sandbox": "AsyncSandbox",
    "core.sandbox": "Sandbox",
    "core.tasks.code_task": "CodeTask",
    "core.tool_environment": "ShellEnvironmentFactory",
    "core.training.conversations": "Conversation",
}
_MODULE_BY_EXPORT = {
    name: module for module, names in _EXPORTS_BY_MODULE.items() for name in names.split()
}

# Hidden from type checkers, which would otherwise accept any misspelled name.
if not TYPE_CHECKING:
    # A star import must not shadow the built-in `eval`.
    __all__ = [name for name in _MODULE_BY_EXPORT if name != "eval"]

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_BY_EXPORT:
            raise AttributeError(f"module 'si2ca' has no attribute {name!r}")
        return getattr(importlib.import_module(f"si2ca.{_MODULE_BY_EXPORT[name]}"), name)


def __dir__() -> list[str]:
    return sorted(_MODULE_BY_EXPORT)
