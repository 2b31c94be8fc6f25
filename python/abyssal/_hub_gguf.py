"""GGUF models on the hub, named as OWNER/MODEL:Q4_K_M."""

import atexit
import contextlib
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import httpx
from huggingface_hub import (
    HfApi,
    RepoFile,
    constants,
    errors,
    get_session,
    hf_hub_download,
    hf_hub_url,
)
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from abyssal._errors import Error
from abyssal._hub import explained, require_disk

_ENDING = re.compile(r"(?:-\d{5}-of-(\d{5}))?\.gguf$")
_NOT_MODELS = re.compile(r"mmproj|imatrix\.gguf|(^|/)(mtp-|dflash-|dspark-|eagle3-|\.)|^/")
# The first is the limit of a header. Later shards have no vocabulary.
_FIRST_HEADER_BYTES = 64 << 20
_LATER_HEADER_BYTES = 4 << 20


def fetch(name: str, before_weights: Callable[[Path], object] | None) -> Path:
    """The first shard. If some are missing, `before_weights` sees their headers, and may refuse.

    Without it, only the headers are fetched.
    """
    repository, _, tag = name.partition(":")
    with explained(repository):
        cached = repo_folder_name(repo_id=repository, repo_type="model")
        snapshots = Path(constants.HF_HUB_CACHE, cached, "snapshots")
        try:
            commit = str(HfApi().repo_info(repository, revision="main").sha)
            tree = HfApi().list_repo_tree(repository, revision=commit, recursive=True)
            sizes = {file.path: file.size for file in tree if isinstance(file, RepoFile)}
        except (errors.OfflineModeIsEnabled, httpx.HTTPError):
            if first_shard := _in_cache(snapshots, tag):
                return first_shard
            raise

        shards = _shards(repository, tag, sizes)
        missing = [shard for shard in shards if not (snapshots / commit / shard).exists()]
        # After a new commit, the same files are only linked anew.
        plans = [
            hf_hub_download(repository, each, revision=commit, dry_run=True) for each in missing
        ]
        if needed := sum(plan.file_size or 0 for plan in plans if plan.will_download):
            headers = _fetch_headers(repository, commit, {shard: sizes[shard] for shard in shards})
            if before_weights is None:
                return headers
            before_weights(headers)
            snapshots.mkdir(parents=True, exist_ok=True)
            require_disk(name, needed, snapshots)
        for shard in missing:
            hf_hub_download(repository, shard, revision=commit)
    return snapshots / commit / shards[0]


def _in_cache(snapshots: Path, tag: str) -> Path | None:
    """From the newest commit of which it holds all shards."""
    for folder in sorted(snapshots.glob("*"), key=lambda path: -path.stat().st_mtime):
        files = (str(path.relative_to(folder)) for path in folder.rglob("*.gguf"))
        with contextlib.suppress(Error):
            return folder / _shards("", tag, files)[0]
    return None


def _shards(repository: str, tag: str, files: Iterable[str]) -> list[str]:
    # By stem and number of shards: some models are published both whole and in shards.
    models: dict[tuple[str, int], list[str]] = {}
    for file in sorted(files):
        if (ending := _ENDING.search(file)) and not _NOT_MODELS.search(file):
            models.setdefault((file[: ending.start()], int(ending[1] or 1)), []).append(file)
    wanted = re.compile(rf"(^|[-._/]){re.escape(tag)}($|[-./])", re.IGNORECASE)
    if not (matches := [(stem, count) for stem, count in models if wanted.search(stem)]):
        tags = ", ".join(sorted({re.split("[-./]", stem)[-1] for stem, _ in models}))
        raise Error(f"{repository} has no GGUF model of type {tag}" + (tags and f", only: {tags}"))
    # Q4_K_M means the plain one, where there is also a UD-Q4_K_M.
    stem, count = min(matches, key=lambda match: (len(Path(match[0]).name), match[1]))
    if len(shards := models[stem, count]) < count:
        raise Error(f"{repository} has only {len(shards)} of the {count} shards of {tag}")
    return shards


def _fetch_headers(repository: str, commit: str, sizes: dict[str, int]) -> Path:
    """Files of the right size, with holes in place of their weights."""
    folder = Path(tempfile.mkdtemp(prefix="abyssal-headers-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    paths = [folder / Path(shard).name for shard in sizes]
    for path, (shard, size) in zip(paths, sizes.items(), strict=True):
        wanted = _FIRST_HEADER_BYTES if path == paths[0] else _LATER_HEADER_BYTES
        url = hf_hub_url(repository, shard, revision=commit)
        headers = build_hf_headers() | {"Range": f"bytes=0-{wanted - 1}"}
        with (
            get_session().stream("GET", url, headers=headers, follow_redirects=True) as response,
            path.open("wb") as file,
        ):
            response.raise_for_status()
            for chunk in response.iter_bytes():
                file.write(chunk)
                if file.tell() >= wanted:  # A mirror may ignore the range.
                    break
            file.truncate(size)
    return paths[0]
