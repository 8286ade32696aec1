"""What we know of the app's objects is kept beside them, so that it can copy, pickle and compare them."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Notes(Generic[T]):
    """A note lasts as long as its object. It is found by identity, since the object may not be hashable."""

    def __init__(self) -> None:
        self._by_id: dict[int, tuple[T, weakref.ref[Any]]] = {}

    def set(self, subject: object, note: T) -> None:
        key = id(subject)
        self._by_id[key] = note, weakref.ref(subject, partial(self._by_id.pop, key))

    def get(self, subject: object) -> T | None:
        found = self._by_id.get(id(subject))
        return found[0] if found else None

    def pop(self, subject: object) -> T | None:
        found = self._by_id.pop(id(subject), None)
        return found[0] if found else None
