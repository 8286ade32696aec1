"""Fuzzes a parser with atheris: python -m benchmarks.fuzz frames|gguf|proxy [libFuzzer's flags]"""

import contextlib
import io
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(
    include=[
        "meshtrace.calls",
        "meshtrace.engines",
        "meshtrace.models",
        "meshtrace.protocols",
        "meshtrace.server",
    ]
):
    from meshtrace.calls.facts import read_reply
    from meshtrace.models import gguf, gguf_facts
    from meshtrace.protocols import body, routes
    from meshtrace.protocols.frames import Frames
    from meshtrace.protocols.request_body import read_request_body
    from meshtrace.records.wire import split_route
    from meshtrace.server.proxy.request_reader import BadRequestError, RequestReader

from tests.support.canned_engine import REPLIES
from tests.support.model_files import gguf_header

PATHS = (*routes.SUFFIXES, "/unlisted")


def frames(data):
    """The first three bytes choose the route, the framing and how finely the rest is split."""
    if len(data) < 3:
        return
    (which, form, step), data = data[:3], data[3:]
    route = routes.ROUTES[split_route(PATHS[which % len(PATHS)])[1]]
    read_request_body(route, data)
    reader = Frames(route, "text/event-stream" if form & 1 else "")
    message = body.RawMessage(chunked=bool(form & 2)) if form & 4 else bytes
    decompress = body.decompressor("gzip") if form & 8 else bytes
    with contextlib.suppress(body.BodyError):
        for start in range(0, len(data), step + 1):
            reader.feed(decompress(message(data[start : start + step + 1])), start + 1)
        read_reply(route, reader)


def model_file(data):
    with contextlib.suppress(gguf.GgufError):
        facts = gguf_facts.facts(*gguf.read_header(io.BytesIO(data)))
        assert facts.kv_bytes(4096) >= 0 and (facts.step_bytes or 0) <= len(data)


def proxy_requests(data):
    """However the bytes are split, they are the same requests; and what is forwarded reads the same again."""
    if len(data) < 2:
        return
    step, data = data[0] + 1, data[1:]
    requests = read_requests([data])
    assert read_requests(data[start : start + step] for start in range(0, len(data), step)) == requests
    assert read_requests(head.encode() + sent for head, sent, _ in requests) == requests


def read_requests(pieces):
    reader, requests, head = RequestReader(), [], None
    with contextlib.suppress(BadRequestError):
        for piece in pieces:
            reader.unread += piece
            while True:
                if head is None:
                    head, parts = reader.read_head(), []
                if head is not None:
                    parts.append(reader.read_body())
                if head is None or reader.in_body:
                    break
                requests.append((head, *map(b"".join, zip(*parts, strict=True))))
                head = None
    return requests


def seeds(target):
    if target == "proxy":
        requests = [
            b"GET /?q=caf\xc3\xa9 HTTP/1.0\r\nConnection: keep-alive, Upgrade\r\nUpgrade: TLS/1.2\r\n\r\n",
            b"POST /api/chat HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\n{}\r\n",
            b"PUT /b HTTP/1.1\r\nTransfer-Encoding: gzip, chunked\r\n\r\n1;a=b\r\nx\r\n0\r\nX: 1\r\n\r\n",
        ]
        return [b"\2" + first + second for first in requests for second in requests]
    if target == "gguf":
        shape = {"block_count": 2, "embedding_length": 8, "expert_count": 4, "expert_used_count": 2}
        shape |= {
            "attention.head_count": [2, 2],
            "attention.sliding_window": 4,
            "attention.sliding_window_pattern": 2,
        }
        metadata = {"general.architecture": "a"} | {f"a.{key}": value for key, value in shape.items()}
        return [gguf_header(metadata, {"token_embd.weight": ((2, 2), 1), "b_exps.w": ((32,), 8)}) + bytes(64)]
    recordings = [path.read_bytes()[-1500:] for path in REPLIES.iterdir() if "show" not in path.name]
    chunked = b"HTTP/1.1 200 OK\r\n\r\n3\r\n{}\n\r\n0\r\n\r\n"
    return [bytes([route, 0, 60]) + one for one in recordings for route in (0, 5, 7, 8, 11)] + [
        b"\0\6\2" + chunked
    ]


if __name__ == "__main__":
    name, targets = sys.argv[1], {"frames": frames, "gguf": model_file, "proxy": proxy_requests}
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds(name)):
            Path(corpus, str(number)).write_bytes(seed)
        flags = ["-timeout=5", "-rss_limit_mb=1024", "-verbosity=0", "-print_final_stats=1", *sys.argv[2:]]
        atheris.Setup([sys.argv[0], corpus, *flags], targets[name])
        atheris.Fuzz()
