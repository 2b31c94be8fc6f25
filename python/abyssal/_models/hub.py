"""Downloads from the Hugging Face hub into its cache: the files that we read, and never code."""

import contextlib
import glob
import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import httpx
from huggingface_hub import errors, hf_hub_download, snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from abyssal._errors import Error
from abyssal._models import TEXT_FILES
from abyssal._models.files import read_json_object
from abyssal._models.hub_name import HubName
from abyssal._units import format_bytes

_CONFIG_FILES = ("config.json", "generation_config.json", "hf_quant_config.json")
_SINGLE = "model.safetensors"
_INDEX = f"{_SINGLE}.index.json"


class _NoBar(tqdm):
    """The hub would draw bars even for files that it has cached. Only shards deserve one."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords | {"disable": True})  # type: ignore[no-untyped-call]


def has_checkpoint(name: HubName, files: Collection[str]) -> bool:
    # Some GGUF repositories keep the index of the checkpoint that they were made from.
    is_sharded = name.folder + _INDEX in files and any(f.endswith(".safetensors") for f in files)
    return is_sharded or name.folder + _SINGLE in files


def fetch_config(name: HubName) -> Path:
    with explained(name):
        return _fetch_small_files(name, _CONFIG_FILES) / name.folder / "config.json"


def fetch_model(name: HubName, before_weights: Callable[[Path], object]) -> Path:
    """If weights are missing, `before_weights` first sees the other files, and may refuse."""
    with explained(name):
        snapshot = _fetch_small_files(name, (*_CONFIG_FILES, _INDEX, *TEXT_FILES))
        folder = snapshot / name.folder
        missing = [name.folder + each for each in _shards(folder) if not (folder / each).exists()]
        if missing:
            before_weights(folder / "config.json")
            commit = snapshot.name
            _check_download(name, commit, missing, folder)
            # One at a time on this thread, where Ctrl-C need not wait for a pool of downloads.
            for shard in missing:
                hf_hub_download(name.repository, shard, revision=commit)
    return folder


def _fetch_small_files(name: HubName, files: Sequence[str]) -> Path:
    """Their snapshot. When the hub is out of reach, this is what the cache holds."""
    patterns = [name.folder + file for file in files]
    snapshot = snapshot_download(
        name.repository, revision=name.revision, allow_patterns=patterns, tqdm_class=_NoBar
    )
    if not Path(snapshot, name.folder, "config.json").exists():
        raise Error(f"{name} has neither a config.json nor a GGUF model")
    return Path(snapshot)


def _shards(folder: Path) -> list[str]:
    index = folder / _INDEX
    if not index.exists():
        return [_SINGLE]
    weight_map = read_json_object(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise Error(f"{index}: weight_map must be an object")
    for shard in weight_map.values():
        if not (isinstance(shard, str) and shard.endswith(".safetensors") and "/" not in shard):
            raise Error(f"{index}: {shard!r} is not a safetensors file in the model's folder")
    return sorted(set(weight_map.values()))


def _check_download(name: HubName, commit: str, shards: list[str], folder: Path) -> None:
    patterns = [glob.escape(shard) for shard in shards]
    files = snapshot_download(
        name.repository, revision=commit, allow_patterns=patterns, dry_run=True, tqdm_class=_NoBar
    )
    if absent := set(shards) - {file.filename for file in files}:
        raise Error(f"{name} has no {min(absent)}, and only safetensors and GGUF can be read")
    require_disk(name, sum(file.file_size or 0 for file in files if file.will_download), folder)


def require_disk(name: HubName, needed: int, folder: Path) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise Error(
            f"{name} needs {format_bytes(needed)} of disk, but {folder} has {format_bytes(free)} "
            "free: make room, or set HF_HOME to a folder on another disk"
        )


@contextlib.contextmanager
def explained(name: HubName) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        raise Error(f"{name} is gated: accept its terms on the hub, and set HF_TOKEN") from error
    except errors.RevisionNotFoundError as error:
        raise Error(f"{name.repository} has no revision {name.revision}") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise Error(
            f"{name} is not a file or a folder, and the hub has no such model "
            "(a private one needs HF_TOKEN)"
        ) from error
    except (errors.LocalEntryNotFoundError, errors.DryRunError) as error:
        raise Error(
            f"{name} is not a file or a folder, and not wholly in the hub's cache. "
            f"The hub did not serve it: {_first_line(error.__cause__ or error)}"
        ) from error
    except (OSError, httpx.HTTPError) as error:
        raise Error(f"downloading {name} failed: {_first_line(error)}") from error


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]
