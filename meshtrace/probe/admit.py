"""Takes a lock or a semaphore, and times the wait as admission."""

from __future__ import annotations

import functools
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing
from typing import Any, TypeVar

from meshtrace.probe.markers import admission

F = TypeVar("F", bound=Callable[..., Any])


def admit(lock_or_semaphore: Any) -> Admission:
    """Acquires it, times the wait as admission, and releases it on exit.

    Use `with` for one from `threading`, and `async with` for one from `asyncio`. It is a decorator too.
    """
    return Admission(lock_or_semaphore)


class Admission:
    def __init__(self, gate: Any) -> None:
        self._gate = gate

    def __enter__(self) -> None:
        enter = self._method("__enter__", "`async with`")
        with admission():
            enter()

    def __exit__(self, *ending: object) -> None:
        self._gate.__exit__(*ending)

    async def __aenter__(self) -> None:
        enter = self._method("__aenter__", "`with`")
        with admission():
            await enter()

    async def __aexit__(self, *ending: object) -> None:
        await self._gate.__aexit__(*ending)

    def __call__(self, function: F) -> F:
        import inspect

        def plain(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        def generator(*args: Any, **kwargs: Any) -> Iterator[Any]:
            with self:
                return (yield from function(*args, **kwargs))  # type: ignore[no-any-return]

        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            async with self:
                return await function(*args, **kwargs)

        async def async_generator(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
            async with self, aclosing(function(*args, **kwargs)) as items:
                async for item in items:
                    yield item

        kinds: dict[Callable[[Any], bool], Any] = {
            inspect.isasyncgenfunction: async_generator,
            inspect.iscoroutinefunction: coroutine,
            inspect.isgeneratorfunction: generator,
        }
        wrapper: F = next((made for is_kind, made in kinds.items() if is_kind(function)), plain)  # type: ignore[assignment]
        functools.update_wrapper(wrapper, function)
        return wrapper

    def _method(self, name: str, other_form: str) -> Any:
        if method := getattr(self._gate, name, None):
            return method
        kind = type(self._gate).__name__
        if hasattr(self._gate, "__enter__") or hasattr(self._gate, "__aenter__"):
            raise TypeError(f"meshtrace.admit: this {kind} must be used in {other_form}")
        raise TypeError(f"meshtrace.admit takes a lock or a semaphore, not {kind}")
