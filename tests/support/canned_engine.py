"""Replays what real engines said, at a pace and with faults that a test chooses."""

import contextlib
import json
import re
import threading
import time
import zlib
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

REPLIES = Path(__file__).parents[1] / "data" / "replies"
PREFILL_S, DECODE_S = 0.01, 0.04
MESSAGES = [{"role": "user", "content": "Name three fruits."}]
_RECORDINGS = {
    "/api/chat": "ollama-chat",
    "/api/generate": "ollama-generate",
    "/v1/chat/completions": "llama-v1-chat",
    "/v1/completions": "llama-v1-completions",
    "/v1/responses": "ollama-v1-responses",
    "/v1/messages": "llama-v1-messages",
    "/completion": "llama-completion",
}
_METADATA = {"/api/ps": "ollama-ps.json", "/api/show": "ollama-show.json", "/props": "llama-props.json"}


def recorded(name, **figures):
    """A recording, with its timings replaced by short ones."""
    timings = {
        "total_duration": round((PREFILL_S + DECODE_S) * 1e9) + 1000,
        "load_duration": 1000,
        "prompt_eval_duration": round(PREFILL_S * 1e9),
        "eval_duration": round(DECODE_S * 1e9),
        "prompt_ms": PREFILL_S * 1e3,
        "predicted_ms": DECODE_S * 1e3,
    }
    data = (REPLIES / name).read_bytes()
    for key, value in (timings | figures).items():
        field_pattern = rb',"%s":[\d.]+' % key.encode()
        data = re.sub(field_pattern, b"" if value is None else f',"{key}":{value}'.encode(), data)
    return data


@dataclass
class Answer:
    body: bytes
    status: int = 200
    wait_s: float | None = None  # Before the headers.
    spread_s: float = DECODE_S  # Over which a stream's frames are sent.
    piece_bytes: int | None = None
    encoding: str | None = None
    cut_off: bool = False
    headers: dict = field(default_factory=dict)
    hold: threading.Event | None = None  # After the first piece.

    @property
    def content_type(self):
        if self.body.startswith((b"data:", b"event:", b":")):
            return "text/event-stream"
        return "application/x-ndjson" if self.body.count(b"}\n") > 1 else "application/json"

    def pieces(self):
        pieces = [piece for piece in re.split(rb"(?<=\n)(?=[^\r\n])", self.body) if piece]
        if self.encoding:
            packer = zlib.compressobj(wbits={"gzip": 31, "deflate": 15}[self.encoding])
            pieces = [packer.compress(piece) + packer.flush(zlib.Z_SYNC_FLUSH) for piece in pieces]
            pieces[-1] += packer.flush()
        if size := self.piece_bytes:
            whole = b"".join(pieces)
            pieces = [whole[start : start + size] for start in range(0, len(whole), size)]
        return pieces


class CannedEngine(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.answers = []  # Used in order, before the recordings.
        self.responder = None  # Or a function of the path and the parsed body.
        self.pages = {path: (REPLIES / name).read_bytes() for path, name in _METADATA.items()}
        self.received = []
        self.looked_up = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.socket.close()

    def handle_error(self, *_):
        """Clients hang up on purpose."""

    def answer(self, path, body):
        asked = {}
        with contextlib.suppress(ValueError):
            asked = json.loads(body)
        if self.answers:
            return self.answers.pop(0)
        if self.responder:
            return self.responder(path, asked)
        name = next(name for route, name in _RECORDINGS.items() if path.endswith(route))
        return Answer(recorded(f"{name}.{'stream' if asked.get('stream', '/api/' in path) else 'json'}"))


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.server.looked_up.append(self.path)
        page = self.server.pages.get(self.path)
        self._send(Answer(page or b"{}", 200 if page else 404, wait_s=0))

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path == "/api/show":
            self.do_GET()
            return
        self.server.received.append((self.requestline, self.headers.items(), body))
        self._send(self.server.answer(self.path.partition("?")[0], body))

    def _send(self, answer):
        pieces = answer.pieces()
        streamed = answer.content_type != "application/json"
        usual_s = PREFILL_S + 0.002 + (0 if streamed else DECODE_S)
        time.sleep(usual_s if answer.wait_s is None else answer.wait_s)
        self.send_response_only(answer.status)
        headers = {"Content-Type": answer.content_type, "Content-Encoding": answer.encoding, **answer.headers}
        length = sum(map(len, pieces)) + answer.cut_off
        headers |= {"Transfer-Encoding": "chunked"} if streamed else {"Content-Length": length}
        for name, value in headers.items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        started = time.monotonic()
        for index, piece in enumerate(pieces):
            if streamed and index and answer.spread_s:
                due_s = answer.spread_s * min(index / max(len(pieces) - 3, 1), 1)
                time.sleep(max(started + due_s - time.monotonic(), 0))
            self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece) if streamed else piece)
            if answer.hold and not index:
                answer.hold.wait(10)
        if answer.cut_off:
            self.close_connection = True
        elif streamed:
            self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_):
        pass
