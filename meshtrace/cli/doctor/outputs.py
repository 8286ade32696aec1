"""Where the verdicts go."""

from __future__ import annotations

import os
from collections.abc import Iterator

from meshtrace import settings
from meshtrace.cli.doctor.check import Check, without_credentials
from meshtrace.export import otlp


def output_checks(configured: settings.Settings) -> Iterator[Check]:
    if settings.is_disabled():
        yield Check("All", "absent", "meshtrace is switched off", "unset MESHTRACE_DISABLED")
    targets: dict[otlp.Signal, settings.OtlpTarget | None] = {
        "traces": configured.traces,
        "metrics": configured.metrics,
    }
    for signal, target in targets.items():
        if target is None:
            yield Check(f"OTLP {signal}", "absent", "not configured", "set OTEL_EXPORTER_OTLP_ENDPOINT")
            continue
        where = f"{without_credentials(target.endpoint)} ({target.protocol})"
        if otlp.answers(signal, target):
            yield Check(f"OTLP {signal}", "ok", f"{where} answers")
        else:
            remedy = "check the Collector, its token, and the port: 4317 is grpc, 4318 is http/protobuf"
            yield Check(f"OTLP {signal}", "broken", f"{where} did not take an empty export", remedy)
    if configured.prometheus_port:
        yield Check("Prometheus", "ok", f"{configured.prometheus_host}:{configured.prometheus_port}")
    if configured.journal:
        yield Check("Journal", "ok", os.fspath(configured.journal))
