"""What a request asks for, beside its prompt."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import msgspec

from meshtrace.json_fields import Json, child, count, figure, name, parse_value
from meshtrace.protocols import ollama, overrides
from meshtrace.records.timeline import Extra

_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict")
# llama-server's, vLLM's and SGLang's own members.
_GRAMMARS = ("grammar", "guided_grammar", "guided_regex", "guided_choice", "regex", "ebnf", "choice")
_SCHEMAS = ("json_schema", "guided_json", "output_format")
_FORMATS = ("format", "response_format", "text", "output_config", "structured_outputs", "tool_choice")
_SAMPLING = ("logprobs", "top_logprobs", "n_probs", "prompt_logprobs", "top_k", "mirostat", "dry_multiplier")
_OLLAMA_S_OWN = {"options", "keep_alive", "think"}  # It ignores them on its /v1 routes.
# Only these are parsed.
_MEMBERS = {"options", "n", *_LIMITS, *_GRAMMARS, *_SCHEMAS, *_FORMATS, *_SAMPLING, *overrides.TOP_LEVEL}


@dataclass(frozen=True)
class RequestOptions:
    constrained: bool = False  # Its output must follow a grammar or a schema.
    extras: tuple[Extra, ...] = ()
    load_options: str | None = None
    context_tokens: int | None = None
    choices: int = 1
    output_limit: int | None = None
    overrides: Mapping[str, str] = field(default_factory=dict, hash=False)


def read_options(members: Mapping[str, msgspec.Raw], protocol: str) -> RequestOptions:
    """From the body's top level."""
    heeded = _MEMBERS if protocol == "ollama" else _MEMBERS - _OLLAMA_S_OWN
    asked = {key: parse_value(members[key]) for key in heeded.intersection(members)}
    options = child(asked, "options")
    constraint = _constraint(asked)
    return RequestOptions(
        constrained=bool(constraint),
        extras=(*filter(None, [constraint]), *_costly_sampling(asked | options)),
        load_options=repr([options.get(key) for key in ollama.LOAD_OPTIONS])[:200],
        context_tokens=count(options, "num_ctx"),
        choices=count(asked, "n") or 1,
        output_limit=next(filter(None, (count(asked, key) for key in _LIMITS if key in asked)), None),
        overrides=overrides.read_overrides(asked),
    )


def _constraint(asked: Json) -> Extra | None:
    structured = child(asked, "structured_outputs")
    # Chat completions, responses and messages each have a place of their own for the format.
    nested = (child(child(asked, key), "format") for key in ("text", "output_config"))
    formats = (child(asked, "response_format"), *nested)
    types = {name(one, "type") for one in formats}
    if any(map(asked.get, _GRAMMARS)) or any(map(structured.get, _GRAMMARS)):
        return "grammar"
    schemas = (child(asked, "format"), structured.get("json"), *(one.get("schema") for one in formats))
    if "json_schema" in types or any(schemas) or any(map(asked.get, _SCHEMAS)):
        return "schema"
    if "json_object" in types or asked.get("format") == "json" or structured.get("json_object"):
        return "json"
    choice = name(asked, "tool_choice") or name(child(asked, "tool_choice"), "type")
    return "forced_tool" if choice in ("required", "function", "any", "tool") else None


def _costly_sampling(asked: Json) -> Iterator[Extra]:
    if asked.get("logprobs") or count(asked, "top_logprobs") or count(asked, "n_probs"):
        yield "logprobs"
    if count(asked, "prompt_logprobs") is not None:
        yield "prompt_logprobs"
    if asked.get("top_k") in (0, -1):
        yield "no_top_k"
    if count(asked, "mirostat"):
        yield "mirostat"
    if figure(asked, "dry_multiplier"):
        yield "dry"
