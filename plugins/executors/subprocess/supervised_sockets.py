"""Lets a sandbox communicate with its own servers only, without a network namespace.

The supervisor performs `bind`, `listen` and `connect` on a socket of its own, and puts that in
place of the caller's. `getsockname` and `getpeername` return the addresses that were requested.
"""

from __future__ import annotations

import _socket
import errno
import os
import struct
from contextlib import closing
from functools import partial
from typing import Any, Callable, NamedTuple

from si2ca._plugins.executors.subprocess.supervised_call import (
    AT_FDCWD,
    CallHandler,
    SupervisedCall,
    make_error,
)
from si2ca._plugins.executors.subprocess.supervised_files import check_writable
from si2ca._plugins.executors.subprocess.virtual_loopback import (
    VirtualLoopback,
    get_family,
    get_source_address,
)
from si2ca._plugins.executors.subprocess.virtual_paths import PathResolver

_MAX_ADDRESS_BYTES, _MAX_DATAGRAM_BYTES = 128, 1 << 16
_MAX_BOUND_SOCKETS, _MAX_SOCKET_RECORDS = 64, 4096
_CONNECT_TIMEOUT_SECONDS = 30
_IP_ADDRESS_BYTES = {_socket.AF_INET: 16, _socket.AF_INET6: 28}
_LENGTH = struct.Struct("I")


class _SocketRecord(NamedTuple):
    local_address: bytes = b""
    peer_address: bytes = b""
    datagram_port: int = 0
    """The actual port of a UDP socket."""


class SocketSupervisor:
    """Handles the socket calls of one sandbox.

    Args:
        record_change: Called after a socket was bound, which may outlast the caller.
    """

    def __init__(self, record_change: Callable[[], None]) -> None:
        self._record_change = record_change
        self._loopback = VirtualLoopback()
        self._abstract_prefix = b"\0" + os.urandom(7).hex().encode()
        # The key of a socket is the target of its link in /proc, which contains its inode.
        self._records: dict[str, _SocketRecord] = {}
        self._bound_sockets: dict[str, _socket.socket] = {}
        """The sockets that may yet be passed to `listen`."""

    def get_handlers(self, resolver: PathResolver, has_loopback: bool) -> dict[str, CallHandler]:
        """Return the handlers for the processes that share `resolver`."""
        return {
            "socket": self._create_datagram_socket,
            "socketpair": _create_datagram_pair,
            "bind": partial(self._bind_socket, resolver),
            "listen": self._listen_on_socket,
            "connect": partial(self._connect_socket, resolver, has_loopback),
            "sendto": self._send_data,
            "getsockname": lambda call: _return_address(call, self._get_record(call).local_address),
            "getpeername": lambda call: _return_address(call, self._get_record(call).peer_address),
        }

    def _create_datagram_socket(self, call: SupervisedCall) -> int:
        family, flags = call.get_int(0), call.get_int(1)
        with closing(self._loopback.create_socket(family, _socket.SOCK_DGRAM)) as socket:
            wildcard_address = struct.pack("H", family).ljust(_IP_ADDRESS_BYTES[family], b"\0")
            self._bind_ip_socket(socket, wildcard_address)
            socket.setblocking(not flags & os.O_NONBLOCK)
            return call.return_descriptor(socket.fileno(), flags)

    def _bind_socket(self, resolver: PathResolver, call: SupervisedCall) -> int:
        address, is_datagram = _read_address(call, 1), self._get_record(call).datagram_port
        if get_family(address) == _socket.AF_UNIX:
            socket = _socket.socket(_socket.AF_UNIX)
        else:
            socket_type = _socket.SOCK_DGRAM if is_datagram else _socket.SOCK_STREAM
            socket = self._loopback.create_socket(get_family(address), socket_type)
        with closing(socket):
            if socket.family == _socket.AF_UNIX:
                self._bind_unix_socket(resolver, call, socket, address)
            else:
                self._bind_ip_socket(socket, address)
            self._record_change()
            _replace_socket(call, socket)
            if socket.type == _socket.SOCK_STREAM:
                key = _get_own_key(socket)
                self._bound_sockets[key] = _socket.socket(fileno=socket.detach())
                if len(self._bound_sockets) > _MAX_BOUND_SOCKETS:
                    self._bound_sockets.pop(next(iter(self._bound_sockets))).close()
        return 0

    def _bind_ip_socket(self, socket: _socket.socket, address: bytes) -> None:
        local_address = self._loopback.bind_socket(socket, address)
        port = socket.getsockname()[1] if socket.type == _socket.SOCK_DGRAM else 0
        self._add_record(_get_own_key(socket), _SocketRecord(local_address, b"", port))

    def _bind_unix_socket(
        self, resolver: PathResolver, call: SupervisedCall, socket: _socket.socket, address: bytes
    ) -> None:
        if path := _get_unix_path(address):
            entry = resolver.resolve_entry(call, AT_FDCWD, path)
            directory, name = os.path.split(entry.host_path)
            if not entry.is_writable:
                raise make_error(errno.EROFS if os.path.isdir(directory) else errno.ENOENT)
            os.chdir(directory)  # The whole host path may be too long for an address.
            socket.bind(name)
        else:
            for key in list(self._bound_sockets):  # The caller may have closed its copy.
                if self._records.get(key) == _SocketRecord(address):
                    self._bound_sockets.pop(key).close()
            socket.bind(self._abstract_prefix + address[3:])
        self._add_record(_get_own_key(socket), _SocketRecord(address))

    def _listen_on_socket(self, call: SupervisedCall) -> int:
        bound_socket = self._bound_sockets.pop(_get_caller_key(call), None)
        if bound_socket:  # Otherwise it is listening already, or unbound and stays unusable.
            with closing(bound_socket):
                bound_socket.listen(call.get_int(1))
        return 0

    def _connect_socket(
        self, resolver: PathResolver, has_loopback: bool, call: SupervisedCall
    ) -> int:
        record = self._get_record(call)
        if record.datagram_port and get_family(call.read_bytes(1, 2)) == _socket.AF_UNSPEC:
            self._add_record(_get_caller_key(call), record._replace(peer_address=b""))
            return 0
        address = _read_address(call, 1)
        destination: Any
        if get_family(address) == _socket.AF_UNIX:
            socket = _socket.socket(_socket.AF_UNIX)
            destination = self._abstract_prefix + address[3:]
            if path := _get_unix_path(address):
                file = resolver.resolve_path(call, AT_FDCWD, path)
                check_writable(file, errno.ECONNREFUSED)
                destination = f"/proc/self/fd/{call.open_temporarily(file.host_path, os.O_PATH)}"
        elif not has_loopback:
            raise make_error(errno.ENETUNREACH)
        elif record.datagram_port:
            local_address = get_source_address(record.local_address, address)
            record = record._replace(local_address=local_address, peer_address=address)
            self._add_record(_get_caller_key(call), record)
            return 0
        else:
            socket = self._loopback.create_socket(get_family(address), _socket.SOCK_STREAM)
            destination = self._loopback.find_server(socket, address)
        self._add_record(_get_own_key(socket), _SocketRecord(peer_address=address))
        # `connect` blocks while the server's backlog is full.
        call.respond_in_thread(partial(_connect_and_replace, socket, destination))
        return 0

    def _send_data(self, call: SupervisedCall) -> int | None:
        record = self._get_record(call)
        if not record.datagram_port:  # The kernel refuses if this has become a UDP socket.
            return None
        if not (call.arguments[4] or record.peer_address):
            raise make_error(errno.EDESTADDRREQ)
        if call.arguments[2] > _MAX_DATAGRAM_BYTES:
            raise make_error(errno.EMSGSIZE)
        address = _read_address(call, 4) if call.arguments[4] else record.peer_address
        family, data = get_family(record.local_address), call.read_bytes(1, call.arguments[2])
        try:
            self._loopback.send_datagram(family, record.datagram_port, address, data)
        except ConnectionRefusedError:
            if record.peer_address:
                raise
        return len(data)

    def _get_record(self, call: SupervisedCall) -> _SocketRecord:
        return self._records.get(_get_caller_key(call), _SocketRecord())

    def _add_record(self, key: str, record: _SocketRecord) -> None:
        self._records[key] = record
        if len(self._records) > _MAX_SOCKET_RECORDS:
            # A server's record must outlast those of its clients.
            keys = (key for key, old in self._records.items() if old.peer_address)
            del self._records[next(keys, next(iter(self._records)))]


