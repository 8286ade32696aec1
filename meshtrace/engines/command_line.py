"""Reads an engine's command line."""

from __future__ import annotations

import re
from collections.abc import Sequence

_INTERPRETER_OPTIONS_WITH_A_VALUE = ("-X", "-W")


def program(command: Sequence[str]) -> list[str]:
    """The name of the program, or of the script or module that Python was told to run; then its arguments."""
    words = list(command)
    if words and "python" in _file_name(words[0]):
        del words[0]
        while words and words[0].startswith("-"):
            del words[: 2 if words[0] in _INTERPRETER_OPTIONS_WITH_A_VALUE else 1]
    return [_file_name(words[0]), *words[1:]] if words else []


def option(command: Sequence[str], *names: str) -> str | None:
    """The last value given to any of these options. "_" and "-" in a name are the same."""
    found = None
    for word, following in zip(command, [*command[1:], ""], strict=False):
        name, joined, value = word.partition("=")
        if name.replace("_", "-") in names:
            found = value if joined else following
    return found


def positive(text: str | None) -> int | None:
    """Engines take zero or less to mean that they should choose."""
    return int(text) or None if text and re.fullmatch(r"[0-9]{1,9}", text) else None


def _file_name(path: str) -> str:
    return re.split(r"[/\\]", path)[-1].lower().removesuffix(".exe")
