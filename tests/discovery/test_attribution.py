"""Which engine served a call, from samples that the test writes. Times are in seconds."""

from dataclasses import replace

import pytest

from meshtrace.discovery import relays, replicas
from meshtrace.discovery.attribution import Attribution, StatedEngine
from meshtrace.discovery.ports import EnginePort
from meshtrace.discovery.snapshot import SeenEngine
from meshtrace.engines import UNKNOWN
from meshtrace.hardware.history import History
from meshtrace.records.hardware import GpuReading, ProcessReading, Readings, Sample

S, PORT = 10**9, 80
CALLS = [(5, 7), (11, 14), (18, 20), (24, 26), (30, 33)]


def history(on_gpu=False, **work):
    """Each engine works during its own stretches of time, on two cores or on a GPU."""
    samples = History()
    for tick in range(160):
        at_s, processes, busy = tick / 4 + 0.1, {}, {}
        for pid, (key, stretches) in enumerate(work.items()):
            worked_s = sum(max(min(end, at_s) - start, 0) for start, end in stretches)
            processes[key] = ProcessReading((pid,), 0.01 * at_s + (0 if on_gpu else 2 * worked_s))
            busy[pid] = 0.9 * any(start < at_s <= end for start, end in stretches)
        gpus = (
            GpuReading(
                "GPU-a", process_bytes=dict.fromkeys(busy, 1), process_busy=busy, busy=max(busy.values())
            ),
        )
        samples.add(Sample(round(at_s * S), processes=processes, gpus=gpus if on_gpu else ()))
    return samples


def servers(calls=CALLS, linked="", stated=(), on_gpu=False, **work):
    engines = [
        SeenEngine(key, "any", port, relay_ports=(PORT,) * (key in linked))
        for port, key in enumerate(work, 8000)
    ]
    attribution, found = (
        Attribution(PORT, [StatedEngine([None], port) for port in stated], history(on_gpu, **work).covering),
        "",
    )
    for start_s, end_s in calls:
        call = round(start_s * S), round(end_s * S)
        attribution.learn(call, engines)
        found += server.key if (server := attribution.server_of(call, engines)) else "-"
    return found


@pytest.mark.parametrize("on_gpu", [False, True])
def test_an_engine_that_wakes_and_rests_with_the_calls_is_behind_the_port(on_gpu):
    assert servers(on_gpu=on_gpu, a=CALLS, b=[], c=[(0, 40)]) == "--aaa"


def test_an_engine_that_spins_after_its_work_is_found_too():
    assert servers(a=[(start, end + 1) for start, end in CALLS]) == "--aaa"


@pytest.mark.parametrize(
    "work",
    [
        [(0, 40)],
        [],
        [(0, 9), (10, 22), (23, 40)],
        [(start + 1, end + 3) for start, end in CALLS],
        [CALLS[1]],
        [CALLS[1], CALLS[3]],
    ],
    ids=["always", "never", "nearly always", "out of step", "once by chance", "twice by chance"],
)
def test_a_tunnel_is_not_taken_for_a_local_engine_that_others_use(work):
    assert servers(a=work) == "-----"


def test_two_engines_that_both_fit_leave_it_unknown():
    assert servers(a=CALLS, b=CALLS) == servers(linked="ab", a=[(0, 40)], b=[(0, 40)]) == "-----"


def test_an_engine_that_the_port_is_seen_to_lead_to_needs_no_pause():
    assert servers(linked="a", a=[(0, 40)], b=[(0, 40)]) == "aaaaa"


def test_a_call_that_was_long_on_its_way_is_served_in_its_last_tick():
    assert servers([(5, 6.05)], linked="a", a=[(5.86, 6.05)]) == "a"
    assert servers([(5, 6.05)], linked="a", a=[(4, 5)]) == "-"
    assert servers([(5, 6.05)], linked="a", a=[(5.86, 6.05)], b=[]) == "-"


def test_each_call_goes_to_the_replica_that_worked_though_the_calls_adjoin():
    calls = [(5, 6), (6, 7.5), (7.5, 8.3), (8.3, 10)]
    assert servers(calls, linked="ab", a=calls[::2], b=calls[1::2]) == "abab"


def test_a_call_that_the_known_replica_did_not_work_on_is_not_given_to_it():
    assert servers(linked="a", a=CALLS[::2], b=CALLS[1::2]) == "a-a-a"


def test_a_model_that_exits_during_a_call_did_not_serve_it():
    samples = [
        replace(one, processes={}) if one.at_ns > 5.6 * S else one
        for one in history(a=[(4, 6)]).covering(0, 8 * S)
    ]
    engines = [SeenEngine("a", "any", 8000, relay_ports=(PORT,))]
    assert Attribution(PORT, (), lambda *_: samples).server_of((5 * S, 7 * S), engines) is None


def test_what_the_user_states_needs_no_evidence():
    assert servers(stated=[8001], a=CALLS, b=[]) == "bbbbb"
    assert servers(stated=[8000, 8001], a=CALLS[::2], b=CALLS[1::2], c=[(0, 40)]) == "ababa"


def test_the_replicas_of_one_request_read_as_one_engine():
    samples = history(a=[(5, 7)], b=[(0, 4), (7, 10)]).covering(5 * S, 10 * S)
    readings = Readings(samples, engine="a")
    joined = replicas.joined(readings, [((5 * S, 7 * S), "a"), ((7 * S, 10 * S), "b")])
    first, *_, last = (sample.processes["a"] for sample in joined.samples)
    assert last.cpu_s - first.cpu_s == pytest.approx(10, abs=0.5)
    assert (first.pids, last.pids) == ((0,), (1,))
    assert replicas.joined(readings, [((5 * S, 8 * S), "a"), ((7 * S, 10 * S), "b")]) is None


def test_docker_s_relay_says_where_it_leads_though_its_connections_are_hidden():
    engines = [EnginePort(UNKNOWN, pid, f"172.17.0.{pid}", 11434, None) for pid in (2, 3)]
    command = "/usr/bin/docker-proxy -host-port 8080 -container-ip 172.17.0.3 -container-port 11434"
    assert relays.relay_ports(engines, {9: command.split()}, ignored_pids=(), among=()) == {3: {8080}}
