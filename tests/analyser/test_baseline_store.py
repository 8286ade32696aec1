import json
from dataclasses import replace

import pytest

from meshtrace.analyser.baseline_store import BaselineStore
from meshtrace.diagnosis.account import Account
from meshtrace.performance.critical_path import critical_times_ns
from meshtrace.records.model import ModelFacts
from meshtrace.records.timeline import Sharing
from tests.support.scenes import Host, scene

Q8 = ModelFacts(145_000_000, 145_000_000, architecture="llama", bits_per_weight=8.6, layers=30)
F16 = replace(Q8, step_bytes=270_000_000, stored_bytes=270_000_000, bits_per_weight=16)


@pytest.fixture
def path(tmp_path, driver):
    return tmp_path / "folder" / "baselines.json"


def call(store, facts=Q8, steps_per_s=40, run_queue_s=0.0, **figures):
    """Gives the baseline that the call was judged by."""
    host = Host(2, accelerated=False, run_queue_s=run_queue_s, host={"cpu_busy_s": 2 + run_queue_s})
    timeline, runs = scene("decode", 1, facts, host, steps_per_s=steps_per_s, **figures)
    runs = store.added_to(runs, timeline)
    store.learn(Account(timeline, runs, critical_times_ns(timeline.spans)))
    return next(iter(runs.values())).baseline


def test_a_later_process_starts_with_what_two_earlier_ones_learnt(path):
    first, second = BaselineStore(path, "a"), BaselineStore(path, "b")
    call(first)
    call(second, F16, 16)
    first.save()
    second.save()
    baseline = call(BaselineStore(path, "c"), F16)
    assert baseline.step.seconds == pytest.approx(1 / 16)
    assert [(one.bits_per_weight, one.step.seconds) for one in baseline.other_formats] == [(8.6, 1 / 40)]


@pytest.mark.parametrize("disturbed", [{"sharing": Sharing(decoding=1)}, {"run_queue_s": 1.0}])
def test_only_a_lone_and_undisturbed_call_is_learnt_from(path, disturbed):
    store = BaselineStore(path, "a")
    call(store, **disturbed)
    assert call(store).step is None and call(store).step


@pytest.mark.parametrize("content", [b"", b"\xff{", b"[]", b'{"schema": 1, "models": [{"subject": 3}]}'])
def test_a_damaged_cache_is_begun_again(path, content):
    path.parent.mkdir()
    path.write_bytes(content)
    store = BaselineStore(path, "a")
    assert call(store).step is None
    store.save()
    assert json.loads(path.read_text())["schema"] == 1


def test_a_later_release_s_cache_is_left_alone(path):
    path.parent.mkdir()
    path.write_text('{"schema": 2}')
    store = BaselineStore(path, "a")
    call(store)
    store.save()
    assert path.read_text() == '{"schema": 2}'


def test_with_no_writable_folder_it_still_learns(path):
    path.parent.touch()
    store = BaselineStore(path, "a")
    call(store)
    store.save()
    assert call(store).step
