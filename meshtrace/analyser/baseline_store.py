"""The baselines of each engine, model and device. They are cached, where the cache folder is writable."""

from __future__ import annotations

import contextlib
import json
import math
import os
import time
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from statistics import median
from urllib.parse import urlsplit

from meshtrace import json_fields, limits
from meshtrace.diagnosis import gpu_step
from meshtrace.diagnosis.account import Account
from meshtrace.diagnosis.phase_interval import PhaseInterval
from meshtrace.performance.baselines import Observations
from meshtrace.records import codec
from meshtrace.records.conditions import Baseline, ModelKey, ModelRun, ModelRuns, OtherFormat
from meshtrace.records.model import ModelFacts
from meshtrace.records.timeline import IN_PROCESS, Timeline

SCHEMA = 1
_SAVE_EVERY_S = 30
_LARGEST_FILE_BYTES = 2**23
_MOST_DISTURBED_SHARE = 0.15
_KEPT_SHARES = 9
_LOOPBACK = ("localhost", "127.0.0.1", "::1", "0.0.0.0")


@dataclass(frozen=True)
class Subject:
    engine: str
    model: str
    host: str
    device: str
    step_bytes: int | None = None  # Tells two formats apart that are served under one name.


@dataclass
class Learnt:
    subject: Subject
    architecture: str | None = None  # These two are the same for every format of one model.
    weights: float | None = None
    bits_per_weight: float | None = None
    steps: Observations = field(default_factory=Observations)
    prefills: Observations = field(default_factory=Observations)
    attained_shares: list[float] = field(default_factory=list)  # Of its GPU's bandwidth, oldest first.


@dataclass
class _Stored:
    schema: int
    models: list[Learnt]


