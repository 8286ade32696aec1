"""The terminal, set up so that users' text stays text."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable

from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.table import Table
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


def show_paragraphs(output: Console, paragraphs: Iterable[RenderableType]) -> None:
    for paragraph in paragraphs:
        show(output, paragraph)
        output.print()


class CaptionedTable(Table):
    """Its caption is as wide as the terminal, not as the table."""

    note = ""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield from super().__rich_console__(console, options)
        if self.note:
            yield text(self.note, "dim")


def table(*headings: str, caption: str = "") -> Table:
    """A heading that starts with > is aligned right."""
    made = CaptionedTable(box=None, pad_edge=False, header_style="bold")
    made.note = caption
    for heading in headings:
        right = heading.startswith(">")
        made.add_column(
            heading.lstrip(">"), justify="right" if right else "left", no_wrap=right, overflow="fold"
        )
    return made


def text(content: str, style: str = "") -> Text:
    return Text(printable(content), style)
