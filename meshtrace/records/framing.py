"""Events and replies on a stream socket: each frame is a length, and then a pickled list."""

from __future__ import annotations

import pickle
from collections.abc import Iterator, Sequence

_LENGTH_BYTES = 4


def frame(messages: Sequence[object]) -> bytes:
    data = pickle.dumps(messages, pickle.HIGHEST_PROTOCOL)
    return len(data).to_bytes(_LENGTH_BYTES, "little") + data


def take_frames(received: bytearray) -> Iterator[bytearray]:
    """Removes each whole frame from the front, and gives its pickle."""
    while len(received) >= _LENGTH_BYTES:
        end = _LENGTH_BYTES + int.from_bytes(received[:_LENGTH_BYTES], "little")
        if len(received) < end:
            return
        data = received[_LENGTH_BYTES:end]
        del received[:end]
        yield data
