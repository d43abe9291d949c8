"""Builds and enforces Landlock rulesets. See landlock(7)."""

from __future__ import annotations

import os
import stat
import struct
from contextlib import suppress
from typing import Iterable

from si2ca._plugins.executors.subprocess.mounts import DEVICES, is_inside
from si2ca.core.verifier import syscalls

MIN_ABI = 4
_SYS_CREATE_RULESET, _SYS_ADD_RULE, _SYS_RESTRICT_SELF = 444, 445, 446
_CREATE_RULESET_VERSION, _RULE_PATH_BENEATH = 1, 1
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR, _REMOVE_DIR = 1, 2, 4, 8, 16
_MAKE_CHAR, _MAKE_BLOCK, _TRUNCATE = 1 << 6, 1 << 11, 1 << 14
_FILE_RIGHTS = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE
_ABI_4_RIGHTS = (_TRUNCATE << 1) - 1
_TCP_BIND_AND_CONNECT, _SCOPE_SIGNAL = 3, 2


def get_abi() -> int:
    """Return the kernel's Landlock ABI version. Raises `OSError` if Landlock is unavailable."""
    return syscalls.call_libc("syscall", _SYS_CREATE_RULESET, 0, 0, _CREATE_RULESET_VERSION)


class Ruleset:
    """Denies all file access that is not allowed by a method."""

    def __init__(self, network_rights: int = 0, scopes: int = 0) -> None:
        attributes = struct.pack("3Q", _ABI_4_RIGHTS, network_rights, scopes)
        self._fd = syscalls.call_libc(
            "syscall", _SYS_CREATE_RULESET, attributes, len(attributes), 0
        )

    @classmethod
    def create_for_sandbox(cls, abi: int, scope_signals: bool) -> Ruleset:
        """Also deny TCP `bind` and `connect` and, from ABI 6, optionally signals to outsiders."""
        return cls(_TCP_BIND_AND_CONNECT, _SCOPE_SIGNAL if scope_signals and abi >= 6 else 0)

    def allow_supervision(self, visible_roots: Iterable[str], directory: str) -> None:
        """Allow what a supervisor does for a sandbox, whose files are under `directory`."""
        for path in visible_roots:
            self._add_rule(
                path, _FILE_RIGHTS if path in DEVICES else _EXECUTE | _READ_FILE | _READ_DIR
            )
        for path in ("/proc", "/dev/pts", "/dev/ptmx"):
            self._add_rule(path, _READ_FILE | _WRITE_FILE | _READ_DIR)
        self._add_rule(directory, _ABI_4_RIGHTS & ~(_MAKE_CHAR | _MAKE_BLOCK))
        self._add_rule(os.path.dirname(directory), _REMOVE_DIR)

    def allow_executing(self, paths: Iterable[str], masked_paths: list[str]) -> None:
        """Allow reading and executing the files under `paths`, except `masked_paths`."""
        for path in paths:
            masked_below = [masked for masked in masked_paths if is_inside(masked, path)]
            if not masked_below:
                self._add_rule(path, _EXECUTE | _READ_FILE)
            elif path not in masked_below:
                # Rules can only allow, so every sibling of a masked path needs its own.
                self.allow_executing([f"{path}/{name}" for name in os.listdir(path)], masked_below)

    def allow_opening(self, directory: str) -> None:
        """Allow opening the existing files under `directory`, but no change of its entries."""
        self._add_rule(directory, _EXECUTE | _READ_FILE | _WRITE_FILE)

    def restrict_thread(self) -> None:
        """Enforce the rules on the calling thread and its future children, irreversibly."""
        syscalls.prctl(syscalls.PR_SET_NO_NEW_PRIVS, 1)
        syscalls.call_libc("syscall", _SYS_RESTRICT_SELF, self._fd, 0)

    def close(self) -> None:
        os.close(self._fd)

    def _add_rule(self, path: str, rights: int) -> None:
        with suppress(FileNotFoundError, PermissionError):
            fd = os.open(path, os.O_PATH | os.O_NOFOLLOW)
            try:
                mode = os.fstat(fd).st_mode
                if not stat.S_ISLNK(mode):  # A link is readable if its target is.
                    rule = struct.pack(
                        "=Qi", rights if stat.S_ISDIR(mode) else rights & _FILE_RIGHTS, fd
                    )
                    syscalls.call_libc(
                        "syscall", _SYS_ADD_RULE, self._fd, _RULE_PATH_BENEATH, rule, 0
                    )
            finally:
                os.close(fd)
