"""Demultiplexes the standard streams of a container's init process from an attach socket."""

import asyncio
import socket
import struct
from collections.abc import Callable

# Frame header: the fd (1 for stdout, 2 for stderr), three zero bytes and the payload length.
_HEADER = struct.Struct(">B3xI")


class AttachStream(asyncio.Protocol):
    """Calls `on_output(fd, data)` for each frame, and `on_eof()` when the connection closes."""

    def __init__(self, on_output: Callable[[int, bytes], None], on_eof: Callable[[], None]) -> None:
        self._on_output = on_output
        self._on_eof = on_eof
        self._buffer = b""

    async def attach_socket(self, attached_socket: socket.socket) -> asyncio.Transport:
        """Start reading `attached_socket`. Return the transport for the process's stdin."""
        loop = asyncio.get_running_loop()
        transport, _ = await loop.create_connection(lambda: self, sock=attached_socket)
        return transport

    def data_received(self, data: bytes) -> None:
        data, start = self._buffer + data, 0
        while (payload_start := start + _HEADER.size) <= len(data):
            fd, size = _HEADER.unpack_from(data, start)
            if payload_start + size > len(data):
                break
            start = payload_start + size
            self._on_output(fd, data[payload_start:start])
        self._buffer = data[start:]

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_eof()
