import json
import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import si2ca
from si2ca import BadInput, Model, Strategy
from si2ca.core.interfaces.plugin import get_spec_name, parse_spec
from si2ca.core.plugin_loading.registry import Registry


@pytest.mark.parametrize(
    ("spec", "head", "options"),
    [
        (
            "window:start=1,until-mutation=3, K=2",
            "window",
            {"start": "1", "until_mutation": "3", "k": "2"},
        ),
        ("docker:image=python:3.12", "docker", {"image": "python:3.12"}),
        ("mbpp:a,b.jsonl,references=c.jsonl", "mbpp:a,b.jsonl", {"references": "c.jsonl"}),
        ("swe:data/split=train/0.parquet", "swe:data/split=train/0.parquet", {}),
    ],
)
def test_spec_parses_into_head_and_options(spec, head, options):
    assert parse_spec(spec) == (head, options)


@pytest.mark.parametrize(
    ("spec", "expected_name"),
    [
        ("full", "full"),
        (" Window :k=2", "window"),
        ("window,k=2", "window"),
        ("docker:image=python:3.12", "docker"),
        ("openai/any,api_base=http://127.0.0.1:1", "openai/any"),
    ],
)
def test_spec_name_is_lowercase_and_omits_the_value_and_options(spec, expected_name):
    assert get_spec_name(spec) == expected_name


@given(start=st.integers(0, 8), until=st.integers(1, 8), k=st.integers(2, 8))
def test_plugin_round_trips_through_its_spec(start, until, k):
    registry = Registry()
    window = registry.create_plugin(Strategy, f"window:k={k},start={start},until_mutation={until}")
    assert registry.create_plugin(Strategy, registry.get_spec(Strategy, window)) == window


def test_unregistered_model_name_selects_litellm_and_its_spec_omits_the_url():
    registry = Registry()
    model = registry.create_plugin(Model, "ollama/llama3:8b", api_base="http://127.0.0.1:1")
    assert registry.get_spec(Model, model) == "ollama/llama3:8b"


@pytest.mark.parametrize(
    ("spec", "expected_error"),
    [
        ("windw", "'windw' is none of the strategies: standard"),
        ("window:k=1", "k: Input should be greater than or equal to 2"),
        ("window:kk=2", "kk: no such option"),
        ("window:3", "key=value"),
        ("window:k=2,k=3", "twice"),
    ],
)
def test_invalid_spec_is_reported(spec, expected_error):
    with pytest.raises(BadInput, match=expected_error):
        Registry().create_plugin(Strategy, spec)


@pytest.mark.parametrize(
    ("source", "expected_error"),
    [
        ("x = 1\nimport missing_thing", r"bad\.py:2: ModuleNotFoundError"),
        ("import si2ca\n@si2ca.hookimpl\ndef si2ca_strategy(): ...", "unknown hook"),
        ("def si2ca_strategies(): ...", "@hookimpl"),
        ("import si2ca\n@si2ca.hookimpl\ndef si2ca_strategies(): return {'x': int}", "subclass"),
    ],
)
def test_invalid_plugin_file_is_reported(tmp_path, source, expected_error):
    (tmp_path / "bad.py").write_text(source)
    with pytest.raises(BadInput, match=expected_error):
        si2ca.plugins(plugin=tmp_path / "bad.py")


def test_installed_plugin_that_fails_to_load_is_reported_and_others_still_load(tmp_path):
    (tmp_path / "outdated.py").write_text("raise RuntimeError('out of date')")
    (dist_info := tmp_path / "outdated-1.dist-info").mkdir()
    (dist_info / "METADATA").write_text("Name: outdated\nVersion: 1\n")
    (dist_info / "entry_points.txt").write_text("[si2ca]\noutdated = outdated\n")
    listing = subprocess.check_output(
        [sys.executable, "-m", "si2ca", "plugins", "--json"],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
    )
    result = json.loads(listing)
    assert result["broken"] == {"outdated": "RuntimeError: out of date"}
    assert {"window", "rubric", "starter", "docker", "local"} <= {
        p["name"] for p in result["plugins"]
    }
