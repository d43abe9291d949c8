"""System calls that drop privileges irreversibly: resource limits, capabilities and seccomp."""

from __future__ import annotations

import ctypes
import errno
import os
import resource
import struct
from typing import Any, Tuple

CLONE_NEWUSER = 0x10000000
PR_SET_DUMPABLE, PR_SET_SECCOMP, PR_GET_SECUREBITS, PR_SET_SECUREBITS = 4, 22, 27, 28
PR_SET_CHILD_SUBREAPER, PR_SET_NO_NEW_PRIVS, PR_CAP_AMBIENT = 36, 38, 47
_CAP_DAC_OVERRIDE, _SECBIT_NO_SETUID_FIXUP, _PR_CAP_AMBIENT_RAISE = 1, 4, 2
_THREAD_STACK_ALLOWANCE_MB = 1280

_libc = ctypes.CDLL(None, use_errno=True)

# For each architecture: its index in the pairs of system call numbers below, and its AUDIT_ARCH.
_ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
# These create kernel state that outlives a job, or bypass the filter. They fail with ENOSYS.
_BLOCKED_SYSCALLS = {
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    "mq_open": (240, 180),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "syslog": (103, 116),
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
    "ioprio_set": (251, 30),
    "io_uring_setup": (425, 425),
    "clone3": (435, 435),
    "memfd_secret": (447, 447),
}
# These can act on any process of the same user, so their target must be 0, the caller.
_SELF_ONLY_SYSCALLS = {
    "prlimit64": (302, 261),
    "setpriority": (141, 140),
    "sched_setparam": (142, 118),
    "sched_setscheduler": (144, 119),
    "sched_setaffinity": (203, 122),
    "sched_setattr": (314, 274),
}
_MEMFD_CREATE, _SOCKET, _CLONE, _UNSHARE = (319, 279), (41, 198), (56, 220), (272, 97)
# Unix, IPv4, IPv6 and netlink. vsock has no namespace, so it would reach the host.
_NAMESPACED_SOCKET_FAMILIES = (1, 2, 10, 16)
_SECCOMP = (317, 277)
_SECCOMP_SET_MODE_FILTER, _SECCOMP_NEW_LISTENER, _SECCOMP_WAIT_KILLABLE_RECV = 1, 8, 32
_X32_SYSCALL_BIT = 0x40000000
BPF_LOAD, BPF_JEQ, BPF_JGE, BPF_JSET, BPF_RET = 0x20, 0x15, 0x35, 0x45, 0x06

Instruction = Tuple[int, int, int, int]
"""A classic BPF instruction: the opcode, the jumps if true and if false, and the operand."""
ALLOW = (BPF_RET, 0, 0, 0x7FFF0000)


def call_libc(name: str, *arguments: Any) -> int:
    """Call a function of the C library, and raise `OSError` if it returns -1."""
    c_arguments = [ctypes.c_long(a) if isinstance(a, int) else a for a in arguments]
    result: int = getattr(_libc, name)(*c_arguments)
    if result == -1:
        error_number = ctypes.get_errno()
        raise OSError(error_number, f"{name}: {os.strerror(error_number)}")
    return result


def prctl(option: int, arg2: int, arg3: Any = 0) -> None:
    """Call prctl(2)."""
    call_libc("prctl", option, arg2, arg3, 0, 0)


def set_resource_limit(resource_id: int, limit: int) -> None:
    """Set the soft and hard limit of a resource to `limit`, or to the hard limit if it is lower."""
    hard_limit = resource.getrlimit(resource_id)[1]
    limit = limit if hard_limit == resource.RLIM_INFINITY else min(limit, hard_limit)
    resource.setrlimit(resource_id, (limit, limit))


def limit_memory(memory_mb: int) -> None:
    """Make allocations far above `memory_mb` fail at once. Polling enforces the exact limit."""
    set_resource_limit(resource.RLIMIT_DATA, (memory_mb + _THREAD_STACK_ALLOWANCE_MB) << 20)
    set_resource_limit(resource.RLIMIT_CORE, 0)


