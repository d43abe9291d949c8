"""Writes the JSON Lines files that tests use as input."""

import json
from pathlib import Path


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
