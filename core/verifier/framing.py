"""Length-prefixed JSON messages over a byte stream, and descriptor passing over a Unix socket."""

from __future__ import annotations

import _json
import _socket
import json
import os
import struct
from typing import Any, Sequence

HEADER_BYTES = 4
"""The size of a frame's prefix, which is its length as a big-endian integer."""

# The C encoder behind `json.dumps`, whose Python layers would cause many page faults in a new job.
_encode_chunks = _json.make_encoder(
    None, json.JSONEncoder().default, _json.encode_basestring, None, ":", ",", False, False, True
)
_scan_value = _json.make_scanner(json.JSONDecoder())  # type: ignore[arg-type]
_parse_integer = int.from_bytes
_MAX_READ_BYTES = 1 << 20


def encode_frame(data: bytes) -> bytes:
    return len(data).to_bytes(HEADER_BYTES, "big") + data


def encode_json(message: Any) -> bytes:
    return "".join(_encode_chunks(message, 0)).encode("utf-8", "surrogatepass")


def decode_json(data: bytes) -> Any:
    """Decode the JSON value at the start of `data`, and ignore the rest."""
    try:
        return _scan_value(data.decode("utf-8", "surrogatepass"), 0)[0]
    except StopIteration as error:
        raise ValueError(f"expected a JSON value at offset {error.value}") from None


def write_all(fd: int, data: bytes) -> None:
    offset = os.write(fd, data)
    while offset < len(data):
        offset += os.write(fd, memoryview(data)[offset:])


def send_message(fd: int, message: Any, *attachments: bytes) -> None:
    """Write `message` as a JSON frame, followed by one frame for each attachment."""
    write_all(fd, b"".join(map(encode_frame, (encode_json(message), *attachments))))


def receive_frame(fd: int, max_bytes: int = 1 << 32) -> bytes:
    """Read exactly one frame. Raises `OverflowError` if it is longer than `max_bytes`."""
    size = _parse_integer(_read_exactly(fd, HEADER_BYTES), "big")
    if size > max_bytes:
        raise OverflowError(size)
    return _read_exactly(fd, size)


def receive_message(fd: int) -> Any:
    return decode_json(receive_frame(fd))


def _read_exactly(fd: int, size: int) -> bytes:
    chunks = []
    while size:
        chunk = os.read(fd, size if size < _MAX_READ_BYTES else _MAX_READ_BYTES)
        if not chunk:
            raise EOFError
        chunks.append(chunk)
        size -= len(chunk)
    return b"".join(chunks)


def send_descriptors(socket: _socket.socket, tag: bytes, fds: Sequence[int]) -> None:
    """Send `fds` with a one-byte `tag`."""
    packed_fds = struct.pack(f"{len(fds)}i", *fds)
    socket.sendmsg([tag], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, packed_fds)])


def receive_descriptors(socket: _socket.socket) -> tuple[bytes, list[int]]:
    """Receive a one-byte tag and its descriptors. The tag is empty if the peer has closed."""
    tag, ancillary_data, _, _ = socket.recvmsg(1, 64, _socket.MSG_CMSG_CLOEXEC)
    return tag, memoryview(ancillary_data[0][2]).cast("i").tolist() if ancillary_data else []