def drop_privileges(*, allow_memfd: bool = False, keep_dac_override: bool = False) -> None:
    """Drop capabilities, make this process's memory unreadable, and install a seccomp filter.

    Args:
        allow_memfd: Whether the filter allows `memfd_create`.
        keep_dac_override: Whether to keep CAP_DAC_OVERRIDE, which ignores file permissions.

    Raises:
        OSError: The kernel rejects a call, or there is no filter for this architecture.
    """
    drop_capabilities(keep_dac_override)
    prctl(PR_SET_DUMPABLE, 0)
    deny = deny_with(errno.EPERM)
    blocked = [*_BLOCKED_SYSCALLS.values()] + ([] if allow_memfd else [_MEMFD_CREATE])
    branches = {numbers: [deny_with(errno.ENOSYS)] for numbers in blocked}
    for name, numbers in _SELF_ONLY_SYSCALLS.items():
        check_arg1 = [load_argument(1), (BPF_JEQ, 1, 0, 0), deny] if name == "setpriority" else []
        branches[numbers] = [load_argument(0), (BPF_JEQ, 1, 0, 0), deny, *check_arg1, ALLOW]
    deny_user_namespace = [load_argument(0), (BPF_JSET, 0, 1, CLONE_NEWUSER), deny, ALLOW]
    branches[_CLONE] = branches[_UNSHARE] = deny_user_namespace
    allow_families = [
        instruction
        for family in _NAMESPACED_SOCKET_FAMILIES
        for instruction in ((BPF_JEQ, 0, 1, family), ALLOW)
    ]
    branches[_SOCKET] = [load_argument(0), *allow_families, deny]
    install_seccomp_filter(branches, _X32_SYSCALL_BIT)


def keep_capabilities_on_setuid() -> None:
    """Stop changes of the user id from clearing capabilities, and `access` from ignoring them."""
    if not call_libc("prctl", PR_GET_SECUREBITS, 0, 0, 0, 0) & _SECBIT_NO_SETUID_FIXUP:
        prctl(PR_SET_SECUREBITS, _SECBIT_NO_SETUID_FIXUP)


def drop_capabilities(keep_dac_override: bool) -> None:
    """Drop all capabilities, optionally except CAP_DAC_OVERRIDE, and forbid gaining any."""
    capability_mask = keep_dac_override << _CAP_DAC_OVERRIDE
    if keep_dac_override:
        keep_capabilities_on_setuid()
    capability_sets = struct.pack("6I", capability_mask, capability_mask, capability_mask, 0, 0, 0)
    call_libc("capset", struct.pack("Ii", 0x20080522, 0), capability_sets)
    if keep_dac_override:
        prctl(PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE, _CAP_DAC_OVERRIDE)
    prctl(PR_SET_NO_NEW_PRIVS, 1)


def get_architecture() -> tuple[int, int]:
    """Return this machine's index in a pair of system call numbers, and its AUDIT_ARCH."""
    machine = os.uname().machine
    if machine not in _ARCHITECTURES:
        raise OSError(errno.ENOSYS, f"no system call filter for {machine}")
    return _ARCHITECTURES[machine]


def load_argument(index: int) -> Instruction:
    """Return the instruction that loads the low 32 bits of a system call's argument."""
    return (BPF_LOAD, 0, 0, 16 + 8 * index)


def deny_with(error_number: int) -> Instruction:
    return (BPF_RET, 0, 0, 0x00050000 | error_number)


def install_seccomp_filter(
    branches: dict[tuple[int, int], list[Instruction]],
    first_blocked_number: int,
    create_listener: bool = False,
) -> int:
    """Install a filter that allows the system calls for which it has no branch.

    Args:
        branches: The program for each system call, by its numbers on x86-64 and AArch64.
        first_blocked_number: Calls with this or a higher number fail with ENOSYS.
        create_listener: Whether to return a descriptor that receives the filter's notifications.
    """
    index, audit_arch = get_architecture()
    unimplemented = deny_with(errno.ENOSYS)
    instructions = [(BPF_LOAD, 0, 0, 4), (BPF_JEQ, 1, 0, audit_arch), unimplemented]
    instructions += [(BPF_LOAD, 0, 0, 0), (BPF_JGE, 0, 1, first_blocked_number), unimplemented]
    for numbers, body in branches.items():
        if numbers[index] >= 0:
            instructions += [(BPF_JEQ, 0, len(body), numbers[index]), *body]
    instructions.append(ALLOW)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *i) for i in instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    if not create_listener:
        return call_libc("prctl", PR_SET_SECCOMP, 2, program, 0, 0)
    flags = _SECCOMP_NEW_LISTENER | _SECCOMP_WAIT_KILLABLE_RECV
    return call_libc("syscall", _SECCOMP[index], _SECCOMP_SET_MODE_FILTER, flags, program)
