"""What a probe says of a model inside the app, as plain data, and the facts that follow from it.

A description is a small JSON object. Every key is optional:

    device           "cpu", "cuda", "cuda:N" or a GPU's UUID
    weight_bytes     what one decode step reads, where the app states it
    context_tokens, slots, threads
    gguf_path        the absolute path of the model's file
    config           a Hugging Face configuration, with these three:
    tensors          bytes by name, where tensors whose names differ only in their numbers are added up
    kv_value_bytes   the size of one value in the KV cache
    unpacked         true where `tensors` gives a quantised model's size as if it were not quantised
"""

from __future__ import annotations

import os
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from meshtrace.json_fields import Json, child, count, name
from meshtrace.models import gguf, hf_facts
from meshtrace.records.model import ModelFacts


def facts(description: Json) -> ModelFacts:
    """Where a file or a configuration cannot be read, the other keys still count."""
    try:
        found = _shape(description)
    except (OSError, ValueError):
        found = ModelFacts()
    step_bytes = None if description.get("unpacked") else found.step_bytes
    return replace(
        found,
        step_bytes=count(description, "weight_bytes") or step_bytes,
        device=name(description, "device"),
        context_tokens=count(description, "context_tokens"),
        slots=count(description, "slots"),
        threads=count(description, "threads"),
    )


def _shape(description: Json) -> ModelFacts:
    if isinstance(path := description.get("gguf_path"), str):
        return _in_gguf_file(path, os.stat(path).st_mtime_ns)
    if tensors := child(description, "tensors"):
        sizes = [(tensor, count(tensors, tensor) or 0) for tensor in tensors]
        return hf_facts.facts(child(description, "config"), sizes, count(description, "kv_value_bytes") or 2)
    return ModelFacts()


@lru_cache(maxsize=64)
def _in_gguf_file(path: str, _modified_ns: int) -> ModelFacts:
    try:
        return gguf.read_facts(Path(path))
    except gguf.GgufError:  # Cached too, so that a damaged file is not read again for each call.
        return ModelFacts()
