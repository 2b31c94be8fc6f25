"""Who may use the server: by the page that calls, the name that it calls, and its key."""

import hashlib
import hmac
import ipaddress
import re
import socket
from collections.abc import Sequence
from http import HTTPStatus

from starlette.datastructures import Headers

from abyssal._server.errors import ApiError

_HOST = re.compile(r"\[(?P<address>.*)\](:\d*)?|(?P<name>[^:]*?)\.?(:\d*)?")
# Nobody can register these, and so point them at this machine from outside.
_ON_THIS_MACHINE = r"|localhost|.*\.localhost|host\.(docker|containers)\.internal"
_ON_THIS_NETWORK = r"[^.]*|.*\.(localhost|local|internal|home\.arpa)"


class Access:
    def __init__(
        self, keys: Sequence[str], origins: Sequence[str], hosts: Sequence[str], is_loopback: bool
    ) -> None:
        """`origins` and `hosts` are allowed beside the usual ones, and "*" stands for any."""
        self._keys = [key.encode() for key in dict.fromkeys(keys)]
        local = r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?"
        applications = r"(app|tauri|vscode-webview|vscode-file)://.*"
        self.origins = _any_of([local, applications], [each.rstrip("/") for each in origins])
        usual = _ON_THIS_MACHINE if is_loopback else _ON_THIS_NETWORK
        self._hosts = _any_of([usual], [_name_in(each) for each in (*hosts, socket.gethostname())])

    def check_caller(self, headers: Headers) -> None:
        # A browser lets any page send a request to this machine, if not read the answer.
        origin = headers.get("origin")
        if origin is not None and not (self.origins.fullmatch(origin) or _is_own_page(headers)):
            message = "pages of this origin may not use the server: see --allow-origin"
            raise ApiError(HTTPStatus.FORBIDDEN, message, code="foreign_origin")
        # It even lets it read, if the page's own name has been pointed at this machine.
        name = _name_in(headers.get("host", ""))
        if not (self._keys or _is_address(name) or self._hosts.fullmatch(name)):
            message = (
                "without an API key, the server does not answer to this name: see --allow-host"
            )
            raise ApiError(HTTPStatus.FORBIDDEN, message, code="foreign_host")

    def key_number(self, headers: Headers) -> int | None:
        """From 1, or None if the server has no keys."""
        if not self._keys:
            return None
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        for offered in (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            matches = [
                hmac.compare_digest(offered.strip().encode("latin-1"), k) for k in self._keys
            ]
            if any(matches):
                return matches.index(True) + 1
        message = "the API key is missing or wrong"
        raise ApiError(HTTPStatus.UNAUTHORIZED, message, code="invalid_api_key")

    def salt_of(self, key_number: int | None) -> str:
        """From the key itself, since a cache on disk outlives its place among the others."""
        return hashlib.sha256(self._keys[key_number - 1]).hexdigest() if key_number else ""


def _is_own_page(headers: Headers) -> bool:
    """A proxy may change `Host`, but a browser sends `Sec-Fetch-Site` only over HTTPS."""
    host = headers.get("host", "")
    is_same_host = headers["origin"] in (f"http://{host}", f"https://{host}")
    return is_same_host or headers.get("sec-fetch-site") == "same-origin"


def _any_of(patterns: Sequence[str], literals: Sequence[str]) -> re.Pattern[str]:
    return re.compile(
        "|".join([*patterns, *(".*" if x == "*" else re.escape(x) for x in literals)])
    )


def _name_in(host: str) -> str:
    found = _HOST.fullmatch(host.lower())
    return found["address"] or found["name"] or "" if found else host


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
