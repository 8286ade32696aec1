"""Ways in which a tracer has harmed its host, or lost data without a word."""

import contextlib
import contextvars
import copy
import fcntl
import functools
import http.client
import os
import pickle
import queue
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import httpx
import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider

import meshtrace
from meshtrace import limits, probe
from meshtrace.export import http_server
from tests.support.canned_engine import Answer, recorded
from tests.support.otlp_sink import OtlpSink
from tests.support.real_engines import free_port
from tests.support.scrapes import scrape, until
from tests.support.traced import ROOT, calls, read_journal, run_python

# As the installed command runs: `-m` would put the app's folder on meshtrace's own path.
RUN = [sys.executable, "-c", "import sys; del sys.path[0]; from meshtrace.cli import main; main()", "run"]


def under_run(folder, source, *options, **env):
    (folder / "app.py").write_text(source)
    command = [*RUN, "--journal", "journal", *options, "--", sys.executable, "app.py"]
    return subprocess.run(
        command, cwd=folder, env=os.environ | env, capture_output=True, text=True, timeout=50
    )


def test_run_imports_and_starts_nothing_before_the_app_needs_it(tmp_path):
    source = "import sys, os; print(sorted(sys.modules), len(os.listdir('/proc/self/task')))"
    traced = under_run(tmp_path, source, OTEL_EXPORTER_OTLP_ENDPOINT="http://127.0.0.1:9").stdout
    plain = subprocess.check_output([sys.executable, "app.py"], cwd=tmp_path, text=True)
    assert traced.replace(" 'sitecustomize',", "") == plain.replace(" 'sitecustomize',", "")


@pytest.mark.parametrize("name", ["email", "queue", "calendar", "random"])
def test_an_app_s_own_module_may_have_the_name_of_one_of_python_s(tmp_path, name):
    (tmp_path / f"{name}.py").write_text("print('mine, once')\nMINE = 1")
    source = f"import meshtrace\nmeshtrace.request(lambda: 0)()\nfrom {name} import MINE\nprint(MINE)"
    done = under_run(tmp_path, source)
    assert (done.returncode, done.stdout, done.stderr) == (0, "mine, once\n1\n", "")
    assert len(read_journal(tmp_path / "journal")) == 1


def test_a_thread_that_outlives_its_route_leaves_the_app_s_traces_alone(traced):
    tracer, jobs, found = TracerProvider().get_tracer("app"), queue.SimpleQueue(), []

    def work():
        for _ in range(3):
            jobs.get()
            with tracer.start_as_current_span("job") as span:
                found.append(span)

    def route(environ, start_response):
        thread.start()
        jobs.put(1)
        until(lambda: found)
        return []

    thread = threading.Thread(target=work)
    meshtrace.WSGIMiddleware(route)({}, None)
    jobs.put(2), jobs.put(3)
    thread.join()
    assert [span.parent for span in found] == [None] * 3


def test_a_marker_that_is_exported_nowhere_is_no_parent_of_the_app_s_spans(traced):
    tracer = TracerProvider().get_tracer("app")
    with meshtrace.request(), tracer.start_as_current_span("outer") as outer, meshtrace.tool():
        inner = tracer.start_span("inner")
    assert (outer.parent, inner.parent) == (None, outer.get_span_context())


