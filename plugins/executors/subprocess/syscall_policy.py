"""The seccomp filter that stands in for namespaces under Landlock.

A system call is allowed, denied, or passed to the supervisor. Each table maps a name to its numbers
on x86-64 and AArch64; -1 means that the architecture lacks the call.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import ctypes
import errno
import os
from functools import lru_cache
from typing import Callable, Tuple

from si2ca._plugins.executors.subprocess.supervised_call import (
    AT_EMPTY_PATH,
    AT_FDCWD,
    AT_SYMLINK_NOFOLLOW,
)
from si2ca.core.verifier import syscalls
from si2ca.core.verifier.syscalls import (
    ALLOW,
    BPF_JEQ,
    BPF_JSET,
    BPF_RET,
    Instruction,
    deny_with,
    load_argument,
)

NOTIFY = (BPF_RET, 0, 0, 0x7FC00000)
_BPF_AND = 0x54
_AF_UNIX, _AF_INET, _AF_INET6, _SOCK_STREAM, _SOCK_DGRAM, _SOCK_SEQPACKET = 1, 2, 10, 1, 2, 5
_IPPROTO_IP, _IPPROTO_TCP, _IPPROTO_UDP, _IPPROTO_IPV6 = 0, 6, 17, 41
_MSG_FASTOPEN, _AT_REMOVEDIR = 0x20000000, 0x200
# Later calls, such as `fchmodat2`, `setxattrat` and `file_setattr`, have older equivalents.
_FIRST_UNKNOWN_NUMBER = 450

_ATTRIBUTE_CALLS = [
    f"{prefix}{verb}xattr" for verb in ("set", "get", "list", "remove") for prefix in ("", "l", "f")
]
_SUPERVISED = {
    # Every call that takes or returns a path, and every change of metadata.
    "openat": (257, 56),
    "truncate": (76, 45),
    "mkdirat": (258, 34),
    "mknodat": (259, 33),
    "symlinkat": (266, 36),
    "linkat": (265, 37),
    "unlinkat": (263, 35),
    "renameat2": (316, 276),
    "newfstatat": (262, 79),
    "statx": (332, 291),
    "statfs": (137, 43),
    "faccessat2": (439, 439),
    "readlinkat": (267, 78),
    "getcwd": (79, 17),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "fchownat": (260, 54),
    "utimensat": (280, 88),
    "inotify_init1": (294, 26),
    "inotify_add_watch": (254, 27),
    **{name: (188 + offset, 5 + offset) for offset, name in enumerate(_ATTRIBUTE_CALLS)},
    "chdir": (80, 49),
    "execve": (59, 221),
    "execveat": (322, 281),
    # Below ABI 6, Landlock does not restrict signals.
    "kill": (62, 129),
    "tkill": (200, 130),
    "tgkill": (234, 131),
    "rt_sigqueueinfo": (129, 138),
    "rt_tgsigqueueinfo": (297, 240),
    "pidfd_open": (434, 434),
    "pidfd_send_signal": (424, 424),
    # No process can leave its group while the supervisor is killing groups.
    "setpgid": (109, 154),
    "setsid": (112, 157),
    "bind": (49, 200),
    "connect": (42, 203),
    "listen": (50, 201),
    "getsockname": (51, 204),
    "getpeername": (52, 205),
    # `install_filter` passes only some uses of these.
    "socket": (41, 198),
    "socketpair": (53, 199),
    "sendto": (44, 206),
    "rt_sigaction": (13, 134),
}
ArgumentConverter = Callable[..., Tuple[int, ...]]
_CWD, _CREAT_FLAGS = AT_FDCWD & 0xFFFFFFFF, os.O_CREAT | os.O_WRONLY | os.O_TRUNC
# The older forms of supervised calls: their numbers, the newer form and its arguments.
_CONVERTED: dict[str, tuple[tuple[int, int], str, ArgumentConverter]] = {
    "open": ((2, -1), "openat", lambda *a: (_CWD, *a)),
    "creat": ((85, -1), "openat", lambda *a: (_CWD, a[0], _CREAT_FLAGS, a[1])),
    "mkdir": ((83, -1), "mkdirat", lambda *a: (_CWD, *a)),
    "mknod": ((133, -1), "mknodat", lambda *a: (_CWD, *a)),
    "symlink": ((88, -1), "symlinkat", lambda *a: (a[0], _CWD, a[1])),
    "link": ((86, -1), "linkat", lambda *a: (_CWD, a[0], _CWD, a[1], 0)),
    "unlink": ((87, -1), "unlinkat", lambda *a: (_CWD, a[0], 0)),
    "rmdir": ((84, -1), "unlinkat", lambda *a: (_CWD, a[0], _AT_REMOVEDIR)),
    "rename": ((82, -1), "renameat2", lambda *a: (_CWD, a[0], _CWD, a[1], 0)),
    "renameat": ((264, 38), "renameat2", lambda *a: (*a[:4], 0)),
    "stat": ((4, -1), "newfstatat", lambda *a: (_CWD, *a[:2], 0)),
    "lstat": ((6, -1), "newfstatat", lambda *a: (_CWD, *a[:2], AT_SYMLINK_NOFOLLOW)),
    "access": ((21, -1), "faccessat2", lambda *a: (_CWD, *a[:2], 0)),
    "faccessat": ((269, 48), "faccessat2", lambda *a: (*a[:3], 0)),
    "readlink": ((89, -1), "readlinkat", lambda *a: (_CWD, *a)),
    "chmod": ((90, -1), "fchmodat", lambda *a: (_CWD, *a)),
    "chown": ((92, -1), "fchownat", lambda *a: (_CWD, *a[:3], 0)),
    "lchown": ((94, -1), "fchownat", lambda *a: (_CWD, *a[:3], AT_SYMLINK_NOFOLLOW)),
    "fchown": ((93, 55), "fchownat", lambda *a: (a[0], 0, *a[1:3], AT_EMPTY_PATH)),
    "inotify_init": ((253, -1), "inotify_init1", lambda *_: (0,)),
}
_UNIMPLEMENTED = {
    "ptrace": (101, 117),
    "process_vm_readv": (310, 270),
    "process_vm_writev": (311, 271),
    "process_madvise": (440, 440),
    "process_mrelease": (448, 448),
    "pidfd_getfd": (438, 438),
    "kcmp": (312, 272),
    "migrate_pages": (256, 238),
    "move_pages": (279, 239),
    # The host's System V objects and message queues.
    "shmat": (30, 196),
    "shmctl": (31, 195),
    "semop": (65, 193),
    "semtimedop": (220, 192),
    "semctl": (66, 191),
    "msgsnd": (69, 189),
    "msgrcv": (70, 188),
    "msgctl": (71, 187),
    "mq_unlink": (241, 181),
    # These look up a path, most of them before they check for a capability.
    "openat2": (437, 437),
    "utime": (132, -1),
    "utimes": (235, -1),
    "futimesat": (261, -1),
    "uselib": (134, -1),
    "fanotify_init": (300, 262),
    "name_to_handle_at": (303, 264),
    "open_by_handle_at": (304, 265),
    "chroot": (161, 51),
    "pivot_root": (155, 41),
    "mount": (165, 40),
    "umount2": (166, 39),
    "open_tree": (428, 428),
    "move_mount": (429, 429),
    "fspick": (433, 433),
    "mount_setattr": (442, 442),
    "quotactl": (179, 60),
}
_SETSOCKOPT, _IOCTL, _FCNTL, _PRCTL = (54, 208), (16, 29), (72, 25), (157, 167)
# `sendmsg` and `sendmmsg`, with the index of their flags.
_SEND_FLAG_INDICES = {(46, 211): 2, (307, 269): 3}
# FIONREAD, FIONBIO, FIONCLEX and FIOCLEX, then the requests that affect only the terminal.
_ALLOWED_IOCTLS = [0x541B, 0x5421, 0x5450, 0x5451, *range(0x5401, 0x5405), *range(0x5409, 0x5412)]
_ALLOWED_IOCTLS += [0x5413, 0x5414, 0x5420, 0x5422, 0x5429, 0x80045430, 0x40045431]
_ALLOWED_IOCTLS += [0x802C542A, 0x402C542B, 0x402C542C, 0x402C542D]
# F_SETOWN and F_SETOWN_EX direct SIGIO to any process; F_SETLEASE and F_NOTIFY watch host files.
_DENIED_FCNTLS = [8, 15, 1024, 1026]
# Joining a multicast group sends packets. TCP's MD5 keys keep the host out of a sandbox's servers.
_DENIED_SOCKET_OPTIONS = {
    _IPPROTO_IP: [35, 39, 42, 46],
    _IPPROTO_IPV6: [20, 27, 42, 46],
    _IPPROTO_TCP: [14, 32],
}

call_unchecked = ctypes.CDLL(None, use_errno=True).syscall
"""syscall(2), for frequent calls. It passes an `int` as 32 bits, and returns -1 on an error."""


@lru_cache(maxsize=None)
def get_call_number(name: str) -> int:
    return _SUPERVISED[name][syscalls.get_architecture()[0]]


def call_kernel(name: str, *arguments: object) -> int:
    """Make a supervised system call in this process."""
    return syscalls.call_libc("syscall", get_call_number(name), *arguments)


@lru_cache(maxsize=None)
def get_supervised_calls() -> dict[int, tuple[str, ArgumentConverter | None]]:
    """Return the name to handle each supervised number under, and its arguments' conversion."""
    index = syscalls.get_architecture()[0]
    return {
        **{numbers[index]: (name, None) for name, numbers in _SUPERVISED.items()},
        **{numbers[index]: (name, convert) for numbers, name, convert in _CONVERTED.values()},
    }


