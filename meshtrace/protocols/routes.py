"""The HTTP routes that are model calls."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from meshtrace.json_fields import Json
from meshtrace.protocols import anthropic, llama_cpp, ollama, openai
from meshtrace.protocols.reply import Reply
from meshtrace.records.timeline import EMBEDDINGS, PULL


@dataclass(frozen=True)
class Route:
    suffix: str
    operation: str  # `gen_ai.operation.name`, or PULL.
    protocol: str
    read: Callable[[Json, Reply], None]
    needs: tuple[str, ...]  # A body with none of these keys is some other service's, on a like path.


# The first match wins, so a longer suffix stands before its own ending.
_ROUTES = (
    Route("/api/chat", "chat", "ollama", ollama.read_generation, ("model",)),
    Route("/api/generate", "text_completion", "ollama", ollama.read_generation, ("model",)),
    Route("/api/embed", EMBEDDINGS, "ollama", ollama.read_embedding, ("model",)),
    Route("/api/embeddings", EMBEDDINGS, "ollama", ollama.read_embedding, ("model",)),
    Route("/api/pull", PULL, "ollama", ollama.read_pull, ("model", "name")),
    Route("/chat/completions", "chat", "openai", openai.read_completion, ("messages",)),
    Route("/completions", "text_completion", "openai", openai.read_completion, ("prompt",)),
    Route("/responses", "chat", "openai", openai.read_response, ("model",)),
    Route("/v1/messages", "chat", "anthropic", anthropic.read_message, ("model",)),
    Route("/embeddings", EMBEDDINGS, "openai", openai.read_embedding, ("input", "content")),
    Route("/embedding", EMBEDDINGS, "llama.cpp", openai.read_embedding, ("input", "content")),
    Route("/completion", "text_completion", "llama.cpp", llama_cpp.read_completion, ("prompt",)),
    Route("/infill", "text_completion", "llama.cpp", llama_cpp.read_completion, ("input_prefix",)),
)
SUFFIXES = tuple(route.suffix for route in _ROUTES)
# Any other route is a model call if it is sent a prompt, and streams tokens back.
PROMPT_KEYS = ("prompt", "messages", "inputs", "contents", "sampling_params")
UNLISTED = Route("", "text_completion", "unknown", openai.read_completion, PROMPT_KEYS)


def match(path: str) -> tuple[Route, str]:
    """A path's route, and the prefix that a gateway put before it."""
    route = next((route for route in _ROUTES if path.endswith(route.suffix)), None)
    if route is None:
        return UNLISTED, ""
    return route, path.removesuffix(route.suffix).removesuffix("/v1")
