"""The far end of the channel. It reads every worker's events as they come, and reduces the bytes to facts."""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import selectors
import socket
import struct
import sys
from time import monotonic, monotonic_ns, sleep
from typing import Any

import psutil

from meshtrace import faults
from meshtrace.analyser.explainer import Explainer, Gone, WholeRequest
from meshtrace.analyser.ledger import LedgerCall, Ledgers
from meshtrace.analyser.worker import Worker
from meshtrace.export import names
from meshtrace.records import events
from meshtrace.records.framing import take_frames
from meshtrace.records.replies import Answer, Instrument, Notice, Progress, Welcome
from meshtrace.version import __version__

_READ_BYTES = 2**18
_MOST_UNSENT_BYTES = 16 * 2**20  # A worker that reads no replies is not listened to.
_FULL_PAUSE_S = 0.01
_LAST_FLUSH_S = 5.0
_RECORDS = {
    (one.__module__, one.__name__): one
    for one in vars(events).values()
    if isinstance(one, type) and one.__module__.startswith("meshtrace.records.")
}


class _EventUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """An event holds only our records, and never makes the analyser import or run anything else."""
        if (found := _RECORDS.get((module, name))) is None:
            raise pickle.UnpicklingError(module)
        return found


class Intake:
    def __init__(self, listener: socket.socket | None) -> None:
        self._listener = listener
        self._selector = selectors.DefaultSelector()
        self._workers: list[Worker] = []
        self._ledgers = Ledgers()
        self._explainer: Explainer | None = None
        self._woken, self._waker = socket.socketpair()
        for one in filter(None, (listener, self._woken)):
            one.setblocking(False)
            self._selector.register(one, selectors.EVENT_READ)
        self._waker.setblocking(False)

    def add(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        worker = Worker(connection, self._wake)
        self._workers.append(worker)
        self._selector.register(connection, selectors.EVENT_READ, worker)

    def warn(self, topic: str, message: str) -> None:
        """It goes to the log of one worker. A master that makes no requests may not be listening."""
        for worker in sorted(self._workers, key=lambda one: (one.is_leaving, not one.received_number))[:1]:
            worker.send(Notice(topic, message))

    def run(self) -> None:
        try:
            self._accept()
            while self._workers:
                self._read_all()
            self._stop_listening()
            if self._explainer:
                self._explainer.finish(_LAST_FLUSH_S)
        finally:
            self._close_descriptors()

    def abandon(self) -> None:
        """In a child that was forked from an app with an analyser inside it."""
        for worker in self._workers:
            worker.connection.close()
        if self._explainer:
            self._explainer.outputs.abandon()

    def _read_all(self) -> None:
        explainer = self._explainer
        if explainer and explainer.is_full:  # The events then wait in the workers.
            sleep(_FULL_PAUSE_S)
            return
        is_drained = True
        for key, mask in self._selector.select():
            if key.fileobj is self._woken:
                self._woken.recv(_READ_BYTES)
                for worker in self._workers:
                    self._watch(worker)
            elif key.data is None:
                self._accept()
            elif mask & selectors.EVENT_WRITE:
                key.data.send()
                self._watch(key.data)
            if key.data and mask & selectors.EVENT_READ:
                is_drained &= self._read(key.data)
        if explainer:
            explainer.intake_busy_since = 0 if is_drained else explainer.intake_busy_since or monotonic()

    def _wake(self) -> None:
        with contextlib.suppress(OSError):
            self._waker.send(b"\0")

    def _watch(self, worker: Worker) -> None:
        reads = selectors.EVENT_READ * (len(worker.unsent) < _MOST_UNSENT_BYTES)
        self._selector.modify(worker.connection, reads | selectors.EVENT_WRITE * bool(worker.unsent), worker)

    def _accept(self) -> None:
        with contextlib.suppress(OSError, psutil.Error):
            while self._listener:
                connection, _ = self._listener.accept()
                pid, uid = _peer_of(connection)
                if uid == os.geteuid():
                    self.add(connection)
                    continue
                connection.close()
                # A master whose workers run as another user. Their analyser needs the port.
                idle_pids = {one.pid for one in self._workers if not one.received_number}
                if self._explainer and psutil.Process(pid).ppid() in idle_pids:
                    self._explainer.outputs.metrics.give_up_the_port()

    def _stop_listening(self) -> None:
        """A worker that was just connecting starts another analyser, and sends its events again."""
        listener, self._listener = self._listener, None
        if listener:
            self._selector.unregister(listener)
            if isinstance(path := listener.getsockname(), str):
                with contextlib.suppress(OSError):
                    os.unlink(path)
            listener.close()
        if self._explainer:
            self._explainer.is_ending = True

    def _close_descriptors(self) -> None:
        self._selector.close()
        for one in (self._woken, self._waker, *(worker.connection for worker in self._workers)):
            one.close()

    def _read(self, worker: Worker) -> bool:
        """Gives whether that was nearly all that waited."""
        try:
            data = worker.connection.recv(_READ_BYTES)
        except BlockingIOError:
            return True
        except OSError:
            data = b""
        worker.received += data
        for frame in take_frames(worker.received):
            for event in _decode(frame) or ():
                self._take(worker, event)
        if not data:
            self._remove(worker)
        return len(data) < _READ_BYTES // 2

    def _remove(self, worker: Worker) -> None:
        worker.has_gone = True
        self._workers.remove(worker)
        self._selector.unregister(worker.connection)
        worker.connection.close()
        if worker.open_requests:
            faults.drop("worker_lost", len(worker.open_requests))
        for call in worker.calls.values():
            if isinstance(call, LedgerCall) and not call.end_ns:
                call.abandon(monotonic_ns())
        if self._explainer:
            self._explainer.add(worker, Gone())
        self._accept()

    def _take(self, worker: Worker, event: events.Event) -> None:
        if isinstance(event, events.Hello):
            self._greet(worker, event)  # Unguarded: the probe goes on without an analyser that cannot start.
        elif self._explainer:
            self._pass_on(worker, event, self._explainer)

    def _greet(self, worker: Worker, hello: events.Hello) -> None:
        worker.pid = hello.pid
        if self._explainer is None:
            self._explainer = Explainer(pickle.loads(hello.settings), hello.service, self._ledgers)
        self._explainer.note_worker(worker)
        instruments = [
            Instrument(one.name, one.kind, one.unit, one.description, one.buckets) for one in names.METRICS
        ]
        worker.send(Welcome(os.getpid(), (names.SCOPE, __version__, names.SCHEMA_URL), instruments))

    @faults.guarded
    def _pass_on(self, worker: Worker, event: events.Event, explainer: Explainer) -> None:
        match event:
            case events.CallUpdate():
                call = worker.calls.get(event.call_id)
                if not isinstance(call, LedgerCall):
                    call = worker.calls[event.call_id] = self._ledgers.open(event)
                    explainer.note_call()
                if event.ending and event.ending[0].is_orphan:
                    del worker.calls[event.call_id]
                elif not event.ending:
                    worker.open_requests.add(event.request_id)
                call.update(event, self._ledgers.digests)
                if event.ending:
                    explainer.add(worker, call)
            case events.LocalCallEnded() if event.call_id not in worker.calls:
                if not event.ending.is_orphan:
                    worker.calls[event.call_id] = event
                explainer.add(worker, event)
            case events.RequestEnded() if event.number > worker.received_number:
                worker.received_number = event.number
                worker.open_requests.discard(event.request_id)
                take = worker.calls.get if event.aside else worker.calls.pop
                calls = {one.call_id: found for one in event.spans if (found := take(one.call_id, None))}
                for named in calls.values() if event.origin != "call" and not event.aside else ():
                    if isinstance(named, LedgerCall):  # A request may have been named after its calls.
                        named.request_name = event.spans[0].name
                explainer.add(worker, WholeRequest(event, calls))
            case events.Status():
                worker.open_requests = {one.request_id for one in event.open}
                worker.send(Progress(worker.counted_number))
                waiting = [
                    one._replace(endpoint=self._ledgers.spelling(one.endpoint)) for one in event.waiting
                ]
                explainer.add(worker, event._replace(waiting=waiting))
            case events.Wants():
                worker.wants = event
                explainer.note_worker(worker)
            case events.Flush():
                worker.is_leaving = event.reach == "exit"
                if worker.is_leaving:
                    self._accept()
                    if all(one.is_leaving for one in self._workers):
                        self._stop_listening()
                explainer.add(worker, event)
            case events.Ask():
                worker.send(Answer(event.ask_id, explainer.outputs.metrics.answer(worker, event)))


@faults.guarded
def _decode(frame: bytearray) -> list[events.Event]:
    found: list[events.Event] = _EventUnpickler(io.BytesIO(frame)).load()
    return found


def _peer_of(connection: socket.socket) -> tuple[int, int]:
    """Its process and its user. Elsewhere than on Linux, only our user can enter the socket's folder."""
    if sys.platform != "linux":
        return 0, os.geteuid()
    pid, uid, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, uid
