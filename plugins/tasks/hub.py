"""Lists a dataset's files on the Hugging Face hub, and downloads them on demand."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from si2ca.core.errors import BadInput, InfrastructureError
from si2ca.core.files.reading import read_rows
from si2ca.core.files.writing import write_json_lines

_DATA_SUFFIXES = (".parquet", ".jsonl", ".json", ".jsonl.gz", ".json.gz")


def download_split_files(dataset: str, config: str | None, split: str) -> Iterator[Path]:
    """Download the files of a split, all from one revision, as the caller iterates.

    Args:
        dataset: The hub id of the dataset.
        config: A config in the dataset card, or None for the default config.
        split: A split of that config.

    Yields:
        The path of each file in the hub cache.

    Raises:
        BadInput: The dataset, config, split or file does not exist.
        InfrastructureError: The download failed.
    """
    from huggingface_hub import hf_hub_download, metadata_load

    with _wrap_hub_errors(dataset):
        card = Path(hf_hub_download(dataset, "README.md", repo_type="dataset"))
        revision = card.parent.name
        names = _get_split_patterns(
            dataset, (metadata_load(card) or {}).get("configs"), config, split
        )
        if any(re.search(r"[*?[]", name) for name in names):
            names = _match_data_files(names, _list_repository_files(dataset, revision))
    if not names:
        raise BadInput(f"{dataset}: no JSON or Parquet file belongs to the split {split!r}")
    for name in names:
        with _wrap_hub_errors(dataset):
            path = hf_hub_download(dataset, name, repo_type="dataset", revision=revision)
        yield Path(path)


def get_hub_cache_directory(dataset: str) -> Path:
    """Return the dataset's directory in the hub cache, without downloading anything."""
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, f"datasets--{dataset.replace('/', '--')}")


def _list_repository_files(dataset: str, revision: str) -> list[str]:
    """List the files of a revision. The list is cached, so that a cached split loads offline."""
    from huggingface_hub import HfApi

    cache_path = get_hub_cache_directory(dataset) / "listings" / f"{revision}.jsonl"
    if not cache_path.exists():
        names = HfApi().list_repo_files(dataset, repo_type="dataset", revision=revision)
        write_json_lines(cache_path, [{"name": name} for name in names])
    return [row.fields["name"] for row in read_rows(cache_path)]


def _get_split_patterns(dataset: str, configs: Any, config: str | None, split: str) -> list[str]:
    if not configs:
        # By hub convention, files are named after their split if the card has no configs.
        return [f"**/{split}[-._]*", f"**/{split}/*"]
    configs_by_name = {entry.get("config_name", "default"): entry for entry in configs}
    default_names = (
        name for name, entry in configs_by_name.items() if entry.get("default") or len(configs) == 1
    )
    name = config or next(default_names, "default")
    if name not in configs_by_name:
        raise BadInput(f"{dataset} has no config {name!r}; it has {', '.join(configs_by_name)}")
    files = configs_by_name[name].get("data_files")
    if files is None:
        directory = configs_by_name[name].get("data_dir", ".")
        return [
            str(Path(directory, pattern))
            for pattern in _get_split_patterns(dataset, None, None, split)
        ]
    splits: dict[str, list[str]] = {}
    for entry in _ensure_list(files):
        is_path = isinstance(entry, str)
        paths = splits.setdefault("train" if is_path else entry["split"], [])
        paths += _ensure_list(entry if is_path else entry["path"])
    if split not in splits:
        raise BadInput(f"{dataset} has no split {split!r}; it has {', '.join(splits)}")
    return [path.removeprefix("./") for path in splits[split]]


def _ensure_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _match_data_files(patterns: list[str], names: list[str]) -> list[str]:
    from fsspec.utils import glob_translate

    data_files = sorted(name for name in names if name.endswith(_DATA_SUFFIXES))
    matches_by_pattern = (
        filter(re.compile(glob_translate(pattern)).match, data_files) for pattern in patterns
    )
    return list(dict.fromkeys(name for matches in matches_by_pattern for name in matches))


@contextmanager
def _wrap_hub_errors(dataset: str) -> Iterator[None]:
    """Raise `BadInput` for an unknown name, and `InfrastructureError` for other failures."""
    from huggingface_hub import errors

    try:
        yield
    except BadInput:
        raise
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise BadInput(f"{dataset}: no such dataset on the hub, or it needs HF_TOKEN") from None
    except errors.RemoteEntryNotFoundError as error:
        name = error.response.url.path.rpartition("/")[2]
        raise BadInput(f"{dataset}: the hub has no file {name} in this dataset") from None
    except Exception as error:  # The hub client also raises its HTTP library's errors.
        reason = str(error).strip().partition("\n")[0]
        raise InfrastructureError(f"cannot download {dataset} from the hub: {reason}") from error
