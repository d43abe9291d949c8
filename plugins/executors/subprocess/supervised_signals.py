"""Decides which processes a sandbox can signal, and keeps signals from failing supervised calls.

Until the supervisor has received a call, a signal handler without `SA_RESTART` makes it fail with
EINTR, which programs do not expect from `stat` or `mkdir`. So the supervisor adds that flag to the
handlers of the signals that arrive routinely: SIGCHLD, and the SIGALRM of the tester's timer.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import errno
import os
import struct
from contextlib import suppress
from functools import partial

from si2ca._plugins.executors.subprocess.supervised_call import (
    CallHandler,
    SupervisedCall,
    make_error,
)
from si2ca._plugins.executors.subprocess.syscall_policy import get_supervised_calls
from si2ca.core.verifier import processes

_SA_RESTART = 0x10000000
_SIGACTION = struct.Struct("QQ")  # The handler and the flags.
# The position of the signal number in each call. The first argument is the target.
_SIGNAL_INDICES = {"kill": 1, "tkill": 1, "tgkill": 2, "rt_sigqueueinfo": 1, "rt_tgsigqueueinfo": 2}


def get_signal_handlers(root_pid: int) -> dict[str, CallHandler]:
    """Return the handlers for the processes that can signal the descendants of `root_pid`."""
    return {
        **{name: partial(_handle_signal, name, root_pid) for name in _SIGNAL_INDICES},
        "pidfd_open": lambda call: _check_descendant(call.get_int(0), root_pid),
        "pidfd_send_signal": partial(_signal_descriptor, root_pid),
    }


def add_restart_flag(call: SupervisedCall) -> None:
    """Add `SA_RESTART` to the C library's copy of the argument of `rt_sigaction`."""
    with suppress(OSError):
        handler, flags = _SIGACTION.unpack(call.read_bytes(1, _SIGACTION.size))
        if handler > _signal.SIG_IGN and not flags & _SA_RESTART:
            call.write_memory(call.arguments[1], _SIGACTION.pack(handler, flags | _SA_RESTART))


def report_signals(wakeup_fd: int) -> None:
    """Let a `TesterInterrupter` see and interrupt the children that this process forks."""
    _signal.signal(_signal.SIGURG, lambda *_: None)
    _signal.set_wakeup_fd(wakeup_fd, warn_on_full_buffer=False)


class TesterInterrupter:
    """Interrupts the tester's blocking calls after SIGALRM, so that its Python handler runs.

    Attributes:
        read_fd: Receives the number of each signal that the tester gets.
        write_fd: The argument of `report_signals`.
        tester_pid: The process that last installed the handler.
        is_pending: Whether the handler may not have run yet. A supervised call clears it.
    """

    def __init__(self) -> None:
        self.read_fd, self.write_fd = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.tester_pid, self.is_pending = 0, False

    def read_signals(self) -> None:
        self.is_pending |= _signal.SIGALRM in os.read(self.read_fd, 4096)

    def interrupt_if_blocked(self) -> None:
        """Send SIGURG if the tester is blocked in a call that is not supervised."""
        try:
            with open(f"/proc/{self.tester_pid}/syscall", "rb", buffering=0) as file:
                state = file.read().split()[0]
            if state == b"running" or int(state) in get_supervised_calls():
                return
            if processes.is_descendant(self.tester_pid, os.getpid()):
                os.kill(self.tester_pid, _signal.SIGURG)
        except OSError:  # It has exited.
            pass
        self.is_pending = False


def _check_descendant(pid: int, root_pid: int) -> None:
    if not processes.is_descendant(pid, root_pid):
        raise make_error(errno.ESRCH)


def _signal_descriptor(root_pid: int, call: SupervisedCall) -> int:
    """Send the signal from here, because another thread could replace the descriptor."""
    pid = int(
        call.read_descriptor_info(call.get_int(0)).partition(b"\nPid:")[2].partition(b"\n")[0]
    )
    _check_descendant(pid, root_pid)
    os.kill(pid, call.get_int(1))
    return 0


def _handle_signal(name: str, root_pid: int, call: SupervisedCall) -> int | None:
    """Emulate a PID namespace whose init process, which ignores signals, is `root_pid`."""
    target, signal_number = call.get_int(0), call.get_int(_SIGNAL_INDICES[name])
    if not processes.is_descendant(root_pid, os.getpid()):  # It has exited, so its PID is free.
        raise make_error(errno.ESRCH)
    if name == "kill" and target <= 0 and target != -1:
        group = -target or os.getpgid(call.thread_id)
        if group in processes.ProcessTree(root_pid).groups.values():
            return 0 if group == root_pid else None
    elif name == "kill" and target == -1:
        pids = set(processes.ProcessTree(root_pid).pids) - {call.thread_id}
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal_number)
        if pids:
            return 0
    elif name == "kill" and target == processes.ALL_DESCENDANTS_PID:
        signal_descendants(root_pid, signal_number)
        return 0
    elif target == root_pid:
        return 0
    elif processes.is_descendant(target, root_pid):
        return None
    raise make_error(errno.ESRCH)


def signal_descendants(root_pid: int, signal_number: int) -> None:
    """Signal whole process groups, which also reaches the children that are being forked."""
    tree, root_group = processes.ProcessTree(root_pid), os.getpgid(root_pid)
    for target in {pid if group == root_group else -group for pid, group in tree.groups.items()}:
        # A process that is being reaped reports the group 0, or -1 on some kernels.
        if abs(target) > 1:
            with suppress(ProcessLookupError):
                os.kill(target, signal_number)
