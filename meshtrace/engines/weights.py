"""Finds the files of the model that an engine serves, and sizes them as they are served."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from meshtrace.engines.command_line import option
from meshtrace.engines.metadata import Metadata
from meshtrace.models import gguf, safetensors
from meshtrace.records.model import ModelFacts

HUB_VARIABLES = ("HF_HUB_CACHE", "HF_HOME", "HOME")
DTYPE_BITS = {"float32": 32, "float": 32, "float16": 16, "half": 16, "bfloat16": 16}
_FILE_KV_BITS = 16  # What the readers of model files assume.


def gguf_file(metadata: Metadata, path: object) -> ModelFacts | None:
    found = metadata.local_path(path) if isinstance(path, str) else None
    return metadata.remember(found, lambda: gguf.read_facts(found)) if found else None


def find_folder(metadata: Metadata, path_or_repository: object) -> Path | None:
    if not isinstance(path_or_repository, str) or metadata.resolve is None:
        return None
    return metadata.local_path(path_or_repository) or _in_hub_cache(metadata, path_or_repository)


def folder(metadata: Metadata, path_or_repository: object) -> ModelFacts | None:
    found = find_folder(metadata, path_or_repository)
    return metadata.remember(found, lambda: safetensors.read_facts(found)) if found else None


def served_by_torch(metadata: Metadata, path_or_repository: object) -> ModelFacts | None:
    """For vLLM and SGLang, which take the same options. Only the command line gives the served width."""
    facts, command = folder(metadata, path_or_repository), metadata.command
    if facts is None:
        return None
    dtype = option(command, "--dtype") or "auto"
    bits = 16 if dtype == "auto" else DTYPE_BITS.get(dtype)  # "auto" narrows a float32 file too.
    quantises = facts.bits_per_weight and option(command, "--quantization", "-q")
    facts = served_as(facts, None if quantises or not command or option(command, "--config") else bits)
    if bits and (option(command, "--kv-cache-dtype") or "").startswith("fp8"):
        return with_kv_bits(facts, 8, bits if facts.step_bytes else _FILE_KV_BITS)
    return facts


def served_as(facts: ModelFacts, bits: int | None) -> ModelFacts:
    """With its weights and its cache converted to a width. None stands for a width that is not known."""
    if bits and facts.bits_per_weight:
        return with_kv_bits(facts.with_weights_scaled(bits / facts.bits_per_weight), bits)
    if bits == _FILE_KV_BITS:  # A quantised file keeps its own format.
        return facts
    return replace(facts, step_bytes=None, stored_bytes=None, expert_bytes=None, bits_per_weight=None)


def with_kv_bits(facts: ModelFacts, bits: float, former_bits: float = _FILE_KV_BITS) -> ModelFacts:
    scaled = (replace(one, bytes_per_token=one.bytes_per_token * bits / former_bits) for one in facts.kv)
    return replace(facts, kv=tuple(scaled))


def _in_hub_cache(metadata: Metadata, repository: str) -> Path | None:
    """In the engine's own cache, since it may run as another user or in a container."""
    variables = metadata.environment
    if "HOME" not in variables:  # Its environment cannot be read.
        return safetensors.cached_snapshot(repository)
    home = variables.get("HF_HOME") or f"{variables['HOME']}/.cache/huggingface"
    stored = f"{variables.get('HF_HUB_CACHE') or f'{home}/hub'}/models--{repository.replace('/', '--')}"
    reference = metadata.local_path(f"{stored}/refs/main")
    try:
        commit = reference.read_text().strip() if reference and reference.is_file() else None
    except (OSError, ValueError):
        return None
    return metadata.local_path(f"{stored}/snapshots/{commit}") if commit else None
