"""Changes as a person says them, and what each does to a span's time."""

from __future__ import annotations

import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from meshtrace import units
from meshtrace.errors import InputError
from meshtrace.records.timeline import PHASES, WAITING_PHASES
from meshtrace.report import SHAPE_ERRORS, Entry
from meshtrace.report.context_cost import ContextCost
from meshtrace.report.percentiles import spread
from meshtrace.report.replay import Span, replay, spans_of

EXAMPLES = (
    '"tool search twice as fast", "prefill 3x faster", "half the output tokens", "30% fewer prompt tokens", '
    '"weights of 4 GB", "300 GB/s", "no queue", "no model load"'
)
_WORDS = {"half": 0.5, "a third": 1 / 3, "a quarter": 0.25, "twice": 2, "double": 2, "triple": 3}
_WORDS |= {word: value for value, word in enumerate(("two", "three", "four", "five"), 2)} | {"ten": 10}
_AMOUNT = rf"(?P<amount>{'|'.join(_WORDS)}|\d*\.?\d+ ?%?)(?: ?(?:x|×|times))?"  # noqa: RUF001
_PROBE_S = 1e-7
_QUEUES = "Waits stay as they were, though faster work would also shorten the queue."
_ASSUMED = "Where no ceiling was known, memory was assumed to bind decode. That is the best case."
_NOT_MEMORY = "Where memory did not bind decode, it gained nothing."
_ARITHMETIC = (
    "With fewer bytes or more bandwidth, arithmetic may bind instead: on a CPU, fewer bits can be slower."
)


@dataclass
class Change:
    """Several phrases add up to one change."""

    tools: dict[str, float] = field(default_factory=dict)  # What each one's time is multiplied by.
    phases: dict[str, float] = field(default_factory=dict)
    output_tokens: float = 1
    prompt_tokens: float = 1
    weight_bytes: float | None = None
    bytes_per_s: float | None = None
    caveats: dict[str, None] = field(default_factory=dict)

    def duration_s(self, entry: Entry, context_s: float = 0) -> float:
        """`context_s` is what each token of context adds to a decode step."""

        def factor(span: Span, parent: Span | None, tool: str | None) -> float:
            phase = span["phase"]
            scale = self.phases.get(phase, 1)
            if phase == "tool":
                return scale * self.tools.get(tool or "", 1)
            if phase == "decode":
                call = (parent or {}).get("call") or {}
                return (
                    scale
                    * self._fewer_steps(call)
                    * (self._step_time(call, entry) + self._context(call, context_s))
                )
            return scale

        return replay(entry, factor)

    def _fewer_steps(self, call: dict[str, Any]) -> float:
        tokens = call.get("output_tokens") or 0  # The first comes out of prefill.
        return max(tokens * self.output_tokens - 1, 0) / (tokens - 1) if tokens > 1 else self.output_tokens

    def _context(self, call: dict[str, Any], context_s: float) -> float:
        if not (context_s and call.get("decode_s") and call.get("decode_steps")):
            return 0
        more_tokens = call.get("input_tokens", 0) * (self.prompt_tokens - 1)
        more_tokens += call.get("output_tokens", 0) * (self.output_tokens - 1) / 2
        return float(more_tokens * context_s * call["decode_steps"] / call["decode_s"])

    def _step_time(self, call: dict[str, Any], entry: Entry) -> float:
        if not (self.weight_bytes or self.bytes_per_s):
            return 1
        if not (call.get("weight_bytes") and call.get("decode_steps") and call.get("decode_s")):
            self.caveats["Calls whose bytes per step are not in the journal were left as they were."] = None
            return 1
        if (entry.get("diagnosis") or {}).get("cause") in ("weights_not_resident", "partial_offload"):
            self.caveats[
                "Requests whose weights did not fit were left as they were: see `meshtrace plan`."
            ] = None
            return 1
        old_bytes: float = call["weight_bytes"] + call.get("kv_bytes", 0)
        new_bytes: float = (self.weight_bytes or call["weight_bytes"]) + call.get("kv_bytes", 0)
        step_s: float = call["decode_s"] / call["decode_steps"]
        ceilings = {one["name"]: one["value"] for one in entry.get("readings") or ()}
        ceiling: float | None = ceilings.get("hbm_ceiling") or ceilings.get("dram_ceiling")
        if not ceiling:
            self.caveats[_ASSUMED] = None
            return new_bytes / (self.bytes_per_s or old_bytes / step_s) / step_s
        share = old_bytes / step_s / ceiling
        at_ceiling = new_bytes / (self.bytes_per_s or ceiling) / step_s
        unsaturated = 0.45 if "hbm_ceiling" in ceilings else 0.65
        if share > unsaturated:
            return at_ceiling / share  # The kernels are taken to be as efficient as before.
        self.caveats[_NOT_MEMORY] = None
        return max(at_ceiling, 1)


def parse(text: str) -> Change:
    change = Change(caveats={_QUEUES: None})
    for phrase in re.split(r"\s*(?:,\s+(?:and\s+)?|\s+and\s+|;)\s*", " ".join(text.split())):
        for pattern, apply in _FORMS:
            if found := re.fullmatch(pattern, phrase, re.IGNORECASE):
                try:
                    apply(change, found)
                except units.QuantityError as error:
                    raise InputError(f"--what-if: {error}") from None
                break
        else:
            raise InputError(f"--what-if does not understand {phrase!r}. It takes: {EXAMPLES}")
    return change


