"""gevent and eventlet. Once they have patched the process, our threads are greenlets like any other."""

from __future__ import annotations

import sys
import threading
from importlib.util import find_spec

_LIBRARIES = ("gevent", "eventlet")


def are_in_use() -> bool:
    return str(getattr(threading.get_ident, "__module__", "")).startswith(_LIBRARIES)


def may_come_later() -> bool:
    """A thread or a TLS context that was made before they patch the process breaks the app's own."""
    return not are_in_use() and any(name in sys.modules or find_spec(name) for name in _LIBRARIES)
