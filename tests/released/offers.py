"""What a version of meshtrace offers, as lines of text. A later version must offer every line too.

Verdicts, evidence and wording may be corrected, so no line holds them. Nor does a line hold what differs
between machines.
"""

import contextlib
import csv
import json
import re
import shutil
import sys
import urllib.error

from tests.released.release import TOKEN
from tests.released.removals import is_removed
from tests.support.canned_engine import MESSAGES, Answer, CannedEngine, recorded
from tests.support.journals import request
from tests.support.otlp_sink import OtlpSink, attributes
from tests.support.real_engines import free_port, http
from tests.support.scrapes import Page, until
from tests.support.traced import read_journal

_JSON_TYPES = {bool: "boolean", int: "number", float: "number", str: "text", type(None): "null"}
_KEYS_THAT_ARE_DATA = ("processes", "loads", "process_bytes", "process_busy", "warnings")
_LISTS_THAT_MAY_BE_EMPTY = ("warnings", "levers", "notes", "leaves_out")
_FIXED_VALUES = re.compile(r"outcome|bundle|service.name|gen_ai.(provider|operation|token).*")
_NOT_ON_EVERY_HOST = re.compile(r"readings\..*(pressure_s|run_queue_s|disk_read_bytes): number")
_OF_A_GPU = re.compile(r"hbm|pcie|gpu|bandwidth|sampler", re.IGNORECASE)
_EVIDENCE = re.compile(r"journal\..*\.(conditions|baseline|rhythm|sharing|reuse|profile|blocked)\.")
_POST_AND_EXIT_WITH_7 = """import sys, urllib.request
urllib.request.urlopen(sys.argv[1], sys.argv[2].encode()).read()
sys.exit(7)"""
_TRACE_ID = "ab" * 16
_TRACEPARENT = f"00-{_TRACE_ID}-{'cd' * 8}-01"
_PLAN = ["--context", "8k", "--sequences", 2, "--target-tps", 20, "--device", "L4", "--dram", "80GB/s"]
_SITE = {
    "--grafana-url": "https://grafana.test",
    "--webhook-url": "https://pager.test/hook",
    "--trace-store": "tempo.test:4317",
    "--target": "advisor.test:9464",
}
# What a release said wrongly, and what is said in its place. Any server may speak OpenAI's protocol.
_CORRECTIONS = {
    f"journal's call of {model} has the engine openai": f"journal's call of {model} has the engine unknown"
    for model in ("embedder", "on-any-other")
}


def no_longer_offered(release, area, recording):
    """A figure that is not known is null, which stands for any type."""
    recorded, offered = file_of(area, recording).read_text().splitlines(), area(release, recording)
    missing = {_CORRECTIONS.get(line, line) for line in recorded} - offered
    return sorted(
        line
        for line in missing
        if f"{line.rpartition(': ')[0]}: null" not in offered
        and not (is_removed(line) or _NOT_ON_EVERY_HOST.fullmatch(line))
    )


def file_of(area, recording):
    return recording / "offers" / f"{area.__name__}.txt"


def api(release, _):
    with OtlpSink() as sink:
        return set(release.program("api", sink.env["OTEL_EXPORTER_OTLP_ENDPOINT"]).stdout.splitlines())


def flags(release, _):
    return set(release.program("flags").stdout.splitlines())


def telemetry(release, _):
    """Only an analyser inside the app's process sees the stand-in GPU. All else is with default settings."""
    with_gpu = _telemetry(release, "gpu", MESHTRACE_ANALYSIS="thread")
    lines = _telemetry(release) | set(filter(_OF_A_GPU.search, with_gpu))
    return {line for line in lines if not _EVIDENCE.match(line)}


def _telemetry(release, *arguments, **env):
    with OtlpSink() as sink:
        done = run_app(release, sink, *arguments, **env)
    printed = json.loads(done.stdout)
    lines = {*printed["attributes"], *_series(printed["scrape"]), *_otlp_metrics(sink), *_spans(sink)}
    for entry in read_journal(release.home / "journal.jsonl"):
        lines |= {*shape("journal", entry), *_journal_values(entry)}
    return lines | ({"MESHTRACE_CONSOLE prints each request"} if "on-vllm" in done.stderr else set())


