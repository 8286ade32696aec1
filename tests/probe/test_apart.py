"""The probe keeps to itself: what it loads, reads and opens, and what the app can see of it."""

import json
import sys
import time

import pytest

import meshtrace
from meshtrace.probe import stacks
from tests.probe.test_host_safety import under_run
from tests.support.otlp_sink import OtlpSink
from tests.support.real_engines import free_port
from tests.support.traced import Traced, read_journal, run_python

linux = pytest.mark.skipif(sys.platform != "linux", reason="it relies on Linux's limits and /proc")
CALL = """
import sys, time, meshtrace
from urllib.request import urlopen
def call():
    with meshtrace.request() as request:
        urlopen(sys.argv[1] + "/api/chat", b'{"model": "smol"}').read()
        time.sleep(0.3)
    return request.diagnosis
"""


def test_a_traced_app_loads_no_library_on_our_account_but_wrapt_and_opentelemetry_s_api(engine, tmp_path):
    source = f"import sys; before = set(sys.modules){CALL}meshtrace.init(); assert call()\n"
    source += "print(*set(sys.modules) - before)"
    with OtlpSink() as sink:
        env = {"MESHTRACE_JOURNAL": tmp_path / "j", "MESHTRACE_PROMETHEUS_PORT": free_port(), **sink.env}
        loaded = run_python(source, engine.url, **env).stdout.split()
    assert sink.spans()
    libraries = {name.partition(".")[0] for name in loaded if name[0] != "_"} - sys.stdlib_module_names
    needed_by_the_api = {"typing_extensions", "importlib_metadata", "zipp", "deprecated"}
    assert libraries - needed_by_the_api == {"meshtrace", "opentelemetry", "wrapt"}
    assert not [name for name in loaded if name.startswith(("opentelemetry.sdk", "meshtrace.analyser"))]


def test_the_app_s_process_reads_no_other_and_makes_no_lookup_that_a_cassette_could_record(engine):
    source = f"""{CALL}
import json
seen = []
events = ("open", "socket.connect", "os.listdir")
sys.addaudithook(lambda event, given: event in events and seen.append(given))
meshtrace.init(console=False)
assert call() and meshtrace.flush()
print(json.dumps([str(one[0] if type(one[0]) in (str, int) else one[1]) for one in seen]))
"""
    seen = json.loads(run_python(source, engine.url).stdout)
    assert engine.looked_up  # By the analyser.
    assert not [one for one in seen if one.startswith(("/proc", "/sys"))]
    assert [one for one in seen if one.startswith("(")] == [f"('127.0.0.1', {engine.server_port})"]


def test_the_app_sees_no_thread_of_ours_also_after_a_warning_has_been_logged():
    source = """
        import logging, socket, threading, time, meshtrace
        warned = threading.Event()
        logging.getLogger("meshtrace").addFilter(lambda _: warned.set())
        meshtrace.init(console=False)
        meshtrace.probe.running.reporter.channel.signal(9)
        meshtrace.request(warned.wait)()
        while threading.active_count() > 1:
            time.sleep(0.01)
    """
    run_python(source, timeout=40)


@pytest.mark.parametrize("analysis", ["process", "thread"])
def test_no_thread_of_ours_takes_a_signal_that_the_app_waits_for(analysis):
    source = """
        import os, signal, time, meshtrace
        meshtrace.init(console=False)
        meshtrace.request(time.sleep)(0.1)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.1)
        assert signal.sigwait([signal.SIGTERM]) == signal.SIGTERM
    """
    run_python(source, MESHTRACE_ANALYSIS=analysis)


@linux
def test_an_app_runs_in_300_mb_of_address_space(engine, tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_AS, (300 * 2**20,) * 2)"
    with OtlpSink() as sink:
        source = f"{limit}{CALL}meshtrace.init(); assert call(); bytearray(100 * 2**20)"
        done = run_python(source, engine.url, MESHTRACE_JOURNAL=tmp_path / "j", **sink.env)
    assert done.stderr == "" and len(read_journal(tmp_path / "j")) == 1 and sink.spans()


def test_under_run_an_import_of_the_app_s_works_while_another_thread_makes_the_first_call(tmp_path):
    (tmp_path / "profile.py").write_text("MINE = 1")
    source = """
import sys, threading, meshtrace
paths, ended = set(), threading.Event()
def first():
    sys.setprofile(lambda *_: paths.add(tuple(sys.path)))
    meshtrace.request(lambda: 0)()
thread = threading.Thread(target=first)
thread.start()
from profile import MINE
thread.join()
assert paths == {tuple(sys.path)}
"""
    done = under_run(tmp_path, source)
    assert (done.returncode, done.stderr, len(read_journal(tmp_path / "journal"))) == (0, "", 1)


def test_under_run_a_thread_s_first_call_may_come_after_the_main_thread_has_returned(engine, tmp_path):
    source = f"""
import threading
def later():
    threading.main_thread().join()
    from urllib.request import urlopen
    urlopen("{engine.url}/api/chat", b'{{"model": "smol"}}').read()
threading.Thread(target=later).start()
"""
    done = under_run(tmp_path, source)
    assert (done.stderr, [one["name"] for one in read_journal(tmp_path / "journal")]) == ("", ["chat smol"])


@pytest.mark.parametrize(
    ("wanted", "traced_calls"), [("httpx", 0), ("-http.client", 0), ("off", 0), ("-httpx", 1)]
)
def test_under_run_each_integration_can_be_switched_off(engine, tmp_path, wanted, traced_calls):
    source = f"""
from urllib.request import urlopen
urlopen("{engine.url}/api/chat", b'{{"model": "smol"}}').read()
"""
    done = under_run(tmp_path, source, MESHTRACE_INSTRUMENT=wanted, MESHTRACE_SAMPLE_INTERVAL="0")
    lines = read_journal(tmp_path / "journal")
    assert (done.stderr, len(lines)) == ("", traced_calls) and not any(line["readings"] for line in lines)


def test_no_stack_is_sampled_where_that_is_switched_off(tmp_path, monkeypatch):
    monkeypatch.setenv("MESHTRACE_STACKS", "0")
    sampled, traced = [], Traced(tmp_path / "journal")
    monkeypatch.setattr(stacks, "function_on", sampled.append)
    meshtrace.request(time.sleep)(0.6)
    assert traced.one() and sampled == []


@pytest.mark.parametrize(
    "variable",
    ["MESHTRACE_ANALYSIS", "MESHTRACE_INSTRUMENT", "MESHTRACE_SAMPLE_INTERVAL", "MESHTRACE_STACKS"],
)
def test_a_wrong_switch_is_named(monkeypatch, variable):
    monkeypatch.setenv(variable, "perhaps")
    with pytest.raises(ValueError, match=f"{variable} must be .*, not 'perhaps'"):
        meshtrace.init()


def test_a_provider_that_is_named_but_not_installed_stops_nothing():
    source = (
        "import opentelemetry.metrics, meshtrace; meshtrace.init(); meshtrace.request('answer')(lambda: 0)()"
    )
    done = run_python(source, OTEL_PYTHON_TRACER_PROVIDER="none", OTEL_PYTHON_METER_PROVIDER="none")
    assert done.stderr.startswith("answer  ")
