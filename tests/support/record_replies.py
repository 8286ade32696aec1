"""Records tests/data/replies from the real engines: python -m tests.support.record_replies"""

import json
import urllib.error
from pathlib import Path

from tests.support import real_engines
from tests.support.real_engines import CACHE, MODEL, http

FOLDER = Path(__file__).parents[1] / "data" / "replies"
PROMPT = "Name three fruits, with an emoji for each."
MESSAGES = [{"role": "user", "content": PROMPT}]
OPTIONS = {"options": {"num_predict": 8, "temperature": 0}}
LIMITS = {"max_tokens": 8, "temperature": 0}
USAGE = {"stream_options": {"include_usage": True}}

GENERATING = {
    "ollama": {
        "chat": ("/api/chat", {"messages": MESSAGES, **OPTIONS}),
        "generate": ("/api/generate", {"prompt": PROMPT, **OPTIONS}),
        "v1-chat": ("/v1/chat/completions", {"messages": MESSAGES, **LIMITS, **USAGE}),
        "v1-completions": ("/v1/completions", {"prompt": PROMPT, **LIMITS, **USAGE}),
        "v1-responses": ("/v1/responses", {"input": PROMPT, "max_output_tokens": 8, "temperature": 0}),
    },
    "llama": {
        "v1-chat": ("/v1/chat/completions", {"messages": MESSAGES, **LIMITS}),
        "v1-completions": ("/v1/completions", {"prompt": "The three fruits are", **LIMITS}),
        "v1-responses": ("/v1/responses", {"input": PROMPT, "max_output_tokens": 8, "temperature": 0}),
        "completion": ("/completion", {"prompt": "The three fruits are", "n_predict": 8, "temperature": 0}),
    },
}


def save(name, url, body=None):
    try:
        data = http(url, body and {"model": MODEL, **body})
    except urllib.error.HTTPError as error:
        data = error.read()
    (FOLDER / name).write_bytes(data.replace(str(CACHE).encode(), b"/models"))


def record(engine, server):
    for name, (path, body) in GENERATING[engine].items():
        save(f"{engine}-{name}.json", server.url + path, body | {"stream": False})
        save(f"{engine}-{name}.stream", server.url + path, body | {"stream": True})


def main():
    with real_engines.ollama() as server:
        chat = {"messages": MESSAGES, "stream": False}
        save("ollama-cold.json", f"{server.url}/api/chat", chat | OPTIONS)
        record("ollama", server)
        save("ollama-one-token.json", f"{server.url}/api/chat", chat | {"options": {"num_predict": 1}})
        save("ollama-no-messages.json", f"{server.url}/api/chat", chat | {"messages": []})
        save("ollama-ps.json", f"{server.url}/api/ps")
        shown = json.loads(http(f"{server.url}/api/show", {"model": MODEL}))
        kept = {key: shown[key] for key in ("model_info", "tensors", "capabilities")}
        (FOLDER / "ollama-show.json").write_text(json.dumps(kept, separators=(",", ":")))
    with real_engines.llama_server() as server:
        record("llama", server)
        save("llama-props.json", f"{server.url}/props")
        save("llama-metrics.txt", f"{server.url}/metrics")


if __name__ == "__main__":
    main()
