"""The analyser's own process: it starts unasked, is shared, is replaced, and ends with the last worker."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import textwrap

import httpx
import pytest

import meshtrace
from meshtrace import faults, limits
from meshtrace.probe import channel, installation, launch
from meshtrace.settings import Settings
from tests.support.analysers import analysers, own_analyser
from tests.support.canned_engine import Answer, recorded
from tests.support.otlp_sink import OtlpSink
from tests.support.real_engines import free_port
from tests.support.scrapes import scrape, until
from tests.support.traced import ROOT, Traced, calls, read_journal, run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="they look at processes through /proc")

ONE_REQUEST = "import meshtrace; meshtrace.init(); meshtrace.request('answer')(lambda: 0)()"
# It runs each line that it is sent, and answers with an empty one.
WORKER = """
import sys, time, meshtrace
from urllib.request import urlopen
meshtrace.init()
answer = meshtrace.request("answer")(lambda: None)
for line in sys.stdin:
    exec(line)
    print(flush=True)
"""


@pytest.fixture(autouse=True)
def none_is_left_behind(isolated, monkeypatch):
    monkeypatch.setenv("MESHTRACE_ANALYSIS", "process")
    yield
    meshtrace.shutdown()
    until(lambda: not analysers())


@contextlib.contextmanager
def worker(stderr=subprocess.DEVNULL, cwd=ROOT, **env):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stderr}
    env = os.environ | {"OTEL_SERVICE_NAME": "chat"} | {name: str(value) for name, value in env.items()}
    command = [sys.executable, "-c", WORKER]
    with subprocess.Popen(command, cwd=cwd, env=env, text=True, start_new_session=True, **pipes) as one:
        one.tell = lambda line: print(line, file=one.stdin, flush=True)
        one.do = lambda line: (one.tell(line), one.stdout.readline())
        one.do("pass")
        yield one


def answer():
    meshtrace.request("answer")(lambda: None)()


@pytest.mark.parametrize("analysis", ["process", "thread"])
def test_a_short_script_gets_its_verdict_before_it_exits(analysis):
    assert run_python(ONE_REQUEST, MESHTRACE_ANALYSIS=analysis).stderr.startswith("answer  ")


def test_the_app_s_wait_never_meets_it_and_it_holds_none_of_the_app_s_descriptors(tmp_path):
    run_python("""
        import os, socket, meshtrace
        ours, theirs = socket.socketpair()
        theirs.set_inheritable(True)
        meshtrace.init()
        theirs.close()
        ours.settimeout(20)
        assert ours.recv(1) == b""
        try:
            os.wait()
        except ChildProcessError:
            pass
    """)
    with worker(subprocess.PIPE, MESHTRACE_JOURNAL=tmp_path / "j") as first:
        (analyser,) = analysers()
        assert [os.readlink(f"/proc/{analyser.pid}/fd/{one}") for one in range(3)] == ["/dev/null"] * 3
        assert os.getsid(analyser.pid) != os.getsid(first.pid)


def test_a_journal_at_dev_stdout_goes_to_the_app_s_stdout():
    done = run_python(ONE_REQUEST, MESHTRACE_JOURNAL="/dev/stdout")
    assert json.loads(done.stdout)["name"] == "answer"


@pytest.mark.parametrize("kind", ["file", "socket"])
def test_a_journal_at_dev_stdout_takes_turns_with_the_app_s_own_lines(kind, tmp_path):
    source = f"{ONE_REQUEST}; meshtrace.flush(); print('done')"
    near, far = socket.socketpair()
    with near, far, open(tmp_path / "log", "w") as log:
        environment = os.environ | {"MESHTRACE_JOURNAL": "/dev/stdout"}
        stdout = log if kind == "file" else far
        subprocess.run([sys.executable, "-c", source], stdout=stdout, env=environment, cwd=ROOT, check=True)
        written = (tmp_path / "log").read_text() or near.recv(2**20).decode()
    line, own = written.splitlines()
    assert (json.loads(line)["name"], own) == ("answer", "done")


def test_the_workers_of_a_service_share_one_and_it_outlives_the_first():
    port = free_port()
    with contextlib.ExitStack() as first_s:
        first = first_s.enter_context(worker(MESHTRACE_PROMETHEUS_PORT=port))
        with worker(MESHTRACE_PROMETHEUS_PORT=port) as second:
            assert len(analysers()) == 1
            first.do("answer()"), second.do("answer()")
            first_s.close()
            second.do("answer(); meshtrace.flush()")
            assert scrape(port).value("meshtrace_requests_total") == 3
    socket.create_server(("127.0.0.1", port)).close()


@pytest.mark.parametrize("difference", ["service", "journal", "stderr", "version", "program"])
def test_others_do_not_share_one(tmp_path, difference):
    both = {"OTEL_SERVICE_NAME": ""} if difference == "program" else {}
    if difference == "version":
        shutil.copytree(ROOT / "meshtrace", tmp_path / "meshtrace")
        (tmp_path / "meshtrace" / "version.py").write_text('__version__ = "9.0"')
    other = {
        "service": {"OTEL_SERVICE_NAME": "search"},
        "journal": {"MESHTRACE_JOURNAL": tmp_path / "j"},
        "stderr": {"stderr": subprocess.PIPE},
        "version": {"cwd": tmp_path},
        "program": {"cwd": tmp_path, "PYTHONPATH": ROOT},
    }
    with worker(**both), worker(**both, **other[difference]):
        assert len(analysers()) == 2


def test_a_call_is_seen_beside_those_of_another_worker(engine, tmp_path):
    engine.responder = lambda *_: Answer(recorded("ollama-chat.stream"), spread_s=1.5)
    call = f"""urlopen("{engine.url}/api/chat", b'{{"model": "smol"}}').read()"""
    with (
        worker(MESHTRACE_JOURNAL=tmp_path / "j") as first,
        worker(MESHTRACE_JOURNAL=tmp_path / "j") as second,
    ):
        first.tell(call)
        until(lambda: engine.received)
        second.do(call)
    earlier, later = sorted(read_journal(tmp_path / "j"), key=lambda entry: entry["clock_ns"])
    assert [calls(one)[0]["call"].get("callers_ahead", 0) for one in (earlier, later)] == [0, 1]
    assert all("sharing" in calls(one)[0]["call"] for one in (earlier, later))


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_what_had_ended_survives_a_signal_to_the_app_s_process_group(tmp_path, ending):
    with OtlpSink() as sink, worker(MESHTRACE_JOURNAL=tmp_path / "j", **sink.env) as only:
        only.do("answer()")
        os.killpg(only.pid, ending)
        until(lambda: not analysers())
    assert len(read_journal(tmp_path / "j")) == len(sink.spans()) == 1


def test_the_open_requests_of_a_killed_worker_are_counted_as_lost():
    port = free_port()
    with worker(MESHTRACE_PROMETHEUS_PORT=port), worker(MESHTRACE_PROMETHEUS_PORT=port) as doomed:
        doomed.tell("meshtrace.request('stuck')(time.sleep)(60)")
        until(lambda: scrape(port).value("meshtrace_requests_in_flight", agent="stuck"))
        doomed.kill()
        until(lambda: scrape(port).value("meshtrace_dropped_total", reason="worker_lost") == 1)
        until(lambda: scrape(port).value("meshtrace_requests_in_flight") == 0)


@pytest.mark.parametrize("fate", ["killed", "stalled"])
def test_one_that_is_lost_is_replaced_and_the_loss_is_counted(tmp_path, monkeypatch, caplog, fate):
    traced, lost = Traced(tmp_path / "j"), own_analyser()
    lost.suspend()
    answer(), answer()
    with monkeypatch.context() as impatient:
        if fate == "killed":
            lost.kill()
        else:
            impatient.setattr(channel, "STALLED_AFTER_S", 1)
        until(lambda: faults.dropped() == {"analyser_lost": 2})
    answer()
    assert meshtrace.flush(30) and len(traced.all()) == 1
    assert scrape().value("meshtrace_dropped_total", reason="analyser_lost") == 2
    assert lost not in analysers() and "started again" in caplog.text


def test_a_request_that_spans_the_loss_is_counted_and_not_explained(engine, tmp_path):
    traced = Traced(tmp_path / "j")
    with meshtrace.request("answer"):
        meshtrace.tool(lambda: None)()
        with meshtrace.model_call("tiny"):
            pass
        meshtrace.flush()
        own_analyser().kill()
        until(lambda: meshtrace.probe.running.reporter.channel.losses)
    assert meshtrace.flush(30)
    assert (traced.one()["outcome"], traced.one()["unexplained"]) == ("accepted", True)


def test_a_stopped_one_holds_up_no_request_and_is_woken_for_the_exit(tmp_path):
    with worker(MESHTRACE_JOURNAL=tmp_path / "j") as only:
        analysers()[0].suspend()
        only.do("[answer() for _ in range(100)]")
    until(lambda: len(read_journal(tmp_path / "j")) == 100)


def test_what_waits_in_a_worker_is_bounded_and_its_loss_is_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "OUTBOX_BYTES", 50_000)
    Traced(tmp_path / "j")
    stopped = own_analyser()
    stopped.suspend()
    while not faults.dropped():
        answer()
    stopped.resume()
    assert faults.dropped()["analyser_lost"] > 50_000 / 2000


def test_a_loss_is_one_line_at_exit():
    source = """
        import time, meshtrace
        from tests.support.analysers import own_analyser
        meshtrace.init(console=False)
        own_analyser().suspend()
        meshtrace.request(lambda: 0)()
        own_analyser().kill()
        while not meshtrace.faults.dropped():
            time.sleep(0.01)
    """
    assert run_python(source).stderr.endswith("ended: 1 request had been lost with the analyser.\n")


@pytest.mark.parametrize(
    "trouble",
    ["sys.frozen = True", "sys.executable = sys.base_exec_prefix = '/bin/false'", "launch.BOOT = 'pass'"],
)
def test_where_no_process_can_start_it_runs_inside_the_app_and_one_line_says_so(trouble):
    done = run_python(f"import sys; from meshtrace.probe import launch; {trouble}; {ONE_REQUEST}")
    notice, verdict, *_ = done.stderr.splitlines()
    assert "runs inside this process" in notice and verdict.startswith("answer  ")


def test_the_app_s_modules_never_hide_the_analyser_s(tmp_path):
    for name in ("psutil", "selectors", "msgspec"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('mine')")
    (tmp_path / "app.py").write_text(f"import sys; sys.path.append(sys.path.pop(0)); {ONE_REQUEST}")
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, "app.py"], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.stderr.startswith("answer  ")


def test_it_needs_no_temporary_folder():
    port = free_port()
    env = {"MESHTRACE_PROMETHEUS_PORT": port, "TMPDIR": "/dev/full"}
    with worker(**env) as first, worker(**env) as second, worker(**env) as third:
        for one in (first, second, third):
            one.do("[answer() for _ in range(100)]; meshtrace.flush(30)")
        assert scrape(port).value("meshtrace_requests_total") == 300


def test_without_abstract_sockets_its_socket_lies_in_a_private_folder(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("t")
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(launch, "HAS_ABSTRACT_SOCKETS", False)
    monkeypatch.setattr(launch, "name_for", lambda *_: "name")
    traced = Traced(folder / "j")
    (address,) = folder.glob("meshtrace-*/*")
    answer()
    assert traced.one() and address.parent.stat().st_mode & 0o777 == 0o700
    meshtrace.shutdown()
    assert not address.exists()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be another user")
def test_its_socket_is_private_to_the_user_in_both_directions(tmp_path, monkeypatch):
    name = os.urandom(8).hex()
    monkeypatch.setattr(launch, "name_for", lambda *_: name)
    as_nobody = "import os, socket; os.setuid(65534); one = socket.socket(socket.AF_UNIX); "
    as_nobody += f"to = '\\0meshtrace-{name}'"
    Traced(tmp_path / "j")
    run_python(f"{as_nobody}; one.connect(to); one.settimeout(20); assert one.recv(1) == b''")
    meshtrace.shutdown()

    listens = f"{as_nobody}; one.bind(to); one.listen(); print(flush=True); print(one.accept()[0].recv(1))"
    with subprocess.Popen([sys.executable, "-c", listens], stdout=subprocess.PIPE, text=True) as other:
        other.stdout.readline()
        traced = Traced(tmp_path / "j")
        answer()
        assert traced.one() and other.stdout.read() == "b''\n"


def test_a_worker_that_connects_as_the_analyser_ends_sends_its_events_to_the_next(tmp_path, monkeypatch):
    name = os.urandom(8).hex()
    monkeypatch.setattr(launch, "name_for", lambda *_: name)
    with socket.socket(socket.AF_UNIX) as ending:
        ending.bind(f"\0meshtrace-{name}")
        ending.listen()
        installation.Installation(Settings(journal=tmp_path / "j"))
        answer()
    assert meshtrace.flush(30) and len(read_journal(tmp_path / "j")) == 1 and not faults.dropped()


def test_an_app_that_closes_every_descriptor_gets_none_of_our_bytes(tmp_path):
    source = """
        import os, socket, sys, meshtrace
        meshtrace.init(journal=sys.argv[1])
        os.closerange(3, 100)
        pairs = [socket.socketpair() for _ in range(10)]
        meshtrace.flush()
        meshtrace.request(lambda: 0)()
        assert meshtrace.flush(30)
        for one in (one for pair in pairs for one in pair):
            one.send(b"x")
        assert all(one.recv(9) == b"x" for pair in pairs for one in pair)
    """
    run_python(source, tmp_path / "j")
    assert len(read_journal(tmp_path / "j")) == 1


def test_an_object_of_the_app_s_own_costs_nothing(tmp_path):
    class Name(str):
        def __reduce__(self):
            raise AssertionError

    traced = Traced(tmp_path / "j")
    with meshtrace.request(Name("answer"), session=Name("one")), meshtrace.model_call(Name("tiny")):
        meshtrace.reject(Name("schema"))
    assert (traced.one()["name"], traced.one()["reject_reason"]) == ("answer", "schema")


@pytest.mark.skipif(
    subprocess.run(["sh", "-c", "unshare --pid --fork --mount-proc true"], capture_output=True).returncode
    != 0,
    reason="it needs a namespace of its own",
)
def test_an_app_that_is_process_1_can_wait_for_all_its_children(tmp_path):
    source = textwrap.dedent("""
        import os, meshtrace
        meshtrace.init()
        for _ in range(2):
            if not os.fork():
                meshtrace.request(lambda: 0)()
                os._exit(0)
        reaped = []
        try:
            while True:
                reaped.append(os.wait())
        except ChildProcessError:
            meshtrace.request(lambda: 0)()
            print(os.getpid(), len(reaped), meshtrace.probe.running.reporter.channel.welcome.pid != 1)
    """)
    command = [
        "unshare",
        "--pid",
        "--fork",
        "--kill-child",
        "--mount-proc",
        sys.executable,
        "-Wignore",
        "-c",
        source,
    ]
    env = os.environ | {"MESHTRACE_JOURNAL": str(tmp_path / "j")}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=50)
    assert (done.stdout, done.stderr, len(read_journal(tmp_path / "j"))) == ("1 2 True\n", "", 3)


def test_a_child_that_leaves_by_os_exit_flushes_the_app_s_own_provider():
    source = """
        import os, meshtrace
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider, export
        trace.set_tracer_provider(TracerProvider())
        exporter = export.ConsoleSpanExporter(formatter=lambda span: span.name)
        trace.get_tracer_provider().add_span_processor(export.BatchSpanProcessor(exporter))
        meshtrace.init()
        if not os.fork():
            meshtrace.request("answer")(lambda: 0)()
            os._exit(0)
        os.wait()
    """
    assert run_python(source).stdout == "answer"


@pytest.mark.parametrize(
    "oddity",
    [
        "os.chdir(folder := tempfile.mkdtemp()); os.rmdir(folder)",
        "os.close(0); os.close(1)",
        "signal.signal(signal.SIGCHLD, lambda *_: os._exit(1))",
        "signal.signal(signal.SIGCHLD, signal.SIG_IGN)",
    ],
)
def test_it_starts_beside_an_app_with_odd_habits(oddity):
    source = f"""
        import contextlib, os, signal, tempfile, meshtrace
        {oddity}
        meshtrace.init()
        with contextlib.suppress(OSError):
            os.write(1, b"a line for stdout")
        meshtrace.request("answer")(lambda: 0)()
    """
    assert run_python(source).stderr.startswith("answer  ")


def test_a_stream_that_the_app_has_left_alone_is_ahead_of_nobody(engine, tmp_path, monkeypatch):
    monkeypatch.setattr("meshtrace.probe.calls._UNREAD_NS", 0)
    traced, url = Traced(tmp_path / "j"), f"{engine.url}/api/chat"
    with httpx.Client(verify=False) as client, client.stream("POST", url, json={"model": "smol"}) as kept:
        next(lines := kept.iter_lines())
        meshtrace.flush()
        client.post(url, json={"model": "smol"})
        assert "callers_ahead" not in calls(traced.one())[0]["call"] and list(lines)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be another user")
def test_a_master_s_analyser_leaves_the_port_to_workers_that_run_as_another_user(monkeypatch):
    name, port = os.urandom(8).hex(), free_port()
    monkeypatch.setattr(launch, "name_for", lambda *_: name)
    meshtrace.init(prometheus_port=port)
    assert scrape(port).value("meshtrace_info") == 1
    connects = f"one = socket.socket(socket.AF_UNIX); one.connect('\\0meshtrace-{name}'); one.recv(1)"
    run_python(f"import os, socket, time; os.setuid(65534); {connects}; time.sleep(1)")
    until(lambda: socket.create_server(("127.0.0.1", port))).close()
