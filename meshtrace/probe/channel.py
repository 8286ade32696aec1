"""The near end of the socket to the analyser. It never blocks, and it replaces an analyser that is lost.

Its caller holds a lock. A signal's handler may raise after any call, so bytes are moved by `extend(map(…))`,
which notes the result before Python looks for signals.
"""

from __future__ import annotations

import _socket
import contextlib
import os
import pickle
import signal
import sys
from collections import deque
from collections.abc import Sequence
from time import monotonic

from meshtrace import faults, limits, stderr
from meshtrace.probe import launch
from meshtrace.records.events import Event, Hello, Wants
from meshtrace.records.framing import frame, take_frames
from meshtrace.records.replies import AnalyserReply, Progress, Welcome
from meshtrace.settings import Settings

STALLED_AFTER_S = 10  # Counted in the probe's own seconds, which stop while the whole container is paused.
_UNWELCOMED_AFTER_S = 30
_MOST_FAILED_STARTS = 3
_LONGEST_PAUSE_S = 30
_READ_BYTES = 2**16
_NO_SIGPIPE = (getattr(_socket, "MSG_NOSIGNAL", 0),)


class Channel:
    def __init__(self, settings: Settings, service: str, name: str | None) -> None:
        """`name` is that of the analyser's process, or None for one inside this process."""
        self.replies: deque[AnalyserReply] = deque()
        self.welcome: Welcome | None = None
        self.wants = Wants()
        self.requests_sent = 0
        self.losses = 0  # Of analysers. No answer will come to what was asked before one.
        self._requests_counted = 0
        self._settings, self._name = settings, name
        self._hello = Hello(os.getpid(), service, pickle.dumps(settings))
        self._socket: launch.Socket | None = None
        self._inode = 0
        self._user = os.geteuid() if name else 0
        self._outbox: deque[bytes] = deque()
        self._outbox_bytes = 0
        self._written: list[int] = []  # Of the first frame in the outbox.
        self._unconfirmed: list[bytes] = []  # Written to an analyser that may have been about to end.
        self._pieces: list[bytes] = []
        self._received = bytearray()
        self._silent_s = self._failed_starts = 0
        self._connect_at = self._connected_at = self._pause_s = 0.0

    @property
    def is_waiting(self) -> bool:
        return bool(self._outbox)

    @property
    def is_congested(self) -> bool:
        return self._outbox_bytes > limits.OUTBOX_BYTES // 2

    @property
    def uncounted_requests(self) -> int:
        return self.requests_sent - self._requests_counted

    def add(self, events: Sequence[Event]) -> None:
        data = frame(events)
        self._outbox_bytes += len(data)
        self._outbox.append(data)

    def write(self) -> None:
        if self._outbox_bytes > limits.OUTBOX_BYTES and len(self._outbox) > 1:
            self._lose_everything()
        try:
            near = self._connected()
            while near and self._outbox:
                data, written = self._outbox[0], sum(self._written)
                size_bytes = len(data)
                if written < size_bytes:
                    self._written.extend(map(near.send, (memoryview(data)[written:],), _NO_SIGPIPE))
                    continue
                del self._outbox[0]
                self._written = []
                self._outbox_bytes -= size_bytes
                if self.welcome is None:
                    self._unconfirmed.append(data)
        except BlockingIOError:
            return
        except OSError:
            faults.pass_on_an_interruption()  # An alarm's TimeoutError is an OSError too.
            self.read()  # Its last replies, and then the end.

    def read(self) -> None:
        has_ended = False
        try:
            while (near := self._connected()) and not has_ended:
                self._pieces.extend(map(near.recv, (_READ_BYTES,)))
                has_ended = not self._pieces[-1]
        except OSError as error:
            faults.pass_on_an_interruption()
            has_ended = not isinstance(error, BlockingIOError)
        if self._pieces:
            self._received += b"".join(self._pieces)
            self._pieces = []
            for data in take_frames(self._received):
                self._take(pickle.loads(data))
        if has_ended:
            self._note_the_end()

    def count_a_second(self) -> None:
        """The analyser answers each second's status. One that does not is replaced."""
        self._silent_s += bool(self._socket)
        if self._name and self._user != os.geteuid() and not self._outbox:  # The app has given up root.
            self._requests_counted, self._connect_at = self.requests_sent, 0
            self._user = os.geteuid()
            self._disconnect()
        elif self.welcome is None and self._name and self._silent_s > _UNWELCOMED_AFTER_S:
            self._name = os.urandom(16).hex()
            self._note_the_end()
        elif self._silent_s > STALLED_AFTER_S and self.signal(signal.SIGKILL):
            self._note_the_end()

    def signal(self, number: int) -> bool:
        """Gives whether the analyser is a process of its own."""
        if self.welcome is None or self.welcome.pid == os.getpid():
            return False
        with contextlib.suppress(OSError):
            os.kill(self.welcome.pid, number)
        return True

    def close(self) -> None:
        self._connect_at = float("inf")
        self._disconnect()

    def _take(self, replies: Sequence[AnalyserReply]) -> None:
        self._silent_s = 0
        for reply in replies:
            if type(reply) is Progress:
                self._requests_counted = max(reply.number, self._requests_counted)
                continue
            if type(reply) is Welcome:
                self.welcome, self._unconfirmed, self._failed_starts = reply, [], 0
            self.replies.append(reply)

    def _connected(self) -> launch.Socket | None:
        if self._socket and self._inode != _inode(self._socket):
            self._socket.detach()  # The app has closed every descriptor. This number may be its own by now.
            self._note_the_end()
        if self._socket is None and monotonic() >= self._connect_at:
            self._connect_at = monotonic() + _LONGEST_PAUSE_S  # In case this raises.
            near = self._connect()
            near.setsockopt(_socket.SOL_SOCKET, _socket.SO_SNDBUF, 4 * 2**20)
            with contextlib.suppress(ConnectionError):  # It has ended already, which the next read shows.
                near.send(frame([self._hello, self.wants]), *_NO_SIGPIPE)
            self._inode, self._connected_at, self._silent_s = _inode(near), monotonic(), 0
            self._socket = near
        return self._socket

    def _connect(self) -> launch.Socket:
        try:
            if self._name and self._failed_starts >= _MOST_FAILED_STARTS:
                raise OSError("it ended as it started")
            # Workers that have become another user than their master share an analyser of their own.
            for name in (self._name, f"{self._name}-{os.geteuid()}") if self._name else ():
                with contextlib.suppress(PermissionError, BlockingIOError):
                    return launch.to_process(name, self._settings)
            if self._name:
                return launch.to_process(os.urandom(16).hex(), self._settings)
        except OSError as error:
            faults.pass_on_an_interruption()
            self._name, reason = None, error.strerror or error
            stderr.write(
                f"meshtrace: the analyser runs inside this process, as no other could start: {reason}.\n"
            )
        return launch.to_thread()

    def _note_the_end(self) -> None:
        if self.welcome is not None:
            faults.warn_once(
                "analyser", "the analyser was lost, and is started again. The app is not affected."
            )
            self._lose_everything()
            return
        self._failed_starts += 1
        self._outbox.extendleft(reversed(self._unconfirmed))
        self._outbox_bytes += sum(map(len, self._unconfirmed))
        self._connect_at = 0 if self._failed_starts <= _MOST_FAILED_STARTS else monotonic() + _LONGEST_PAUSE_S
        self._disconnect()

    def _lose_everything(self) -> None:
        if self.uncounted_requests:
            faults.drop("analyser_lost", self.uncounted_requests)
        self._requests_counted, self._outbox_bytes = self.requests_sent, 0
        self._outbox.clear()
        self.losses += 1
        # One that keeps dying is started less and less often.
        lived_long = monotonic() - self._connected_at > _LONGEST_PAUSE_S
        self._pause_s = 0 if lived_long or self.losses == 1 else min(2 * self._pause_s or 1, _LONGEST_PAUSE_S)
        self._connect_at = monotonic() + self._pause_s
        self._disconnect()

    def _disconnect(self) -> None:
        near, self._socket, self.welcome = self._socket, None, None
        self._written, self._unconfirmed, self._pieces, self._received = [], [], [], bytearray()
        if near and self._inode == _inode(near):
            near.close()
        elif near:
            near.detach()


def _inode(near: launch.Socket) -> int:
    try:
        return 0 if sys.platform == "win32" else os.fstat(near.fileno()).st_ino
    except OSError:
        faults.pass_on_an_interruption()
        return -1
