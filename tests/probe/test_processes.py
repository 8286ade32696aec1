import pytest

from tests.support.otlp_sink import OtlpSink
from tests.support.real_engines import free_port
from tests.support.scrapes import Page
from tests.support.traced import read_journal, run_python


def test_a_child_counts_only_its_own_requests_and_they_add_up(tmp_path):
    port = free_port()
    with OtlpSink() as sink:
        done = run_python(
            """
            import os, sys, meshtrace
            from tests.support.scrapes import scrape
            meshtrace.init(journal=sys.argv[1], prometheus_port=int(sys.argv[2]))
            answer = meshtrace.request("answer")(lambda: None)
            answer()
            with meshtrace.request("forking"):
                for _ in range(3):
                    if not os.fork():
                        answer(), answer()
                        sys.exit()
            assert [os.wait()[1] for _ in range(3)] == [0, 0, 0]
            meshtrace.flush()
            scrape(sys.argv[2])
            print(scrape(sys.argv[2]).text)
            """,
            tmp_path / "journal",
            port,
            **sink.env,
        )
    entries, page = read_journal(tmp_path / "journal"), Page(done.stdout)
    assert len(entries) == len({entry["trace_id"] for entry in entries}) == 8
    assert (
        page.value("meshtrace_requests_total"),
        page.value("meshtrace_request_duration_seconds_count"),
    ) == (8, 8)
    assert sum(point.as_int for point in sink.points("meshtrace.requests")) == len(sink.spans()) == 8
    assert (
        len(sink.points("meshtrace.memory.limit")) == len(page.matching("meshtrace_memory_limit_bytes")) == 1
    )


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_pool_s_last_requests_survive_its_with_block(tmp_path, method):
    script = tmp_path / "app.py"
    script.write_text(f"""
import multiprocessing, meshtrace
meshtrace.init()

@meshtrace.request
def answer(number):
    return number

if __name__ == "__main__":
    with multiprocessing.get_context({method!r}).Pool(2) as pool:
        assert pool.map(answer, range(6)) == list(range(6))
""")
    with OtlpSink() as sink:
        run_python(f"import os, sys; os.execv(sys.executable, [sys.executable, {str(script)!r}])", **sink.env)
    assert sum(point.as_int for point in sink.points("meshtrace.requests")) == len(sink.spans()) == 6


def test_a_pool_s_worker_that_is_busy_has_no_handler_to_delay_its_end():
    run_python("""
        import multiprocessing, signal, meshtrace
        meshtrace.init(console=False)
        @meshtrace.request
        def handler(_):
            return signal.getsignal(signal.SIGTERM)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.map(handler, range(2), chunksize=1) == [signal.SIG_DFL] * 2
    """)


def test_the_port_passes_to_a_worker_that_outlives_its_parent():
    done = run_python(
        """
        import os, sys, meshtrace
        from tests.support.scrapes import scrape, until
        meshtrace.init(prometheus_port=int(sys.argv[1]))
        answer = meshtrace.request("answer")(lambda: None)
        answer()
        joined, tell = os.pipe()
        if os.fork():
            os.read(joined, 1)
            sys.exit()
        parent = os.getppid()
        answer()
        os.write(tell, b"x")
        until(lambda: os.getppid() != parent)
        meshtrace.flush()
        print(until(lambda: scrape(sys.argv[1])).value("meshtrace_requests_total"))
        """,
        free_port(),
    )
    assert (done.stdout, "meshtrace" in done.stderr) == ("2.0\n", False)


def test_a_request_that_is_open_at_exit_is_counted_as_cancelled(tmp_path):
    run_python(
        "import sys, meshtrace; meshtrace.init(journal=sys.argv[1]); meshtrace.request().__enter__()",
        tmp_path / "j",
    )
    assert [entry["outcome"] for entry in read_journal(tmp_path / "j")] == ["cancelled"]


def test_the_probe_s_thread_imports_nothing_that_a_fork_could_cut_in_half(tmp_path, engine):
    with OtlpSink() as sink:
        done = run_python(
            """
            import sys, threading, time, meshtrace
            imported, main = [], threading.get_ident()
            def note(event, arguments):
                if event == "import" and threading.get_ident() != main:
                    imported.append(arguments[0])
            sys.addaudithook(note)
            meshtrace.init(journal=sys.argv[1], console=True)
            meshtrace.request(time.sleep)(0.5)
            from urllib.request import urlopen
            urlopen(sys.argv[2] + "/api/chat", b'{"model": "smol", "messages": []}').read()
            time.sleep(0.5)
            print([name for name in imported if name in sys.modules])
            """,
            tmp_path / "journal",
            engine.url,
            **sink.env,
        )
    assert done.stdout == "[]\n"
