"""Under real servers, workers and notebooks: one analyser, exact counts, and nothing left behind."""

import contextlib
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from tests.support.analysers import analysers
from tests.support.real_engines import free_port, http
from tests.support.scrapes import scrape, until
from tests.support.traced import calls, read_journal

REQUESTS = 6
PATIENCE_S = 90
RUN = ("meshtrace", "run", "--")
INIT = "import meshtrace; meshtrace.init()\n"
APP = """
import os
from urllib.request import urlopen

def ask():
    urlopen(os.environ["ENGINE_URL"] + "/api/chat", b'{"model": "smol"}').read()

def wsgi(environ, start_response):
    if environ["PATH_INFO"] == "/ask":
        ask()
    start_response("200 OK", [])
    return [b"%d" % os.getpid()]
"""
PATCH = "from gevent import monkey; monkey.patch_all()\n"
GREENLETS = f"""
import gevent, gevent.select
gevent.joinall([gevent.spawn(ask) for _ in range({REQUESTS})], raise_error=True)
gevent.select.select([0], [], [])
"""
CELERY = """
import celery
app = celery.Celery(broker=f"redis+socket://{os.environ['REDIS']}")
job = app.task(ask, name="job")
"""


@pytest.fixture(autouse=True)
def none_is_left_behind(prepared, engine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ENGINE_URL", engine.url)
    yield
    until(lambda: not analysers(), PATIENCE_S)


@pytest.fixture
def service(tmp_path):
    @contextlib.contextmanager
    def running(source, *command, requests=REQUESTS, may_be_reset_at=0, **env):
        """The count is read from /metrics, where it would start again with each new analyser."""
        (tmp_path / "app.py").write_text(source)
        port = free_port()
        env = os.environ | env | {"MESHTRACE_JOURNAL": "journal", "MESHTRACE_PROMETHEUS_PORT": str(port)}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(command, env=env, text=True, start_new_session=True, **pipes) as process:
            try:
                yield process
                counts = (requests, requests - may_be_reset_at)
                until(lambda: scrape(port).value("meshtrace_requests_total") in counts, PATIENCE_S)
                assert not scrape(port).value("meshtrace_dropped_total")
                (analyser,) = analysers()
                assert analyser not in psutil.Process(process.pid).children(recursive=True)
                if "python" not in command:  # A script ends with its stdin.
                    process.terminate()
                output, _ = process.communicate(timeout=PATIENCE_S)  # It waits for the pipe to close.
            except BaseException:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                print(process.communicate(timeout=PATIENCE_S)[0])
                raise
        assert process.returncode == 0 and "meshtrace:" not in output and "Traceback" not in output, output
        entries = read_journal(tmp_path / "journal")
        assert [(one["outcome"], len(calls(one))) for one in entries] == [("accepted", 1)] * requests

    return running


def started(how):
    """The first line of the app, and what goes before its command."""
    return (INIT, ()) if how == "init" else ("", RUN)


def ask_around_a_reload(master, address):
    """Gives the process ids of the workers that answered."""
    until(lambda: http(f"http://{address}/health"), PATIENCE_S)
    before = {http(f"http://{address}/ask") for _ in range(REQUESTS)}
    old_workers = psutil.Process(master.pid).children()
    master.send_signal(signal.SIGHUP)
    until(lambda: not any(one.is_running() for one in old_workers), PATIENCE_S)
    return before | {http(f"http://{address}/ask") for _ in range(REQUESTS)}


@pytest.mark.parametrize(("how", "options"), [("init", "--preload"), ("run", "--preload"), ("run", "")])
def test_gunicorn_keeps_one_analyser_through_recycled_workers_and_a_reload(service, how, options):
    (first_line, prefix), address = started(how), f"127.0.0.1:{free_port()}"
    command = f"gunicorn --bind {address} --workers 2 --max-requests 2 {options} app:wsgi".split()
    with service(first_line + APP, *prefix, *command, requests=2 * REQUESTS) as master:
        assert len(ask_around_a_reload(master, address)) >= REQUESTS


def test_where_only_gunicorn_s_workers_call_init_a_reload_loses_no_request(service):
    address = f"127.0.0.1:{free_port()}"
    command = f"gunicorn --bind {address} --workers 2 app:wsgi".split()
    with service(INIT + APP, *command, requests=2 * REQUESTS, may_be_reset_at=REQUESTS) as master:
        ask_around_a_reload(master, address)


@pytest.mark.parametrize(
    ("first_lines", "prefix"),
    [(PATCH + INIT, ()), (INIT + PATCH, ()), (PATCH, RUN)],
    ids=["patched before init", "patched after init", "run"],
)
def test_gevent_may_patch_at_any_time(service, engine, first_lines, prefix):
    with service(first_lines + APP + GREENLETS, *prefix, "python", "-W", "ignore", "app.py"):
        until(lambda: len(engine.received) == REQUESTS, PATIENCE_S)


@pytest.mark.parametrize("how", ["init", "run"])
def test_celery_s_recycled_workers_share_one_analyser(service, shell, redis, tmp_path, how):
    first_line, prefix = started(how)
    command = "celery --quiet -A app worker -c 2 --max-tasks-per-child 2 --without-mingle --without-gossip"
    with service(first_line + APP + CELERY, *prefix, *command.split(), REDIS=redis):
        send = f"import app; [app.job.delay() for _ in range({REQUESTS})]"
        shell("python", "-c", send, cwd=tmp_path, REDIS=redis, OTEL_SDK_DISABLED="true")


@pytest.mark.parametrize("how", ["init", "run"])
def test_rq_s_forked_jobs_share_one_analyser(service, redis, how):
    from redis import Redis
    from rq import Queue

    first_line, prefix = started(how)
    for _ in range(REQUESTS):
        Queue(connection=Redis(unix_socket_path=redis)).enqueue("app.ask")
    settings = ["--config", "app"] if how == "init" else []  # Else only a job imports the app.
    with service(first_line + APP, *prefix, "rq", "worker", "--quiet", "--url", f"unix://{redis}", *settings):
        pass


@pytest.mark.skipif(
    subprocess.run(["sh", "-c", "unshare --mount true"], capture_output=True).returncode != 0,
    reason="it needs mounts of its own",
)
def test_the_temporary_and_cache_folders_may_be_read_only(service, tmp_path):
    (folder := tmp_path / "read-only").mkdir()
    mount = 'mount -t tmpfs -o ro none "$TMPDIR" && mount -o bind,ro "$XDG_CACHE_HOME" "$XDG_CACHE_HOME"'
    source = f"{INIT}{APP}\nfor _ in range({REQUESTS}): ask()\nos.read(0, 1)"
    command = ["unshare", "--mount", "sh", "-c", f'{mount} && exec "$@"', "sh", "python", "app.py"]
    with service(source, *command, TMPDIR=str(folder)):
        pass


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    from jupyter_client.manager import KernelManager

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    kernel = KernelManager(transport="ipc", ip=str(tmp_path / "k"), connection_file=str(tmp_path / "k.json"))
    kernel.start_kernel(stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    client = kernel.client()
    client.start_channels()

    def run(code, on_output=lambda: None):
        """Gives the cell's status, and what appeared below it."""
        texts = []

        def show(message):
            if message["msg_type"] == "stream":
                texts.append(message["content"]["text"])
                on_output()

        reply = client.execute_interactive(code, output_hook=show, timeout=PATIENCE_S)["content"]
        return reply.get("ename", reply["status"]), "".join(texts)

    def begin():
        client.wait_for_ready(PATIENCE_S)
        assert run(f"{APP}import meshtrace; meshtrace.init(journal='journal', console=True)") == ("ok", "")

    try:
        begin()
        yield SimpleNamespace(run=run, begin=begin, kernel=kernel)
    finally:
        client.stop_channels()
        pipe = kernel.provisioner.process.stdout
        kernel.shutdown_kernel()
    assert pipe.closed or b"meshtrace:" not in pipe.read()


ASK_IN_A_CELL = "with meshtrace.request('answer'): ask()\nmeshtrace.flush(60)"


def test_a_notebook_shows_the_verdict_and_survives_an_interrupt_and_a_restart(notebook, tmp_path):
    status, output = notebook.run(ASK_IN_A_CELL)
    assert status == "ok" and output.startswith("answer  ")
    (first,) = analysers()

    waits = "import time\nwith meshtrace.request('stuck'): print(flush=True); time.sleep(600)"
    interrupts = [notebook.kernel.interrupt_kernel]
    assert notebook.run(waits, lambda: interrupts and interrupts.pop()())[0] == "KeyboardInterrupt"
    assert "answer  " in notebook.run(ASK_IN_A_CELL)[1] and analysers() == [first]

    notebook.kernel.restart_kernel()
    notebook.begin()
    assert notebook.run(ASK_IN_A_CELL)[1].startswith("answer  ")
    until(lambda: len(analysers()) == 1, PATIENCE_S)
    outcomes = [one["outcome"] for one in read_journal(tmp_path / "journal")]
    assert outcomes == ["accepted", "cancelled", "accepted", "accepted"]


def test_a_cassette_holds_the_app_s_calls_and_none_of_our_lookups(engine, shell, tmp_path):
    (tmp_path / "app.py").write_text(f"""{INIT}{APP}
import vcr
with vcr.use_cassette("cassette.yaml") as cassette:
    with meshtrace.request("answer"):
        ask()
    meshtrace.flush(60)
print([one.path for one in cassette.requests])
""")
    for _ in ("record", "replay"):
        done = shell(sys.executable, "app.py", cwd=tmp_path, MESHTRACE_JOURNAL="journal")
        assert (done.stdout, done.stderr) == ("['/api/chat']\n", "")
    assert len(engine.received) == 1 and engine.looked_up
    assert [one["outcome"] for one in read_journal(tmp_path / "journal")] == ["accepted"] * 2
