"""Tells `meshtrace proxy` which calls were this app's, so that only the app counts them.

The claims go in requests of their own, since a tap never alters the app's request.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from urllib.parse import urlsplit

from meshtrace.engines.metadata import fetch

ROUTE = "/meshtrace/claims"
ANSWER = b"meshtrace proxy\n"
_MOST_WAITING = 4096


class ProxyClaims:
    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        self._headers = headers
        self.is_a_proxy: bool | None = None
        self.waiting: deque[str] = deque(maxlen=_MOST_WAITING)
        self._url = f"{urlsplit(url).scheme}://{urlsplit(url).netloc}{ROUTE}"

    def send(self) -> None:
        """Nothing about a call goes to a server that has not said that it is the proxy."""
        claims = [self.waiting.popleft() for _ in range(len(self.waiting))]
        try:
            if claims and self.is_a_proxy is None:
                self.is_a_proxy = fetch(self._url, headers=self._headers) == (200, ANSWER)
            if claims and self.is_a_proxy:
                fetch(self._url, body=" ".join(claims).encode())
        except OSError:
            return
