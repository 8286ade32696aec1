"""How an exception ends a span. Only its type is looked at: its message may hold a prompt."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from meshtrace.records.timeline import Outcome

# A framework raises these to pause a run, or to hand it to another agent. Nothing has failed.
_CONTROL_FLOW = {
    ("langgraph.errors", "GraphBubbleUp"),
    ("pydantic_ai.exceptions", "ApprovalRequired"),
    ("pydantic_ai.exceptions", "CallDeferred"),
    ("workflows.runtime.types.results", "WaitingForEvent"),
}


def outcome_of(error: BaseException) -> Outcome:
    if isinstance(error, SystemExit):
        return "error" if error.code else "accepted"
    if any((kind.__module__, kind.__name__) in _CONTROL_FLOW for kind in type(error).__mro__):
        return "accepted"
    if not isinstance(error, Exception):  # CancelledError, GeneratorExit, KeyboardInterrupt.
        return "cancelled"
    # Each HTTP library and SDK has a timeout class of its own, and some wrap it in another error.
    held = (error, vars(error).get("reason"), *error.args[:1])
    names = {kind.__name__ for one in held if isinstance(one, BaseException) for kind in type(one).__mro__}
    if "CancelledError" in names:
        return "cancelled"
    # urllib3 derives its error for a refused connection from its connect timeout.
    timed_out = "NewConnectionError" not in names and any("Timeout" in name for name in names)
    return "timeout" if timed_out else "error"
