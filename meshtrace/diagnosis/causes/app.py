"""The app's own work, and other tasks' work that held its event loop."""

from __future__ import annotations

from collections.abc import Iterator

from meshtrace import units
from meshtrace.diagnosis.rule import Alert, Cause, Claims, Finding, Proposal, Rule, Turn
from meshtrace.diagnosis.stretch import Stretch
from meshtrace.performance.estimate import Estimate
from meshtrace.performance.shares import clamp
from meshtrace.records.timeline import APP_PHASES, PHASES, FunctionTime, GilKeeper, Profile
from meshtrace.records.verdict import Evidence
from meshtrace.units import NS_PER_S

_NOTHING_SEEN = Profile()
_WORTH_NAMING = 0.2  # A few samples cannot show a smaller share.


class AppCode(Rule):
    cause = Cause(
        "app_code",
        "the app's own code is running",
        "The CPU time of the app's process inside that marker, less the time in which the request's own "
        "thread was seen to sleep, which is `unknown`. Stack samples name the function. The detail says how "
        "much was a wait for the GIL, or garbage collection.",
        "Speed up that function. For the GIL, use more processes and fewer threads.",
        "#15aabf",
        "real engines",
    )
    phases = APP_PHASES

    def claim(self, stretch: Stretch) -> float:
        span = stretch.span
        if span.cpu_ns is None or not stretch.critical_s or span.call or stretch.timeline.dropped_spans:
            return 0
        awake_s = stretch.critical_s * stretch.left - (span.profile or _NOTHING_SEEN).waiting_s
        return clamp(min(span.cpu_ns / NS_PER_S, awake_s) / stretch.critical_s)

    def subject(self, stretch: Stretch) -> str:
        return stretch.span.name

    def explain(self, claims: Claims) -> Finding:
        name, running = claims.main.span.name, _running(claims)
        where = f"code in {name} that no marker covers" if claims.main.phase == "other" else name
        where = " and ".join(str(one.function) for one in running) or where
        detail = f"{where} ran for {units.seconds(claims.seconds)}"
        evidence = [Evidence("span_time", claims.seconds, "s", "measured")]
        for figure, spent_s, what in _held_up(claims):
            detail += f"; about {units.seconds(spent_s)} of that went to {what}"
            evidence.append(Evidence(figure, spent_s, "s", "derived"))
        return Finding(detail, evidence)

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        for figure, spent_s, _ in _held_up(claims):
            if figure == "gil_wait":
                text = "Use more worker processes and fewer threads, so that requests do not share a GIL"
                yield claims.removal("more_processes", text, "modelled", spent_s / claims.seconds)
            else:
                text = "Call gc.freeze() after start-up, or raise gc.set_threshold()"
                yield Proposal("less_garbage_collection", text)
        name = claims.main.span.name
        if running := _running(claims):
            yield Proposal(f"profile:{name}", f"Speed up {running[0].function}, or cache its result")
        elif claims.main.phase == "other":
            yield Proposal(
                f"profile:{name}", f"Profile {name}, or mark its parts with tool, prompt_prep or assembly"
            )
        else:
            yield Proposal(f"profile:{name}", f"Profile {name}")


def _running(claims: Claims) -> list[FunctionTime]:
    functions = sorted((claims.main.span.profile or _NOTHING_SEEN).functions, key=lambda one: -one.running_s)
    least_s = _WORTH_NAMING * claims.largest.seconds
    return [one for one in functions[:2] if one.running_s > least_s]


def _held_up(claims: Claims) -> Iterator[tuple[str, float, str]]:
    profiles = [claim.stretch.span.profile or _NOTHING_SEEN for claim in claims]
    for figure, spent_s, what in (
        ("gil_wait", sum(one.gil_s for one in profiles), "waiting for the GIL"),
        ("gc_time", sum(one.gc_s for one in profiles), "garbage collection"),
    ):
        if spent_s > _WORTH_NAMING * claims.seconds > 0:
            yield figure, min(spent_s, claims.seconds), what


class EventLoopBlocked(Rule):
    cause = Cause(
        "event_loop_blocked",
        "another task holds the event loop",
        "For 0.1 s or more, a callback that was posted to the loop waited for another task, or one call kept "
        "the GIL. This request went on as soon as the loop was free. Where the engine gives timings, its "
        "work during the block is taken off. For a tool or a service, the seconds are an upper bound.",
        "Run that function in a thread, or use an async client in it. One that keeps the GIL needs a "
        "process.",
        "#ae3ec9",
        "real engines",
        Alert("EventLoopBlocked", "The trace names the function that held the loop, with its file and line."),
    )
    phases = PHASES
    turn = Turn.STALLS - 1

    def claim(self, stretch: Stretch) -> float:
        return stretch.span.blocked.share if stretch.span.blocked else 0

    def subject(self, stretch: Stretch) -> object:
        function = stretch.span.blocked and stretch.span.blocked.function
        return function and (function.name, function.file)

    def names(self, claims: Claims) -> str:
        function = claims.main.span.blocked and claims.main.span.blocked.function
        return function.name if function else ""

    def explain(self, claims: Claims) -> Finding:
        holder = _holder(claims)
        if _gil_keeper(claims) == "call_or_collection":
            holder += ", or a garbage collection inside it,"
        return Finding(
            f"{holder} held the event loop for {units.seconds(claims.seconds)} of this time",
            [Evidence("blocked_time", claims.seconds, "s", "measured")],
        )

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        keeper = _gil_keeper(claims)
        if keeper == "call_or_collection":
            text = (
                "Call gc.freeze() after start-up. If the blocks remain, "
                f"run {_holder(claims)} in another process"
            )
        elif keeper:
            text = f"Run {_holder(claims)} in another process, since a thread would keep the GIL too"
        else:
            text = f"Take {_holder(claims)} off the event loop, with asyncio.to_thread or an async client"
        removal = claims.removal("unblock_loop", text)
        # What a span waited for may have taken much of the block itself, unless the engine timed it.
        savings = {
            stretch.index: saving
            if stretch.call and stretch.call.split == "engine"
            else Estimate(saving.expected, 0, saving.expected)
            for stretch, _, _ in claims
            if (saving := removal.savings[stretch.index])
        }
        yield Proposal(removal.id, text, savings, "measured")


def _holder(claims: Claims) -> str:
    blocked = claims.main.span.blocked
    if blocked and blocked.function:
        return str(blocked.function)
    return "code that kept the GIL" if _gil_keeper(claims) else "another task"


def _gil_keeper(claims: Claims) -> GilKeeper | None:
    return blocked.gil_kept_by if (blocked := claims.main.span.blocked) else None


RULES = (AppCode(), EventLoopBlocked())
