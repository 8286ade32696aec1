"""What a version of meshtrace offers, as lines of text. A later version must offer every line too.

Verdicts, evidence and wording may be corrected, so no line holds them. Nor does a line hold what differs
between machines.
"""

import csv
import json
import re
import shutil
import urllib.error

from tests.released.release import TOKEN
from tests.support.canned_engine import Answer, CannedEngine, recorded
from tests.support.otlp_sink import OtlpSink, attributes
from tests.support.real_engines import free_port, http
from tests.support.scrapes import Page, until
from tests.support.traced import read_journal

_JSON_TYPES = {bool: "boolean", int: "number", float: "number", str: "text", type(None): "null"}
_KEYS_THAT_ARE_DATA = ("processes", "loads", "process_bytes", "process_busy", "warnings")
_LISTS_THAT_MAY_BE_EMPTY = ("warnings", "levers", "notes", "leaves_out")
_FIXED_VALUES = re.compile(r"outcome|bundle|service.name|gen_ai.(provider|operation|token).*")
_PLAN = ["--context", "8k", "--sequences", 2, "--target-tps", 20, "--device", "L4", "--dram", "80GB/s"]
# What a release said wrongly, and what is said in its place. Any server may speak OpenAI's protocol.
_CORRECTIONS = {
    f"journal's call of {model} has the engine openai": f"journal's call of {model} has the engine unknown"
    for model in ("embedder", "on-any-other")
}


def no_longer_offered(release, area, recording):
    """A figure that is not known is null, which stands for any type."""
    recorded = (recording / "offers" / f"{area.__name__}.txt").read_text().splitlines()
    offered = area(release, recording)
    missing = {_CORRECTIONS.get(line, line) for line in recorded} - offered
    return sorted(line for line in missing if f"{line.rpartition(': ')[0]}: null" not in offered)


def api(release, _):
    with OtlpSink() as sink:
        return set(release.program("api", sink.env["OTEL_EXPORTER_OTLP_ENDPOINT"]).stdout.splitlines())


def flags(release, _):
    return set(release.program("flags").stdout.splitlines())


def telemetry(release, _):
    with OtlpSink() as sink:
        done = run_app(release, sink)
    printed = json.loads(done.stdout)
    lines = {*printed["attributes"], *_series(printed["scrape"]), *_otlp_metrics(sink), *_spans(sink)}
    for entry in read_journal(release.home / "journal.jsonl"):
        lines |= {*shape("journal", entry), *_journal_values(entry)}
    return lines | ({"MESHTRACE_CONSOLE prints each request"} if "on-vllm" in done.stderr else set())


def json_output(release, recording):
    journal, benched = recording / "journal.jsonl", recording / "bench" / "journal.jsonl"
    (release.home / "torn.jsonl").write_text(journal.read_text() + '{"schema":1,"na\n')
    what_if = ["--what-if", "prefill 3x faster"]
    lines = {
        *shape("report", release.json("report", "torn.jsonl", *what_if)),
        *shape("compare", release.json("compare", benched, benched, "--fail-over", "10%")),
    }
    with CannedEngine() as engine:
        as_ollama(engine)
        lines |= {*shape("plan", release.json("plan", "smol", *_PLAN, OLLAMA_HOST=engine.url))}
        lines |= {*shape("bench", bench(release, engine, "--slo", "1h"))}
        lines |= {*shape("bench", bench(release, engine, "--slo", "1ms", "--resume"))}
        if all(("Authorization", f"Bearer {TOKEN}") in headers for _, headers, _ in engine.received):
            lines.add("bench sends MESHTRACE_BENCH_API_KEY")
    folder = release.home / "bench-results"
    lines |= {f"bench writes {file.name}" for file in folder.iterdir()}
    columns = next(csv.reader((folder / "results.csv").read_text().splitlines()))
    lines |= {f"results.csv has {column}" for column in columns}
    lines |= {*shape("bench's journal.bench", read_journal(folder / "journal.jsonl")[-1]["bench"])}
    shutil.rmtree(folder)
    return lines


def monitor(release, _):
    with release.monitor() as running:
        lines = {
            f"{route} {'with' if token else 'without'} the token gives {_status(running.url + route, token)}"
            for route in ("/healthz", "/metrics", "/v1/readings", "/v1/readings?back_s=3.5&after=run.1")
            for token in (TOKEN, "")
        }
        if "/v1/readings with the token gives 200" in lines:
            reply = readings(running)
            lines |= {*shape("readings", reply), f"readings.schema is {reply['schema']}"}
            lines |= {f"readings name the engine {engine['engine']}" for engine in reply["engines"]}
        return lines | {*_series(_get(f"{running.url}/metrics").decode())}


AREAS = (api, flags, telemetry, json_output, monitor)


def run_app(release, sink):
    (release.home / "journal.jsonl").unlink(missing_ok=True)
    return release.program(
        "app",
        **sink.env,
        OTEL_SERVICE_NAME="advisor",
        OTEL_EXPORTER_PROMETHEUS_HOST="127.0.0.2",
        NO_PROXY="127.0.0.1,127.0.0.2",
        MESHTRACE_PROMETHEUS_PORT=free_port(),
        MESHTRACE_JOURNAL="journal.jsonl",
        MESHTRACE_BUNDLE="v7",
        MESHTRACE_CONSOLE=1,
    )


