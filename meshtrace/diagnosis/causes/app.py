"""The app's own work, and other tasks' work that held its event loop."""

from __future__ import annotations

from collections.abc import Iterator

from meshtrace import units
from meshtrace.diagnosis.phase_interval import PhaseInterval
from meshtrace.diagnosis.rule import Alert, Cause, Claims, Finding, Order, Proposal, Rule
from meshtrace.performance.estimate import Estimate
from meshtrace.performance.shares import clamp
from meshtrace.records.timeline import APP_PHASES, PHASES, FunctionTime, Profile
from meshtrace.records.verdict import Evidence
from meshtrace.units import NS_PER_S

_NOTHING_SEEN = Profile()
_WORTH_NAMING = 0.2  # A few samples cannot show a smaller share.


class AppCode(Rule):
    cause = Cause(
        "app_code",
        "the app's own code is running",
        "The CPU time of the app's process inside that marker, less the time in which the request's own "
        "thread was seen to sleep, which is `unknown`. Stack samples name the function.",
        "Speed up that function, or cache its result.",
        "#15aabf",
        "real engines",
    )
    phases = APP_PHASES

    def claim(self, interval: PhaseInterval) -> float:
        span = interval.span
        if span.cpu_ns is None or not interval.critical_s or span.call or interval.timeline.dropped_spans:
            return 0
        awake_s = interval.critical_s * interval.left - (span.profile or _NOTHING_SEEN).waiting_s
        return clamp(min(span.cpu_ns / NS_PER_S, awake_s) / interval.critical_s)

    def subject(self, interval: PhaseInterval) -> str:
        return interval.span.name

    def explain(self, claims: Claims) -> Finding:
        name, running = claims.main.span.name, _running(claims)
        where = f"code in {name} that no marker covers" if claims.main.phase == "other" else name
        where = " and ".join(str(one.function) for one in running) or where
        return Finding(
            f"{where} ran for {units.seconds(claims.seconds)}",
            [Evidence("span_time", claims.seconds, "s", "measured")],
        )

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        name = claims.main.span.name
        if running := _running(claims):
            yield Proposal(f"profile:{name}", f"Speed up {running[0].function}, or cache its result")
        else:
            marks = ", or mark its parts with tool, prompt_prep or assembly" * (claims.main.phase == "other")
            yield Proposal(f"profile:{name}", f"Profile {name}{marks}", kind=None)


def _running(claims: Claims) -> list[FunctionTime]:
    functions = sorted((claims.main.span.profile or _NOTHING_SEEN).functions, key=lambda one: -one.running_s)
    least_s = _WORTH_NAMING * claims.largest.seconds
    return [one for one in functions[:2] if one.running_s > least_s]


class EventLoopBlocked(Rule):
    cause = Cause(
        "event_loop_blocked",
        "another task holds the event loop",
        "For 0.1 s or more, a callback that was posted to the loop waited for another task. This request "
        "went on as soon as the loop was free. Where the engine gives timings, its work during the block is "
        "taken off. For a tool or a service, the seconds are an upper bound.",
        "Run that function in a thread, or use an async client in it. One that keeps the GIL needs a "
        "process.",
        "#ae3ec9",
        "real engines",
        Alert("EventLoopBlocked", "The trace names the function that held the loop, with its file and line."),
    )
    phases = PHASES
    order = Order.STALLS - 1

    def claim(self, interval: PhaseInterval) -> float:
        return interval.span.blocked.share if interval.span.blocked else 0

    def subject(self, interval: PhaseInterval) -> object:
        function = interval.span.blocked and interval.span.blocked.function
        return function and (function.name, function.file)

    def names(self, claims: Claims) -> str:
        function = claims.main.span.blocked and claims.main.span.blocked.function
        return function.name if function else ""

    def explain(self, claims: Claims) -> Finding:
        return Finding(
            f"{_holder(claims)} held the event loop for {units.seconds(claims.seconds)} of this time",
            [Evidence("blocked_time", claims.seconds, "s", "measured")],
        )

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        holder = _holder(claims) if self.names(claims) else "the blocking call"
        text = f"Take {holder} off the event loop, with asyncio.to_thread or an async client"
        removal = claims.removal("unblock_loop", text)
        # What a span waited for may have taken much of the block itself, unless the engine timed it.
        savings = {
            interval.index: saving
            if interval.call and interval.call.split == "engine"
            else Estimate(saving.expected, 0, saving.expected)
            for interval, _, _ in claims
            if (saving := removal.savings[interval.index])
        }
        yield Proposal(removal.id, text, savings, "measured")


def _holder(claims: Claims) -> str:
    blocked = claims.main.span.blocked
    return str(blocked.function) if blocked and blocked.function else "another task"


RULES = (AppCode(), EventLoopBlocked())
