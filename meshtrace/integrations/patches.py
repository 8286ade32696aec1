"""Patches that can be undone."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import wrapt

# wrapt's form: the original, its instance, and the arguments.
Wrapper = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]


class Patches:
    def __init__(self) -> None:
        self._made: list[tuple[Any, str, Any, Any]] = []

    def wrap(self, owner: Any, name: str, wrapper: Wrapper) -> None:
        """A wrapper must pass straight through while tracing is off: another patch may pin it in place."""
        self.replace(owner, name, wrapt.FunctionWrapper(inspect.getattr_static(owner, name), wrapper))

    def replace(self, owner: Any, name: str, patched: Any) -> None:
        self._made.append((owner, name, vars(owner).get(name), patched))
        setattr(owner, name, patched)

    def undo(self) -> None:
        while self._made:
            owner, name, original, patched = self._made.pop()
            if vars(owner).get(name) is not patched:  # Removing ours would remove the one on top of it.
                continue
            if original is None:
                delattr(owner, name)
            else:
                setattr(owner, name, original)


def argument(args: tuple[Any, ...], kwargs: dict[str, Any], position: int, name: str) -> Any:
    return args[position] if len(args) > position else kwargs.get(name)
