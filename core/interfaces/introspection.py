"""Finds the attribute names that a plugin's code refers to, without running it."""

import inspect
from collections.abc import Iterator
from functools import cached_property
from types import CodeType, FunctionType


def find_referenced_names(subclass: type, base: type) -> set[str]:
    """Return the names and string constants in the methods that `subclass` adds to `base`.

    The global functions that those methods call, directly or not, are included if they are defined
    in the caller's top-level package.
    """
    members = (
        member
        for cls in subclass.__mro__
        if cls not in base.__mro__
        for member in vars(cls).values()
    )
    pending = [function for member in members if (function := _get_function(member))]
    visited = set(pending)
    names: set[str] = set()
    while pending:
        caller = pending.pop()
        for name in _iterate_names(caller.__code__):
            names.add(name)
            callee = _get_function(caller.__globals__.get(name))
            if callee and callee not in visited and _get_package(callee) == _get_package(caller):
                visited.add(callee)
                pending.append(callee)
    return names


def _get_function(member: object) -> FunctionType | None:
    if isinstance(member, property):
        member = member.fget
    elif isinstance(member, cached_property):
        member = member.func
    elif isinstance(member, classmethod):
        member = member.__func__
    if callable(member) and not isinstance(member, type):
        member = inspect.unwrap(member)
    return member if isinstance(member, FunctionType) else None


def _get_package(function: FunctionType) -> str:
    return (function.__module__ or "").partition(".")[0]


def _iterate_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_names(constant)
        elif isinstance(constant, str):
            yield constant
