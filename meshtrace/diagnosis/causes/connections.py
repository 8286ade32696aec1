"""Time between the app and the engine: its connection pool, failed attempts, and the link."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from meshtrace import units
from meshtrace.diagnosis.causes import failures
from meshtrace.diagnosis.phase_interval import PhaseInterval
from meshtrace.diagnosis.rule import Alert, Cause, Claims, Finding, Order, Proposal, Rule
from meshtrace.records.verdict import Evidence

# By a stage's name: what it was, and the id and the text of its action.
_LEGS = {
    "dns": ("looking up {}", "faster_dns", "Fix the name lookup of {}, or call it by its address"),
    "connect": (
        "connecting to {}",
        "faster_connect",
        "Keep connections to {} open, and check that each of its addresses answers, IPv6 too",
    ),
    "tls": ("the TLS handshake with {}", "keep_connections", "Keep connections to {} open: reuse one client"),
    "send": ("sending the request to {}", "faster_upload", "Send {} less, or over a faster link"),
    "transport": (
        "the network or a gateway on the way to {}",
        "shorter_path",
        "Remove the delay between the app and {}: check the network and each gateway",
    ),
}


class Retries(Rule):
    cause = Cause(
        "retries",
        "calls fail, and are tried again",
        "A call failed, and the same request then sent the same prompt, or asked for the same URL, again. "
        "The seconds are the failed attempts and the time between them.",
        "Fix what the attempts fail with. A 429 or a 503 means that a server or a gateway is at its limit.",
        "#f08c00",
        "real engines",
        Alert("Retries", "The trace names the server, and the error of each attempt."),
    )
    phases = ("admission",)
    order = Order.AVOIDABLE

    def claim(self, interval: PhaseInterval) -> float:
        return interval.span.retried

    def subject(self, interval: PhaseInterval) -> None:
        return None

    def names(self, claims: Claims) -> str:
        return _server(claims)

    def explain(self, claims: Claims) -> Finding:
        attempts = _attempts(claims)
        errors = ", ".join(dict.fromkeys(failures.status(one) for one in attempts))
        paused_s = claims.seconds - sum(one.critical_s for one in attempts)
        return Finding(
            f"{units.plural(len(attempts), 'attempt')} at {_server(claims)} failed ({errors}), "
            f"with {units.seconds(max(paused_s, 0))} of back-off",
            [
                Evidence("failed_attempts", len(attempts), "{attempt}", "measured"),
                Evidence("back_off_time", max(paused_s, 0), "s", "measured"),
            ],
        )

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        # Where the last attempt failed too, a call that worked would take a time that nobody has seen.
        spans = claims.main.timeline.spans
        last = max(_attempts(claims), key=lambda one: one.span.end_ns, default=claims.main)
        remedy = Proposal("no_retries", f"Find out why calls to {_server(claims)} fail", kind=None)
        if last.span.call:
            remedy = failures.remedy("no_retries", last)
        if any(one.name == "back-off" and one.retried and one.start_ns >= last.span.end_ns for one in spans):
            savings = claims.removal(remedy.id, remedy.text).savings
            remedy = remedy._replace(savings=savings, basis="measured", kind=remedy.kind or "code")
        yield remedy


def _attempts(claims: Claims) -> list[PhaseInterval]:
    return [claim.interval for claim in claims if claim.interval.span.kind != "marker"]


def _server(claims: Claims) -> str:
    servers = Counter(one.server for one in _attempts(claims))
    return max(servers, key=servers.__getitem__, default="a server")


class ConnectionPool(Rule):
    cause = Cause(
        "connection_pool",
        "calls wait for a connection in the client's own pool",
        "Every connection of the HTTP client's pool was in use, and the call waited for one.",
        "Raise the pool's limit, or close streams that are left open. A pool that limits the load on the "
        "engine on purpose is a queue: then add capacity.",
        "#e64980",
        "real engines",
        Alert("ConnectionPool", "The trace names the server. The engine may well be idle."),
    )
    phases = ("admission",)
    order = Order.AVOIDABLE + 1

    def claim(self, interval: PhaseInterval) -> float:
        return interval.is_stage and interval.span.name == "connection_pool"

    def subject(self, interval: PhaseInterval) -> str:
        return interval.server

    def explain(self, claims: Claims) -> Finding:
        return Finding(
            f"waited {units.seconds(claims.seconds)} for a connection to {claims.main.server}: "
            "every connection in the client's pool was in use",
            [Evidence("pool_wait", claims.seconds, "s", "measured")],
        )

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        interval = claims.main
        text = (
            "Raise the HTTP client's limit (httpx: max_connections, aiohttp: limit, requests: pool_maxsize)"
        )
        if interval.call and interval.call.engine_busy_in_pool_wait:
            # The wait may only move to the engine, or turn into a larger batch.
            yield Proposal("larger_pool", f"{text}, if the engine can serve more calls at once")
        else:
            yield claims.removal("larger_pool", text)


class SlowLink(Rule):
    cause = Cause(
        "slow_link",
        "the network or a gateway in front of the engine is slow",
        "The client timed DNS, connecting, TLS or sending a large body. Or the call took longer than the "
        "engine's own total, or the engine's process stood idle during it: that is the network or a gateway.",
        "Keep connections open, fix the name or the route, or move the app nearer to the engine.",
        "#1098ad",
        "real engines",
        Alert("SlowLink", "The trace has a span for each step: dns, connect, tls, send and transport."),
    )
    phases = ("transport",)
    domains = ("network",)

    def claim(self, interval: PhaseInterval) -> float:
        return interval.span.name in _LEGS

    def subject(self, interval: PhaseInterval) -> tuple[str, str]:
        return interval.server, interval.span.name

    def explain(self, claims: Claims) -> Finding:
        name = claims.main.span.name
        return Finding(
            f"{units.seconds(claims.seconds)} went to {_LEGS[name][0].format(claims.main.server)}",
            [Evidence(f"{name}_time", claims.seconds, "s", "derived" if name == "transport" else "measured")],
        )

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        _, action, text = _LEGS[claims.main.span.name]
        yield claims.removal(action, text.format(claims.main.server))


RULES = (Retries(), ConnectionPool(), SlowLink())
