"""What a monitor sends to an app, and how the app moves it onto its own clock."""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from meshtrace.hardware import calibration
from meshtrace.json_fields import parse
from meshtrace.records import codec
from meshtrace.records.hardware import Ceilings, Sample
from meshtrace.records.model import ModelFacts

SCHEMA = 1
ROUTE = "/v1/readings"


@dataclass(frozen=True)
class SeenEngine:
    """An engine on some host."""

    key: str  # Its URL on that host, which also names it in each sample.
    engine: str
    port: int
    facts: ModelFacts | None = None  # Where they come from a file that only the monitor can read.
    relay_ports: tuple[int, ...] = ()  # Other ports of its host that have been seen to lead to it.
    started_ns: int | None = None
    ended: bool = False


@dataclass(frozen=True)
class MonitorSnapshot:
    received_ns: int  # When the monitor got the question, and when it answered, on its own clock.
    sent_ns: int
    run_id: str  # Changes when the monitor restarts, and its clock may have too.
    samples: Sequence[Sample] = ()
    engines: Sequence[SeenEngine] = ()
    ceilings: Ceilings = field(default_factory=Ceilings)

    def clock_offset_ns(self, asked_ns: int, answered_ns: int) -> int:
        """What to add to the monitor's times. As in NTP, it is good to half the network's round trip."""
        return (asked_ns + answered_ns - self.received_ns - self.sent_ns) // 2


def encode(snapshot: MonitorSnapshot) -> bytes:
    """Stamps `sent_ns` last, so that the time spent encoding is not taken for a difference of clocks."""
    fields_json = json.dumps(
        {"schema": SCHEMA, **codec.encode(snapshot), "sent_ns": None}, separators=(",", ":")
    )
    return fields_json.replace('"sent_ns":null', f'"sent_ns":{time.monotonic_ns()}', 1).encode()


def decode(data: bytes) -> MonitorSnapshot:
    """Raises ValueError. Fields that a newer monitor has added are ignored."""
    sent = parse(data) or {}
    if "schema" not in sent:
        raise ValueError("it is not a meshtrace monitor's reply")
    if sent["schema"] != SCHEMA:
        raise ValueError(f"its schema is {sent['schema']!r:.20}, and this version reads {SCHEMA}")
    try:
        snapshot = codec.decode(MonitorSnapshot, sent)
        calibration.check(snapshot.ceilings)
    except ValueError as error:
        raise ValueError(f"its reply is damaged: {error}") from error
    return snapshot


def shifted(sample: Sample, offset_ns: int) -> Sample:
    processes = {
        key: replace(process, newest_child_ns=process.newest_child_ns and process.newest_child_ns + offset_ns)
        for key, process in sample.processes.items()
    }
    return replace(sample, at_ns=sample.at_ns + offset_ns, processes=processes)
