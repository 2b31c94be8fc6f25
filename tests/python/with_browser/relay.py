"""A proxy on loopback that puts a server under a prefix, and can hold a reply up or break it."""

import contextlib
import http.client
import http.server
import select
import threading

PREFIX = "/llm"


class Relay(http.server.ThreadingHTTPServer):
    def __init__(self, upstream_port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream_port = upstream_port
        self.hold_at = None
        """A stream waits before the first event that has this text, until it is `released`."""
        self.released = threading.Event()
        self.hung_up = threading.Event()
        """Set when the browser leaves a stream that is held."""
        self.is_down = False
        self.paths = []


class _Handler(http.server.BaseHTTPRequestHandler):
    def forward(self):
        relay = self.server
        relay.paths.append(self.path)
        if relay.is_down or not self.path.startswith(f"{PREFIX}/"):
            return
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        upstream = http.client.HTTPConnection("127.0.0.1", relay.upstream_port)
        with contextlib.closing(upstream), contextlib.suppress(ConnectionError):
            upstream.request(self.command, self.path.removeprefix(PREFIX), body, self.headers)
            response = upstream.getresponse()
            self.send_response_only(response.status)
            for name, value in response.getheaders():
                if name != "transfer-encoding":
                    self.send_header(name, value)
            self.end_headers()
            for line in response:
                is_held = response.chunked and relay.hold_at and relay.hold_at.encode() in line
                if is_held and not self.may_go_on():
                    return
                self.wfile.write(line)

    do_GET = do_POST = forward  # noqa: N815

    def may_go_on(self):
        while not self.server.released.wait(0.01):
            if select.select([self.connection], [], [], 0)[0]:
                self.server.hung_up.set()
                return False
        return not self.server.is_down


@contextlib.contextmanager
def relaying(upstream_port):
    with Relay(upstream_port) as relay:
        threading.Thread(target=relay.serve_forever, args=(0.01,)).start()
        try:
            yield relay
        finally:
            relay.released.set()
            relay.shutdown()
