"""Serves the chat page, whose files are in `static`."""

from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response

_FOLDER = Path(__file__).with_name("static")
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = [
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With these two, the browser refuses to parse any string as HTML.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
]
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "x-dns-prefetch-control": "off",  # Or a link in a reply would be looked up unclicked.
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",  # An upgrade must not mix old files with new ones.
}

# By their path in a URL. They are read once, so no request names a file.
FILES = {
    "/" if file.suffix == ".html" else f"/static/{file.name}": (file.read_bytes(), kind)
    for file in _FOLDER.iterdir()
    if (kind := _TYPES.get(file.suffix))
}


async def respond(request: Request) -> Response:
    content, kind = FILES[request.scope["path"]]
    return Response(content, headers=_HEADERS, media_type=kind)
