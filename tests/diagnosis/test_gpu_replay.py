"""Keeps the replay benchmark's player in step with the analyser."""

import pytest

from benchmarks.gpu_replay import player, sources
from benchmarks.gpu_replay.recording import ENGINE_PID, Recording, Request, Tick
from meshtrace.records.hardware import GpuReading


@pytest.mark.parametrize("streamed", [False, True])
def test_a_recorded_call_gets_its_verdict(streamed):
    card = GpuReading("GPU-0", "NVIDIA A40", process_bytes={ENGINE_PID: 42 * 10**9}, peak_bytes_per_s=696e9)
    times_s = tuple(1.05 + 0.031 * token for token in range(101)) * streamed
    request = Request(1, 4.15, 200, 101, (0, 0.05, 3.1), times_s)
    ticks = [Tick(at_s, (card,)) for at_s in range(6)]
    ((_, found),) = player.play(Recording("alone", "vllm serve m", sources.QWEN_7B, [request], ticks), {0})
    assert found.diagnosis.cause == "saturated"
