"""Which phase bound an LLM request, in which bandwidth domain, on what evidence, and what to change.

The names exported here are the whole public API. Every submodule is private.
"""

from meshtrace.integrations.servers.asgi import ASGIMiddleware
from meshtrace.integrations.servers.wsgi import WSGIMiddleware
from meshtrace.runtime.lifecycle import flush, init, shutdown
from meshtrace.tracing.admit import admit
from meshtrace.tracing.markers import (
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