def json_output(release, recording):
    journal, benched = recording / "journal.jsonl", recording / "bench" / "journal.jsonl"
    # The recorded requests are too short to get an action.
    slow = json.dumps(request(("admission", 0, 1), ("tool:a", 1, 19), ("tool:a", 19, 39), ("decode", 39, 40)))
    (release.home / "torn.jsonl").write_text(f"{journal.read_text()}{slow}\n" + '{"schema":1,"na\n')
    what_if = ["--what-if", "prefill 3x faster"]
    lines = {
        *shape("report", release.json("report", "torn.jsonl", *what_if)),
        *shape("compare", release.json("compare", benched, benched, "--max-regression", "10%")),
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


def service(release, _):
    """Conversations, objectives, open requests, the middleware and `top`."""
    with OtlpSink() as sink:
        seen = json.loads(release.program("service", **sink.env, TRACEPARENT=_TRACEPARENT).stdout)
    page, journal = Page(seen.pop("scrape")), release.home / "service.jsonl"
    lines = {
        line for line in _series(page.text) if line.startswith(("meshtrace_objective", "meshtrace_longest"))
    }
    lines |= {line for line in _spans(sink) if "conversation" in line}
    for _, labels, count, *_ in page.matching("meshtrace_objective_requests_total"):
        lines.add(f"{count:g} of {labels['agent']} have met={labels['met']} for {labels['objective']}")
    for source, screen in seen.items():
        lines |= {f"top of {source} shows {name}" for name in ("chat", "PUT", "waiter") if name in screen}
    for entry in read_journal(journal):
        lines.add(
            f"{entry['name']} has the objective {entry['objective']}, in session {entry.get('session')}"
        )
        lines |= (
            {f"{entry['name']} continues its caller's trace"} if entry["trace_id"] == _TRACE_ID else set()
        )

    (chat,) = release.json("report", journal, "--agent", "chat")["agents"]
    lines |= {*shape("report", {key: chat[key] for key in ("objectives", "turns", "tokens")})}
    lines.add(f"report counts {len(chat['turns'])} turns")
    compared = release.json("compare", journal, journal, "--agent", "chat", "--objectives", "*: duration=5m")
    lines |= {*shape("compare.objectives", compared["agents"][0]["objectives"])}
    return lines | {f"--objectives gives {one['limit_s']:g} s" for one in compared["agents"][0]["objectives"]}


def run(release, _):
    """A program that does not import meshtrace."""
    with CannedEngine() as engine:
        asked = json.dumps({"model": "smol", "messages": MESSAGES})
        options = "--journal", "run.jsonl", "--bundle", "v7", "--service-name", "advisor"
        program = sys.executable, "-c", _POST_AND_EXIT_WITH_7, f"{engine.url}/api/chat", asked
        release.command("run", *options, "--", *program, status=7, MESHTRACE_OBJECTIVES="*: duration=5m")
    (entry,) = read_journal(release.home / "run.jsonl")
    return {f"run's {key} is {entry[key]}" for key in ("name", "service", "bundle", "outcome", "objective")}


def proxy(release, _):
    """Each agent's name says how its calls are named, or joined."""
    clients = [
        *({header: f"named by {header}"} for header in ("X-Agent-Name", "X-Title")),
        *2 * [{"X-Agent-Name": "joined by traceparent", "traceparent": _TRACEPARENT}],
        *(
            {"X-Agent-Name": f"joined by {header}", header: f"id of {header}"}
            for header in 2 * ("X-Session-Id", "X-Conversation-Id", "X-OpenWebUI-Chat-Id")
        ),
        {"User-Agent": "curl/8.5.0"},  # Last, so that it is on the screen of `top`.
    ]
    with contextlib.ExitStack() as running:
        options = "--journal", "proxy.jsonl", "--gap", 600, "--service-name", "gateway", "--bundle", "v7"
        with CannedEngine() as engine:
            engine.pages["/metrics"] = b"the engine's own"
            url, process = running.enter_context(release.proxy(engine.url, *options))
            chat, asked = f"{url}/api/chat", {"model": "smol", "messages": MESSAGES}
            replies = {http(chat, asked, {"User-Agent": "curl"} | headers) for headers in clients}
            _call_a_tool(engine, url)
            lines = {f"a reply passes unchanged: {replies == {recorded('ollama-chat.stream')}}"}
            lines.add(f"/metrics is {_get(f'{url}/metrics').decode()}")
        lines.add(f"a dead upstream gives {_status(f'{url}/api/ps', '')}")
        lines |= {
            f"{route} {'with' if token else 'without'} the token gives {_status(url + route, token)}"
            for route in ("/meshtrace/metrics", "/meshtrace/live", "/v1/readings")
            for token in (TOKEN, "")
        }
        until(lambda: b'meshtrace_requests_total{agent="curl"' in _get(f"{url}/meshtrace/metrics"), 30)
        series = _series(_get(f"{url}/meshtrace/metrics").decode())
        lines |= {
            line
            for line in series
            if line.startswith(("meshtrace_requests_total", "gen_ai_client_token_usage "))
        }
        screen = release.command("top", url, "--once", MESHTRACE_MONITOR_TOKEN=TOKEN)
        lines.add(f"top of a proxy shows a request: {'curl' in screen}")
        process.terminate()
        lines.add(f"SIGTERM ends it with {process.wait(60)}")
    for entry in read_journal(release.home / "proxy.jsonl"):
        kinds = [span["kind"] for span in entry["spans"]]
        lines.add(f"{entry['name']} has {kinds.count('model_call')} calls and {kinds.count('tool')} tools")
        lines.add(f"{entry['name']} is in session {entry.get('session')}")
        lines |= {f"journal.{key} is {entry[key]}" for key in ("service", "bundle", "remote", "outcome")}
    return lines


def _call_a_tool(engine, url):
    call = {"id": "call-1", "type": "function", "function": {"name": "rates", "arguments": "{}"}}
    asking, result = {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "call-1"}
    engine.answers = [
        Answer(json.dumps({"choices": [{"message": asking, "finish_reason": "tool_calls"}]}).encode())
    ]
    for messages in (MESSAGES, [*MESSAGES, asking, result | {"content": "6%"}]):
        asked = {
            "model": "smol",
            "messages": messages,
            "tools": [{"type": "function", "function": {"name": "rates"}}],
        }
        http(f"{url}/v1/chat/completions", asked, {"User-Agent": "curl", "X-Agent-Name": "joined by a tool"})


def stack(release, _):
    """What a site's own routes, links and variables refer to."""
    folder = write_stack(release)
    written = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    lines = {f"stack writes {re.sub(r'meshtrace-[0-9].*whl', 'a wheel', name)}" for name in written}
    alerts = re.findall(r"alert: (\w+).*?severity: (\w+)", (folder / "rules.yaml").read_text(), re.DOTALL)
    lines |= {f"the alert {name} is {severity}" for name, severity in alerts}
    for path in folder.glob("dashboards/json/*"):
        board = json.loads(path.read_text())
        lines |= {f"the dashboard {board['uid']} has ${one['name']}" for one in board["templating"]["list"]}
    for name in ("collector.yaml", "secure.yaml"):
        lines |= {
            f"{name} reads {one}" for one in re.findall(r"\${env:(MESHTRACE\w+)", (folder / name).read_text())
        }
    lines |= {
        f"{name} has {value}"
        for name in written
        if name.endswith(".yaml")
        for value in _SITE.values()
        if value in (folder / name).read_text()
    }
    return lines


AREAS = (api, flags, telemetry, json_output, monitor, service, run, proxy, stack)


def write_stack(release, status=0):
    release.command("stack", "monitoring", *(part for pair in _SITE.items() for part in pair), status=status)
    return release.home / "monitoring"


def run_app(release, sink, *arguments, **env):
    (release.home / "journal.jsonl").unlink(missing_ok=True)
    return release.program(
        "app",
        *arguments,
        **sink.env | env,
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
        reply["samples"] = reply.get("samples", [])[-2:]
        full = [one for one in reply["samples"] if all(map(one.get, ("loads", "processes", "gpus")))]
        # A GPU's bandwidth is a mean between two samples, so the first ones lack it.
        return len(full) == 2 and full[0]["gpus"][0].get("hbm_bytes_per_s") and reply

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
        yield f"span {re.sub(r'^[0-9.]+:[0-9]+$', 'HOST:PORT', span.name)}"
        for key, value in attributes(span).items():
            # Which of these there are depends on what else the machine is doing.
            if re.match(r"meshtrace\.(evidence\.|causes_s\.(?!slow_)|readings\.(?!ram_))", key):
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
