"""Reads a GGUF file's header, in bounded time and memory whatever the file claims."""

from __future__ import annotations

import io
import math
import re
import struct
from pathlib import Path
from typing import Any, BinaryIO

from meshtrace.models import gguf_facts
from meshtrace.records.model import ModelFacts

# Each is several times what the largest published models have.
_MOST_KEYS = 4096
_MOST_TENSORS = 65_536
_MOST_STRINGS = 2_000_000  # In all arrays together: vocabularies and merges.
_MOST_SHARDS = 256
_LONGEST_KEPT_STRING = 256
_LONGEST_KEPT_ARRAY = 512  # Values for each layer.
_MOST_KEPT_ITEMS = 65_536

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_SHARD = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")


class GgufError(ValueError):
    pass


def read_facts(path: Path) -> ModelFacts:
    metadata: dict[str, Any] = {}
    tensors: list[tuple[str, int]] = []
    for shard in _shards(path):
        if not shard.is_file():  # Opening a pipe would block.
            raise GgufError(f"{shard} is not a file")
        with shard.open("rb") as file:
            try:
                shard_metadata, shard_tensors = read_header(file)
            except GgufError as error:
                raise GgufError(f"{shard} is not a whole GGUF file: {error}") from None
        weights = metadata.get(gguf_facts.WEIGHT_COUNT, 0) + shard_metadata[gguf_facts.WEIGHT_COUNT]
        metadata = shard_metadata | metadata | {gguf_facts.WEIGHT_COUNT: weights}
        tensors += shard_tensors
    return gguf_facts.facts(metadata, tensors)


def read_header(file: BinaryIO) -> tuple[dict[str, Any], list[tuple[str, int]]]:
    """The small metadata values, and each tensor's name and size in bytes."""
    reader = _HeaderReader(file)
    if reader.take(4) != b"GGUF":
        raise GgufError("it does not start with GGUF")
    if (version := reader.scalar("I")) not in (2, 3):
        raise GgufError(f"version {version} is not supported, only 2 and 3 in little-endian order")
    tensor_count, key_count = reader.scalar("Q"), reader.scalar("Q")
    if tensor_count > _MOST_TENSORS or key_count > _MOST_KEYS:
        raise GgufError(f"it claims {tensor_count} tensors and {key_count} keys")

    metadata = {}
    for _ in range(key_count):
        key = reader.string()
        value = reader.value(reader.scalar("I"))
        if key is not None and value is not None:
            metadata[key] = value
    tensors = [reader.tensor() for _ in range(tensor_count)]
    metadata[gguf_facts.WEIGHT_COUNT] = reader.weights
    if sum(size_bytes for _, size_bytes in tensors) > reader.remaining:
        raise GgufError("its tensors are larger than the file")
    return metadata, tensors


def _shards(path: Path) -> list[Path]:
    numbered = _SHARD.search(path.name)
    if not numbered or not 0 < int(numbered[1]) <= _MOST_SHARDS:
        return [path]
    stem, total = path.name[: numbered.start()], numbered[1]
    return [path.with_name(f"{stem}-{index:05}-of-{total}.gguf") for index in range(1, int(total) + 1)]


class _HeaderReader:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.remaining = file.seek(0, io.SEEK_END)
        self.weights = 0
        self._strings_left = _MOST_STRINGS
        self._items_left = _MOST_KEPT_ITEMS
        file.seek(0)

    def take(self, size: int) -> bytes:
        self._spend(size)
        data = self._file.read(size)
        if len(data) < size:
            raise GgufError("the header is cut off")
        return data

    def skip(self, size: int) -> None:
        self._spend(size)
        self._file.seek(size, io.SEEK_CUR)

    def scalar(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def string(self) -> str | None:
        size = self.scalar("Q")
        if size <= _LONGEST_KEPT_STRING:
            return self.take(size).decode(errors="replace")
        self.skip(size)
        return None

    def value(self, kind: int) -> Any:
        if kind in _SCALARS:
            return self.scalar(_SCALARS[kind])
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            raise GgufError(f"value type {kind} is not known")
        return self._array(self.scalar("I"), self.scalar("Q"))

    def tensor(self) -> tuple[str, int]:
        name = self.string() or ""
        if (rank := self.scalar("I")) > 4:
            raise GgufError(f"a tensor claims {rank} dimensions")
        shape = [self.scalar("Q") for _ in range(rank)]
        kind = self.scalar("I")
        self.skip(8)
        size_bytes = gguf_facts.tensor_bytes(gguf_facts.TYPE_NAMES.get(kind, ""), shape)
        if size_bytes is None:
            raise GgufError(f"tensor type {kind} is not known")
        self.weights += math.prod(shape)
        return name, size_bytes

    def _array(self, kind: int, length: int) -> list[Any] | None:
        if kind == _STRING:
            self._strings_left -= length
            if self._strings_left < 0:
                raise GgufError(f"an array claims {length} strings")
            for _ in range(length):
                self.skip(int.from_bytes(self.take(8), "little"))
        elif kind not in _SCALARS:
            raise GgufError(f"arrays of type {kind} are not supported")
        elif length <= min(_LONGEST_KEPT_ARRAY, self._items_left):
            self._items_left -= length
            return [self.scalar(_SCALARS[kind]) for _ in range(length)]
        else:
            self.skip(length * struct.calcsize(f"<{_SCALARS[kind]}"))
        return None

    def _spend(self, size: int) -> None:
        if size > self.remaining:
            raise GgufError("the header is cut off")
        self.remaining -= size
