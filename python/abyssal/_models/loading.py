"""From what a user calls a model to files on disk, and from those to an engine."""

import atexit
import logging
import os
import weakref
from collections.abc import Callable
from pathlib import Path

from abyssal import _core
from abyssal._arguments import wrong
from abyssal._errors import Error
from abyssal._models.files import Folder
from abyssal._models.gguf import GgufFolder
from abyssal._models.hub_name import parse_hub_name
from abyssal._progress import progress_bar
from abyssal._units import format_bytes, format_rate

DEMO_NAME = "demo"
DEMO_FOLDER = Path(__file__).parent.with_name("_demo")


def locate_config(model: object) -> Path:
    """Enough of a model to describe it."""
    return _locate(model, before_weights=None)


def locate_to_convert(model: object, options: _core.Options) -> Path:
    """A whole model, which need not fit in memory."""
    return _locate(model, before_weights=lambda folder: _core.describe(folder, options))


def locate_to_run(model: object, options: _core.Options) -> Path:
    """A whole model. One that could not run is refused before its weights are downloaded."""
    return _locate(model, before_weights=lambda folder: _core.require_fit(folder, options))


def model_folder(path: Path) -> Folder:
    if first_shard := _core.locate_gguf(path):
        return GgufFolder(first_shard.absolute())
    # Not resolved: in the hub's cache, a file is a link to a blob in another folder.
    return (path if path.is_dir() else path.parent).absolute()


def load_engine(path: Path, options: _core.Options) -> _core.Engine:
    with progress_bar("Loading", in_bytes=True) as report:
        engine = _core.Engine.load(path, options, report)
    if options.disk_cache is not None:
        atexit.register(_flush_if_alive, weakref.ref(engine))
    if engine.info.memory.disk_weights:
        logging.getLogger("abyssal").warning(
            "The model is larger than memory, so %s", streaming_of(engine.info)
        )
    return engine


def _flush_if_alive(reference: weakref.ref[_core.Engine]) -> None:
    """Its destructor would, but Python need not run that when it exits."""
    if (engine := reference()) is not None:
        engine.flush_disk_cache()


def streaming_of(info: _core.ModelInfo) -> str:
    """What to expect of experts on disk, as the end of a sentence."""
    disk = info.disk
    given = "at" if disk.is_measured else "if the disk reads"
    return (
        f"its {format_bytes(info.memory.disk_weights)} of routed experts are read from disk as "
        f"needed, with {format_bytes(info.memory.expert_cache)} in RAM: expect about "
        f"{format_rate(disk.tokens_per_second)} tokens/s, "
        f"{given} {disk.bytes_per_second / 1e9:.1f} GB/s"
    )


def _locate(model: object, before_weights: Callable[[Path], object] | None) -> Path:
    name = os.fspath(model) if isinstance(model, os.PathLike) else model
    if not isinstance(name, str) or not name:
        raise wrong("model", "a path or a hub name", model)
    path = os.path.expanduser(name)
    if model == DEMO_NAME and not Path(path, "config.json").exists():
        return DEMO_FOLDER
    if os.path.exists(path):
        return Path(path)
    if not isinstance(model, str) or not (hub_name := parse_hub_name(model)):
        raise Error(
            f"{name!r} is not a file, a folder or a hub name "
            "(such as OWNER/MODEL, OWNER/MODEL:Q4_K_M, or the address of its page)"
        )

    from abyssal._models import (
        hub,  # Slow to import.
        hub_gguf,  # Slow to import.
    )

    if first_shard := hub_gguf.fetch(hub_name, before_weights):
        return first_shard
    if before_weights is None:
        return hub.fetch_config(hub_name)
    return hub.fetch_model(hub_name, before_weights)
