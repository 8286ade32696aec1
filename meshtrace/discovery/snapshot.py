"""What a monitor sends to an app, and how the app moves it onto its own clock."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, TypeVar

from meshtrace.hardware import calibration
from meshtrace.records.hardware import Ceilings, EngineLoad, GpuReading, ProcessReading, Sample
from meshtrace.records.model import KvLayers, ModelFacts

SCHEMA = 1
ROUTE = "/v1/readings"
Record = TypeVar(
    "Record", Sample, GpuReading, ProcessReading, EngineLoad, ModelFacts, KvLayers, "MonitoredEngine"
)


@dataclass(frozen=True)
class MonitoredEngine:
    key: str
    engine: str
    port: int
    facts: ModelFacts | None = None  # Where they come from a file that only the monitor can read.


@dataclass(frozen=True)
class MonitorSnapshot:
    received_ns: int  # When the monitor got the question, and when it answered, on its own clock.
    sent_ns: int
    run_id: str  # Changes when the monitor restarts, and its clock may have too.
    samples: Sequence[Sample] = ()
    engines: Sequence[MonitoredEngine] = ()
    ceilings: Ceilings = field(default_factory=Ceilings)

    def clock_offset_ns(self, asked_ns: int, answered_ns: int) -> int:
        """What to add to the monitor's times. As in NTP, it is good to half the network's round trip."""
        return (asked_ns + answered_ns - self.received_ns - self.sent_ns) // 2


def encode(snapshot: MonitorSnapshot) -> bytes:
    """Stamps `sent_ns` last, so that the time spent encoding is not taken for a difference of clocks."""
    fields_json = json.dumps({"schema": SCHEMA, **asdict(snapshot), "sent_ns": None}, separators=(",", ":"))
    return fields_json.replace('"sent_ns":null', f'"sent_ns":{time.monotonic_ns()}', 1).encode()


def decode(data: bytes) -> MonitorSnapshot:
    """Raises ValueError. Fields that a newer monitor has added are ignored."""
    try:
        sent = json.loads(data)
        if sent["schema"] != SCHEMA:
            raise ValueError(f"its schema is {sent['schema']!r}, and this version reads {SCHEMA}")
        return MonitorSnapshot(
            int(sent["received_ns"]),
            int(sent["sent_ns"]),
            str(sent["run_id"]),
            [_sample(sample) for sample in sent["samples"]],
            [_engine(engine) for engine in sent["engines"]],
            calibration.from_json(sent["ceilings"]),
        )
    except (KeyError, TypeError, AttributeError, RecursionError, OverflowError) as error:
        raise ValueError("it is not a meshtrace monitor's reply") from error


def shifted(sample: Sample, offset_ns: int) -> Sample:
    processes = {
        key: replace(process, newest_child_ns=process.newest_child_ns and process.newest_child_ns + offset_ns)
        for key, process in sample.processes.items()
    }
    return replace(sample, at_ns=sample.at_ns + offset_ns, processes=processes)


def _sample(sent: dict[str, Any]) -> Sample:
    return _build(
        Sample,
        sent,
        at_ns=int(sent["at_ns"]),
        gpus=tuple(
            _build(
                GpuReading, gpu, **{key: _by_pid(gpu.get(key)) for key in ("process_bytes", "process_busy")}
            )
            for gpu in sent["gpus"]
        ),
        processes={
            key: _build(ProcessReading, process, pids=tuple(map(int, process["pids"])))
            for key, process in sent["processes"].items()
        },
        loads={key: _build(EngineLoad, load) for key, load in sent["loads"].items()},
    )


def _engine(sent: dict[str, Any]) -> MonitoredEngine:
    facts = sent.get("facts")
    if facts is not None:
        facts = _build(ModelFacts, facts, kv=tuple(_build(KvLayers, group) for group in facts["kv"]))
    return _build(MonitoredEngine, sent, facts=facts)


def _by_pid(sent: Mapping[str, Any] | None) -> dict[int, Any] | None:
    return None if sent is None else {int(pid): None if n is None else float(n) for pid, n in sent.items()}


def _build(kind: type[Record], sent: Mapping[str, Any], **nested: Any) -> Record:
    plain: dict[str, Any] = {}
    for one in fields(kind):
        value = sent.get(one.name)
        if one.name not in nested and value is not None:
            is_text = str(one.type).startswith(("str", "Literal", "KvKind"))
            if not isinstance(value, str if is_text else int | float):
                raise TypeError(one.name)
            plain[one.name] = value
    return kind(**plain, **nested)