def test_a_marker_is_no_parent_in_its_thread_once_it_has_ended(monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    meshtrace.init()
    tracer, go, parents = TracerProvider().get_tracer("app"), threading.Event(), []

    def work():
        parents.append(tracer.start_span("during").parent)
        go.wait()
        parents.append(tracer.start_span("after").parent)

    with meshtrace.request():
        (thread := threading.Thread(target=work)).start()
        until(lambda: parents)
    go.set()
    thread.join()
    meshtrace.shutdown(0)
    assert [parent is not None for parent in parents] == [True, False]


@contextlib.contextmanager
def queue_worker():
    jobs = queue.Queue()

    def serve():
        while job := jobs.get():
            job()
            jobs.task_done()

    (thread := threading.Thread(target=serve)).start()
    yield lambda job: (jobs.put(functools.partial(contextvars.copy_context().run, job)), jobs.join())
    jobs.put(None)
    thread.join()


@contextlib.contextmanager
def thread_pool():
    with ThreadPool(1) as pool:
        yield pool.apply


@contextlib.contextmanager
def executor():
    with ThreadPoolExecutor(1) as pool:
        yield lambda job: pool.submit(job).result()


@pytest.mark.parametrize("shared_pool", [queue_worker, thread_pool, executor])
def test_work_belongs_to_the_request_that_submitted_it(traced, shared_pool):
    def job(name):
        return meshtrace.tool(name)(lambda: None)

    made = queue.SimpleQueue()
    other = threading.Thread(target=lambda: meshtrace.request("second")(made.get())(job("of second")))
    other.start()
    with meshtrace.request("first"), shared_pool() as run:
        run(job("of first"))
        made.put(run)
        other.join()
    found = {entry["name"]: [span["name"] for span in entry["spans"][1:]] for entry in traced.all()}
    assert found == {"first": ["of first"], "second": ["of second"]}


def test_a_wsgi_body_keeps_its_length_or_its_lack_of_one(traced):
    class Sized:
        def __len__(self):
            return 2

        def __iter__(self):
            return iter([b"a", b"b"])

    sized, plain = (
        meshtrace.WSGIMiddleware(lambda *_, body=body: body)({}, None) for body in (Sized(), iter([]))
    )
    assert (len(sized), list(sized), list(sized), hasattr(plain, "__len__")) == (
        2,
        *[[b"a", b"b"]] * 2,
        False,
    )


@pytest.mark.parametrize("form", ["decorator", "with"])
def test_an_exception_from_a_signal_s_handler_reaches_the_app_and_leaves_no_request_open(form):
    run_python(
        """
        import signal, sys, meshtrace
        from meshtrace import faults, probe
        meshtrace.init(console=False, sample_interval=0)

        def late(*_):
            raise TimeoutError

        def with_blocks():
            with meshtrace.request(), meshtrace.tool():
                pass

        decorated = meshtrace.request(meshtrace.tool(lambda: None))
        work = with_blocks if sys.argv[1] == "with" else decorated
        work()
        signal.signal(signal.SIGALRM, late)
        for turn in range(1500):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.00005 + turn % 50 * 1e-6)
                while signal.getitimer(signal.ITIMER_REAL)[0]:
                    work()
                for _ in range(20_000):
                    work()
                sys.exit(f"swallowed in turn {turn}")
            except TimeoutError:
                pass
        work()
        probe.active.survey()
        if sys.version_info >= (3, 11):  # Before, a handler could also run between a return and a `try`.
            assert not probe.active.open_requests and probe.active.current() is None
        assert "internal_error" not in faults.dropped()
        """,
        form,
    )


def test_a_patched_method_can_be_pickled_and_copied(traced):
    connection = http.client.HTTPConnection("127.0.0.1")
    for patched in (http.client.HTTPConnection.send, socket.getaddrinfo):
        assert pickle.loads(pickle.dumps(patched)) == copy.deepcopy(patched) == copy.copy(patched) == patched
    for twin in (copy.deepcopy(connection.close), pickle.loads(pickle.dumps(connection.close))):
        assert twin.__self__ is not connection and twin() is None


def test_work_for_another_interpreter_is_not_wrapped(traced):
    if sys.version_info >= (3, 14):
        from concurrent.futures import InterpreterPoolExecutor
    else:

        class InterpreterPoolExecutor(ThreadPoolExecutor):
            """Stands in for it: its work is pickled."""

            def _adjust_thread_count(self):
                pickle.dumps(self._work_queue.get().fn)
                raise LookupError

    with meshtrace.request(), InterpreterPoolExecutor(1) as pool, contextlib.suppress(LookupError):
        assert pool.submit(abs, -1).result() == 1


def test_the_process_exits_although_nobody_reads_its_stderr():
    source = "import meshtrace; meshtrace.init(console=True)\n"
    source += "for _ in range(600): meshtrace.request('x' * 200)(lambda: 0)()"
    with subprocess.Popen([sys.executable, "-c", source], cwd=ROOT, stderr=subprocess.PIPE) as process:
        try:
            assert process.wait(30) == 0
        finally:
            process.kill()


def test_an_open_request_keeps_no_prompt(engine, traced):
    engine.responder = lambda *_: engine.received.clear() or Answer(recorded("ollama-chat.json"), wait_s=0)
    with httpx.Client(verify=False) as client, meshtrace.request():
        for number in range(40):
            body = {"model": "smol", "messages": [{"content": "See.", "images": [str(number % 10) * 2**21]}]}
            client.post(f"{engine.url}/api/chat", json=body)
        (request,) = probe.active.open_requests.values()
        until(lambda: all(span.is_reported for span in request.spans))
        assert not any(span._body or span._reads for span in request.spans)
    assert [span["call"]["model"] for span in calls(traced.one())] == ["smol"] * 40


def test_a_request_that_is_open_when_the_budget_is_spent_stops_growing(traced, monkeypatch):
    monkeypatch.setattr(limits, "OPEN_SPANS", 50)
    tool = meshtrace.tool(lambda: None)
    with meshtrace.request():
        for _ in range(3):
            [tool() for _ in range(100)]
            probe.active.survey()
    assert traced.one()["dropped_spans"] >= 200


def test_workers_that_leave_by_os_exit_keep_their_requests(tmp_path):
    source = """
import multiprocessing, os, meshtrace
@meshtrace.request
def answer(number):
    return number
if __name__ == "__main__":
    if not os.fork():
        answer(0)
        os._exit(3)
    assert os.waitstatus_to_exitcode(os.wait()[1]) == 3
    with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=2) as pool:
        pool.map(answer, range(9), chunksize=1)
"""
    done = under_run(tmp_path, source)
    assert (done.returncode, done.stderr, len(read_journal(tmp_path / "journal"))) == (0, "", 10)


ONE_REQUEST = "import meshtrace; meshtrace.init(); meshtrace.request(lambda: 0)()"


def test_what_a_collector_that_is_down_never_got_is_one_line_at_exit():
    done = run_python(ONE_REQUEST, OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{free_port()}")
    (line,) = (line for line in done.stderr.splitlines() if "data was lost" in line)
    assert "1 span had" in line and "metrics" in line


def test_an_analyser_that_does_not_answer_at_exit_is_one_line():
    silenced = "from meshtrace.analyser.outputs import Outputs; Outputs.begin_flush = lambda *_, **__: None"
    (line,) = run_python(
        f"{silenced}; {ONE_REQUEST}", MESHTRACE_ANALYSIS="thread", MESHTRACE_CONSOLE=0
    ).stderr.splitlines()
    assert "may have been lost" in line


def test_a_locked_journal_blocks_nothing_and_is_one_line_at_exit(tmp_path):
    with (tmp_path / "journal").open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        source = f"{ONE_REQUEST}\nwith meshtrace.request() as second: pass\nassert second.diagnosis"
        done = run_python(source, MESHTRACE_JOURNAL=held.name)
    (line,) = done.stderr.splitlines()
    assert "2 lines had not been written" in line


WORKER = """
import sys, meshtrace
meshtrace.init("advisor", prometheus_port=int(sys.argv[1]))
for line in sys.stdin:
    meshtrace.request(lambda: 0)()
    meshtrace.flush()
    print(flush=True)
"""


@contextlib.contextmanager
def worker(port, *arguments):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        [sys.executable, "-c", WORKER, str(port), *arguments], cwd=ROOT, text=True, **pipes
    ) as one:
        one.ask = lambda: (print(file=one.stdin, flush=True), one.stdout.readline())
        one.ask()
        yield one


def test_two_apps_on_one_port_get_a_warning():
    port = free_port()
    with worker(port), worker(port) as second:
        assert "cannot serve metrics on" in second.communicate()[1]


def test_what_the_app_sets_on_a_span_stays_private_where_it_has_no_sdk(monkeypatch):
    with OtlpSink() as sink:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{sink.port}")
        meshtrace.init()
        with meshtrace.request():
            trace.get_current_span().set_attribute("gen_ai.input.messages", "a secret")
            trace.get_current_span().add_event("a secret")
        meshtrace.flush()
    assert len(sink.spans()) == 1 and "secret" not in repr(sink.received)


def test_clients_that_trickle_bytes_meet_a_cap_and_a_deadline(monkeypatch):
    monkeypatch.setattr(http_server, "REQUEST_DEADLINE_S", 1)
    port = free_port()
    meshtrace.init(prometheus_port=port)

    def held():
        return sum("process_request_thread" in thread.name for thread in threading.enumerate())

    def trickle():
        for client in clients:
            with contextlib.suppress(OSError):
                client.send(b"G")
        return True

    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(socket.create_connection(("127.0.0.1", port))) for _ in range(60)]
        assert trickle() and scrape(port).value("meshtrace_info") == 1
        until(lambda: held() <= http_server.MOST_CONNECTIONS)
        until(lambda: trickle() and not held())
