"""GGUF models on the hub, named as OWNER/MODEL:Q4_K_M."""

import atexit
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import httpx
from huggingface_hub import (
    HfApi,
    RepoFile,
    errors,
    get_session,
    hf_hub_download,
    hf_hub_url,
    snapshot_download,
)
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from abyssal._errors import Error
from abyssal._hub import NoBar, explained, require_disk

_ENDING = re.compile(r"(?:-\d{5}-of-(\d{5}))?\.gguf$")
_NOT_MODELS = re.compile(r"mmproj|imatrix\.gguf|(^|/)mtp-|(^|/)\.\.(/|$)|^/", re.IGNORECASE)
# The first is the limit of a header. Later shards have no vocabulary.
_FIRST_HEADER_BYTES = 64 << 20
_LATER_HEADER_BYTES = 4 << 20


def fetch(name: str, before_weights: Callable[[Path], object] | None) -> Path:
    """The first shard. If some are missing, `before_weights` sees their headers, and may refuse.

    Without it, only the headers are fetched.
    """
    repository, _, tag = name.partition(":")
    with explained(repository):
        folder = Path(snapshot_download(repository, allow_patterns="LICENSE", tqdm_class=NoBar))
        commit = folder.name
        try:
            tree = HfApi().list_repo_tree(repository, revision=commit, recursive=True)
            sizes = {file.path: file.size for file in tree if isinstance(file, RepoFile)}
        except (errors.OfflineModeIsEnabled, httpx.HTTPError):
            cached = (str(path.relative_to(folder)) for path in folder.rglob("*.gguf"))
            return (
                folder
                / _shards(f"the hub is out of reach, and its cache of {repository}", tag, cached)[0]
            )

        shards = _shards(repository, tag, sizes)
        if missing := [shard for shard in shards if not (folder / shard).exists()]:
            headers = _fetch_headers(repository, commit, {shard: sizes[shard] for shard in shards})
            if before_weights is None:
                return headers
            before_weights(headers)
            folder.mkdir(parents=True, exist_ok=True)
            require_disk(name, sum(sizes[shard] for shard in missing), folder)
            for shard in missing:
                hf_hub_download(repository, shard, revision=commit)
    return folder / shards[0]


def _shards(holder: str, tag: str, files: Iterable[str]) -> list[str]:
    models: dict[str, list[str]] = {}
    for file in sorted(files):
        if _ENDING.search(file) and not _NOT_MODELS.search(file):
            models.setdefault(_ENDING.sub("", file), []).append(file)
    wanted = re.compile(rf"(^|[-._/]){re.escape(tag)}$", re.IGNORECASE)
    if not (matches := [stem for stem in models if wanted.search(stem)]):
        tags = ", ".join(sorted({re.split("[-./]", stem)[-1] for stem in models}))
        raise Error(f"{holder} has no GGUF model of type {tag}" + (tags and f", only: {tags}"))
    # Q4_K_M means the plain one, where there is also a UD-Q4_K_M.
    shards = models[min(matches, key=lambda stem: len(Path(stem).name))]
    numbered = _ENDING.search(shards[0])
    if numbered and numbered[1] and len(shards) < int(numbered[1]):
        raise Error(f"{holder} has only {len(shards)} of the {int(numbered[1])} shards of {tag}")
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
            hf_raise_for_status(response)
            for chunk in response.iter_bytes():
                file.write(chunk)
                if file.tell() >= wanted:  # A mirror may ignore the range.
                    break
            file.truncate(size)
    return paths[0]
