"""Reads a model folder: config.json and the headers of its safetensors files."""

from __future__ import annotations

import os
from pathlib import Path

from meshtrace.json_fields import Json, child, parse
from meshtrace.models import hf_facts
from meshtrace.records.model import ModelFacts

_LARGEST_JSON_BYTES = 32 * 2**20


class ModelFolderError(ValueError):
    pass


def read_facts(folder: Path) -> ModelFacts:
    config = json_file(folder / "config.json")
    index = folder / "model.safetensors.index.json"
    if index.is_file():  # A folder may hold the same weights twice, in shards and consolidated.
        names = {Path(str(name)).name for name in child(json_file(index), "weight_map").values()}
        files = [folder / name for name in sorted(names)]
    else:
        files = sorted(folder.glob("model.safetensors")) or sorted(folder.glob("*.safetensors"))
    if not files:
        raise ModelFolderError(f"{folder} has no safetensors files")
    return hf_facts.facts(config, [tensor for file in files for tensor in _tensors(file)])


def cached_snapshot(repository: str) -> Path | None:
    """The folder of a hub model in this user's Hugging Face cache."""
    home = os.environ.get("HF_HOME") or os.path.expanduser("~/.cache/huggingface")
    cache = Path(os.environ.get("HF_HUB_CACHE") or Path(home, "hub"))
    stored = cache / f"models--{repository.replace('/', '--')}"
    try:
        return stored / "snapshots" / (stored / "refs" / "main").read_text().strip()
    except (OSError, ValueError):
        return None


def json_file(path: Path) -> Json:
    if not path.is_file() or path.stat().st_size > _LARGEST_JSON_BYTES:
        raise ModelFolderError(f"{path} is missing or too large")
    value = parse(path.read_bytes())
    if value is None:
        raise ModelFolderError(f"{path} is not a JSON object")
    return value


def _tensors(path: Path) -> list[tuple[str, int]]:
    if not path.is_file():
        raise ModelFolderError(f"{path} is not a file")
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        data_bytes = path.stat().st_size - 8 - header_bytes
        header = parse(file.read(header_bytes)) if header_bytes <= _LARGEST_JSON_BYTES else None
    if header is None:
        raise ModelFolderError(f"{path} has no whole safetensors header")
    header.pop("__metadata__", None)
    tensors = []
    for name in header:
        match child(header, name).get("data_offsets"):
            case [int(start), int(end)] if 0 <= start <= end <= data_bytes:
                tensors.append((name, end - start))
            case _:
                raise ModelFolderError(f"{path} is cut off, or its header is damaged")
    return tensors
