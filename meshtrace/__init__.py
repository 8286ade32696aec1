"""Which phase bound an LLM request, in which bandwidth domain, on what evidence, and what to change.

The names exported here are the whole public API. Every submodule is private.
"""

from meshtrace.probe.admit import admit
from meshtrace.probe.integrations.servers.asgi import ASGIMiddleware
from meshtrace.probe.integrations.servers.wsgi import WSGIMiddleware
from meshtrace.probe.lifecycle import flush, init, shutdown
from meshtrace.probe.markers import (
    admission,
    assembly,
    decode,
    model_call,
    model_load,
    prefill,
    prompt_prep,
    reject,
    request,
    tool,
    useful,
)
from meshtrace.version import __version__ as __version__

__all__ = [
    "ASGIMiddleware",
    "WSGIMiddleware",
    "admission",
    "admit",
    "assembly",
    "decode",
    "flush",
    "init",
    "model_call",
    "model_load",
    "prefill",
    "prompt_prep",
    "reject",
    "request",
    "shutdown",
    "tool",
    "useful",
]
