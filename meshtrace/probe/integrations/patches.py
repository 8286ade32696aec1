"""Patches that can be undone."""

from __future__ import annotations

import copy
import inspect
import pkgutil
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
# wrapt's form: the original, its instance, and the arguments.
Wrapper = Callable[[Any, Any, Args, Kwargs], Any]


class _Method(wrapt.BoundFunctionWrapper):  # type: ignore[type-arg]
    """wrapt's own wrappers refuse to be pickled or copied, which a function and a method never do."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        owner, name = self._self_parent._self_place
        return getattr, (owner if self._self_instance is None else self._self_instance, name)

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: Any) -> Any:
        _, (holder, name) = self.__reduce_ex__(0)
        return getattr(copy.deepcopy(holder, memo), name)


class _Function(wrapt.FunctionWrapper):  # type: ignore[type-arg]
    __bound_function_wrapper__ = _Method

    def __init__(self, owner: Any, name: str, wrapper: Wrapper) -> None:
        super().__init__(inspect.getattr_static(owner, name), wrapper)
        self._self_place = owner, name

    def __reduce_ex__(self, protocol: Any) -> Any:
        owner, name = self._self_place
        if isinstance(owner, ModuleType):
            return pkgutil.resolve_name, (f"{owner.__name__}:{name}",)
        return getattr, (owner, name)

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: Any) -> Any:
        return self


class Patches:
    def __init__(self) -> None:
        self._made: list[tuple[Any, str, Any, Any]] = []

    def wrap(self, owner: Any, name: str, wrapper: Wrapper) -> None:
        """A wrapper must pass straight through while tracing is off: another patch may pin it in place."""
        self.replace(owner, name, _Function(owner, name, wrapper))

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


def argument(args: Args, kwargs: Kwargs, position: int, name: str) -> Any:
    return args[position] if len(args) > position else kwargs.get(name)
