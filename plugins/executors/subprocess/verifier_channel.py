"""The connection to a verifier worker. The event loop and blocking threads take turns to use it."""

from __future__ import annotations

import asyncio
import select
import socket
import threading
from collections.abc import Callable

from si2ca._plugins.executors.subprocess.client import ProcessChannel

_READ_BYTES = 1 << 16


class VerifierChannel(asyncio.BufferedProtocol):
    """A `SharedChannel`, which takes over `channel` after its handshake."""

    _on_data: Callable[[bytes], None]
    _on_eof: Callable[[], None]

    def __init__(self, channel: ProcessChannel) -> None:
        self._channel = channel
        self._socket: socket.socket | None = channel.socket
        """None once the transport is about to close it."""
        self._socket_lock = threading.Lock()
        self._loop = asyncio.get_running_loop()
        self._buffer = memoryview(bytearray(_READ_BYTES))
        self._poll = select.poll()
        self._poll.register(channel.socket, select.POLLIN)

    def set_receiver(self, on_data: Callable[[bytes], None], on_eof: Callable[[], None]) -> None:
        self._on_data, self._on_eof = on_data, on_eof
        if self._channel.is_closed:
            self._loop.call_soon(self.connection_lost, None)
        else:
            self._channel.transport.set_protocol(self)

    def send(self, data: bytes) -> None:
        with self._socket_lock:
            if self._socket is None:
                return
            try:
                sent_bytes = self._socket.send(data)
            except OSError:  # The transport retries, or reports the error as EOF.
                sent_bytes = 0
            if sent_bytes < len(data):
                self._loop.call_soon_threadsafe(self._channel.write, data[sent_bytes:])

    def set_loop_reading(self, is_enabled: bool) -> None:
        if is_enabled:
            self._channel.transport.resume_reading()
        else:
            self._channel.transport.pause_reading()

    def receive_blocking(self, timeout: float) -> bytes:
        self._poll.poll(1000 * timeout)
        with self._socket_lock:
            try:
                return self._socket.recv(_READ_BYTES) if self._socket else b""
            except OSError:
                return b""

    async def close(self) -> None:
        self._channel.abort()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        self._on_data(self._buffer[:nbytes].tobytes())

    def connection_lost(self, exc: Exception | None) -> None:
        with self._socket_lock:
            self._socket = None
        self._on_eof()
