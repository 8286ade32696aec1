"""Ordinary programs, with and without `meshtrace run`: the same output, exit status and own spans."""

import os
import shutil
import ssl
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.canned_engine import CannedEngine
from tests.support.otlp_sink import OtlpSink
from tests.support.real_engines import CACHE, free_port, http, serving, uv
from tests.support.scrapes import until
from tests.support.traced import calls, read_journal

REQUESTS = 6
GUNICORN = "gunicorn --bind 127.0.0.1:PORT --workers 2 ordinary:wsgi --worker-class"
SERVERS = {
    "gunicorn, sync": f"{GUNICORN} sync --max-requests 2",
    "gunicorn, threads": f"{GUNICORN} gthread --preload",
    "gunicorn, gevent": f"{GUNICORN} gevent",
    "waitress": "waitress-serve --listen 127.0.0.1:PORT ordinary:wsgi",
    "uvicorn": "uvicorn --port PORT --lifespan off ordinary:asgi",
}
GREEN = f"""import ordinary
for one in [spawn(ordinary.job) for _ in range({REQUESTS})]:
    one.%s()
raise SystemExit(3)
"""
SCRIPTS = {
    "gevent": "from gevent import monkey, spawn\nmonkey.patch_all()\n" + GREEN % "get",
    "eventlet": "from eventlet import monkey_patch, spawn\nmonkey_patch()\n" + GREEN % "wait",
    "RQ": f"""
import sys, redis, rq
jobs = rq.Queue(connection=redis.Redis(unix_socket_path=sys.argv[1]))
[jobs.enqueue("ordinary.job") for _ in range({REQUESTS})]
rq.Worker([jobs]).work(burst=True, logging_level="ERROR")
""",
}
CELERY = """
import os, celery, ordinary
app = celery.Celery(broker=f"redis+socket://{os.environ['REDIS']}")
job = app.task(ordinary.job, name="job")
"""
THREADING_INSTRUMENTATION = "opentelemetry-instrumentation-threading==0.66b2"
DATADOG = {
    f"DD_{part}_ENABLED": "false"
    for part in (
        "INSTRUMENTATION_TELEMETRY",
        "REMOTE_CONFIGURATION",
        "CRASHTRACKING",
        "TRACE_STATS_COMPUTATION",
    )
}


@pytest.fixture(scope="module")
def engine_env(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    key, certificate = folder / "key", folder / "certificate"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    engine = CannedEngine()
    engine.socket = tls.wrap_socket(engine.socket, server_side=True)
    with engine:
        yield {"ENGINE_URL": engine.url.replace("http", "https"), "ENGINE_CA": str(certificate)}


@pytest.fixture
def compare(tmp_path, engine_env):
    def both(run):
        outcomes = []
        with OtlpSink() as sink:
            for prefix in ([], ["meshtrace", "run", "--journal", "journal", "--"]):
                (folder := tmp_path / f"with {len(prefix)}").mkdir()
                shutil.copy(Path(__file__).with_name("apps") / "ordinary.py", folder)
                result = run(prefix, folder, engine_env | sink.env)
                outcomes.append((result, sorted((folder / "spans").read_text().splitlines())))
        assert outcomes[0] == outcomes[1] and len(outcomes[0][1]) == 3 * REQUESTS
        assert [entry["outcome"] for entry in read_journal(folder / "journal")] == ["accepted"] * REQUESTS
        assert sum(point.as_int for point in sink.points("meshtrace.requests")) == REQUESTS

    return both


@pytest.mark.parametrize("server", SERVERS)
def test_a_server(compare, server):
    def run(prefix, folder, env):
        port = free_port()
        command = [*prefix, *SERVERS[server].replace("PORT", str(port)).split()]
        with serving(command, f"http://127.0.0.1:{port}/health", env, cwd=folder) as process:
            replies = [http(f"http://127.0.0.1:{port}/ask") for _ in range(REQUESTS)]
            process.send_signal(2 if server == "waitress" else 15)  # waitress has no handler for SIGTERM.
            return replies, process.wait()

    compare(run)


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script(compare, redis, script):
    def run(prefix, folder, env):
        (folder / "app.py").write_text(SCRIPTS[script])
        command = [*prefix, "python", "-W", "ignore", "app.py", redis]
        done = subprocess.run(command, cwd=folder, env=os.environ | env, capture_output=True, timeout=120)
        return done.returncode, done.stdout, done.stderr, (folder / "results").read_text()

    compare(run)


def test_celery_with_recycled_workers(compare, redis, shell):
    def run(prefix, folder, env):
        (folder / "tasks.py").write_text(CELERY)
        shell(
            "python",
            "-c",
            f"import tasks; [tasks.job.delay() for _ in range({REQUESTS})]",
            cwd=folder,
            REDIS=redis,
        )
        options = "--concurrency 2 --max-tasks-per-child 2 --without-mingle --without-gossip"
        command, results = (
            [*prefix, "celery", "--quiet", "-A", "tasks", "worker", *options.split()],
            folder / "results",
        )
        with subprocess.Popen(command, cwd=folder, env=os.environ | env | {"REDIS": redis}) as worker:
            try:
                until(lambda: results.exists() and results.read_text().count("\n") == REQUESTS, 120)
            finally:
                worker.terminate()
        return worker.returncode, results.read_text()

    compare(run)


@pytest.fixture(scope="module")
def threading_instrumentation():
    """Apart from the rest: it pins an older `opentelemetry-instrumentation` than they do."""
    folder = CACHE / THREADING_INSTRUMENTATION
    if not folder.exists():
        uv("pip", "install", "--python", sys.executable, "--no-deps", "--target", folder, folder.name)
    return str(folder)


@pytest.mark.parametrize("order", ["meshtrace first", "meshtrace second", "meshtrace run"])
@pytest.mark.parametrize("other", ["sentry", "ddtrace", "ddtrace, reloading", "opentelemetry"])
def test_beside_another_tracer(shell, engine, tmp_path, threading_instrumentation, other, order):
    other, _, reloading = other.partition(", ")
    program = ["python", Path(__file__).with_name("apps") / "instrumented.py"]
    commands = {
        "meshtrace first": [*program, "meshtrace", other],
        "meshtrace second": [*program, other, "meshtrace"],
        "meshtrace run": ["meshtrace", "run", "--journal", "journal", "--", *program, other],
    }
    with CannedEngine() as datadog_agent:
        env = DATADOG | {
            "DD_TRACE_AGENT_URL": datadog_agent.url,
            "DD_DOGSTATSD_URL": f"unix://{tmp_path}/statsd",
            "DD_UNLOAD_MODULES_FROM_SITECUSTOMIZE": bool(reloading),  # Its default where gevent is installed.
            "ENGINE_URL": engine.url,
            "PYTHONPATH": os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), threading_instrumentation])),
        }
        alone, beside = (shell(*one, cwd=tmp_path, **env) for one in ([*program, other], commands[order]))
    assert (beside.stdout, beside.stderr) == (alone.stdout, alone.stderr)
    assert alone.stdout.partition("\n")[0].count("in ") == 6 and "in a pool < answer" in alone.stdout
    entries = read_journal(tmp_path / "journal")
    assert sum(len(calls(one)) for one in entries) == 6
    if not (
        reloading and order == "meshtrace first"
    ):  # Then `threading` is a new module, and is not patched.
        assert [(one["name"], one["outcome"]) for one in entries] == [("/ask", "accepted")]
