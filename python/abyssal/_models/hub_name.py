"""The ways in which people name a model on the hub."""

import os
import re
from dataclasses import dataclass
from urllib.parse import parse_qs, unquote

DEFAULT_REVISION = "main"
GGUF_ENDING = re.compile(r"(-\d{5}-of-\d{5})?\.gguf(\.part\d+of\d+)?$")

# An address only names the model. Requests go wherever the hub's library is set to send them.
_SITE = r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/|hf://"
_WORD = r"\w[\w.+-]*"
_NAME = re.compile(
    rf"(?P<repository>\w[\w.-]*/\w[\w.-]*)"
    rf"(?:(?:@|/(?P<view>blob|resolve|raw|tree)/)(?P<revision>refs/pr/\d+|{_WORD}))?"
    rf"(?P<path>(?:/{_WORD})*)/?(?::(?P<choice>{_WORD}(?:/{_WORD})*))?",
    re.ASCII,
)


@dataclass(frozen=True)
class HubName:
    typed: str
    repository: str
    revision: str
    folder: str
    """Empty, or with a slash at its end."""
    choice: str
    """A GGUF model's type or file, if one was named."""

    def __str__(self) -> str:
        return self.typed


def parse_hub_name(typed: str) -> HubName | None:
    mirror = os.environ.get("HF_ENDPOINT", "").rstrip("/")
    site = re.match(f"{re.escape(mirror)}/|{_SITE}" if mirror else _SITE, typed)
    text = typed
    if site:
        address, _, query = typed[site.end() :].partition("#")[0].partition("?")
        text = unquote(address)
        if shown := parse_qs(query).get("show_file_info"):  # The file whose details a page shows.
            text = f"{text.rstrip('/')}/{shown[0]}"
    if not (parts := _NAME.fullmatch(text)):
        return None

    path, choice = parts["path"].lstrip("/"), parts["choice"] or ""
    above, _, last = path.rpartition("/")
    if GGUF_ENDING.search(last):
        if choice:
            return None
        path, choice = above, last
    elif parts["view"] in ("blob", "resolve", "raw") or last.endswith((".json", ".safetensors")):
        path = above  # As on disk, any file of a checkpoint names it.
    if choice == "latest":  # ollama's word for the default.
        choice = ""
    revision = parts["revision"] or DEFAULT_REVISION
    return HubName(typed, parts["repository"], revision, path and f"{path}/", choice)
