import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from si2ca import BadInput
from si2ca.core.files import reading
from si2ca.core.runs.options import read_toml

RECORDS = [{"id": "a", "text": "é\u2028x"}, {"id": "b", "text": "y"}]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def write_and_read(directory, content):
    (directory / "file").write_bytes(content if isinstance(content, bytes) else content.encode())
    return [row.fields for row in reading.read_rows(directory / "file")]


@pytest.mark.parametrize(
    "content",
    [
        LINES,
        LINES.rstrip(),
        "\ufeff\r\n" + LINES.replace("\n", "\r\n\r\n"),
        LINES.replace('"id"', '"ID"'),
        gzip.compress(LINES.encode()),
        json.dumps(RECORDS),
        "\ufeff" + json.dumps(RECORDS, indent=2),
        json.dumps({record["id"]: record for record in RECORDS}, indent=2),
        json.dumps({record["id"]: record for record in RECORDS}, separators=(",\n", ":")),
    ],
    ids=range(9),
)
def test_common_file_variants_give_the_same_records(tmp_path, content):
    assert write_and_read(tmp_path, content) == RECORDS


def test_parquet_gives_the_same_records_as_json(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), tmp_path / "t.parquet")
    assert write_and_read(tmp_path, (tmp_path / "t.parquet").read_bytes()) == RECORDS


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        (LINES[:-5], "file:2: not JSON"),
        ('\n[\n{"a": 1},\n{"a": }]', "file:4: not JSON"),
        (LINES + "3\n", "file:3: expected an object"),
        (LINES.encode("utf-16"), "file:1: not JSON in UTF-8"),
        (gzip.compress(LINES.encode())[:-9], "file: Compressed file ended"),
        (b"PAR1 and no more", "not a readable Parquet file"),
        ('{"id": 1, "ID": 2}', "letter case"),
        ('{"a":' * 10_000, "recursion limit"),
        ("{\n}\n{\n}", "file:3: .* put each record on a separate line"),
    ],
    ids=range(9),
)
def test_malformed_file_error_has_the_line_and_the_reason(tmp_path, content, expected_error):
    with pytest.raises(BadInput, match=expected_error):
        write_and_read(tmp_path, content)


def test_line_over_the_size_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "MAX_TEXT_BYTES", 1 << 20)
    with pytest.raises(BadInput, match="over 1 MiB"):
        write_and_read(tmp_path, gzip.compress(b'{"a": "' + b"x" * (2 << 20) + b'"}'))


@given(prefix=st.sampled_from([b"", b"PAR1", b"\x1f\x8b", b"[", b'{"a":']), suffix=st.binary())
def test_arbitrary_bytes_give_records_or_bad_input(tmp_path_factory, prefix, suffix):
    try:
        records = write_and_read(tmp_path_factory.getbasetemp(), prefix + suffix)
    except BadInput as error:
        assert "file" in str(error)
    else:
        assert all(isinstance(record, dict) for record in records)


def test_deeply_nested_toml_key_is_rejected(tmp_path):
    (tmp_path / "deep.toml").write_text("\n" + "a." * 100_000 + "a = 1")
    with pytest.raises(BadInput, match=r"deep.toml.*line 2 has over 1,000 dots"):
        read_toml(tmp_path / "deep.toml")


@pytest.mark.parametrize(("prefix", "suffix"), [("", ""), ("[", "{}]"), ('{"a": [', "{}]}")])
def test_a_line_of_millions_of_values_is_refused_before_parsing(tmp_path, prefix, suffix):
    with pytest.raises(BadInput, match="file:1: too many JSON values"):
        write_and_read(tmp_path, prefix + "{}," * 4_000_000 + suffix)


def test_json_punctuation_inside_a_string_is_not_counted_as_values(tmp_path):
    record = {"a": '\\"\\', "b": "{}," * 4_000_000}
    assert write_and_read(tmp_path, json.dumps(record)) == [record]
