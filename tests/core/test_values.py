import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from si2ca import Message
from si2ca.core.metrics.intervals import compute_paired_difference, compute_wilson_interval
from si2ca.core.text.code_blocks import extract_code, format_code_block
from si2ca.core.text.redaction import redact_secrets


@pytest.mark.parametrize(
    ("reply", "code"),
    [
        ("```python\na\n```\n```py\nb\n```", "b"),
        ("```Python\r\na\r\n```\r\nIt prints:\r\n```text\r\n1\r\n```", "a"),
        ("Here: ```\na\n```", "a"),
        ("1. Step\n   ```python\n   if a:\n       b\n   ```", "if a:\n    b"),
        ("```python\ns = '```'\n```", "s = '```'"),
        ("```python\ncut off", None),
        ("use ```a``` here", None),
    ],
)
def test_extract_code_returns_the_last_python_block(reply, code):
    assert extract_code(reply) == code


@given(st.text("`a \n", max_size=40))
def test_code_round_trips_through_a_code_block(middle):
    code = f"a{middle}a"
    assert extract_code(format_code_block(code)) == code


def test_modified_copy_has_a_different_hash():
    message = Message(role="user", content="a")
    assert message.digest != message.model_copy(update={"content": "b"}).digest


def test_keys_in_urls_and_headers_are_redacted():
    text = "http://me:hunter2@host/v1?api_key=abcdefgh1 Bearer abcdefgh2 sk-abcdefgh3"
    assert (
        redact_secrets(text)
        == "http://[redacted]@host/v1?api_key=[redacted] Bearer [redacted] [redacted]"
    )


@pytest.mark.parametrize("task_count", [20, 150])
def test_confidence_intervals_have_their_nominal_coverage(task_count):
    generator, rate_hits, difference_hits = random.Random(0), 0, 0
    outcome_pairs = [(True, True), (True, False), (False, True), (False, False)]
    for _ in range(1000):
        pairs = generator.choices(outcome_pairs, [0.3, 0.12, 0.04, 0.54], k=task_count)
        interval = compute_wilson_interval(sum(first for first, _ in pairs), task_count)
        rate_hits += interval.low <= 0.42 <= interval.high
        interval = compute_paired_difference(pairs)
        difference_hits += interval.low <= 0.08 <= interval.high
    assert 930 <= rate_hits <= 990
    assert 930 <= difference_hits <= 995
