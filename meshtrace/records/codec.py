"""Dataclasses to JSON values and back, by their annotations.

A later release may add fields, and values to a `Literal`. So unknown fields are ignored, and a `Literal`
takes any text. That is why msgspec only writes the JSON: its reader refuses such a value, and a null for a
field that has a default, and it takes NaN for a number.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, fields, is_dataclass
from operator import attrgetter
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

import msgspec

T = TypeVar("T")
_Reader = Callable[[Any], Any]
_PLAIN = frozenset((str, int, float, bool, NoneType))
_LARGEST = 1e20  # Above any count of bytes or nanoseconds, and far from overflowing a product.


class DecodeError(ValueError):
    """Names the bad field, as in "spans[2].call.model is not text". It never quotes a value."""

    def __init__(self, problem: str, path: str = "") -> None:
        super().__init__(f"{path.removeprefix('.') or 'it'} {problem}")
        self.problem, self.path = problem, path

    def inside(self, step: str) -> DecodeError:
        return DecodeError(self.problem, step + self.path)


def encode(value: Any, *, defaults: bool = False) -> Any:
    """Fields that have their default are left out, unless `defaults`."""
    return value if type(value) in _PLAIN else _writer(cast(Any, type(value)), defaults)(value)


def dumps(value: Any) -> bytes:
    """Compact JSON in ASCII, so that no user's text can end a line or steer a terminal."""
    try:
        data = msgspec.json.encode(value)
        if data.isascii():
            return data
    except (TypeError, UnicodeEncodeError):  # A subclass of str or float, or a lone surrogate.
        pass
    return json.dumps(value, separators=(",", ":")).encode()


def decode(kind: type[T], value: object, name: str = "") -> T:
    """`kind` is a dataclass or an annotation. `name` is what an error calls the value."""
    try:
        return cast(T, _reader(cast(Any, kind))(value))
    except DecodeError as error:
        raise error.inside(name) from None


@functools.cache
def _defaults(kind: type) -> dict[str, Any]:
    return {
        one.name: one.default if one.default_factory is MISSING else one.default_factory()
        for one in fields(kind)
    }


@functools.cache
def _writer(kind: type, defaults: bool) -> Callable[[Any], Any]:
    nested = functools.partial(encode, defaults=defaults)

    if issubclass(kind, tuple | list):
        return lambda values: list(map(nested, values))
    if issubclass(kind, Mapping):
        return lambda values: {str(key): nested(held) for key, held in values.items()}
    if not is_dataclass(kind):
        return lambda value: value
    names = tuple(_defaults(kind))
    omitted = [MISSING if defaults else default for default in _defaults(kind).values()]
    read_all = attrgetter(*names, "__class__")  # With one name, it would give no tuple.
    return lambda record: {
        name: held if type(held) in _PLAIN else nested(held)
        for name, default, held in zip(names, omitted, read_all(record))  # noqa: B905
        if held is not default and (default is MISSING or held != default)
    }


@functools.cache
def _reader(kind: Any) -> _Reader:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        (read,) = {_reader(one) for one in arguments if one is not NoneType}  # Only `X | None` is supported.
        return lambda value: None if value is None else read(value)
    if origin is Literal:
        return _text
    if origin in (Mapping, dict):
        return _mapping(_integer_key if arguments[0] is int else _text, _reader(arguments[1]))
    if origin is tuple and arguments[-1] is not ...:
        return _sequence([_reader(one) for one in arguments], tuple, fixed=True)
    if origin in (tuple, list, Sequence):
        return _sequence([_reader(arguments[0])], list if origin is list else tuple)
    if isinstance(kind, type) and is_dataclass(kind):
        return _record(kind)
    scalars: dict[Any, _Reader] = {str: _text, float: _number, int: _integer, bool: _flag}
    return (lambda value: value) if kind is Any else scalars[kind]


def _record(kind: type) -> _Reader:
    hints, defaults = get_type_hints(kind), _defaults(kind)
    readers = [(name, _reader(hints[name]), default is MISSING) for name, default in defaults.items()]

    def read(value: Any) -> Any:
        if type(value) is not dict:
            raise DecodeError("is not an object")
        found = {}
        for name, read_field, required in readers:
            held = value.get(name)
            if held is not None or required:
                try:
                    found[name] = read_field(held)
                except DecodeError as error:
                    raise (DecodeError("is missing") if held is None else error).inside(f".{name}") from None
        return kind(**found)

    return read


def _sequence(readers: list[_Reader], build: Callable[[Any], Any], *, fixed: bool = False) -> _Reader:
    def read(value: Any) -> Any:
        if type(value) is not list or (fixed and len(value) != len(readers)):
            raise DecodeError(f"is not a list of {len(readers)}" if fixed else "is not a list")
        found: list[Any] = []
        try:
            for held in value:
                found.append(readers[len(found) if fixed else 0](held))
        except DecodeError as error:
            raise error.inside(f"[{len(found)}]") from None
        return build(found)

    return read


def _mapping(read_key: _Reader, read_value: _Reader) -> _Reader:
    def read(value: Any) -> Any:
        if type(value) is not dict:
            raise DecodeError("is not an object")
        found = {}
        for key, held in value.items():
            try:
                found[read_key(key)] = read_value(held)
            except DecodeError as error:
                raise error.inside(f".{key[:40]}") from None
        return found

    return read


def _text(value: Any) -> Any:
    if type(value) is not str:
        raise DecodeError("is not text")
    return value


def _flag(value: Any) -> Any:
    if type(value) is not bool:
        raise DecodeError("is not true or false")
    return value


def _number(value: Any) -> Any:
    if (type(value) is not float and type(value) is not int) or not -_LARGEST < value < _LARGEST:
        raise DecodeError("is not a finite number")
    return value


def _integer(value: Any) -> int:
    return round(cast(float, _number(value)))


def _integer_key(key: str) -> int:
    if not (key.isdecimal() and len(key) < 20):
        raise DecodeError("is not named by a number")
    return int(key)
