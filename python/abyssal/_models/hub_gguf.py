"""GGUF models on the hub: which files a name means, and their download."""

import atexit
import contextlib
import re
import shutil
import tempfile
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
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
    hf_raise_for_status,
    try_to_load_from_cache,
)
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from abyssal import _core
from abyssal._errors import Error
from abyssal._models.hub import explained, has_checkpoint, require_disk
from abyssal._models.hub_name import DEFAULT_REVISION, GGUF_ENDING, HubName

_DEFAULT_TYPES = ("Q4_K_M", "Q8_0")  # As in llama.cpp.
_TYPE = re.compile(r"(?<![^-._])((UD|smol|i1)-)?([IT]?Q\d|B?F(16|32)|(MX|NV)FP\d).*", re.IGNORECASE)
# Only the first shard has a vocabulary. More is fetched where a header turns out to be longer.
_FIRST_HEADER_BYTES = 8 << 20
_LATER_HEADER_BYTES = 4 << 10
_MAX_HEADER_BYTES = 64 << 20
_REQUESTS_AT_ONCE = 8


def fetch(name: HubName, before_weights: Callable[[Path], object] | None) -> Path | None:
    """The first shard, or None if the name is not that of a GGUF model.

    If shards are missing, `before_weights` sees their headers, and may refuse. Without it, only
    the headers are fetched.
    """
    repository = name.repository
    with explained(name):
        cache = Path(
            constants.HF_HUB_CACHE, repo_folder_name(repo_id=repository, repo_type="model")
        )
        try:
            commit = str(HfApi().repo_info(repository, revision=name.revision).sha)
            tree = HfApi().list_repo_tree(repository, revision=commit, recursive=True)
            files = {file.path: file for file in tree if isinstance(file, RepoFile)}
        except (errors.OfflineModeIsEnabled, httpx.HTTPError):
            first_shard = _in_cache(name, cache / "snapshots")
            if first_shard is None and name.choice:
                raise
            return first_shard

        if not (shards := _choose(name, files)):
            return None
        snapshot = cache / "snapshots" / commit
        missing = [files[shard] for shard in shards if not (snapshot / shard).exists()]
        # After a new commit, the same files are only linked anew. To ask the hub which those are
        # would take a request for each.
        if needed := sum(file.size for file in missing if not _blob(cache, file).exists()):
            headers = _fetch_headers(repository, commit, [files[shard] for shard in shards])
            if before_weights is None:
                return headers
            before_weights(headers)
            cache.mkdir(parents=True, exist_ok=True)
            require_disk(name, needed, cache)
        for file in missing:
            hf_hub_download(repository, file.path, revision=commit)
        if name.revision != DEFAULT_REVISION:  # The cache then knows it when offline.
            hf_hub_download(repository, shards[0], revision=name.revision)
    return snapshot / shards[0]


def _blob(cache: Path, file: RepoFile) -> Path:
    return cache / "blobs" / (file.lfs.sha256 if file.lfs else file.blob_id)


def _in_cache(name: HubName, snapshots: Path) -> Path | None:
    """From the newest commit of which it holds all shards."""
    for folder in sorted(snapshots.glob("*"), key=lambda path: -path.stat().st_mtime):
        files = {str(path.relative_to(folder)) for path in folder.rglob("*")}
        with contextlib.suppress(Error):
            if shards := _choose(name, files):
                known = try_to_load_from_cache(name.repository, shards[0], revision=name.revision)
                if name.revision == DEFAULT_REVISION or known == str(folder / shards[0]):
                    return folder / shards[0]
    return None


def _choose(name: HubName, files: Collection[str]) -> list[str]:
    """Nothing, if the name asks for no GGUF model, and there is a checkpoint or no such model."""
    inside = {file for file in files if file.startswith(name.folder)}
    if not name.choice and (has_checkpoint(name, inside) or not _models(inside)):
        return []
    return _shards(f"{name.repository}/{name.folder}".rstrip("/"), name.choice, inside)


def _models(files: Collection[str]) -> list[str]:
    return [str(first) for first in _core.gguf_models_among([Path(file) for file in files])]


def _shards(place: str, choice: str, files: Collection[str]) -> list[str]:
    if GGUF_ENDING.search(choice):
        named = [file for file in files if f"/{file}".endswith(f"/{choice}")]
        if not (named := [file for file in named if not re.search(r"(^|/)[./]", file)]):
            raise Error(f"{place} has no file {choice}")
        chosen = min(named, key=len)
    else:
        chosen = _of_type(place, choice, _models(files))
    shards = [str(shard) for shard in _core.gguf_siblings(Path(chosen))]
    if (count := sum(shard in files for shard in shards)) < len(shards):
        raise Error(f"{place} has only {count} of the {len(shards)} shards of {choice or chosen}")
    return shards


def _of_type(place: str, choice: str, models: list[str]) -> str:
    stems = {model: GGUF_ENDING.sub("", model) for model in models}
    for kind in [choice] if choice else _DEFAULT_TYPES:
        wanted = re.compile(rf"(^|[-._/]){re.escape(kind)}($|[-./])", re.IGNORECASE)
        if matches := [model for model in models if wanted.search(stems[model])]:
            # Q4_K_M means the plain one, where there is also a UD-Q4_K_M. And some models are
            # published both whole and in shards.
            names = {model: Path(stems[model]).name for model in matches}
            plain = min(matches, key=lambda model: (len(names[model]), len(model)))
            before_type = wanted.split(names[plain])[0]
            if others := [each for each in matches if not names[each].startswith(before_type)]:
                raise Error(
                    f"{place} has several models of type {kind}: "
                    f"add a colon and a file's name, such as {plain} or {others[0]}"
                )
            return plain
    if not choice and len(set(stems.values())) == 1:
        return min(models, key=len)
    types = ", ".join(sorted({_type_of(Path(stem).name) for stem in stems.values()}))
    if choice:
        raise Error(f"{place} has no GGUF model of type {choice}" + (types and f", only: {types}"))
    raise Error(f"{place} has several GGUF models: add a colon and one of these types: {types}")


def _type_of(stem: str) -> str:
    kind = _TYPE.search(stem)
    return kind[0] if kind else stem


def _fetch_headers(repository: str, commit: str, files: list[RepoFile]) -> Path:
    """Files of the right size, with holes in place of their weights."""
    folder = Path(tempfile.mkdtemp(prefix="abyssal-headers-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)

    def fetch_header(file: RepoFile) -> Path:
        path = folder / Path(file.path).name
        wanted = _FIRST_HEADER_BYTES if file is files[0] else _LATER_HEADER_BYTES
        # A later part has no header.
        while file is files[0] or path.suffix == ".gguf":
            _fetch_start(hf_hub_url(repository, file.path, revision=commit), wanted, path)
            is_all = wanted >= min(file.size, _MAX_HEADER_BYTES)
            if is_all or not _core.gguf_ends_inside_header(path):
                break
            wanted = min(8 * wanted, _MAX_HEADER_BYTES)
        with path.open("ab") as stand_in:
            stand_in.truncate(file.size)
        return path

    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        first, *_ = pool.map(fetch_header, files)
    return first


def _fetch_start(url: str, size: int, path: Path) -> None:
    headers = build_hf_headers() | {"Range": f"bytes=0-{size - 1}"}
    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    with (
        get_session().stream(
            "GET", url, headers=headers, follow_redirects=True, timeout=timeout
        ) as response,
        path.open("wb") as file,
    ):
        hf_raise_for_status(response)
        for chunk in response.iter_bytes():
            file.write(chunk)
            if file.tell() > size:  # A mirror may ignore the range.
                break