class BaselineStore:
    def __init__(self, path: Path, service: str) -> None:
        self._path = path
        self._service = service
        self._fitted: dict[Subject, Baseline] = {}
        self._unsaved: set[Subject] = set()
        self._saved_at = time.monotonic()

    def added_to(self, runs: ModelRuns, timeline: Timeline) -> dict[ModelKey, ModelRun]:
        subjects = self._subjects(runs, timeline)
        return {
            key: replace(run, baseline=self._baseline(subjects[key], run)) if key in subjects else run
            for key, run in runs.items()
        }

    def latest(self, endpoint: str, model: str) -> Baseline:
        """For a call whose device is not known yet: that of the model's last use on the host."""
        host = self._host(endpoint)
        alike = (one for one in reversed(self._learnt) if (one.model, one.host) == (model, host))
        return self._fit(subject) if (subject := next(alike, None)) else Baseline()

    def learn(self, account: Account) -> None:
        subjects = self._subjects(account.runs, account.timeline)
        for interval in filter(_ran_alone, account.intervals):
            if (subject := subjects.get(interval.model)) is None or not interval.comparable_work:
                continue
            known = self._learnt.pop(subject, None) or Learnt(subject)  # Put back last, as the newest.
            known.architecture, known.weights = interval.facts.architecture, _weights(interval.facts)
            known.bits_per_weight = interval.facts.bits_per_weight
            observations = known.steps if interval.phase == "decode" else known.prefills
            observations.add(
                interval.context_tokens, interval.duration_s / interval.comparable_work, interval.usual
            )
            if share := gpu_step.learnt_share(interval):
                known.attained_shares = [*known.attained_shares, share][-_KEPT_SHARES:]
            self._learnt[subject] = known
            self._fitted.pop(subject, None)
            self._unsaved.add(subject)
            if len(self._learnt) > limits.MODELS:
                oldest = next(iter(self._learnt))
                del self._learnt[oldest]
                self._fitted.pop(oldest, None)
                self._unsaved.discard(oldest)

    def tick(self) -> None:
        if time.monotonic() - self._saved_at >= _SAVE_EVERY_S:
            self.save()

    def save(self) -> None:
        """Keeps what other processes have learnt of other models meanwhile."""
        self._saved_at = time.monotonic()
        unsaved, self._unsaved = self._unsaved, set()
        if not unsaved or (stored := self._read()) is None:
            return
        models = [one for one in stored if one.subject not in unsaved]
        models += [one for one in self._learnt.copy().values() if one.subject in unsaved]
        draft = self._path.with_suffix(f".{os.getpid()}.tmp")
        with contextlib.suppress(OSError):  # A cache that cannot be written costs only the head start.
            self._path.parent.mkdir(parents=True, exist_ok=True)
            try:
                draft.write_text(json.dumps(codec.encode(_Stored(SCHEMA, models[-limits.MODELS :]))), "utf-8")
                draft.replace(self._path)
            finally:
                draft.unlink(missing_ok=True)

    @cached_property
    def _learnt(self) -> dict[Subject, Learnt]:
        return {one.subject: one for one in (self._read() or [])[-limits.MODELS :]}

    def _read(self) -> list[Learnt] | None:
        """None for a later release's file, which is left alone. A damaged one is begun again."""
        try:
            with self._path.open("rb") as file:
                stored = json_fields.parse(file.read(_LARGEST_FILE_BYTES)) or {}
            return (
                None
                if (json_fields.count(stored, "schema") or 0) > SCHEMA
                else codec.decode(_Stored, stored).models
            )
        except (OSError, codec.DecodeError):
            return []

    def _baseline(self, subject: Subject, run: ModelRun) -> Baseline:
        weights, place = _weights(run.facts), (subject.engine, subject.host, subject.device)
        others = [
            OtherFormat(one.bits_per_weight, other.step_bytes, fit.step, fit.prefill)
            for other, one in (self._learnt.items() if weights else ())
            if one.architecture == run.facts.architecture
            and math.isclose(one.weights or 0, weights, rel_tol=0.02)
            if (other.engine, other.host, other.device) == place
            if one.bits_per_weight and other.step_bytes and other.step_bytes != subject.step_bytes
            if (fit := self._fit(other)).step
        ]
        own = self._fit(subject) if subject in self._learnt else Baseline()
        shares = [
            share
            for other, one in self._learnt.items()
            if (other.engine, other.host, other.device) == place
            for share in one.attained_shares
            if 0 < share <= 1
        ]
        return replace(
            own, other_formats=tuple(others[-4:]), attained_share=median(shares) if shares else None
        )

    def _fit(self, subject: Subject) -> Baseline:
        if subject not in self._fitted:
            known = self._learnt[subject]
            self._fitted[subject] = Baseline(known.steps.usual(), known.prefills.usual())
        return self._fitted[subject]

    def _subjects(self, runs: ModelRuns, timeline: Timeline) -> dict[ModelKey, Subject]:
        calls = {span.call.key: span.call for span in timeline.spans if span.call and span.call.key in runs}
        return {
            key: Subject(
                call.engine,
                call.model,
                self._host(key[0]),
                _device(runs[key], key[0]),
                runs[key].facts.step_bytes,
            )
            for key, call in calls.items()
        }

    def _host(self, endpoint: str) -> str:
        """A model in the process is the app's own, and another app may give another one the same name."""
        if endpoint == IN_PROCESS:
            return f"process of {self._service}"
        host = urlsplit(endpoint).hostname or ""
        return "" if host in _LOOPBACK else host


def _ran_alone(interval: PhaseInterval) -> bool:
    call = interval.call
    if call is None or call.sharing:
        return False
    return interval.was_alone and interval.disturbed <= _MOST_DISTURBED_SHARE


def _device(run: ModelRun, endpoint: str) -> str:
    seen = run.conditions.get("decode") or run.conditions.get("prefill")
    if seen is None or seen.processor == "unknown":  # Then the port is all that tells two servers apart.
        return "" if endpoint == IN_PROCESS else f"port {urlsplit(endpoint).port}"
    return f"{len(seen.gpu.uuids)} x {seen.gpu.name}" if seen.gpu else seen.processor


def _weights(facts: ModelFacts) -> float:
    return (
        8 * facts.stored_bytes / facts.bits_per_weight if facts.stored_bytes and facts.bits_per_weight else 0
    )
