"""Finds a running engine for the demo, and calls its model."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rich.console import Console

from meshtrace import settings
from meshtrace.cli import terminal
from meshtrace.discovery import ports
from meshtrace.engines import ollama
from meshtrace.engines.metadata import Metadata, fetch
from meshtrace.errors import InputError
from meshtrace.json_fields import children, name

_TIMEOUT_S = 900

# Takes a system prompt, a question and the most tokens to generate.
Generate = Callable[[str, str, int], str]


def served(engine: str | None, model: str | None, console: Console) -> Generate | None:
    """None where the demo must start an engine of its own."""
    if engine:
        return at(settings.http_url("--engine", engine).removesuffix("/v1"), model, console)
    if model and model.endswith(".gguf") and Path(model).is_file():
        return None
    return next(filter(None, (_served(url, model, console) for url in _local_engines())), None)


def at(url: str, model: str | None, console: Console) -> Generate:
    if found := _served(url, model, console):
        return found
    wanted = f"the model {model!r}" if model else "a model"
    raise InputError(f"no engine with {wanted} answers at that --engine URL")


def _local_engines() -> list[str]:
    # On a server with no page of its own, even a list of models may cut off somebody's stream.
    seen = [one.url for one in ports.main_ports(ports.engine_ports()) if one.engine.own_page]
    # Another user's engine, or one in a container, answers at its usual address but shows no process.
    return seen or [ollama.default_url()]


def _served(url: str, model: str | None, console: Console) -> Generate | None:
    metadata = Metadata(url)
    native = bool(metadata.get("/api/version"))
    listed = [name(entry, "id") or "" for entry in children(metadata.get("/v1/models"), "data")]
    if model and native and not {model, f"{model}:latest"}.intersection(listed):
        return None
    chosen = listed and (model or (ollama.smallest_chat_model(metadata) if native else listed[0]))
    if not chosen:
        return None
    console.print(terminal.text(f"Using {chosen} at {url}"))

    def ask(system: str, question: str, most_tokens: int) -> str:
        messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
        body = {"model": chosen, "messages": messages, "stream": False}
        if native:
            reply = _post(
                f"{url}/api/chat", body | {"options": {"num_predict": most_tokens, "temperature": 0}}
            )
        else:
            limits = {"max_tokens": most_tokens, "temperature": 0}
            reply = _post(f"{url}/v1/chat/completions", body | limits)["choices"][0]
        return reply["message"].get("content") or ""

    return ask


def _post(url: str, body: object) -> Any:
    try:
        status, data = fetch(url, json.dumps(body).encode(), {"Content-Type": "application/json"}, _TIMEOUT_S)
        if status == 200:
            return json.loads(data)
    except (OSError, ValueError) as error:
        raise InputError(f"the engine stopped answering: {error}") from error
    raise InputError(f"the engine answered with status {status}: {data[:300].decode(errors='replace')}")
