"""What each engine's replies and metadata say, as records. A new engine is one file and one line here."""

from __future__ import annotations

from collections.abc import Callable

from meshtrace.engines import llama_server, ollama, vllm
from meshtrace.engines.metadata import Metadata
from meshtrace.engines.reply import Json, Reply
from meshtrace.records import Engine, ModelFacts

# Each reads its engine's own additions to a frame of the OpenAI-compatible API.
DIALECTS: tuple[Callable[[Json, Reply], None], ...] = (
    ollama.read_compatible,
    llama_server.read_timings,
    vllm.read_metrics,
)

LOOKUPS: dict[Engine, Callable[[Metadata, str], ModelFacts | None]] = {
    "ollama": ollama.look_up,
    "llama.cpp": llama_server.look_up,
    "vllm": vllm.look_up,
    "openai": vllm.look_up,  # Without per-request metrics, vLLM's replies do not say who sent them.
}

# What an engine's program or module is called. Any other listener may be a tunnel or a proxy.
PROGRAMS: dict[str, Engine] = {
    "ollama": "ollama",
    "llama-server": "llama.cpp",
    "vllm": "vllm",
}
