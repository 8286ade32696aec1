"""What `meshtrace top` asks of an app or a proxy: the open requests, and the latest finished ones."""

from __future__ import annotations

import hmac
import ipaddress
import json
import time
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any
from urllib.parse import parse_qs

from meshtrace.export.http_server import WsgiApp
from meshtrace.export.siblings import Siblings
from meshtrace.json_fields import Json, children
from meshtrace.records import codec, journal
from meshtrace.records.activity import OpenRequest
from meshtrace.records.verdict import FinishedRequest

SCHEMA = 1
ROUTE = "/meshtrace/live"
_MOST_REQUESTS = 100
_MOST_SPANS = 4000
_WATCHED_S = 10  # For this long after a question, the other workers publish theirs.


class Live:
    def __init__(
        self, service: str, bundle: str | None, token: str | None, siblings: Siblings | None
    ) -> None:
        self._service, self._bundle, self._token, self._siblings = service, bundle, token, siblings
        self._recent: deque[tuple[int, FinishedRequest]] = deque()
        self._spans = 0
        self._open: Sequence[OpenRequest] = ()
        self._published_ns = 0

    def add(self, reports: Iterable[FinishedRequest]) -> None:
        for report in reports:
            self._recent.append((time.monotonic_ns(), report))
            self._spans += len(report.identities)
            while len(self._recent) > _MOST_REQUESTS or (self._spans > _MOST_SPANS and len(self._recent) > 1):
                self._spans -= len(self._recent.popleft()[1].identities)

    def note_open(self, requests: Sequence[OpenRequest]) -> None:
        self._open = requests
        asked = (at for _, at, _ in self._siblings.read("watched")) if self._siblings else ()
        if self._siblings and any(at and time.monotonic() - at < _WATCHED_S for at in asked):
            self._siblings.publish("live", self._own(time.monotonic_ns() - _WATCHED_S * 10**9))

    def beside(self, metrics: WsgiApp) -> WsgiApp:
        def app(environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
            if environ["PATH_INFO"] != ROUTE:
                return metrics(environ, start_response)
            status, body = "401 Unauthorized", b'{"error": "send MESHTRACE_MONITOR_TOKEN as a bearer token"}'
            if self._admits(environ):
                after = parse_qs(environ.get("QUERY_STRING", "")).get("after", [""])[0]
                found = self._all(int(after) if after.isdecimal() and len(after) < 20 else 0)
                status, body = "200 OK", json.dumps(found).encode()
            start_response(status, [("Content-Type", "application/json"), ("Content-Length", str(len(body)))])
            return [body]

        return app

    def _admits(self, environ: dict[str, Any]) -> bool:
        """It holds more than the metrics do, so beyond this host it needs the token."""
        offered = environ.get("HTTP_AUTHORIZATION", "").encode("latin-1")
        has_token = self._token and hmac.compare_digest(offered, f"Bearer {self._token}".encode())
        return (
            bool(has_token)
            or ipaddress.ip_address(environ["REMOTE_ADDR"].removeprefix("::ffff:")).is_loopback
        )

    def _all(self, after_ns: int) -> Json:
        now_ns, found = time.monotonic_ns(), self._own(after_ns)
        if self._siblings:
            self._siblings.publish("watched", time.monotonic())
            for _, theirs, ended in self._siblings.read("live"):
                if isinstance(theirs, dict) and not ended:
                    found["in_flight"] += theirs.get("in_flight", 0)
                    found["open"] += children(theirs, "open")
                    found["finished"] += [
                        one for one in children(theirs, "finished") if one["at_ns"] > after_ns
                    ]
        return {"schema": SCHEMA, "now_ns": now_ns, **found}

    def _own(self, after_ns: int) -> Json:
        entries = (
            (at_ns, journal.Entry(one.assessment, self._service, self._bundle, f"{one.trace_id:032x}"))
            for at_ns, one in self._recent.copy()
            if at_ns > after_ns
        )
        return {
            "in_flight": len(self._open),
            "open": codec.encode(self._open[:_MOST_REQUESTS]),  # The oldest.
            "finished": [{"at_ns": at_ns, "line": journal.to_json(entry)} for at_ns, entry in entries],
        }
