"""The model that a plan is for. Its size comes from its tensors, never from its name."""

from __future__ import annotations

import contextlib
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from meshtrace import units
from meshtrace.discovery import ports
from meshtrace.engines import ollama
from meshtrace.engines.metadata import Metadata
from meshtrace.errors import InputError
from meshtrace.hardware.gpu import SOURCES
from meshtrace.hardware.sampler import Sampler
from meshtrace.json_fields import Json, child, count
from meshtrace.models import gguf, hf_facts, hf_weights, safetensors
from meshtrace.records.model import ModelFacts


@dataclass(frozen=True)
class FoundModel:
    name: str
    facts: ModelFacts
    from_artifact: bool = True
    weights_given: bool = False
    is_gguf: bool = False
    bare_config: Json | None = None  # A configuration that came with no tensors.
    tensors_estimated: bool = False
    observed: dict[str, Any] | None = None  # What a running engine has allocated for it.


def find(name: str | None, ollama_url: str) -> FoundModel:
    if name is None:
        return FoundModel("the described model", ModelFacts(), from_artifact=False)
    if os.path.exists(name):
        try:
            return _from_files(Path(name))
        except (gguf.GgufError, safetensors.ModelFolderError, OSError) as error:
            raise InputError(str(error)) from error
    if re.fullmatch(r"[\d.,_e+]+ ?([kmgt]i?b?|b|bytes)?", name, re.IGNORECASE):
        try:
            size_bytes = round(units.parse_size(name))
        except units.QuantityError as error:
            raise InputError(str(error)) from None
        return FoundModel(f"weights of {name}", ModelFacts(size_bytes, size_bytes), from_artifact=False)
    if name.lower().endswith((".gguf", ".json")) or name.startswith((".", "/", "~")):
        raise InputError(f"{name} does not exist")
    if folder := safetensors.cached_snapshot(name):
        return replace(find(str(folder), ollama_url), name=name)
    return _from_ollama(name, ollama_url)


def with_weights(model: FoundModel, stored_bytes: float) -> FoundModel:
    """The same model at the size that the user gave."""
    facts, config = model.facts, model.bare_config
    tensors = hf_weights.estimated_tensors(config, stored_bytes) if config else None
    if config and tensors:
        facts = hf_facts.facts(config, tensors)
    elif facts.stored_bytes and facts.step_bytes:
        facts = facts.with_weights_scaled(stored_bytes / facts.stored_bytes)
    else:
        facts = replace(facts, step_bytes=round(stored_bytes))
    facts = replace(facts, stored_bytes=round(stored_bytes), bits_per_weight=None)
    return replace(model, facts=facts, weights_given=True, tensors_estimated=bool(tensors))


def _from_files(path: Path) -> FoundModel:
    if path.is_file() and path.suffix.lower() != ".json":
        return FoundModel(
            path.name, gguf.read_facts(path), is_gguf=True, observed=_held_by_llama_server(path)
        )
    folder, config = (path, path / "config.json") if path.is_dir() else (path.parent, path)
    if config.name == "config.json" and any(folder.glob("*.safetensors")):
        return FoundModel(str(path), safetensors.read_facts(folder))
    if path.is_dir() and not config.exists():
        files = ", ".join(sorted(file.name for file in path.glob("*.gguf"))[:8])
        raise InputError(
            f"{path} has no config.json" + (f". Name one of its files: {files}" if files else "")
        )
    fields = safetensors.json_file(config)
    facts = hf_facts.facts(fields, ())
    if not (facts.kv or facts.architecture or facts.unreadable_cache):
        raise InputError(f"{config} is not a model's configuration: it has no layers and no attention heads")
    return FoundModel(str(path), facts, bare_config=fields)


def _from_ollama(name: str, url: str) -> FoundModel:
    metadata = Metadata(url)
    if not metadata.get("/api/version"):
        raise InputError(f"{name!r} is not a file or a size, and no Ollama answers at {url} to ask about it")
    facts = ollama.ENGINE.look_up(metadata, name)
    if facts is None or not facts.stored_bytes:
        raise InputError(f"Ollama at {url} has no model {name!r}. `ollama list` shows those that it has")
    loaded = ollama.loaded_entry(metadata, name)
    observed = {
        "bytes": count(loaded, "size"),
        "gpu_bytes": count(loaded, "size_vram"),
        "context_tokens": facts.context_tokens,
    }
    return FoundModel(
        name, facts, is_gguf=True, observed=observed | {"engine": "Ollama"} if observed["bytes"] else None
    )


def _held_by_llama_server(path: Path) -> dict[str, Any] | None:
    for port in ports.engine_ports():
        props = Metadata(port.url).get("/props")
        with contextlib.suppress(OSError, psutil.Error):
            if port.resolve(str(props.get("model_path"))).samefile(path):
                gpus = Sampler([source() for source in SOURCES], 1).sample().gpus
                gpu_bytes = sum((gpu.process_bytes or {}).get(port.pid) or 0 for gpu in gpus)
                return {
                    "engine": "llama-server",
                    "bytes": psutil.Process(port.pid).memory_info().rss + gpu_bytes,
                    "gpu_bytes": gpu_bytes,
                    "context_tokens": count(child(props, "default_generation_settings"), "n_ctx"),
                }
    return None
