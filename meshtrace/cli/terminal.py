"""The terminal, set up so that users' text stays text."""

from __future__ import annotations

import contextlib
import sys

from rich.console import Console, RenderableType
from rich.text import Text

from meshtrace.export.console import printable


def console(*, stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    with contextlib.suppress(AttributeError):
        stream.reconfigure(errors="replace")  # type: ignore[union-attr]
    width = None if stream.isatty() else 110
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def show(output: Console, renderable: RenderableType) -> None:
    """Prints without the padding that makes lines wrap when they are pasted or the window shrinks."""
    for segments in output.render_lines(renderable, pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        output.print(line, soft_wrap=True)


def text(content: str, style: str = "") -> Text:
    return Text(printable(content), style)
