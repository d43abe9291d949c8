"""A sandbox's loopback interface, without a network namespace.

Each sandbox gets two random addresses in 127.0.0.0/8, which stand for the IPv4 and the IPv6
loopback addresses. Its TCP sockets share an MD5 signature key, and its UDP sockets accept only a
third random source address, so they drop the packets of the host's programs.
"""

from __future__ import annotations

import _socket
import ctypes
import errno
import os
import struct
from contextlib import closing, suppress

from si2ca._plugins.executors.subprocess.supervised_call import make_error
from si2ca.core.verifier.syscalls import BPF_JEQ, BPF_LOAD, BPF_RET

_LISTEN_STATE = "0A"
_IPV4_MAPPED_PREFIX = bytes(10) + b"\xff\xff"
_SO_BINDTODEVICE, _SO_ATTACH_FILTER, _SO_LOCK_FILTER = 25, 26, 44
_TCP_MD5SIG_EXT, _TCP_MD5SIG_FLAG_PREFIX = 32, 1
_SOURCE_ADDRESS_OFFSET = (-0x100000 + 12) & 0xFFFFFFFF  # From SKF_NET_OFF, the IP header.


class VirtualLoopback:
    """Binds and connects the supervisor's sockets. An address is a packed `sockaddr`."""

    def __init__(self) -> None:
        self._own_hosts = {_socket.AF_INET: _make_host(), _socket.AF_INET6: _make_host()}
        self._sender_host, self._key = _make_host(), os.urandom(16)
        self._substitute_ports: dict[tuple[int, bytes, int], int] = {}
        """The actual port, by type, host and port, where a server on the host was using that."""

    def create_socket(self, family: int, socket_type: int) -> _socket.socket:
        """Create a socket. One for UDP can only receive, and `send_datagram` sends for it."""
        socket = _socket.socket(family, socket_type)
        if family == _socket.AF_INET6:
            socket.setsockopt(_socket.IPPROTO_IPV6, _socket.IPV6_V6ONLY, 0)
        if socket_type == _socket.SOCK_STREAM:
            socket.setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR, 1)
            with suppress(OSError):  # The kernel may lack CONFIG_TCP_MD5SIG.
                self._sign_segments(socket)
        else:
            self._restrict_datagrams(socket)
        return socket

    def bind_socket(self, socket: _socket.socket, address: bytes) -> bytes:
        """Bind `socket`, and return `address` with the port that the sandbox should see."""
        port, own_host = (
            _get_local_port(address, errno.EADDRNOTAVAIL),
            self._own_hosts[socket.family],
        )
        if port and self._find_server_port(socket.type, own_host, port):
            raise make_error(errno.EADDRINUSE)
        self._substitute_ports.pop((socket.type, own_host, port), None)
        try:
            socket.bind((_format_host(socket, own_host), port))
        except OSError as error:
            if error.errno not in (errno.EADDRINUSE, errno.EACCES):
                raise
            socket.bind((_format_host(socket, own_host), 0))
            self._substitute_ports[socket.type, own_host, port] = socket.getsockname()[1]
        return address[:2] + (port or socket.getsockname()[1]).to_bytes(2, "big") + address[4:]

    def find_server(self, socket: _socket.socket, address: bytes) -> tuple[str, int]:
        """Return the actual address at which `socket` reaches the sandbox's server on `address`."""
        port = _get_local_port(address, errno.ENETUNREACH)
        # Without this check, packets could reach a host server that is bound to 0.0.0.0.
        for host in (self._own_hosts[socket.family], *self._own_hosts.values()):
            if actual_port := self._find_server_port(socket.type, host, port):
                return _format_host(socket, host), actual_port
        raise make_error(errno.ECONNREFUSED)

    def send_datagram(self, family: int, source_port: int, address: bytes, data: bytes) -> None:
        """Send `data` as if from the socket whose actual port is `source_port`."""
        with closing(_socket.socket(family, _socket.SOCK_DGRAM)) as socket:
            destination = self.find_server(socket, address)
            socket.bind((_format_host(socket, self._sender_host), source_port))
            socket.sendto(data, _socket.MSG_DONTWAIT, destination)

    def _sign_segments(self, socket: _socket.socket) -> None:
        any_host = bytes(6) + _IPV4_MAPPED_PREFIX if socket.family == _socket.AF_INET6 else b""
        fields = socket.family, any_host, _TCP_MD5SIG_FLAG_PREFIX, 0, len(self._key), 0, self._key
        socket.setsockopt(
            _socket.IPPROTO_TCP, _TCP_MD5SIG_EXT, struct.pack("H126sBBHi80s", *fields)
        )

    def _restrict_datagrams(self, socket: _socket.socket) -> None:
        with suppress(OSError):  # It reports ENOTCONN, but takes effect.
            socket.shutdown(_socket.SHUT_WR)
        socket.setsockopt(_socket.SOL_SOCKET, _SO_BINDTODEVICE, b"lo")
        instructions = [
            (BPF_LOAD, 0, 0, _SOURCE_ADDRESS_OFFSET),
            (BPF_JEQ, 0, 1, int.from_bytes(self._sender_host, "big")),
            (BPF_RET, 0, 0, 0xFFFFFFFF),
            (BPF_RET, 0, 0, 0),
        ]
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *i) for i in instructions))
        program = struct.pack("HP", len(instructions), ctypes.addressof(code))
        socket.setsockopt(_socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)
        socket.setsockopt(_socket.SOL_SOCKET, _SO_LOCK_FILTER, 1)

    def _find_server_port(self, socket_type: int, host: bytes, port: int) -> int | None:
        """Return the actual port of the sandbox's server for an address, if there is one."""
        port = self._substitute_ports.get((socket_type, host, port), port)
        is_ipv6, is_tcp = (
            host == self._own_hosts[_socket.AF_INET6],
            socket_type == _socket.SOCK_STREAM,
        )
        words = memoryview(_IPV4_MAPPED_PREFIX * is_ipv6 + host).cast("I")
        local_address = "".join(f"{word:08X}" for word in words) + f":{port:04X}"
        table = f"/proc/net/{'tcp' if is_tcp else 'udp'}{'6' * is_ipv6}"
        with suppress(FileNotFoundError), open(table) as file:
            next(file)
            for line in file:
                fields = line.split()
                if is_tcp and fields[3] != _LISTEN_STATE:  # The kernel lists those first.
                    break
                if fields[1] == local_address:
                    return port
        return None


