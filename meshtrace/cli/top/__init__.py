"""`meshtrace top`"""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import shutil
import sys
import time
from collections import deque
from typing import Any

from meshtrace import settings
from meshtrace.cli.top import screen
from meshtrace.cli.top.screen import Row
from meshtrace.cli.top.sources import KEPT_REQUESTS, JournalTail, LivePage, Update
from meshtrace.errors import InputError
from meshtrace.json_fields import Json
from meshtrace.records.journal import Line

_REFRESH_S = 2.0
_ASCII = str.maketrans("█░…µ", "#.~u")
_ESCAPE = 27


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        nargs="?",
        metavar="SOURCE",
        help="a journal, or the address of a proxy or of an app's Prometheus port; "
        "default: MESHTRACE_JOURNAL, or a proxy on this host",
    )
    parser.add_argument("--once", action="store_true", help="print one screen, as without a terminal")


class View:
    def __init__(self, name: str) -> None:
        is_address = "://" in name or (re.fullmatch(r"[\w.\[\]:-]*:\d+", name) and not os.path.exists(name))
        self._source: LivePage | JournalTail = JournalTail(name)
        if is_address:
            url = name if "://" in name else f"http://{'127.0.0.1' * name.startswith(':')}{name}"
            self._source = LivePage(settings.http_url("SOURCE", url), settings.monitor_token(os.environ))
        self.name = re.sub(r"//.*@", "//", name)
        self.problem = ""
        self.is_open = False
        self._lines: deque[Line] = deque(maxlen=KEPT_REQUESTS)
        self._update = Update()
        self._now: Json | None = None
        self._chosen: Line | None = None  # With none, the list follows the newest request.
        self._scrolled = 0

    def refresh(self) -> None:
        try:
            self._update, self.problem = self._source.read(), ""
        except OSError as error:
            self._update, self.problem = Update(open=self._update.open and []), error.strerror or str(error)
        if self._update.finished:
            self._lines += self._update.finished
            self._now = screen.digest(self._lines)

    def move(self, step: int) -> None:
        if self.is_open:
            self._scrolled = max(self._scrolled + step, 0)
        elif self._lines:
            chosen = self._chosen
            at = self._lines.index(chosen) if chosen and chosen in self._lines else len(self._lines)
            self._chosen = self._lines[max(at - step, 0)] if at - step < len(self._lines) else None

    def open(self) -> None:
        self._chosen = self._chosen or (self._lines[-1] if self._lines else None)
        self.is_open, self._scrolled = self._chosen is not None, 0

    def rows(self, width: int, height: int) -> list[Row]:
        if self.is_open and self._chosen:
            rows = screen.request(self._chosen, width)
            self._scrolled = min(self._scrolled, max(len(rows) - height + 1, 0))
            rows = rows[self._scrolled :][: height - 1]
            rows += [Row("")] * (height - 1 - len(rows))
            return [*rows, Row("Up and Down scroll, Enter goes back, q quits.")]
        title = f"meshtrace top  {f'CANNOT READ IT ({self.problem})  ' * bool(self.problem)}{self.name}"
        return screen.overview(title, self._lines, self._now, self._update, self._chosen, width, height)


def run(arguments: argparse.Namespace) -> int:
    view = View(arguments.source or os.environ.get("MESHTRACE_JOURNAL") or f"127.0.0.1:{settings.PROXY_PORT}")
    view.refresh()
    if view.problem:
        hint = "" if arguments.source else ". Name a journal, or the address of a proxy or an app"
        raise InputError(f"cannot read {view.name}: {view.problem}{hint}")
    if arguments.once or not (sys.stdin.isatty() and sys.stdout.isatty()) or sys.platform == "win32":
        width, height = shutil.get_terminal_size((100, 30))
        print("\n".join(_shown(row, width).rstrip() for row in view.rows(width, height)[:-1]).rstrip())
        return 0
    import curses

    os.environ.setdefault("ESCDELAY", "50")
    try:
        curses.setupterm()
    except curses.error:  # Over SSH, the server may not know the user's terminal.
        os.environ["TERM"] = "xterm"
    curses.wrapper(_interact, view)
    return 0


def _shown(row: Row, width: int) -> str:
    text, encoding = screen.fit(row.text, width), sys.stdout.encoding
    if encoding.lower() == "utf-8":
        return text
    return text.translate(_ASCII).encode(encoding, "replace").decode(encoding)


def _interact(window: Any, view: View) -> None:
    import curses

    for optional_setup in (curses.use_default_colors, lambda: curses.curs_set(0)):
        with contextlib.suppress(curses.error):
            optional_setup()
    styles = {"plain": curses.A_NORMAL, "heading": curses.A_BOLD, "chosen": curses.A_REVERSE}
    steps = {curses.KEY_UP: -1, ord("k"): -1, curses.KEY_DOWN: 1, ord("j"): 1}
    steps |= {curses.KEY_PPAGE: -10, curses.KEY_NPAGE: 10}
    due = time.monotonic() + _REFRESH_S
    while True:
        height, width = window.getmaxyx()
        window.erase()
        for number, row in enumerate(view.rows(max(width - 1, 40), max(height, 2))):
            with contextlib.suppress(curses.error):  # A window that is too small.
                window.addstr(number, 0, _shown(row, width - 1), styles[row.style])
        window.timeout(max(round((due - time.monotonic()) * 1000), 0))
        key = window.getch()
        if key in (ord("q"), ord("Q")) or (key == -1 and not os.isatty(0)):  # Or the connection has dropped.
            return
        if key in steps:
            view.move(steps[key])
        elif key in (curses.KEY_ENTER, ord("\n"), _ESCAPE) and view.is_open:
            view.is_open = False
        elif key in (curses.KEY_ENTER, ord("\n")):
            view.open()
        if time.monotonic() >= due:
            view.refresh()
            due = time.monotonic() + _REFRESH_S