def get_call_forms(name: str) -> list[tuple[int, int]]:
    """Return the numbers of a supervised call and of its older forms."""
    return [_SUPERVISED[name], *(form[0] for form in _CONVERTED.values() if form[1] == name)]


def install_filter(has_loopback: bool) -> int:
    """Install the filter, and return the descriptor on which the supervisor receives calls."""
    branches = {numbers: [NOTIFY] for name in _SUPERVISED for numbers in get_call_forms(name)}
    branches.update({numbers: [deny_with(errno.ENOSYS)] for numbers in _UNIMPLEMENTED.values()})
    deny = deny_with(errno.EACCES)
    branches[_IOCTL] = [
        load_argument(1),
        *_require(_ALLOWED_IOCTLS, deny_with(errno.ENOTTY)),
        ALLOW,
    ]
    branches[_FCNTL] = [load_argument(1), *_match(_DENIED_FCNTLS, deny), ALLOW]
    # The supervisor could not read the paths of a process that is not dumpable.
    branches[_PRCTL] = [load_argument(0), *_match([syscalls.PR_SET_DUMPABLE], deny_with(0)), ALLOW]
    branches[_SUPERVISED["rt_sigaction"]] = [
        load_argument(0),
        *_require([_signal.SIGCHLD, _signal.SIGALRM], ALLOW),
        load_argument(1),
        *_match([0], ALLOW),
        NOTIFY,
    ]
    branches.update(_build_socket_branches(has_loopback))
    return syscalls.install_seccomp_filter(branches, _FIRST_UNKNOWN_NUMBER, create_listener=True)


