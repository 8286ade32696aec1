"""The model behind the demo: an engine on this host, or a small model in this process."""

from __future__ import annotations

import importlib.util
import json
from collections.abc import Callable
from typing import Any

from rich.console import Console

from meshtrace import settings
from meshtrace.cli import terminal
from meshtrace.cli.errors import CommandError
from meshtrace.discovery import ports
from meshtrace.engines import ollama
from meshtrace.engines.metadata import Metadata, fetch
from meshtrace.json_fields import children, name

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TIMEOUT_S = 900

Generate = Callable[[str, int], str]  # Takes a prompt and the most tokens to generate.


def served(engine: str | None, model: str | None, console: Console) -> Generate | None:
    """None where the model is to run in this process."""
    if engine != "transformers":
        for url in [settings.http_url("--engine", engine)] if engine else _local_engines():
            if found := _served(url.removesuffix("/v1"), model, console):
                return found
        if engine:
            wanted = f"the model {model!r}" if model else "a model"
            raise CommandError(f"no engine with {wanted} answers at that --engine URL")
    return None


def has_torch() -> bool:
    return all(map(importlib.util.find_spec, ("torch", "transformers")))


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

    def ask(prompt: str, most_tokens: int) -> str:
        body = {"model": chosen, "messages": [{"role": "user", "content": prompt}], "stream": False}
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
        raise CommandError(f"the engine stopped answering: {error}") from error
    raise CommandError(f"the engine answered with status {status}: {data[:300].decode(errors='replace')}")


def in_process(model_name: str, console: Console) -> Generate:
    if not has_torch():
        raise CommandError(
            "no engine with a model runs on this host.\n"
            "Start one, name one with --engine URL, "
            "or `pip install torch transformers` (about 6 GB on Linux)."
        )
    console.print(terminal.text(f"Using {model_name} through transformers"))
    with console.status("Importing torch"):
        import torch
        import transformers

        causal_model = transformers.AutoModelForCausalLM
    transformers.logging.set_verbosity_error()
    try:  # The hub's own bars show the download.
        tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
        model = causal_model.from_pretrained(model_name)
    except (OSError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise CommandError(f"cannot load {model_name}: {reason}\n--model also takes a folder.") from error
    # Few CPUs have fast 16-bit arithmetic.
    model = model.cuda() if torch.cuda.is_available() else model.float()

    def ask(prompt: str, most_tokens: int) -> str:
        if tokenizer.chat_template:
            messages = [{"role": "user", "content": prompt}]
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        inputs = tokenizer(prompt, return_tensors="pt").to(model.device)
        output = model.generate(**inputs, max_new_tokens=most_tokens, do_sample=False)
        return str(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))

    return ask
