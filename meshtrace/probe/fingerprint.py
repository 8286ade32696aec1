"""Tells whether two tool calls were the same, without keeping their arguments or running the app's code."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from meshtrace import faults

_MOST_VALUES = 256
_SCALARS = (str, int, float, bool, bytes, type(None))


class _OpaqueError(Exception):
    """The value is large, or of a type whose state we cannot see."""


@faults.guarded
def fingerprint(args: tuple[Any, ...], kwargs: dict[str, Any], result: object, *, method: bool) -> int | None:
    receiver, args = (id(args[0]), args[1:]) if method and args else (0, args)
    try:
        asked = _hash((args, dict(sorted(kwargs.items()))), iter(range(_MOST_VALUES)))
    except (_OpaqueError, RuntimeError):  # Another thread may be changing a dict.
        return None
    try:
        # A poll, or the next page, has the same arguments and another result.
        answered = _hash(result, iter(range(_MOST_VALUES)))
    except (_OpaqueError, RuntimeError):
        return None
    return hash((receiver, asked, answered))


def _hash(value: Any, budget: Iterator[int]) -> int:
    kind = type(value)
    if next(budget, None) is None:
        raise _OpaqueError
    if kind in _SCALARS:
        return hash((kind, value, value == -1 if kind in (int, float) else 0))  # Python hashes -1 as -2.
    if kind in (tuple, list):
        return hash(tuple([_hash(item, budget) for item in value]))
    if kind is dict:
        return hash(tuple([_hash(item, budget) for item in value.items()]))
    if hasattr(kind, "__dataclass_fields__") or hasattr(kind, "__pydantic_fields__"):
        try:
            return hash((kind.__qualname__, _hash(object.__getattribute__(value, "__dict__"), budget)))
        except AttributeError:
            raise _OpaqueError from None
    raise _OpaqueError
