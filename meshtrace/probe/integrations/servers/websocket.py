"""A WebSocket: each turn is a request, from a message that comes in until the work for it has ended."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from time import monotonic_ns
from typing import Any

from meshtrace import faults
from meshtrace.probe import context, loops
from meshtrace.probe.integrations.servers import served as serving
from meshtrace.probe.integrations.servers.served import ServedRequest
from meshtrace.units import NS_PER_S

_CHECK_S = 0.1
_LONGEST_SILENCE_NS = 5 * NS_PER_S  # A task that serves every turn never ends, so only its silence tells.

_open: ContextVar[_Conversation | None] = ContextVar("meshtrace-websocket", default=None)


async def serve(app: Callable[[Any, Any, Any], Awaitable[None]], scope: Any, receive: Any, send: Any) -> None:
    around = _open.get()
    if around is not None and around.identity and around.identity.matches(scope):
        around.scope = scope  # The one that the router fills in may be a copy.
        return await app(scope, receive, send)
    before = context.get_current()
    conversation = _Conversation(scope, receive, send)
    _open.set(conversation)
    context.attach(context.Context({**serving.without_ours(before), context.TURNS_KEY: conversation}))
    try:
        await app(scope, conversation.receive, conversation.send)
    except BaseException as error:
        conversation.end(error)
        raise
    else:
        conversation.end(None)
    finally:
        conversation.identity = None
        _open.set(around)
        context.attach(before)


class _Conversation:
    def __init__(self, scope: Any, receive: Any, send: Any) -> None:
        self.scope = scope
        self.identity: serving.ScopeIdentity | None = serving.ScopeIdentity(scope)  # While it is open.
        self._receive = receive
        self._send = send
        self._id = os.urandom(8).hex()
        self._turns: list[_Turn] = []

    @property
    def current(self) -> Any:
        """For a task that was started before the turn, such as one that takes messages from a queue."""
        turns = (turn.served.request for turn in reversed(self._turns))
        return next((request for request in turns if not request.end_ns), None)

    async def receive(self) -> Any:
        self._reader_is_back()
        message = await self._receive()
        if message.get("type") == "websocket.receive":
            self._begin_turn()
        return message

    async def send(self, message: Any) -> None:
        if message.get("type") == "websocket.send":
            self._note_reply()
        await self._send(message)

    @faults.guarded
    def end(self, error: BaseException | None) -> None:
        left = error is not None and type(error).__name__ == "WebSocketDisconnect"
        for turn in self._turns:
            if not turn.is_read and not turn.served.request.end_ns:
                turn.served.request.outcome = "cancelled" if left else "accepted"
                turn.served.finish(None if left else error)
            elif turn.is_read:
                turn.check(patient=False)

    @faults.guarded
    def _begin_turn(self) -> None:
        around = context.locate()[1]
        if around is not None and around.request.connection != self._id:
            return  # The app has made one request of the whole connection.
        for turn in self._turns:
            if turn.is_read and not turn.served.request.spans:  # A ping, or one frame of audio.
                turn.served.finish()
        self._turns = [turn for turn in self._turns if not turn.served.request.end_ns]
        if served := serving.begin("WEBSOCKET", {}):
            served.route(serving.asgi_route(self.scope))
            # On an HTTP route that has called a model, every request counts. Here most messages are no turn.
            served.request.routed, served.request.connection = False, self._id
            served.join()
            self._turns.append(_Turn(served))

    @faults.guarded
    def _reader_is_back(self) -> None:
        if self._turns and not self._turns[-1].is_read:
            self._turns[-1].let_go()

    @faults.guarded
    def _note_reply(self) -> None:
        span = context.locate()[1]
        for turn in self._turns:
            if span is not None and span.request is turn.served.request:
                turn.active_ns = monotonic_ns()
                if any(one.kind == "model_call" for one in span.request.spans):
                    span.request.saw_text(turn.active_ns)


class _Turn:
    def __init__(self, served: ServedRequest) -> None:
        self.served = served
        self.is_read = False  # Its reader has gone on to wait for the next message.
        self.active_ns = 0
        self._reader: Any = None

    def let_go(self) -> None:
        self.is_read, self.active_ns, self._reader = True, monotonic_ns(), loops.running_task()
        self.served.leave()
        if self._reader is None:  # Not asyncio.
            self.served.finish()
        else:
            self.check()

    @faults.guarded
    def check(self, patient: bool = True) -> None:
        request = self.served.request
        if request.end_ns:
            return
        spans = tuple(request.spans)
        if all(span.end_ns for span in spans):
            last_ns = max((self.active_ns, *(span.end_ns for span in spans)))
            tasks = {span.task() for span in spans if span.task} - {None, self._reader}
            is_done = spans and all(task and task.done() for task in tasks)
            if is_done or not patient or monotonic_ns() - last_ns > _LONGEST_SILENCE_NS:
                request.finish(None, last_ns)
                return
        self._reader.get_loop().call_later(_CHECK_S, self.check)
