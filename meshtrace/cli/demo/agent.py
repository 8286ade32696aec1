"""The demo's agent, four loads that bind it differently, and a fix. No verdict is written here."""

from __future__ import annotations

import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

from meshtrace.cli.demo.models import Generate
from meshtrace.probe.admit import admit
from meshtrace.probe.markers import assembly, prompt_prep, request, tool

_CALLERS = 4
_SHORT_TOKENS = 12
_ROLE = "You advise a bank's customers."
_QUESTION = "Project INR 25 lakh for five years at 6%."
_ESSAY = "Write a long guide to saving for retirement, in ten detailed numbered steps."
_RATES = "".join(
    f"A {n}-year deposit earns {5 + n / 10:.1f}% a year, paid each quarter.\n" for n in range(1, 21)
)


class Advisor:
    def __init__(self, model: Generate) -> None:
        self._model = model
        self._slot = threading.Semaphore(1)
        model(_ROLE, _QUESTION, 2)  # Loads the model.
        started = time.monotonic()
        model(_ROLE, f"{_ESSAY} Be brief.", _SHORT_TOKENS)
        self._short_call_s = time.monotonic() - started

    def loads(self) -> list[tuple[str, Callable[[], object]]]:
        return [
            ("A long prompt", lambda: self.answer("Which month cost most?", 4, statement_lines=25)),
            ("A long answer", lambda: self.answer(_ESSAY, 160)),
            (
                "A slow tool",
                lambda: self.answer(_QUESTION, _SHORT_TOKENS, lookup_s=max(2, 3 * self._short_call_s)),
            ),
            (f"Too many callers: {_CALLERS} at once, for one slot", self._crowd),
            ("A clock at the start of the system prompt", lambda: self._ask_twice(clock_is_first=True)),
            (
                "The fix: the clock moves to the end of the prompt",
                lambda: self._ask_twice(clock_is_first=False),
            ),
        ]

    @request
    def answer(self, question: str, most_tokens: int, statement_lines: int = 0, lookup_s: float = 0) -> str:
        with admit(self._slot):
            rate = look_up_rate(lookup_s)
            with prompt_prep():
                prompt = f"{_statement(statement_lines)}Deposits earn {rate:.1%}. {question}"
            reply = self._model(_ROLE, prompt, most_tokens)
            with assembly():
                return f"{reply.strip()} (INR {project(2_500_000, 5, rate):,.0f})"

    @request
    def quote(self, years: int, *, clock_is_first: bool) -> str:
        clock, question = (
            f"The time is {datetime.now():%H:%M:%S.%f}.",
            f"What does a {years}-year deposit earn?",
        )
        if clock_is_first:
            return self._model(f"{clock}\n{_ROLE}\n{_RATES}", question, 4)
        return self._model(f"{_ROLE}\n{_RATES}", f"{question} {clock}", 4)

    def _ask_twice(self, *, clock_is_first: bool) -> None:
        """Only the second question can find the system prompt in the cache."""
        for years in (3, 5):
            self.quote(years, clock_is_first=clock_is_first)

    def _crowd(self) -> None:
        with ThreadPoolExecutor(_CALLERS) as callers:
            list(callers.map(lambda _: self.answer(_ESSAY, 2 * _SHORT_TOKENS), range(_CALLERS)))


@tool
def look_up_rate(latency_s: float) -> float:
    time.sleep(latency_s)  # Stands for a bank's service.
    return 0.06


@tool
def project(principal: float, years: int, rate: float) -> float:
    return principal * (1 + rate) ** years


def _statement(lines: int) -> str:
    """New each time, so that no prefix cache has it."""
    amounts = random.Random()
    return "".join(
        f"Paid INR {amounts.randrange(99_999)} for rent and food in month {n}.\n" for n in range(lines)
    )