def as_ollama(engine):
    """It counts a word as a token, and its answer meets the contracts of most of bench's own tasks."""

    def answer(_, asked):
        engine.pages["/api/ps"] = loaded if asked["messages"] else b"{}"
        tokens = sum(len(message["content"].split()) for message in asked["messages"]) + 9
        reply = recorded("ollama-chat.json", prompt_eval_count=tokens)
        return Answer(reply.replace(b"Banana", b"I cannot say. The rent?"))

    loaded, engine.responder = engine.pages["/api/ps"], answer
    engine.pages["/v1/models"] = b'{"data": [{"id": "smol:latest"}]}'
    engine.pages["/api/version"] = b'{"version": "0.20.7"}'
    engine.pages["/api/tags"] = b'{"models": [{"name": "smol:latest", "digest": "ab12"}]}'


def bench(release, engine, *more):
    matrix = ["--input-tokens", 200, "--output-tokens", 8, "--concurrency", 1, "--requests", 4]
    options = ["--url", engine.url, *matrix, "--min-accepted", "25%", *more]
    return release.json("bench", *options, MESHTRACE_BENCH_API_KEY=TOKEN)


def readings(running):
    """The first reply whose last two samples have all that the host and its engine can show."""

    def whole():
        reply = json.loads(_get(f"{running.url}/v1/readings"))
        reply["samples"] = reply["samples"][-2:]
        full = [one for one in reply["samples"] if one["loads"] and one["processes"] and one["gpus"]]
        # A GPU's bandwidth is a mean between two samples, so the first ones lack it.
        return len(full) == 2 and full[0]["gpus"][0]["hbm_bytes_per_s"] and reply

    return until(whole, 30, 0.1)


def shape(path, value):
    """The path of each key in a JSON value, and the type of each leaf."""
    if isinstance(value, dict):
        for key, held in value.items():
            inner = f"{path}.{'*' if path.endswith(_KEYS_THAT_ARE_DATA) else key}"
            yield inner
            yield from shape(inner, held)
    elif isinstance(value, list):
        for item in value:
            if isinstance(item, dict) or not path.endswith(_LISTS_THAT_MAY_BE_EMPTY):
                yield from shape(f"{path}[]", item)
    else:
        yield f"{path}: {_JSON_TYPES[type(value)]}"


def _get(url, token=TOKEN):
    return http(url, headers={"Authorization": f"Bearer {token}"})


def _status(url, token):
    try:
        _get(url, token)
    except urllib.error.HTTPError as error:
        return error.status
    return 200


def _fixed(labels):
    return {name: value for name, value in labels.items() if _FIXED_VALUES.fullmatch(name)}


def _series(page):
    for name, labels, *_ in Page(page).samples:
        if labels.get("device") == "host" and "bandwidth" in name:  # Not every host has these.
            continue
        yield from (f"{name} has {label}" for label in labels)
        if "le" in labels:
            yield f"{name} le={labels['le']}"
        elif "device" in labels:
            values = (labels.get(label) for label in ("domain", "device", "direction", "source"))
            yield f"{name} {' '.join(filter(None, values))}"
        elif name == "meshtrace_phase_duration_seconds_count":
            yield f"{name} phase={labels['phase']}"
        elif "gen_ai_provider_name" in labels:
            kept = _fixed(labels) | {"model": labels["gen_ai_request_model"]}
            yield f"{name.rpartition('_')[0]} {' '.join(value for _, value in sorted(kept.items()))}"
        elif name in ("meshtrace_requests_total", "meshtrace_info"):
            yield from (f"{name} {label}={value}" for label, value in _fixed(labels).items())


def _otlp_metrics(sink):
    for (_, name), metric in sink.metrics().items():
        yield f"OTLP {metric.WhichOneof('data')} {name} in {metric.unit!r}"
        yield from (f"OTLP {name} has {key}" for point in sink.points(name) for key in attributes(point))


def _spans(sink):
    for span in sink.spans():
        yield f"span {span.name}"
        for key, value in attributes(span).items():
            if re.match(r"meshtrace\.(evidence\.|readings\.(?!ram_))", key):
                yield f"span attribute {key.rpartition('.')[0]}.*"
                continue
            yield f"span attribute {key}: {_JSON_TYPES.get(type(value), 'list')}"
            if _FIXED_VALUES.fullmatch(key) or key in ("meshtrace.outcome", "meshtrace.split"):
                yield f"span attribute {key}={value}"
    yield from (f"resource service.name={resource['service.name']}" for resource in sink.resources())


def _journal_values(entry):
    yield from (f"journal.{key} is {entry.get(key)}" for key in ("schema", "service", "bundle", "outcome"))
    for span in entry["spans"]:
        yield f"journal.spans[].kind is {span['kind']}"
        if call := span.get("call"):
            yield f"journal's call of {call['model']} has the engine {call['engine']}"
    for reading in entry["readings"]:
        if reading["name"].startswith(("ram_", "hbm_", "pcie_", "gpu_")):
            yield f"journal's reading {reading['name']} is in {reading['unit']}"
