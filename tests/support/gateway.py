"""A gateway before an engine, with the faults of a link. It stands in for other services too.

python -m tests.support.gateway PORT UPSTREAM
"""

import contextlib
import http.client
import json
import socket
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from tests.support import real_engines


class Gateway(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, upstream, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.url, self.upstream = f"http://127.0.0.1:{self.server_port}", urlsplit(upstream).netloc
        self.delay_s = 0
        self.refusals = 0  # The next so many calls get a 429.
        self.jammed = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.socket.close()

    def jam(self):
        """Fills the backlog for half a second. The kernel drops a SYN, and sends it again after a second."""
        self.jammed.acquire()
        self.socket.listen(0)
        filler = socket.create_connection(self.server_address)

        def clear():
            filler.close()
            self.socket.listen(self.request_queue_size)
            self.jammed.release()

        threading.Timer(0.5, clear).start()

    def get_request(self):
        with self.jammed:
            return super().get_request()

    def handle_error(self, *_):
        """Clients hang up on purpose."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path == "/faults":
            faults = json.loads(body)
            server.delay_s, server.refusals = faults.get("delay_s", 0), faults.get("refusals", 0)
            if faults.get("jam"):
                server.jam()
            self._reply(200, b"{}")
        elif self.path.startswith("/wait/"):
            time.sleep(float(self.path.split("/")[2]))
            self._reply(200, b"{}")
        elif server.refusals and self.command == "POST":
            server.refusals -= 1
            self._reply(429, b'{"error": "slow down"}', {"Retry-After": "1"})
        else:
            with contextlib.closing(socket.create_connection(server.upstream.split(":"))) as upstream:
                time.sleep(server.delay_s)  # As on a link, it is the data that is late.
                head = f"{self.command} {self.path} HTTP/1.1\r\nHost: {server.upstream}\r\n"
                head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
                upstream.sendall(head.encode() + body)
                reply = http.client.HTTPResponse(upstream)
                reply.begin()
                self._reply(reply.status, reply.read(), {"Content-Type": reply.getheader("Content-Type")})

    do_GET = do_POST

    def _reply(self, status, body, headers=None):
        self.send_response_only(status)
        for name, value in {
            "Content-Type": "application/json",
            "Content-Length": len(body),
            **(headers or {}),
        }.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def in_a_process(upstream):
    """Gives its URL."""
    port = real_engines.free_port()
    url = f"http://127.0.0.1:{port}"
    with real_engines.serving([sys.executable, "-m", __name__, port, upstream], f"{url}/wait/0"):
        yield url


def set_faults(url, **faults):
    real_engines.http(f"{url}/faults", faults)


if __name__ == "__main__":
    Gateway(sys.argv[2], int(sys.argv[1])).serve_forever(0.005)
