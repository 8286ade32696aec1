"""Records tests/data/replies from the real engines: python -m tests.support.record_replies [ENGINE...]"""

import json
import re
import sys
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

CHAT = "/v1/chat/completions", {"messages": MESSAGES, **LIMITS}
CHAT_WITH_USAGE = CHAT[0], CHAT[1] | USAGE
CHOICES = CHAT[0], {"messages": MESSAGES, "max_tokens": 8, "n": 3, "seed": 1}
RESPONSES = "/v1/responses", {"input": PROMPT, "max_output_tokens": 8, "temperature": 0}
ANTHROPIC = "/v1/messages", {"messages": MESSAGES, **LIMITS}


def write(name, data):
    (FOLDER / name).write_bytes(data.replace(str(CACHE).encode(), b"/models"))


def save(name, server, path, body=None):
    try:
        write(name, http(server.url + path, body and {"model": server.model, **body}))
    except urllib.error.HTTPError as error:
        write(name, error.read())


def record(name, server, path, body):
    whole = {key: value for key, value in body.items() if key not in USAGE}
    save(f"{name}.json", server, path, whole | {"stream": False})
    save(f"{name}.stream", server, path, body | {"stream": True})


def ollama():
    with real_engines.ollama() as server:
        chat = {"messages": MESSAGES, "stream": False}
        save("ollama-cold.json", server, "/api/chat", chat | OPTIONS)
        record("ollama-chat", server, "/api/chat", chat | OPTIONS)
        record("ollama-generate", server, "/api/generate", {"prompt": PROMPT, **OPTIONS})
        record("ollama-v1-chat", server, *CHAT_WITH_USAGE)
        record("ollama-v1-completions", server, "/v1/completions", {"prompt": PROMPT, **LIMITS, **USAGE})
        record("ollama-v1-responses", server, *RESPONSES)
        save("ollama-one-token.json", server, "/api/chat", chat | {"options": {"num_predict": 1}})
        save("ollama-no-messages.json", server, "/api/chat", chat | {"messages": []})
        save("ollama-ps.json", server, "/api/ps")
        shown = json.loads(http(f"{server.url}/api/show", {"model": MODEL}))
        kept = {key: shown[key] for key in ("model_info", "tensors", "capabilities")}
        write("ollama-show.json", json.dumps(kept, separators=(",", ":")).encode())


def ollama_0_24():
    with real_engines.ollama(version="0.24") as server:
        record("ollama-0.24-chat", server, "/api/chat", {"messages": MESSAGES, **OPTIONS})
        record("ollama-0.24-v1-chat", server, *CHAT_WITH_USAGE)
        record("ollama-0.24-v1-messages", server, *ANTHROPIC)


def llama():
    with real_engines.llama_server() as server:
        prompt = {"prompt": "The three fruits are", "temperature": 0}
        record("llama-v1-chat", server, *CHAT)
        record("llama-v1-completions", server, "/v1/completions", prompt | LIMITS)
        record("llama-v1-responses", server, *RESPONSES)
        record("llama-completion", server, "/completion", prompt | {"n_predict": 8})
        save("llama-props.json", server, "/props")
        save("llama-metrics.txt", server, "/metrics")


def llama_batched():
    with real_engines.llama_server("-np", "4") as server:
        record("llama-v1-messages", server, *ANTHROPIC)
        record("llama-v1-choices", server, *CHOICES)
    with real_engines.llama_server(
        "-md", real_engines.gguf("Q4_K_M"), "--spec-type", "draft-simple"
    ) as server:
        counting = {"prompt": "1, 2, 3, 4, 5, 6, 7,", "max_tokens": 32, "temperature": 0}
        record("llama-v1-drafted", server, "/v1/completions", counting)


def vllm():
    with real_engines.vllm() as server:
        record("vllm-v1-chat", server, *CHAT)
        record("vllm-v1-choices", server, *CHOICES)
        record("vllm-v1-responses", server, *RESPONSES)
        record("vllm-v1-messages", server, *ANTHROPIC)
        save("vllm-models.json", server, "/v1/models")
        manual = [{"role": "user", "content": "The keeper climbs the stairs. " * 45}]
        for moment in ("before", "after"):  # The second call finds two blocks of its prompt in the cache.
            save("vllm-v1-cached.json", server, CHAT[0], {"messages": manual, **LIMITS})
            lines = http(f"{server.url}/metrics").splitlines(keepends=True)
            kept = (
                one for one in lines if one.startswith(b"vllm:") and not re.search(b"_(bucket|created)", one)
            )
            write(f"vllm-metrics-{moment}.txt", b"".join(kept))


def llama_cpp_python():
    with real_engines.llama_cpp_python() as server:
        record("llama-cpp-python-v1-chat", server, *CHAT)


def transformers():
    with real_engines.transformers_serve() as server:
        record("transformers-v1-chat", server, *CHAT)


def mlx_lm():
    with real_engines.mlx_lm() as server:
        record("mlx-lm-v1-chat", server, *CHAT)


if __name__ == "__main__":
    for engine in (ollama, ollama_0_24, llama, llama_batched, vllm, llama_cpp_python, transformers, mlx_lm):
        if engine.__name__ in sys.argv or not sys.argv[1:]:
            engine()