class WhatIf:
    """One change, tried on every request as it is read."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._change = parse(text)
        self._durations_s: dict[str, array[float]] = {}
        # The cost of context is known only after the last request, so each keeps how much it depends on that.
        self._sensitivities: dict[str, array[float]] = defaultdict(lambda: array("d"))
        self._costs: dict[str, ContextCost] = defaultdict(ContextCost)
        self._changes_context = (self._change.prompt_tokens, self._change.output_tokens) != (1, 1)
        self._changed: Counter[str] = Counter()
        self._tools: set[str] = set()

    def add(self, agent: str, entry: Entry) -> None:
        sensitivity = 0.0
        try:
            duration_s = self._change.duration_s(entry)
            if self._changes_context:
                sensitivity = (self._change.duration_s(entry, _PROBE_S) - duration_s) / _PROBE_S
                for span in spans_of(entry):
                    self._costs[agent].add(span.get("call") or {})
            if self._change.tools and len(self._tools) < 100:
                self._tools.update(str(span["name"]) for span in spans_of(entry) if span["kind"] == "tool")
        except (*SHAPE_ERRORS, ZeroDivisionError):
            self._change.caveats["Requests whose spans are damaged were left as they were."] = None
            duration_s = entry["duration_s"]
        self._durations_s.setdefault(agent, array("d")).append(duration_s)
        self._sensitivities[agent].append(sensitivity)
        self._changed[agent] += abs(duration_s - entry["duration_s"]) > 1e-5

    def check(self) -> None:
        if not self._changed.total() and (missing := self._change.tools.keys() - self._tools):
            known = ", ".join(sorted(self._tools)) or "none"
            raise InputError(
                f"--what-if: no request has a tool called {missing.pop()!r}. The tools are: {known}"
            )

    def result(self, agent: str) -> dict[str, Any]:
        context_s, left_out = self._costs[agent].seconds_per_token, list(self._change.caveats)
        if self._changes_context and context_s is None:
            left_out.append(
                "A shorter context also makes each step faster, but these calls do not show by how much."
            )
        pairs = zip(self._durations_s.get(agent, ()), self._sensitivities[agent], strict=True)
        return {
            "change": self.text,
            "latency_s": spread(max(one_s + slope * (context_s or 0), 0) for one_s, slope in pairs),
            "requests_changed": self._changed[agent],
            "leaves_out": left_out,
        }


def _amount(found: re.Match[str]) -> float:
    text = found["amount"].lower()
    if text in _WORDS:
        return _WORDS[text]
    return units.parse_share(text) if text.endswith("%") else units.parse_number(text)


def _speed(change: Change, found: re.Match[str]) -> None:
    amount, how = _amount(found), found["how"].lower()
    if "%" in found["amount"] and not how.startswith("as"):
        amount += 1
    if not amount:
        raise units.QuantityError("a speed must be above zero")
    scale = amount if "slow" in how else 1 / amount
    subject = found["subject"].strip("\"'")
    phase = subject.lower().replace(" ", "_").removeprefix("all_").replace("tools", "tool")
    if phase in PHASES and not found["tool"]:
        change.phases[phase] = change.phases.get(phase, 1) * scale
    else:
        change.tools[subject] = scale


def _tokens(change: Change, found: re.Match[str]) -> None:
    amount, direction = _amount(found), (found["direction"] or "").lower()
    if direction and "%" in found["amount"]:
        amount = 1 + amount if direction == "more" else 1 - amount
    elif direction in ("fewer", "less") and amount > 1:
        amount = 1 / amount
    if not 0 < amount <= 20:
        raise units.QuantityError("give the tokens as a share of today's, such as half or 30% fewer")
    if found["side"].lower() in ("output", "answer"):
        change.output_tokens *= amount
    else:
        change.phases["prefill"] = change.phases.get("prefill", 1) * amount
        change.prompt_tokens *= amount
        change.caveats["Prefill is taken to be proportional to the prompt."] = None


def _weights(change: Change, found: re.Match[str]) -> None:
    change.weight_bytes = units.parse_size(found[1])
    change.caveats |= dict.fromkeys((_ARITHMETIC, "Prefill and loading stay as they were."))


def _bandwidth(change: Change, found: re.Match[str]) -> None:
    change.bytes_per_s = units.parse_rate(found[1])
    change.caveats |= dict.fromkeys(
        (_ARITHMETIC, "Prefill stays as it was, though other hardware would change it.")
    )


def _without(phases: Sequence[str]) -> Callable[[Change, re.Match[str]], None]:
    def apply(change: Change, _: re.Match[str]) -> None:
        change.phases |= dict.fromkeys(phases, 0)
        if phases == WAITING_PHASES:
            change.caveats.pop(_QUEUES, None)
            change.caveats["More slots on the same hardware would make each request's own work slower."] = (
                None
            )

    return apply


_FORMS: tuple[tuple[str, Callable[[Change, re.Match[str]], None]], ...] = (
    (
        rf"(?P<tool>(?:the )?tool )?(?P<subject>.+?)(?: is| were)? {_AMOUNT} "
        r"(?P<how>as fast|faster|as slow|slower)",
        _speed,
    ),
    (
        rf"{_AMOUNT}(?: (?P<direction>fewer|less|more))?(?: of)?(?: the| as many)? "
        r"(?P<side>output|answer|prompt|input)(?: tokens| length)?",
        _tokens,
    ),
    (r"(?:weights|model)(?: of| at)? (\d.*)", _weights),
    (r"(?:bandwidth (?:of )?)?(\d.*(?:/s|ps))(?: of bandwidth)?", _bandwidth),
    (r"no (?:queue|queueing|wait|waiting)", _without(WAITING_PHASES)),
    (r"no (?:model[ _]load|cold start)s?", _without(("model_load",))),
)
