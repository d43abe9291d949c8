"""A model's fingerprint: the facts that identify its weights or program, by name."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

Fingerprint = dict[str, str]

WEIGHTS_KEY = "weights"
_WEIGHT_FILE_PATTERNS = ("*.safetensors", "*.gguf", "*model*.bin")
_BLOCK_COUNT, _BLOCK_BYTES = 64, 4096


def format_fingerprint(fingerprint: Fingerprint) -> str:
    """Format a fingerprint for an error message."""
    return ", ".join(f"{name}={value}" for name, value in fingerprint.items()) or "no identity"


def fingerprint_weights(paths: Iterable[str]) -> Fingerprint:
    """Hash the weight files that are among `paths` or directly inside them. This call blocks.

    Only evenly spaced blocks of each file are read. The result is empty if no file is readable.
    """
    digest, file_count = hashlib.sha256(), 0
    for path in map(Path, paths):
        with suppress(OSError, ValueError):
            for file in sorted(path.iterdir()) if path.is_dir() else [path]:
                if any(map(file.match, _WEIGHT_FILE_PATTERNS)) and file.is_file():
                    digest.update(_read_blocks(file))
                    file_count += 1
    return {WEIGHTS_KEY: f"sha256:{digest.hexdigest()[:16]}"} if file_count else {}


def _read_blocks(file: Path) -> bytes:
    size = file.stat().st_size
    blocks = [b"%d" % size]
    with file.open("rb") as stream:
        for index in range(_BLOCK_COUNT):
            stream.seek(index * size // _BLOCK_COUNT)
            blocks.append(stream.read(_BLOCK_BYTES))
    return b"".join(blocks)
