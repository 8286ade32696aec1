"""Records tests/data/errors from the real engines: python -m tests.support.record_errors [ENGINE...]"""

import json
import sys
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support import real_engines
from tests.support.real_engines import MODEL, http

FOLDER = Path(__file__).parents[1] / "data" / "errors"
CHAT, ANTHROPIC, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
KEY = {"Authorization": "Bearer right"}


def recorded(engine):
    """By name, each error's route, status and body."""
    return json.loads((FOLDER / f"{engine}.json").read_text())


def ask(server, path, words=1, headers=None, **members):
    prompt = "word " * words
    asked = {"input": prompt} if path == RESPONSES else {"messages": [{"role": "user", "content": prompt}]}
    body = {"model": MODEL, "stream": False, "max_tokens": 1, **asked, **members}
    try:
        return {"route": path, "status": 200, "body": http(server.url + path, body, headers).decode()}
    except urllib.error.HTTPError as error:
        return {"route": path, "status": error.code, "body": error.read().decode()}


def ollama():
    with real_engines.ollama(version="0.24", OLLAMA_MAX_QUEUE="1") as server:
        for name, path in (("", "/api/chat"), ("-v1", CHAT), ("-messages", ANTHROPIC)):
            yield f"model{name}", ask(server, path, model="missing")
        yield "tools", ask(server, "/api/chat", tools=[{"type": "function", "function": {"name": "a"}}])
        options = {"num_ctx": 256, "num_predict": 1}
        with ThreadPoolExecutor(6) as pool:  # They wait while the model loads.
            replies = pool.map(lambda _: ask(server, "/api/chat", options=options), range(6))
            yield "queue", max(replies, key=lambda one: one["status"])
        yield "context", ask(server, "/api/chat", 400, truncate=False, options=options)
    # The limit keeps it from taking the host's memory, should it try.
    with real_engines.ollama(launcher=("prlimit", f"--as={6 * 2**30}"), OLLAMA_NUM_PARALLEL="256") as server:
        yield "memory", ask(server, "/api/chat", options={"num_ctx": 8192})


def llama():
    with real_engines.llama_server("-c", "256", "--api-key", "right") as server:
        yield "key", ask(server, CHAT)
        for name, path in (("", CHAT), ("-messages", ANTHROPIC), ("-responses", RESPONSES)):
            yield f"context{name}", ask(server, path, 400, KEY)
        yield "context-stream", ask(server, CHAT, 400, KEY, stream=True)


def vllm():
    with real_engines.vllm("--api-key", "right", "--max-model-len", "256") as server:
        yield "key", ask(server, CHAT)
        yield "model", ask(server, CHAT, 1, KEY, model="missing")
        for name, path in (("", CHAT), ("-messages", ANTHROPIC), ("-responses", RESPONSES)):
            yield f"context{name}", ask(server, path, 400, KEY)
        yield "context-chars", ask(server, CHAT, 40_000, KEY)
        yield "context-limit", ask(server, CHAT, 1, KEY, max_tokens=5000)
        yield "temperature", ask(server, CHAT, 1, KEY, temperature=-1)


if __name__ == "__main__":
    for engine in (ollama, llama, vllm):
        if engine.__name__ in sys.argv or not sys.argv[1:]:
            (FOLDER / f"{engine.__name__}.json").write_text(json.dumps(dict(engine()), indent=1) + "\n")
