"""The commands that fill and list the Hugging Face cache."""

from collections.abc import Iterator
from pathlib import Path

from abyssal import _core
from abyssal._cli import flags
from abyssal._cli.output import print_facts, print_json, print_warning, printable
from abyssal._errors import Error
from abyssal._models.hub_name import DEFAULT_REVISION
from abyssal._models.loading import locate_to_convert
from abyssal._runtime.options import make_options
from abyssal._units import format_bytes


def pull(model: flags.Model, *, yarn_beta_fast: flags.YarnBetaFast = None) -> None:
    """Download a model now, and print where it is.

    The other commands download what they need by themselves.
    """
    print(printable(str(locate_to_convert(model, make_options(yarn_beta_fast=yarn_beta_fast)))))


def list_models(json: flags.Json = False) -> None:
    """List the models that have been downloaded."""
    sizes = dict(sorted(_downloaded()))
    if json:
        print_json([{"name": name, "bytes": size} for name, size in sizes.items()])
    elif sizes:
        print_facts({printable(name): format_bytes(size) for name, size in sizes.items()})
    else:
        print_warning("No model has been downloaded: see `abyssal pull --help`.")


def _downloaded() -> Iterator[tuple[str, int]]:
    """Each by a name that loads it, and with the bytes of its weights."""
    from huggingface_hub import errors, scan_cache_dir  # Slow to import.

    try:
        repositories = [each for each in scan_cache_dir().repos if each.repo_type == "model"]
    except errors.CacheNotFound:
        return
    for repository in repositories:
        for revision in repository.revisions:
            name, folder = repository.repo_id, revision.snapshot_path
            if revision.refs and DEFAULT_REVISION not in revision.refs:
                name += f"@{min(revision.refs)}"
            sizes = {
                file.file_path.relative_to(folder): file.size_on_disk for file in revision.files
            }
            for first in _core.gguf_models_among(list(sizes)):
                size = sum(sizes.get(shard, 0) for shard in _core.gguf_siblings(first))
                yield f"{name}/{first}", size
            size = sum(size for path, size in sizes.items() if path.suffix == ".safetensors")
            if size and _is_supported(folder):
                yield name, size


def _is_supported(folder: Path) -> bool:
    """Other programs keep their models in the same cache."""
    try:
        _core.describe_for_ranks(folder, make_options(), 1, times_disk=False)
    except Error:
        return False
    return True
