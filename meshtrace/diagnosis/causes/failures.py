"""The engine refused a call or failed it, or could not be reached."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from meshtrace.diagnosis.phase_interval import PhaseInterval
from meshtrace.diagnosis.rule import Cause, Claims, Finding, Order, Proposal, Rule
from meshtrace.engines.options import rounded_up
from meshtrace.records.failures import Failure
from meshtrace.records.model import SettingChange
from meshtrace.records.timeline import APP_PHASES, FAILED_OUTCOMES, IN_PROCESS
from meshtrace.records.verdict import ActionKind, Evidence, Provenance


class _Meaning(NamedTuple):
    """Both texts may name the `{server}` and the `{model}`."""

    what: str
    advice: str
    kind: ActionKind | None = "code"


_KEY = _Meaning("the API key was refused", "Send the API key that {server} expects, with access to {model}")
_BUSY = _Meaning(
    "the server is overloaded or not ready",
    "Send {server} fewer calls at once, and retry with a back-off. If it is idle, check its health",
)
_UNREACHABLE = _Meaning(
    "no connection could be made", "Check that the engine is running, and that it listens at {server}"
)
_BROKEN = _Meaning(
    "the connection closed before the reply was whole",
    "Check whether the engine at {server} crashed, ran out of memory or was restarted, or a proxy timed out",
    None,
)
_TIMED_OUT = _Meaning(
    "a gateway stopped waiting for the engine",
    "Stream the reply, or raise the timeout of the gateway at {server} (nginx: proxy_read_timeout)",
)
_MEMORY = _Meaning(
    "the engine ran out of memory",
    "Make {model} fit: use a smaller context or fewer slots, unload other models, or use smaller weights",
    "tradeoff",
)
# By the reason in the error's body, the HTTP status, or the client's exception.
_MEANINGS = {
    "context": _Meaning(
        "the prompt does not fit the context", "Shorten the prompt, or give {model} a larger context"
    ),
    "output_limit": _Meaning(
        "the prompt and the longest answer allowed do not fit the context",
        "Lower max_tokens, so that it fits the context together with the prompt",
    ),
    "kv_cache": _Meaning(
        "the calls in progress filled the context that they share",
        "Send {server} fewer long calls at once, or give the engine a larger context",
    ),
    "batch_size": _Meaning(
        "the text does not fit in one step of the engine",
        "Send shorter texts, or give the engine at {server} a larger physical batch size",
    ),
    "tool_parser": _Meaning(
        "the engine was started without a parser for tool calls",
        "Start the engine at {server} with --enable-auto-tool-choice and the --tool-call-parser for {model}",
        "setting",
    ),
    "loading": _Meaning(
        "the model is still loading", "Send calls to {server} only once its /health route answers 200"
    ),
    "unsupported": _Meaning(
        "the model or the server lacks a feature that the call asks for",
        "Check that {model} supports what the call asks for: tools, reasoning, images or embeddings",
    ),
    "quota": _Meaning("the account's quota is used up", "Raise the account's quota at {server}", "hardware"),
    "404": _Meaning(
        "the model or the route does not exist",
        "Check that {server} serves a model named {model}, and that the base URL has the right path",
    ),
    "413": _Meaning(
        "the request is too large",
        "Raise the limit on a request's size at {server} (nginx: client_max_body_size), or send less",
    ),
    "429": _Meaning(
        "a rate limit was reached", "Send {server} fewer calls or tokens a minute, or raise its rate limit"
    ),
    "502": _Meaning(
        "a gateway could not reach the engine", "Check that the engine behind {server} is running"
    ),
    **dict.fromkeys(("memory", "OutOfMemoryError", "MemoryError"), _MEMORY),
    **dict.fromkeys(("401", "403"), _KEY),
    **dict.fromkeys(("408", "504"), _TIMED_OUT),
    **dict.fromkeys(("503", "529", "overloaded_error"), _BUSY),
    **dict.fromkeys(
        ("ConnectError", "ConnectionRefusedError", "NewConnectionError", "gaierror"), _UNREACHABLE
    ),
    **dict.fromkeys(("ClientConnectorError", "ClientConnectorDNSError", "NameResolutionError"), _UNREACHABLE),
    **dict.fromkeys(("ConnectTimeout", "ConnectTimeoutError", "ConnectionTimeoutError"), _UNREACHABLE),
    **dict.fromkeys(("incomplete_reply", "RemoteProtocolError", "ReadError", "ProtocolError"), _BROKEN),
    **dict.fromkeys(("RemoteDisconnected", "IncompleteRead", "ConnectionResetError"), _BROKEN),
    **dict.fromkeys(("ServerDisconnectedError", "ClientPayloadError"), _BROKEN),
}
_OUR_ERROR_TYPES = {"engine_error": "an error in its stream", "incomplete_reply": "no whole reply"}
_INVALID = _Meaning("", "Correct the request: the body of the reply from {server} says what is wrong with it")
_OTHER = _Meaning("", "Read the error that the app got, and the engine's log", None)


class CallFailed(Rule):
    cause = Cause(
        "call_failed",
        "the engine refuses or fails calls",
        "A call had an error status or an error in its stream, was cut off, or found no server, and was not "
        "tried again. The seconds are the whole call. Of the error's body, only a known type, the kind of "
        "error and token counts are kept. A call that the app gave up on has not failed.",
        "The verdict names the status and the error's type, and says what to do about it.",
        "#c92a2a",
        "real engines",
    )
    phases = ("model_unsplit", "tool", *APP_PHASES)  # An embedding call has the phase of the work around it.
    order = Order.AVOIDABLE - 1

    def claim(self, interval: PhaseInterval) -> float:
        span = interval.span
        gave_up = span.outcome == "timeout" and span.error_type not in _MEANINGS  # The engine may be slow.
        return bool(span.call) and span.outcome in FAILED_OUTCOMES and not gave_up

    def subject(self, interval: PhaseInterval) -> object:
        return interval.model, interval.span.error_type, _failure(interval).reason

    def explain(self, claims: Claims) -> Finding:
        interval, failure = claims.main, _failure(claims.main)
        calls = "the call" if len(claims) == 1 else f"{len(claims)} calls"
        evidence = [Evidence("failed_calls", len(claims), "{call}", "measured")]
        if failure.prompt_tokens:
            source: Provenance = "derived" if failure.is_estimated else "measured"
            evidence.append(Evidence("prompt_tokens", failure.prompt_tokens, "{token}", source))
        if failure.context_tokens:
            evidence.append(Evidence("context_tokens", failure.context_tokens, "{token}", "measured"))
        detail = f"{calls} to {_target(interval)} failed ({status(interval)})"
        return Finding(
            ": ".join(filter(None, (detail, _sizes(failure) or _meaning(interval).what))), evidence
        )

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        yield remedy("fix_failure", claims.main)


def status(interval: PhaseInterval) -> str:
    """Such as "400, exceed_context_size_error"."""
    error = interval.span.error_type or "an error"
    return ", ".join(filter(None, (_OUR_ERROR_TYPES.get(error, error), _failure(interval).type)))


def remedy(action: str, interval: PhaseInterval) -> Proposal:
    """It has no estimate: nobody has seen how long the call would have taken."""
    failure, meaning = _failure(interval), _meaning(interval)
    if failure.reason == "context":
        needed = max(failure.prompt_tokens or 0, (interval.served.context_tokens or 0) + 1)
        with_answer = interval.change("context", needed + (failure.output_tokens or 0))
        if change := with_answer or interval.change("context", needed):
            return Proposal(action, _sizes(failure) or meaning.what).by_setting(change)
        if (most := interval.facts.trained_tokens) and needed > most:
            return Proposal(action, f"Shorten the prompt: the model cannot hold more than {most:,} tokens")
    elif change := _more_room(failure, interval):
        return Proposal(action, meaning.what).by_setting(change)
    model = interval.call.model if interval.call else ""
    return Proposal(action, meaning.advice.format(server=_target(interval), model=model), kind=meaning.kind)


def _more_room(failure: Failure, interval: PhaseInterval) -> SettingChange | None:
    if failure.reason == "batch_size" and failure.prompt_tokens:
        return interval.change("batch_size", rounded_up(failure.prompt_tokens))
    if failure.reason == "kv_cache" and (tokens := interval.served.context_tokens):
        return interval.change("kv_memory", tokens + 1)
    return None


def _target(interval: PhaseInterval) -> str:
    call = interval.call
    return f"model {call.model}" if call and call.endpoint == IN_PROCESS else interval.server


def _failure(interval: PhaseInterval) -> Failure:
    return (interval.span.call and interval.span.call.failure) or Failure()


def _meaning(interval: PhaseInterval) -> _Meaning:
    failure, error = _failure(interval), interval.span.error_type or ""
    known = (_MEANINGS.get(one or "") for one in (failure.reason, error, failure.type))
    return next(filter(None, known), _INVALID if error in ("400", "422") else _OTHER)


def _sizes(failure: Failure) -> str:
    prompt, context = failure.prompt_tokens, failure.context_tokens
    if failure.reason != "context" or not (prompt and context) or prompt < context:
        return ""
    about = "about " * failure.is_estimated
    return f"the prompt has {about}{prompt:,} tokens, and the context holds {context:,}"


RULES = (CallFailed(),)
