"""What `meshtrace top` asks of an app or a proxy: the open requests, and the latest finished ones."""

from __future__ import annotations

import json
import time
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any
from urllib.parse import parse_qs

from meshtrace.export.wsgi import WsgiApp, carries_token, is_loopback, respond
from meshtrace.json_fields import Json
from meshtrace.records import codec, journal, objectives
from meshtrace.records.activity import OpenRequest
from meshtrace.records.verdict import FinishedRequest
from meshtrace.settings import Settings

SCHEMA = 1
ROUTE = "/meshtrace/live"
_MOST_REQUESTS = 100
_MOST_SPANS = 4000
_NEEDS_A_TOKEN = b'{"error": "send MESHTRACE_MONITOR_TOKEN as a bearer token"}'


class Live:
    def __init__(self, service: str, settings: Settings) -> None:
        self._service, self._bundle, self._token = service, settings.bundle, settings.monitor_token
        self._objectives = settings.objectives
        self._recent: deque[tuple[int, FinishedRequest]] = deque()
        self._spans = 0
        self._open: Sequence[OpenRequest] = ()

    def add(self, report: FinishedRequest) -> None:
        self._recent.append((time.monotonic_ns(), report))
        self._spans += len(report.timeline.spans)
        while len(self._recent) > _MOST_REQUESTS or (self._spans > _MOST_SPANS and len(self._recent) > 1):
            self._spans -= len(self._recent.popleft()[1].timeline.spans)

    def note_open(self, requests: Sequence[OpenRequest]) -> None:
        self._open = sorted(requests, key=lambda one: -one.age_s)

    def beside(self, metrics: WsgiApp) -> WsgiApp:
        def app(environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
            if environ["PATH_INFO"] != ROUTE:
                return metrics(environ, start_response)
            # It holds more than the metrics do, so beyond this host it needs the token.
            has_token = carries_token(environ.get("HTTP_AUTHORIZATION", ""), self._token)
            if not (has_token or is_loopback(environ["REMOTE_ADDR"])):
                return respond(start_response, "401 Unauthorized", _NEEDS_A_TOKEN, "application/json")
            after = parse_qs(environ.get("QUERY_STRING", "")).get("after", [""])[0]
            found = self._since(int(after) if after.isdecimal() and len(after) < 20 else 0)
            return respond(start_response, "200 OK", json.dumps(found).encode(), "application/json")

        return app

    def _line(self, report: FinishedRequest) -> Json:
        objective = objectives.of_agent(self._objectives, report.timeline.root.name)
        return journal.line_of(report, self._service, self._bundle, objective)

    def _since(self, after_ns: int) -> Json:
        now_ns = time.monotonic_ns()
        return {
            "schema": SCHEMA,
            "now_ns": now_ns,
            "in_flight": len(self._open),
            "open": codec.encode(self._open[:_MOST_REQUESTS]),  # The oldest.
            "finished": [
                {"at_ns": at_ns, "line": self._line(report)}
                for at_ns, report in self._recent.copy()
                if after_ns < at_ns <= now_ns
            ],
        }
