"""How the reply of each model route is read."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from meshtrace.json_fields import Json
from meshtrace.protocols import anthropic, llama_cpp, lm_studio, ollama, openai
from meshtrace.protocols.reply import Reply
from meshtrace.records.wire import OPERATIONS, PROMPT_KEYS


@dataclass(frozen=True)
class Route:
    suffix: str
    protocol: str
    read: Callable[[Json, Reply], None]
    needs: tuple[str, ...]  # A body with none of these keys is some other service's, on a like path.
    is_common: bool = False  # Many services have this path. It is unlisted, unless the reply proves it.

    @cached_property
    def operation(self) -> str:
        return OPERATIONS[self.suffix]


UNLISTED = Route("", "unknown", openai.read_completion, PROMPT_KEYS)
ROUTES = {
    route.suffix: route
    for route in (
        Route("/api/chat", "ollama", ollama.read_generation, ("model",)),
        Route("/api/generate", "ollama", ollama.read_generation, ("model",)),
        Route("/api/embed", "ollama", ollama.read_embedding, ("model",)),
        Route("/api/embeddings", "ollama", ollama.read_embedding, ("model",)),
        Route("/api/pull", "ollama", ollama.read_pull, ("model", "name")),
        Route("/api/v1/chat", "lm_studio", lm_studio.read_chat, ("input", *PROMPT_KEYS), is_common=True),
        Route("/chat/completions", "openai", openai.read_completion, ("messages",)),
        Route("/completions", "openai", openai.read_completion, ("prompt",)),
        Route("/responses", "openai", openai.read_response, ("model",)),
        Route("/v1/messages", "anthropic", anthropic.read_message, ("model",)),
        Route("/embeddings", "openai", openai.read_embedding, ("input", "content")),
        Route("/embedding", "llama.cpp", openai.read_embedding, ("input", "content")),
        Route("/completion", "llama.cpp", llama_cpp.read_completion, ("prompt",)),
        Route("/infill", "llama.cpp", llama_cpp.read_completion, ("input_prefix",)),
        UNLISTED,
    )
}
