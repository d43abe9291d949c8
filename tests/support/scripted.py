"""Test doubles: a scripted model that replies with a function, and a task source over a list.

Load this file as a plugin: pass `plugin=PLUGIN`, `register_tasks(tasks)` and `Script(reply).spec`.
"""

import itertools
import sys
import types

from si2ca import Message, Model, Reply, TaskSource, Usage, hookimpl
from si2ca.core.text.code_blocks import format_code_block

PLUGIN = __file__

# The file is imported twice, by the tests and by the registry, and both must see one table.
_table = vars(sys.modules.setdefault("scripted_table", types.ModuleType("scripted_table")))
_name_counter = _table.setdefault("numbers", itertools.count())


def _register_object(value, name):
    name = name or f"n{next(_name_counter)}"
    _table[name] = value
    return name


class Script:
    """`reply(request, draw)` gives text or a Message, or raises. Requests are recorded."""

    def __init__(self, reply, *, one_draw_a_request=False, name=None):
        self.reply = reply
        self.one_draw_a_request = one_draw_a_request
        self.calls = []
        self.spec = f"scripted:{_register_object(self, name)}"


def register_tasks(tasks, name=None):
    """The spec of a task source that yields `tasks`."""
    return f"listed:{_register_object(tasks, name)}"


def make_code_reply(text):
    """A reply that holds `text` as its code."""
    return format_code_block(text)


def get_turn_index(request):
    """The turn that a policy request is for."""
    return sum(message.role == "assistant" for message in request.messages)


class ScriptedModel(Model):
    """A scripted model; a token is four characters."""

    main_option = "script"
    script: str

    async def generate(self, request, draws):
        script = _table[self.script]
        draws = draws[:1] if script.one_draw_a_request else draws
        script.calls.append((request, draws))
        prompt = sum(len(message.content) for message in request.messages) // 4
        replies = []
        for draw in draws:
            message = script.reply(request, draw)
            if isinstance(message, str):
                message = Message(role="assistant", content=message)
            usage = Usage(prompt=prompt, generated=len(message.content) // 4 + 1)
            shares_prompt = not script.one_draw_a_request
            replies.append(Reply(message=message, usage=usage, shares_prompt=shares_prompt))
        return replies

    async def supports_feature(self, feature):
        return feature == "tools"


class ListedTasks(TaskSource):
    """The tasks that a test registered."""

    main_option = "name"
    name: str

    def tasks(self):
        return _table[self.name]


@hookimpl
def si2ca_models():
    return {"scripted": ScriptedModel}


@hookimpl
def si2ca_task_sources():
    return {"listed": ListedTasks}
