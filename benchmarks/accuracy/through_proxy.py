"""Sends the plants' calls through `meshtrace proxy` from an untraced client, and takes its verdicts."""

import contextlib
import contextvars
import uuid
from pathlib import Path
from types import SimpleNamespace

from meshtrace.records.codec import decode
from meshtrace.records.verdict import Diagnosis
from tests.support.proxied import proxy

_session = contextvars.ContextVar("session", default=None)


class Proxies(contextlib.ExitStack):
    current = None

    def __init__(self, folder):
        super().__init__()
        self._folder, self._running, self._last = Path(folder), {}, None

    def url_before(self, server):
        for url, (other, stack, _) in list(self._running.items()):
            if other.process.poll() is not None:
                stack.close()
                del self._running[url]
        if server.url not in self._running:
            stack = self.enter_context(contextlib.ExitStack())
            started = stack.enter_context(proxy(server.url, self._folder / str(server.port), "--gap", "0.2"))
            self._running[server.url] = server, stack, started
        return self._running[server.url][2].url

    def headers(self, server):
        if session := _session.get():
            self._last = self._running[server.url][2]
        joined = session and {"X-Session-Id": session, "traceparent": f"00-{session}-{session[:16]}-01"}
        return {"User-Agent": "curl/8", **(joined if session else {})}

    @contextlib.contextmanager
    def request(self, _name):
        token, proxies = _session.set(session := uuid.uuid4().hex), self

        class Handle(SimpleNamespace):
            @property
            def diagnosis(self):
                return decode(Diagnosis, proxies._last.entries(1, session=session)[0]["diagnosis"])

        try:
            yield Handle()
        finally:
            _session.reset(token)