def _build_socket_branches(has_loopback: bool) -> dict[tuple[int, int], list[Instruction]]:
    deny, unsupported = deny_with(errno.EACCES), deny_with(errno.ESOCKTNOSUPPORT)
    load_socket_type = [load_argument(1), (_BPF_AND, 0, 0, 0xF)]
    # A datagram socket of the kernel could send to any address without `connect`.
    check_unix_type = [*load_socket_type, *_require([_SOCK_STREAM], unsupported), ALLOW]
    branches = {
        _SUPERVISED["socket"]: [
            load_argument(0),
            *_run_if_equal(_AF_UNIX, check_unix_type),
            *_require([_AF_INET, _AF_INET6], unsupported),
            load_argument(2),
            *_require([0, _IPPROTO_TCP, _IPPROTO_UDP], deny_with(errno.EPROTONOSUPPORT)),
            *load_socket_type,
            *_match([_SOCK_DGRAM], NOTIFY),
            *_require([_SOCK_STREAM], unsupported),
            ALLOW,
        ],
        _SUPERVISED["socketpair"]: [
            load_argument(0),
            *_require([_AF_UNIX], deny),
            *load_socket_type,
            *_match([_SOCK_DGRAM], NOTIFY),
            *_require([_SOCK_STREAM, _SOCK_SEQPACKET], unsupported),
            ALLOW,
        ],
        _SETSOCKOPT: [load_argument(1)],
    }
    for level, options in _DENIED_SOCKET_OPTIONS.items():
        check_option = [load_argument(2), *_match(options, deny_with(errno.ENOPROTOOPT)), ALLOW]
        branches[_SETSOCKOPT] += _run_if_equal(level, check_option)
    branches[_SETSOCKOPT].append(ALLOW)
    for numbers, index in {**_SEND_FLAG_INDICES, _SUPERVISED["sendto"]: 3}.items():
        branches[numbers] = [load_argument(index), (BPF_JSET, 0, 1, _MSG_FASTOPEN), deny, ALLOW]
    if has_loopback:
        branches[_SUPERVISED["sendto"]][-1] = NOTIFY
    return branches


def _run_if_equal(value: int, instructions: list[Instruction]) -> list[Instruction]:
    return [(BPF_JEQ, 0, len(instructions), value), *instructions]


def _match(values: list[int], action: Instruction) -> list[Instruction]:
    """Return `action` if the accumulator equals one of `values`."""
    return [instruction for value in values for instruction in _run_if_equal(value, [action])]


def _require(values: list[int], action: Instruction) -> list[Instruction]:
    """Return `action` unless the accumulator equals one of `values`."""
    return [*((BPF_JEQ, len(values) - i, 0, value) for i, value in enumerate(values)), action]
