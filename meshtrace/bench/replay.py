"""Sends a journal's traffic to an engine, with the same tracing and diagnosis as any app."""

from __future__ import annotations

import asyncio
import contextlib
import math
import random
import secrets
import statistics
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from meshtrace.bench.loop import Loop
from meshtrace.bench.prompts import Message, Prompts, TokenCosts
from meshtrace.bench.store import SERVICE
from meshtrace.bench.targets import Completion, EngineError, Server
from meshtrace.bench.tasks import filler
from meshtrace.bench.traffic import Call, Request, Traffic
from meshtrace.errors import InputError
from meshtrace.probe import lifecycle, markers
from meshtrace.records.verdict import FinishedRequest

_PROBE_WORDS = 120
_FAILURES = (EngineError, OSError, asyncio.TimeoutError)


class _Conversation(NamedTuple):
    copy: int  # 0 for the recorded one.
    requests: Sequence[Request]
    start_s: float


@dataclass
class Played:
    load: float
    finished: list[FinishedRequest] = field(default_factory=list)
    conversations: float = 0  # Active at once, on average.
    errors: Counter[str] = field(default_factory=Counter)

    @property
    def mean_s(self) -> float | None:
        """Of the requests that succeeded."""
        roots = [one.timeline.root for one in self.finished if one.timeline.root.outcome == "accepted"]
        return statistics.mean(root.duration_s for root in roots) if roots else None


