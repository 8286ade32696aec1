"""One of the app's processes, as the analyser knows it."""

from __future__ import annotations

import socket
import threading
from collections.abc import Callable

from meshtrace.analyser.ledger import LedgerCall
from meshtrace.export.names import Point
from meshtrace.export.totals import Totals
from meshtrace.records.events import LocalCallEnded, Status, Wants
from meshtrace.records.framing import frame
from meshtrace.records.replies import AnalyserReply

Calls = dict[int, LedgerCall | LocalCallEnded]


class Worker:
    def __init__(self, connection: socket.socket, on_unsent: Callable[[], None]) -> None:
        self.connection = connection
        self.pid = 0
        self.wants = Wants()
        self.is_leaving = self.has_gone = False
        # The intake's
        self.received = bytearray()
        self.calls: Calls = {}  # Until their request ends.
        self.open_requests: set[int] = set()
        self.received_number = 0
        # The explainer's
        self.counted_number = 0
        self.status = Status(0, (), (), {})
        self.totals = Totals()  # For its default Prometheus registry.
        self.activity: list[Point] = []
        # Either's
        self.unsent = bytearray()
        self._on_unsent = on_unsent
        self._sending = threading.Lock()

    def send(self, *replies: AnalyserReply) -> None:
        """It never blocks. The intake sends what the socket has no room for."""
        with self._sending:
            if replies and not self.has_gone:
                self.unsent += frame(replies)
            try:
                if self.unsent:
                    del self.unsent[: self.connection.send(self.unsent, getattr(socket, "MSG_NOSIGNAL", 0))]
            except BlockingIOError:
                pass
            except OSError:  # The intake will read its last events, and then the end.
                self.unsent.clear()
        if replies and self.unsent:
            self._on_unsent()