def _create_datagram_pair(call: SupervisedCall) -> int:
    """Substitute `SOCK_SEQPACKET`, which keeps message boundaries and reaches only its peer."""
    flags, fds = call.get_int(1), []
    for socket in _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET):
        socket.setblocking(not flags & os.O_NONBLOCK)
        fds.append(call.add_descriptor(call.close_afterward(socket.detach()), flags))
    call.write_memory(call.arguments[3], struct.pack("2i", *fds))
    return 0


def _get_caller_key(call: SupervisedCall) -> str:
    try:
        key = os.readlink(call.get_descriptor_path(call.get_int(0)))
    except FileNotFoundError:
        raise make_error(errno.EBADF) from None
    if not key.startswith("socket:"):
        raise make_error(errno.ENOTSOCK)
    return key


def _get_own_key(socket: _socket.socket) -> str:
    return f"socket:[{os.fstat(socket.fileno()).st_ino}]"


def _read_address(call: SupervisedCall, index: int) -> bytes:
    address = call.read_bytes(index, min(max(call.get_int(index + 1), 2), _MAX_ADDRESS_BYTES))
    if get_family(address) not in (_socket.AF_UNIX, *_IP_ADDRESS_BYTES):
        raise make_error(errno.EAFNOSUPPORT)
    return address


def _return_address(call: SupervisedCall, address: bytes) -> int | None:
    if not address:
        return None
    (max_length,) = _LENGTH.unpack(call.read_bytes(2, _LENGTH.size))
    call.write_memory(call.arguments[1], address[:max_length])
    call.write_memory(call.arguments[2], _LENGTH.pack(len(address)))
    return 0


def _get_unix_path(address: bytes) -> str:
    """Return the path in a Unix socket address, or "" if the address is abstract."""
    return os.fsdecode(address[2:].partition(b"\0")[0])


def _connect_and_replace(socket: _socket.socket, destination: Any, call: SupervisedCall) -> int:
    with closing(socket):
        socket.settimeout(_CONNECT_TIMEOUT_SECONDS)
        socket.connect(destination)
        _replace_socket(call, socket)
    return 0


def _replace_socket(call: SupervisedCall, socket: _socket.socket) -> None:
    """Put `socket` in place of the call's first argument, and keep that descriptor's flags."""
    flags = int(call.read_descriptor_info(call.get_int(0)).partition(b"flags:")[2].split()[0], 8)
    socket.setblocking(not flags & os.O_NONBLOCK)
    call.replace_descriptor(call.get_int(0), socket.fileno(), flags)