@dataclass(frozen=True)
class Player:
    traffic: Traffic
    server: Server
    models: Mapping[str, str]  # The engine's name for each recorded one. Other models' calls become waits.
    timeout_s: float
    options: Mapping[str, str] = field(default_factory=dict)  # In place of the recorded requests' own.
    longest_s: float = math.inf  # Of a run. After it, no conversation goes on to a further request.

    def play(self, journal: Path, load: float, seed: int | None, advance: Callable[[], None]) -> Played:
        """Without a seed the text is new, since an engine may still hold the prompts of an earlier run."""
        conversations = self._conversations(load)
        sent = len(conversations) / len(self.traffic.conversations)  # Conversations come whole.
        played = Played(float(f"{sent:.3g}"))
        draw = random.Random(secrets.randbits(64) if seed is None else seed)
        finished: list[FinishedRequest] = []
        lifecycle.init(SERVICE, journal=journal, console=False)
        try:
            lifecycle.subscribe(finished.append)
            with contextlib.closing(Loop()) as loop:
                prompts = loop.run(self._warm_up(conversations, draw))
                loop.run(self._all(played, conversations, prompts, advance))
            lifecycle.flush(120)
        finally:
            lifecycle.shutdown()
        played.finished = [one for one in finished if one.timeline.session]
        return played

    def count(self, load: float) -> int:
        return sum(len(one.requests) for one in self._conversations(load))

    def _conversations(self, load: float) -> list[_Conversation]:
        """The recorded ones and their copies. Every run has the same."""
        draw, recorded = random.Random(1), self.traffic.conversations
        starts_s = [one[0].start_s - self.traffic.start_s for one in recorded]
        # Further users come at other moments: of the same period, or at least of one turn.
        period_s = max(*starts_s, self.traffic.duration_s / max(map(len, recorded)))
        copies = []
        for number in range(math.ceil(load)):
            count = min(round(load * len(recorded)) - number * len(recorded), len(recorded))
            for at in draw.sample(range(len(recorded)), max(count, number == 0)):
                start_s = (starts_s[at] + draw.uniform(0, period_s)) % period_s if number else starts_s[at]
                copies.append(_Conversation(number, recorded[at], start_s))
        return copies

    async def _all(
        self,
        played: Played,
        conversations: Sequence[_Conversation],
        prompts: Sequence[Prompts],
        advance: Callable[[], None],
    ) -> None:
        async def converse(index: int, copy: int, requests: Sequence[Request], start_s: float) -> float:
            await asyncio.sleep(start_s)
            began_s, ended_s = time.monotonic(), requests[0].start_s
            for request in requests:
                await asyncio.sleep(request.start_s - ended_s)
                try:
                    with markers.request(request.agent, session=f"replay-{index}"):
                        await self._request(request, prompts[copy])
                except _FAILURES as error:
                    played.errors[str(error) or "it timed out"] += 1
                ended_s = request.end_s
                advance()
                if time.monotonic() > last_s:
                    break
            return time.monotonic() - began_s

        began_s = time.monotonic()
        last_s = began_s + self.longest_s
        active_s = await asyncio.gather(*(converse(at, *one) for at, one in enumerate(conversations)))
        played.conversations = sum(active_s) / (time.monotonic() - began_s)

    async def _request(self, request: Request, prompts: Prompts) -> None:
        """Each call waits for those that had ended before it began, and then for as long as it did."""
        running: dict[Call, asyncio.Task[None]] = {}

        async def wait(from_s: float, until_s: float) -> None:
            for call in [one for one in running if one.end_s <= until_s]:
                await running.pop(call)
                from_s = max(from_s, call.end_s)
            with markers.tool("recorded wait"):
                await asyncio.sleep(until_s - from_s)

        async def make(call: Call) -> None:
            prompts.answered(call, (await self._chat(call, prompts.of(call), call.output_tokens)).text)

        reached_s = request.start_s
        try:
            for call in (one for one in request.calls if one.model in self.models):
                await wait(reached_s, call.start_s)
                reached_s, running[call] = call.start_s, asyncio.create_task(make(call))
            await wait(reached_s, max([request.end_s, *(call.end_s for call in running)]))
        finally:
            await asyncio.gather(*running.values(), return_exceptions=True)

    async def _chat(self, call: Call, messages: Sequence[Message], tokens: int) -> Completion:
        chat = [{"role": one.role, "content": one.content} for one in messages]
        asked = self.server.chat(self.models[call.model], chat, tokens, {**call.options, **self.options})
        return await asyncio.wait_for(asked, self.timeout_s)

    async def _warm_up(self, conversations: Sequence[_Conversation], draw: random.Random) -> list[Prompts]:
        """Gives the prompts of each copy."""
        with markers.request("warm-up"):
            costs, seed = await self._token_costs(draw), draw.random()
            prompts = [Prompts(costs, seed, copy) for copy in range(conversations[-1].copy + 1)]
            await self._fill_the_cache(conversations, prompts)
        return prompts

    async def _token_costs(self, draw: random.Random) -> TokenCosts:
        """From the engine's own counts. It also loads the model."""
        call = next(one for one in self.traffic.calls if one.model in self.models)
        user, assistant = Message("user", "Go", 0), Message("assistant", "Go", 0)
        probes = [user], [Message("user", filler(_PROBE_WORDS, draw), 0)], [user, assistant, user]
        try:
            bare, padded, three = [(await self._chat(call, one, 1)).input_tokens for one in probes]
        except _FAILURES as error:
            raise InputError(f"the first request failed, so nothing was measured: {error!r}") from error
        if not (bare and padded and three and bare < three < padded):
            return TokenCosts()
        message = (three - bare) / 2 - 1
        return TokenCosts((padded - bare + 1) / _PROBE_WORDS, message, bare - 1 - message)

    async def _fill_the_cache(
        self, conversations: Sequence[_Conversation], prompts: Sequence[Prompts]
    ) -> None:
        """With the prompts that were sent before the period that is replayed, and are repeated in it."""
        replayed = set(self.traffic.calls)
        before = {
            (call.earlier, copy)
            for copy, requests, _ in conversations
            for request in requests
            for call in request.calls
            if call.earlier and call.earlier not in replayed
        }
        for call, copy in sorted(before, key=lambda one: (one[0].end_s, one[1])):
            with contextlib.suppress(*_FAILURES):
                if call.model in self.models:
                    await self._chat(call, prompts[copy].of(call), 1)
