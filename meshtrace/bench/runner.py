"""Makes the requests of a matrix, with the same tracing and diagnosis as any app."""

from __future__ import annotations

import asyncio
import random
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from meshtrace import probe
from meshtrace.bench.load import Drive, Load
from meshtrace.bench.loop import Loop
from meshtrace.bench.targets import EngineError, Target
from meshtrace.bench.tasks import Task, filler
from meshtrace.errors import InputError
from meshtrace.probe import lifecycle
from meshtrace.probe.outcomes import outcome_of
from meshtrace.records.timeline import FAILED_OUTCOMES
from meshtrace.records.verdict import Assessment, FinishedRequest
from meshtrace.units import CHARS_PER_TOKEN, NS_PER_S

_PROBE_WORDS = 120
_MOST_PROBED_TASKS = 8


@dataclass(frozen=True)
class Cell:
    input_tokens: int
    output_tokens: int | None
    load: Load

    @property
    def label(self) -> str:
        cap = f", {self.output_tokens} out" if self.output_tokens else ""
        return f"{self.input_tokens} in{cap}, {self.load.label}"


@dataclass
class Timing:
    task: str
    measured: bool
    due_ns: int
    lag_s: float  # How late the driver itself began it.
    latency_s: float = 0
    outcome: str = "accepted"
    error: str | None = None
    status: int | None = None
    input_tokens: int | None = None
    reject_reason: str | None = None
    trace_id: int = 0
    assessment: Assessment | None = None


class Runner:
    def __init__(
        self, target: Target, tasks: Sequence[Task], seed: int, timeout_s: float, *, prefix_cache: bool
    ) -> None:
        self._target, self._tasks = target, tasks
        self._finished: list[FinishedRequest] = []
        lifecycle.subscribe(self._finished.append)
        self._seed, self._timeout_s, self._prefix_cache = seed, timeout_s, prefix_cache
        self._loop = Loop()
        self._tokens_per_word = 1.1
        self._bare_tokens = {task: len(task.prompt) / CHARS_PER_TOKEN for task in tasks}

    def close(self) -> None:
        self._loop.close()

    def first_request(self) -> tuple[Timing, bool]:
        """Its timing, and whether the model had really been unloaded."""
        unloaded = self._target.unload()
        name, task = "cold load" if unloaded else "first request", Task("first", "Say hello.")
        timing = self._loop.run(self._attempt(name, task, task.prompt, 4))
        self._collect([timing])
        if timing.outcome in FAILED_OUTCOMES:
            raise InputError(f"the first request failed, so nothing was measured: {timing.error}")
        return timing, unloaded

    def learn_token_counts(self) -> None:
        """From the engine's own counts: of each task alone, and of the words that pad it."""
        if not self._target.counts_tokens:
            return

        def counted(task: Task, words: int) -> int | None:
            probe = self._attempt("probe", task, self._prompt(task, words, 0, unique=True), 1)
            return self._loop.run(probe).input_tokens

        probed = self._tasks[:_MOST_PROBED_TASKS]
        bare = [counted(task, 0) for task in probed]
        padded = counted(probed[0], _PROBE_WORDS)
        if bare[0] and padded and padded > bare[0]:
            self._tokens_per_word = (padded - bare[0]) / _PROBE_WORDS
            template = bare[0] - self._bare_tokens[probed[0]]
            self._bare_tokens = {task: guess + template for task, guess in self._bare_tokens.items()}
            self._bare_tokens |= {task: tokens for task, tokens in zip(probed, bare, strict=True) if tokens}
        self._collect([])

    def run(self, cell: Cell, requests: int, advance: Callable[[], None]) -> list[Timing]:
        timings: list[Timing] = []

        async def attempt(number: int, due_ns: int, measured: bool) -> None:
            task = self._tasks[number % len(self._tasks)]
            words = round((cell.input_tokens - self._bare_tokens[task]) / self._tokens_per_word)
            prompt = self._prompt(task, words, number, unique=not self._prefix_cache)
            name = cell.label if measured else "ramp"
            paced_ns = due_ns if cell.load.per_s else 0
            timings.append(await self._attempt(name, task, prompt, cell.output_tokens, paced_ns, measured))
            if measured:
                advance()

        self._loop.run(Drive(cell.load, requests, attempt).run())
        self._collect(timings)
        return sorted(timings, key=lambda timing: timing.due_ns)

    def _prompt(self, task: Task, words: int, number: int, *, unique: bool) -> str:
        # New even with the same seed: an engine may still hold the prompts of an earlier run.
        nonce = f"{secrets.randbelow(10**8):08}" if unique else "0" * 8
        notes = filler(words, random.Random(f"{self._seed} {number if unique else 0}"))
        return f"{nonce} Old notes, to be ignored: {notes}\n\n{task.prompt}"

    async def _attempt(
        self,
        name: str,
        task: Task,
        prompt: str,
        max_tokens: int | None,
        due_ns: int = 0,
        measured: bool = True,
    ) -> Timing:
        recorder = probe.active
        span = recorder and recorder.enter("request", "other", name)
        assert recorder and span
        request, lag_s = span.request, (span.start_ns - (due_ns or span.start_ns)) / NS_PER_S
        request.backdate(due_ns or span.start_ns)  # A paced request's latency counts from when it was due.
        timing, failure = Timing(task.name, measured, request.start_ns, lag_s), None
        try:
            answer = await asyncio.wait_for(self._target.ask(prompt, max_tokens), self._timeout_s)
            end_ns, timing.input_tokens = answer.received_ns or time.monotonic_ns(), answer.input_tokens
            if request.reject_reason is None:  # The user's agent may have rejected its own answer.
                request.reject_reason = task.rejection(answer.text)
            timing.reject_reason = request.reject_reason
            timing.outcome = "accepted" if request.reject_reason is None else "rejected"
        except Exception as error:
            failure, end_ns = error, time.monotonic_ns()
            timing.outcome = "timeout" if outcome_of(error) == "timeout" else "error"
            timing.error = f"{type(error).__name__}: {error}".removesuffix(": ")
            timing.status = error.status if isinstance(error, EngineError) else None
        timing.latency_s = (end_ns - request.start_ns) / NS_PER_S
        timing.trace_id = recorder.identifiers.trace_context(request).trace_id
        recorder.exit(span, failure, end_ns)
        return timing

    def _collect(self, timings: list[Timing]) -> None:
        lifecycle.flush(120)
        assessments = {one.trace.trace_id: one.assessment for one in self._finished}
        self._finished.clear()
        for timing in timings:
            timing.assessment = assessments.get(timing.trace_id)
