"""Fuzzes a parser with atheris: python -m benchmarks.fuzz frames|gguf [libFuzzer's flags]"""

import contextlib
import io
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(
    include=["meshtrace.calls", "meshtrace.engines", "meshtrace.models", "meshtrace.protocols"]
):
    from meshtrace.calls.analysis import read_reply
    from meshtrace.models import gguf, gguf_facts
    from meshtrace.protocols import body, routes
    from meshtrace.protocols.frames import Frames
    from meshtrace.protocols.request_body import read_request_body

from tests.support.canned_engine import REPLIES
from tests.support.model_files import gguf_header

PATHS = (*routes.SUFFIXES, "/unlisted")


def frames(data):
    """The first three bytes choose the route, the framing and how finely the rest is split."""
    if len(data) < 3:
        return
    (which, form, step), data = data[:3], data[3:]
    route = routes.match(PATHS[which % len(PATHS)])[0]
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


def seeds(target):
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
    name = sys.argv[1]
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds(name)):
            Path(corpus, str(number)).write_bytes(seed)
        flags = ["-timeout=5", "-rss_limit_mb=1024", "-verbosity=0", "-print_final_stats=1", *sys.argv[2:]]
        atheris.Setup([sys.argv[0], corpus, *flags], {"frames": frames, "gguf": model_file}[name])
        atheris.Fuzz()
