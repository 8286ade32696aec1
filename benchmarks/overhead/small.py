"""The costs that need no peer: a marker, an idle app, the import, and a real engine's speed."""

import functools
import json
import statistics
import time

import meshtrace
from tests.support import clients, real_engines
from tests.support.otlp_sink import OtlpSink
from tests.support.traced import run_python

_CALLS = 2000


def _seconds_each(function, around, between=int):
    rounds = []
    for _ in range(15):
        with around("round"):
            started = time.thread_time()
            for _ in range(_CALLS):
                function()
            rounds.append((time.thread_time() - started) / _CALLS)
        between()
    return statistics.median(rounds)


def markers():
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    def work():
        pass

    @functools.wraps(work)
    def wrapper(*args, **kwargs):
        return work(*args, **kwargs)

    marked = meshtrace.prompt_prep(work)
    plain_s, disabled_s = (_seconds_each(one, meshtrace.request) for one in (wrapper, marked))
    with OtlpSink() as sink:
        provider = TracerProvider()
        provider.add_span_processor(
            BatchSpanProcessor(OTLPSpanExporter(f"http://127.0.0.1:{sink.port}/v1/traces"))
        )
        span = provider.get_tracer("app").start_as_current_span

        def spanned():
            with span("work"):
                work()

        span_s = _seconds_each(spanned, span, provider.force_flush)
        provider.shutdown()
    meshtrace.init(console=False)
    marker_s = _seconds_each(marked, meshtrace.request, meshtrace.flush)
    meshtrace.shutdown()
    print(f"A marker: {marker_s * 1e6:.2f} µs; an SDK span: {span_s * 1e6:.1f} µs.")
    print(f"A disabled marker: {disabled_s * 1e9:.0f} ns; a plain wrapper: {plain_s * 1e9:.0f} ns.")
    yield "A phase marker, over a bare SDK span", marker_s / span_s, 0.25
    yield "A disabled marker, over a plain wrapper", disabled_s / plain_s, 3


def idle():
    source = """
        import time, meshtrace
        meshtrace.init()
        from tests.support.analysers import analyser_cpu_s
        meshtrace.request(lambda: None)()
        time.sleep(3)
        cpu_s = time.process_time() + analyser_cpu_s()
        time.sleep(20)
        print((time.process_time() + analyser_cpu_s() - cpu_s) / 20 * 100)
    """
    with OtlpSink() as sink:
        yield (
            "An idle app and its analyser, in percent of one core",
            float(run_python(source, **sink.env).stdout),
            0.3,
        )


def exiting():
    source = (
        "import time, meshtrace; meshtrace.init(); meshtrace.request(lambda: 0)(); print(time.monotonic())"
    )
    waits_s = []
    for protocol in ("grpc", "http/protobuf"):
        env = {"ENDPOINT": f"http://127.0.0.1:{real_engines.free_port()}", "PROTOCOL": protocol}
        done = run_python(source, **{f"OTEL_EXPORTER_OTLP_{name}": value for name, value in env.items()})
        waits_s.append(time.monotonic() - float(done.stdout))
    yield "The exit with the Collector down, in seconds", max(waits_s), 2


def importing():
    source = "import time; started = time.perf_counter(); import {}; print(time.perf_counter() - started)"
    ours_s, sdk_s = (
        statistics.median(float(run_python(source.format(module)).stdout) for _ in range(9))
        for module in ("meshtrace", "opentelemetry.sdk.trace")
    )
    print(f"Importing meshtrace: {ours_s * 1e3:.1f} ms; the SDK's tracer: {sdk_s * 1e3:.1f} ms.")
    yield "The import, over that of the SDK's tracer", ours_s / sdk_s, 0.5


def real_engine():
    """Met if the median falls by less than the untraced runs differ among themselves."""
    rates = {False: [], True: []}
    with real_engines.llama_server() as server:
        for traced in [False, True, True, False] * 6:
            if traced:
                meshtrace.init(console=False)
                clients.ask("requests", server.url, clients.COMPATIBLE, True, tokens=2)
                meshtrace.flush()
            lines = clients.ask("requests", server.url, clients.COMPATIBLE, True, tokens=80)[-1]
            meshtrace.shutdown()
            last = next(line for line in lines if b"timings" in line)
            rates[traced].append(json.loads(last[6:])["timings"]["predicted_per_second"])
    (low, off, high), on = statistics.quantiles(rates[False], n=4), statistics.median(rates[True])
    print(f"llama-server: {on:.1f} tokens/s traced; {off:.1f} untraced (quartiles {low:.1f} and {high:.1f}).")
    yield "A real engine's tokens/s, untraced over traced", off / on, round(1 + (high - low) / off, 3)
