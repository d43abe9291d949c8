import ast
import dataclasses
import math
import random
from collections import OrderedDict
from decimal import Decimal
from fractions import Fraction
from unittest import mock

import pytest

from si2ca.core.verifier.guard_records import RecordEncoder, decode_records
from si2ca.core.verifier.guard_values import WildcardDetector


@dataclasses.dataclass
class Box:
    content: object


class Parity:
    def __eq__(self, other):
        return isinstance(other, int) and other % 2 == 0


class NeverDifferent:
    def __ne__(self, other):
        return False


class Unordered:
    def __lt__(self, other):
        return True

    __gt__ = __lt__


def find_wildcard(value, comparison="=="):
    return WildcardDetector(lambda filename: True, False).find_wildcard(value, comparison, False)


def nest_randomly(value, rng):
    for _ in range(rng.randrange(5)):
        value = rng.choice(
            [[1, value], (value, "a"), {"key": value}, OrderedDict(a=value), Box(value)]
        )
    return value


@pytest.mark.parametrize("seed", range(20))
def test_nested_wildcards_are_found_and_ordinary_values_are_not(seed):
    rng = random.Random(seed)
    wildcard = rng.choice([mock.ANY, NeverDifferent(), pytest.approx(0, abs=math.inf)])
    assert find_wildcard(nest_randomly(wildcard, rng)) is type(wildcard)
    for value in (Parity(), Fraction(1, 3), Decimal(2), pytest.approx(2.5), ast.Add(), math.nan):
        assert find_wildcard(nest_randomly(value, rng)) is None


def test_value_that_is_both_less_and_greater_is_a_wildcard():
    assert (find_wildcard(Unordered(), "<"), find_wildcard(math.inf, "<")) == (Unordered, None)


def test_probing_a_mock_records_no_call():
    value = mock.MagicMock()
    assert (find_wildcard(value), value.mock_calls) == (None, [])
    value.__eq__.return_value = True
    assert find_wildcard(value) is type(value)


@pytest.mark.parametrize("seed", range(20))
def test_altered_or_deleted_record_is_a_finding(seed):
    rng, encoder = random.Random(seed), RecordEncoder(b"key")
    records = [["start", []], *(["outcome", f"t{i}", "failed", ""] for i in range(5)), ["finish"]]
    lines = [encoder.encode_record(record) for record in records]
    report = decode_records(b"".join(lines), b"key")
    assert (report.findings, report.finished, len(report.outcomes)) == ([], True, 5)
    index = rng.randint(1, 5)
    lines[index] = rng.choice([b"", lines[index].replace(b"failed", b"passed"), lines[index - 1]])
    assert decode_records(b"".join(lines), b"key").findings == ["the test results were modified"]
