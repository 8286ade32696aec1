"""Writes files into a folder, and remembers what it wrote, so that it never overwrites an edit unasked."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from meshtrace import json_fields

SCHEMA = 1
MANIFEST = ".meshtrace-stack.json"


class Result(NamedTuple):
    written: list[str]
    kept: list[str]  # Edited, or not ours, and different from what would be written.


def write(folder: Path, files: Mapping[str, bytes], *, overwrite: bool) -> Result:
    """Raises OSError."""
    manifest, result = folder / MANIFEST, Result([], [])
    stored = json_fields.parse(manifest.read_bytes()) if manifest.exists() else None
    digests = json_fields.child(stored or {}, "sha256")
    for name, data in files.items():
        path = folder / name
        present = path.read_bytes() if path.exists() else None
        is_edited = present is not None and present != data and _digest(present) != digests.get(name)
        if is_edited and not overwrite:
            result.kept.append(name)
            continue
        if present != data:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
            result.written.append(name)
        digests[name] = _digest(data)
    manifest.write_text(json.dumps({"schema": SCHEMA, "sha256": digests}, indent=1) + "\n")
    return result


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
