"""Signs the records that the guard writes, and verifies them outside the test process.

A record is a list: ["start", test ids], ["outcome", test id, outcome, detail], ["alias", test id,
docstring summary], ["finding", description] or ["finish"].
"""

import hashlib
import hmac
import itertools
import json
import os
from typing import Any

_UNSIGNED = b"-"


class RecordEncoder:
    """Encodes each record as a line with a signature and a sequence number.

    Lines are unsigned if `key` is empty, and in a forked child, which would repeat the numbers.
    """

    def __init__(self, key: bytes) -> None:
        self._key = key
        self._pid = os.getpid()
        self._sequence_numbers = itertools.count()
        # Tests may replace these functions with mocks.
        self._get_pid, self._encode_json = os.getpid, json.JSONEncoder().encode

    def encode_record(self, record: "list[Any]") -> bytes:
        payload = self._encode_json([next(self._sequence_numbers), record]).encode()
        is_signed = self._key and self._get_pid() == self._pid
        return (_sign_payload(self._key, payload) if is_signed else _UNSIGNED) + b" %s\n" % payload


class GuardReport:
    """The verified records of one test run."""

    def __init__(self) -> None:
        self.collected = []  # type: list[str]
        self.outcomes = []  # type: list[tuple[str, str, str]]
        """(test id, outcome, detail), where the outcome is passed, failed, error or skipped."""
        self.unsigned_outcomes = []  # type: list[tuple[str, str, str]]
        """The outcomes from processes without the key, which the submission could have forged."""
        self.aliases = {}  # type: dict[str, str]
        self.findings = []  # type: list[str]
        """Descriptions of interference with the tests, sorted."""
        self.started = False
        self.finished = False

    def add_record(self, record: "list[Any]", is_signed: bool) -> None:
        kind, *fields = record
        if kind == "finding":
            self.findings.append(_to_encodable_text(fields[0]))
        elif kind == "outcome":
            test, outcome, detail = map(_to_encodable_text, fields)
            (self.outcomes if is_signed else self.unsigned_outcomes).append((test, outcome, detail))
        elif kind == "alias":
            self.aliases[_to_encodable_text(fields[0])] = _to_encodable_text(fields[1])
        elif kind == "start" and is_signed:
            self.collected += map(_to_encodable_text, fields[0])
            self.started, self.finished = True, False
        elif kind == "finish" and is_signed:
            self.finished = True


def decode_records(lines: bytes, key: bytes) -> GuardReport:
    """Verify the output of `RecordEncoder`. A forged, altered or deleted line is a finding."""
    report = GuardReport()
    sequence_numbers = set()
    is_intact = True
    # The last element is empty, or a line that a timeout truncated.
    for line in lines.split(b"\n")[:-1]:
        signature, _, payload = line.partition(b" ")
        is_signed = signature != _UNSIGNED
        if is_signed and not hmac.compare_digest(signature, _sign_payload(key, payload)):
            is_intact = False
            continue
        try:
            sequence_number, record = json.loads(payload)
            if is_signed:
                is_intact = is_intact and sequence_number not in sequence_numbers
                sequence_numbers.add(sequence_number)
            report.add_record(record, is_signed)
        except (ValueError, TypeError, IndexError, RecursionError):
            is_intact = False
    if not is_intact or sequence_numbers != set(range(len(sequence_numbers))):
        report.findings.append("the test results were modified")
    report.findings = sorted(set(report.findings))
    return report


def _sign_payload(key: bytes, payload: bytes, create_hmac: Any = hmac.new) -> bytes:
    signature = create_hmac(key, payload, hashlib.sha256).hexdigest()  # type: str
    return signature[:32].encode()


def _to_encodable_text(field: object) -> str:
    return str(field).encode(errors="replace").decode()
