"""Where the verdicts go."""

from __future__ import annotations

import os
from collections.abc import Iterator

from meshtrace import settings
from meshtrace.cli.doctor.check import Check, without_credentials


def output_checks(configured: settings.Settings) -> Iterator[Check]:
    if settings.is_disabled():
        yield Check("All", "absent", "meshtrace is switched off", "unset MESHTRACE_DISABLED")
    for signal, target in (("traces", configured.traces), ("metrics", configured.metrics)):
        if target is None:
            yield Check(f"OTLP {signal}", "absent", "not configured", "set OTEL_EXPORTER_OTLP_ENDPOINT")
        else:
            yield _otlp_check(target)
    if configured.prometheus_port:
        yield Check("Prometheus", "ok", f"{configured.prometheus_host}:{configured.prometheus_port}")
    if configured.journal:
        yield Check("Journal", "ok", os.fspath(configured.journal))


def _otlp_check(target: settings.OtlpTarget) -> Check:
    from meshtrace.export.otlp import sender

    name, where = f"OTLP {target.signal}", f"{without_credentials(target.endpoint)} ({target.protocol})"
    if problem := sender.problem_with(target):
        remedy = "check the Collector, its token, and the port: 4317 is grpc, 4318 is http/protobuf"
        return Check(name, "broken", f"{where} did not take an empty export ({problem})", remedy)
    return Check(name, "ok", f"{where} answers")
