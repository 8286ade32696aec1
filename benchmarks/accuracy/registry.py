"""A slow model registry on loopback, from which the real Ollama pulls the test model."""

import contextlib
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_BLOCK_BYTES = 2**20


@contextlib.contextmanager
def throttled(models, bytes_per_s):
    link = threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.answer(with_body=False)

        def do_GET(self):
            self.answer(with_body=True)

        def answer(self, with_body):
            name = self.path.rpartition("/")[2]
            manifests = (path for path in (models / "manifests").rglob("latest"))
            path = (
                next(manifests) if "/manifests/" in self.path else models / "blobs" / name.replace(":", "-")
            )
            start, _, end = self.headers.get("Range", "0-").removeprefix("bytes=").partition("-")
            left = int(end or path.stat().st_size - 1) + 1 - int(start)
            asks_where = with_body and "/blobs/" in self.path
            self.send_response(206 if "Range" in self.headers else 200)
            # Ollama fetches a blob from there.
            self.send_header("Location", f"http://{address}/files/{name}")
            self.send_header("Content-Length", "0" if asks_where else str(left))
            self.end_headers()
            with path.open("rb") as file:
                file.seek(int(start))
                while with_body and not asks_where and (block := file.read(min(left, _BLOCK_BYTES))):
                    with link:
                        time.sleep(len(block) / bytes_per_s)
                    self.wfile.write(block)
                    left -= len(block)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        address = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield address
        finally:
            server.shutdown()
