"""The HTTP routes that are model calls."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from meshtrace.engines import DIALECTS, llama_server, ollama, openai_api
from meshtrace.engines.reply import Json, Reply
from meshtrace.records import EMBEDDINGS, PULL, Engine


@dataclass(frozen=True)
class Route:
    suffix: str
    operation: str  # `gen_ai.operation.name`, or PULL.
    engine: Engine
    read: Callable[[Json, Reply], None]
    needs: tuple[str, ...]  # A body with none of these keys is some other service's, on a like path.


def _read_compatible(read: Callable[[Json, Reply], None], frame: Json, reply: Reply) -> None:
    read(frame, reply)
    for read_dialect in DIALECTS:
        read_dialect(frame, reply)


_COMPLETION = partial(_read_compatible, openai_api.read_completion)
_RESPONSE = partial(_read_compatible, openai_api.read_response)

# The first match wins, so a longer suffix stands before its own ending.
_ROUTES = (
    Route("/api/chat", "chat", "ollama", ollama.read_generation, ("model",)),
    Route("/api/generate", "text_completion", "ollama", ollama.read_generation, ("model",)),
    Route("/api/embed", EMBEDDINGS, "ollama", ollama.read_embedding, ("model",)),
    Route("/api/embeddings", EMBEDDINGS, "ollama", ollama.read_embedding, ("model",)),
    Route("/api/pull", PULL, "ollama", ollama.read_pull, ("model", "name")),
    Route("/chat/completions", "chat", "openai", _COMPLETION, ("messages",)),
    Route("/completions", "text_completion", "openai", _COMPLETION, ("prompt",)),
    Route("/responses", "chat", "openai", _RESPONSE, ("model",)),
    Route("/embeddings", EMBEDDINGS, "openai", openai_api.read_embedding, ("input", "content")),
    Route("/embedding", EMBEDDINGS, "llama.cpp", openai_api.read_embedding, ("input", "content")),
    Route("/completion", "text_completion", "llama.cpp", llama_server.read_native, ("prompt",)),
    Route("/infill", "text_completion", "llama.cpp", llama_server.read_native, ("input_prefix",)),
)
SUFFIXES = tuple(route.suffix for route in _ROUTES)


def match(path: str) -> tuple[Route, str]:
    """For a path that ends in one of SUFFIXES: its route, and the prefix that a gateway put before it."""
    route = next(route for route in _ROUTES if path.endswith(route.suffix))
    return route, path.removesuffix(route.suffix).removesuffix("/v1")
