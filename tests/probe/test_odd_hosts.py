"""Programs that do unusual things to their stderr, their clock or their forks behave as without meshtrace."""

from tests.support.traced import run_python

BEGIN = """
import meshtrace, os, signal, sys, threading, time
answer = meshtrace.request("answer")(lambda: None)
"""


def run(source, *arguments):
    return run_python(BEGIN + source, *arguments, MESHTRACE_ANALYSIS="process")


def test_a_child_that_was_forked_during_another_thread_s_init_can_call_init():
    source = """
from meshtrace.probe.installation import Installation
connect, inside, forked = Installation.connect, threading.Event(), threading.Event()
Installation.connect = lambda self: (inside.set(), forked.wait())
threading.Thread(target=meshtrace.init).start()
inside.wait()
Installation.connect = connect
if os.fork() == 0:
    signal.alarm(30)
    meshtrace.init()
    os._exit(7)
forked.set()
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert run(source).stdout == "7\n"


def test_a_file_that_took_the_number_of_stderr_gets_no_verdict(tmp_path):
    source = """
meshtrace.init()
os.close(2)
with open(sys.argv[1], "w") as data:
    print(data.fileno())
    answer()
    meshtrace.flush()
"""
    assert (run(source, tmp_path / "data").stdout, (tmp_path / "data").read_text()) == ("2\n", "")


def test_a_verdict_for_a_pipe_with_no_reader_does_not_kill_the_app():
    source = """
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
meshtrace.init()
reading, writing = os.pipe()
os.dup2(writing, 2)
os.close(reading)
answer()
print(meshtrace.flush(30))
"""
    assert run(source).stdout == "True\n"


def test_a_stderr_that_cannot_flush_gets_its_verdict():
    source = """
sys.stderr = type("Shim", (), {"write": staticmethod(print)})()
meshtrace.init()
answer()
print(meshtrace.flush(30))
sys.stderr = sys.__stderr__
"""
    words = run(source).stdout.split()
    assert (words[0], words[-1]) == ("answer", "True")


def test_a_clock_that_the_app_has_mocked_is_not_read():
    source = """
from unittest import mock
meshtrace.init()
with meshtrace.request("answer"), mock.patch("time.monotonic") as clock:
    time.sleep(0.5)
print(clock.call_count)
"""
    assert run(source).stdout == "0\n"
