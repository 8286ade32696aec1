"""Small model files with real headers, and holes for weights."""

import json
import math
import struct

_TYPE_BYTES = {0: 4, 1: 2, 8: 34 / 32}


def _string(text):
    return struct.pack("<Q", len(text)) + text.encode()


def _value(value):
    if isinstance(value, str):
        return struct.pack("<I", 8) + _string(value)
    if isinstance(value, list):
        return struct.pack(f"<IIQ{len(value)}I", 9, 4, len(value), *value)
    return struct.pack("<II", 4, value)


def gguf_header(metadata, tensors):
    """`tensors` maps each name to its shape and its ggml type."""
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(metadata))
    header += b"".join(_string(key) + _value(value) for key, value in metadata.items())
    for name, (shape, kind) in tensors.items():
        header += _string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, 0)
    return header


def write_gguf(path, metadata, tensors):
    with path.open("wb") as file:
        file.write(gguf_header(metadata, tensors))
        file.truncate(
            file.tell() + round(sum(math.prod(shape) * _TYPE_BYTES[kind] for shape, kind in tensors.values()))
        )
    return path


def write_folder(folder, config, sizes):
    header, offset = {}, 0
    for name, size in sizes.items():
        header[name] = {"dtype": "U8", "shape": [size], "data_offsets": [offset, offset := offset + size]}
    encoded = json.dumps(header).encode()
    (folder / "config.json").write_text(json.dumps(config))
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        file.truncate(file.tell() + offset)
    return folder
