import json

import pytest

from si2ca._plugins.tasks.dataset_source import TASK_BANK
from si2ca._plugins.tasks.hub import download_split_files
from si2ca._plugins.tasks.mbpp import Mbpp
from si2ca.core.errors import BadInput, InfrastructureError
from support.mock_hub import hub as hub

pytestmark = pytest.mark.usefixtures("working_directory")

CARD = b"""---
configs:
- config_name: mbpp
  data_files:
  - split: train
    path: shards/part-*
  - split: heldout
    path: evaluation.jsonl
- config_name: other
  default: true
  data_files: evaluation.jsonl
---
"""


def encode_row(task_id):
    return json.dumps({"task_id": task_id, "instruction": "Do it.", "tests": "assert f()"}).encode()


@pytest.fixture
def task_bank_hub(hub):
    hub.files[TASK_BANK] = {
        "README.md": CARD,
        "shards/part-1.jsonl": encode_row("second"),
        "shards/part-0.jsonl": encode_row("first"),
        "shards/part-notes.txt": b"not data",
        "evaluation.jsonl": encode_row("held"),
    }
    return hub


def get_task_ids(source):
    return [task.id for task in source.tasks()]


def test_a_split_is_the_files_that_the_card_lists(task_bank_hub):
    assert get_task_ids(Mbpp(rows="heldout")) == ["held"]
    assert get_task_ids(Mbpp()) == ["first", "second"]
    assert [path.name for path in download_split_files(TASK_BANK, None, "train")] == [
        "evaluation.jsonl"
    ]


def test_shard_is_downloaded_on_demand(task_bank_hub):
    source = Mbpp()
    next(source.tasks())
    (cache_directory,) = source.files()
    assert task_bank_hub.downloads == ["README.md", "shards/part-0.jsonl"]
    assert (
        cache_directory in next(download_split_files(TASK_BANK, "mbpp", "train")).resolve().parents
    )


def test_a_card_without_configs_finds_files_by_their_split(hub):
    hub.files["org/set"] = {
        "README.md": b"# A set",
        "data/valid-00000-of-00001.jsonl": encode_row("valid"),
        "data/test-00000-of-00001.jsonl": encode_row("test"),
    }
    assert get_task_ids(Mbpp(rows="valid", dataset="org/set")) == ["valid"]


def test_cached_split_loads_offline_and_uncached_split_raises_infrastructure_error(
    task_bank_hub, monkeypatch
):
    get_task_ids(Mbpp())
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert get_task_ids(Mbpp()) == ["first", "second"]
    with pytest.raises(InfrastructureError, match="cannot download"):
        get_task_ids(Mbpp(rows="heldout"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rows": "test"}, "no split 'test'; it has train, heldout"),
        ({"config": "full"}, "no config 'full'; it has mbpp, other"),
        ({"dataset": "org/absent"}, "no such dataset"),
    ],
)
def test_unknown_split_config_or_dataset_raises_bad_input(task_bank_hub, options, message):
    with pytest.raises(BadInput, match=message):
        get_task_ids(Mbpp(**options))