def _make_host() -> bytes:
    return bytes([127, *(1 + byte % 254 for byte in os.urandom(3))])


def _format_host(socket: _socket.socket, host: bytes) -> str:
    return "::ffff:" * (socket.family == _socket.AF_INET6) + _socket.inet_ntoa(host)


def get_source_address(local_address: bytes, peer_address: bytes) -> bytes:
    """Return a UDP socket's address after `connect`. Raises `OSError` for a remote peer."""
    _get_local_port(peer_address, errno.ENETUNREACH)
    host = _socket.inet_aton("127.0.0.1")
    if get_family(local_address) == _socket.AF_INET:
        return local_address[:4] + host + bytes(8)
    is_ipv6 = get_family(peer_address) == _socket.AF_INET6
    if is_ipv6 and not peer_address[8:].startswith(_IPV4_MAPPED_PREFIX):
        return local_address[:8] + _socket.inet_pton(_socket.AF_INET6, "::1") + bytes(4)
    return local_address[:8] + _IPV4_MAPPED_PREFIX + host + bytes(4)


def get_family(address: bytes) -> int:
    return int(struct.unpack_from("H", address)[0])


def _get_local_port(address: bytes, error_number: int) -> int:
    """Return the port of a loopback or wildcard address, and raise `error_number` for others."""
    host = address[8:24] if get_family(address) == _socket.AF_INET6 else address[4:8]
    if len(host) == 16 and not host.startswith(_IPV4_MAPPED_PREFIX):
        is_local = int.from_bytes(host, "big") <= 1
    else:
        is_local = host[-4:-3] == b"\x7f" or not any(host[-4:])
    if not is_local:
        raise make_error(error_number)
    return int.from_bytes(address[2:4], "big")
