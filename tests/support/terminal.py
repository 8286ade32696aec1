"""A program in a pseudo-terminal, with an emulator that shows what a person would see."""

import fcntl
import os
import pty
import select
import signal
import struct
import subprocess
import sys
import termios

import pyte

from tests.support.scrapes import until
from tests.support.traced import ROOT

UP, DOWN = "\x1b[A", "\x1b[B"  # As the Linux console sends them.


class Terminal:
    def __init__(self, *arguments, columns=80, lines=24, **env):
        self._master, slave = pty.openpty()
        self.screen = pyte.Screen(columns, lines)
        self._stream = pyte.ByteStream(self.screen)
        self._set_size(columns, lines)
        own = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES")}
        self.process = subprocess.Popen(
            [sys.executable, "-m", "meshtrace", *map(str, arguments)],
            **dict.fromkeys(("stdin", "stdout", "stderr"), slave),
            env=own | {"TERM": "linux", "LC_ALL": "C.UTF-8"} | env,
            cwd=ROOT,
        )
        os.close(slave)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._master)

    def text(self):
        while self.process.poll() is None and select.select([self._master], [], [], 0.02)[0]:
            self._stream.feed(os.read(self._master, 2**16))
        return "\n".join(line.rstrip() for line in self.screen.display)

    def shows(self, *wanted):
        return until(lambda: self._with_all(wanted), 30)

    def press(self, keys):
        os.write(self._master, keys.encode())

    def resize(self, columns, lines):
        self._set_size(columns, lines)
        self.screen.resize(lines, columns)
        self.process.send_signal(signal.SIGWINCH)

    def _with_all(self, wanted):
        text = self.text()
        return all(one in text for one in wanted) and text

    def _set_size(self, columns, lines):
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("4H", lines, columns, 0, 0))
