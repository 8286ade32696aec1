"""Tries a change on an agent's requests, with the cost model that gave their verdicts."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from meshtrace.diagnosis.account import Account
from meshtrace.diagnosis.actions import proposals
from meshtrace.diagnosis.what_if import Change, Prediction, predict
from meshtrace.errors import InputError
from meshtrace.json_fields import Json
from meshtrace.performance.estimate import Estimate
from meshtrace.records.codec import DecodeError
from meshtrace.records.journal import Line
from meshtrace.records.timeline import WAITING_PHASES
from meshtrace.report import phrases
from meshtrace.report.percentiles import FIGURES, spread
from meshtrace.report.requests import Agents, Requests

_MOST_LISTED_TOOLS = 100
_UNREADABLE = "Requests whose spans are missing or damaged were left as they were."
_UNEXPLAINED = "Requests with no explanation, and no explained request like them, were left as they were."


class WhatIf:
    def __init__(self, text: str) -> None:
        self._text = text
        self._change, self._action_phrases = phrases.parse(text)
        self._unseen_tools = set(self._change.tools)
        self._tools: set[str] = set()

    def notice(self, line: Line) -> None:
        """Takes every line, because a tool that is seldom called may not be in the sample."""
        if self._unseen_tools:
            names = line.tool_names()
            self._unseen_tools -= names
            if len(self._tools) < _MOST_LISTED_TOOLS:
                self._tools |= names

    def resolve_names(self, agents: Agents) -> None:
        """After the last line. Raises InputError for a tool or an action that no request has."""
        if self._unseen_tools:
            raise InputError(
                f"--what-if: no request has a tool called {min(self._unseen_tools)!r}. "
                f"The tools are: {', '.join(sorted(self._tools)) or 'none'}"
            )
        texts = dict(_actions(agents)) if self._action_phrases else {}
        if pasted := [name for name, text in texts.items() if text.lower() == self._text.lower()]:
            self._change = Change(actions={pasted[0]})  # Its commas do not separate phrases.
        else:
            self._change.actions = {phrases.action_named(one, texts) for one in self._action_phrases}

    def result(self, requests: Requests) -> Json:
        before_s, after_s, left_out = [], [], dict.fromkeys(_left_out(self._change))
        for line in requests.sample():
            prediction = self._predict(line)
            before_s.append(line.header.duration_s)
            after_s.append(prediction.duration_s)
            left_out |= dict.fromkeys(prediction.caveats)
        if len(before_s) < len(requests):
            left_out[f"It was tried on a random {len(before_s):,} of the {len(requests):,} requests."] = None
        changed = sum(abs(new.expected - old) > 1e-5 for old, new in zip(before_s, after_s, strict=True))
        of_sample, of_all = spread(before_s), spread(requests.durations_s)

        def scaled(bound: str) -> Json | None:
            """By the ratio that the sample shows, so that its own chance error is not taken for a gain."""
            found = spread(getattr(one, bound) for one in after_s)
            if found and of_sample and of_all and (len(before_s) < len(requests) or requests.unexplained):
                found |= {key: found[key] * of_all[key] / of_sample[key] for key in FIGURES if of_sample[key]}
            return found

        return {
            "change": self._text,
            "actions": sorted(self._change.actions),
            "latency_s": scaled("expected"),
            "low_latency_s": scaled("low"),
            "high_latency_s": scaled("high"),
            "requests_changed": round(changed * len(requests) / (len(before_s) or 1)),
            "leaves_out": list(left_out),
        }

    def _predict(self, line: Line) -> Prediction:
        try:
            return predict(line.entry().assessment, self._change)
        except (DecodeError, ArithmeticError):  # The second comes of impossible figures.
            caveat = _UNEXPLAINED if line.header.unexplained else _UNREADABLE
            return Prediction(Estimate(*[line.header.duration_s] * 3), (caveat,))


def _actions(agents: Agents) -> Iterator[tuple[str, str]]:
    """Each id with its text, also of those too small for a request to list."""
    for requests in agents.values():
        yield from requests.levers.texts().items()
        for line in requests.sample():
            with contextlib.suppress(DecodeError, ArithmeticError):
                stored = line.entry().assessment
                account = Account(stored.timeline, stored.runs, stored.critical_ns)
                yield from ((name, one.text) for name, one in proposals(account).items())


def _left_out(change: Change) -> Iterator[str]:
    if change.weight_bytes or change.weights != 1 or change.bytes_per_s:
        yield "Other weights or memory were applied to decode only. Prefill and loading would change too."
    if any(change.phases.get(phase) == 0 for phase in WAITING_PHASES):
        yield "Removing the queue with more slots on the same hardware would slow each request's own work."
