"""The options of a request that override its engine's settings. Only short, plain values are kept."""

from __future__ import annotations

import re

from meshtrace.json_fields import Json, child
from meshtrace.protocols.ollama import LOAD_OPTIONS

TOP_LEVEL = ("cache_prompt", "keep_alive", "reasoning_effort", "think")
_PLAIN = re.compile(r"(-?[0-9.]{1,12}(ms|[smh])?){1,3}|true|false|none|minimal|low|medium|high")


def read_overrides(asked: Json) -> dict[str, str]:
    given = {key: asked.get(key) for key in TOP_LEVEL}
    given |= {key: child(asked, "options").get(key) for key in LOAD_OPTIONS}
    texts = {key: str(value).lower() for key, value in given.items() if isinstance(value, str | int | float)}
    return {key: text for key, text in texts.items() if len(text) <= 16 and _PLAIN.fullmatch(text)}
