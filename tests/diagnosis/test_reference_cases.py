"""Cases seen in production on a virtualised L4 with 8 vCPUs, moved by 15% and onto other cards."""

import itertools

import pytest

from meshtrace.records.hardware import Ceilings
from meshtrace.records.model import ModelFacts
from tests.support.nvml_stand_in import CARDS
from tests.support.scenes import PID, Host, judge, verdict

Q8, F16, Q4 = 7.55e9, 14e9, 4.0e9
L4_PEAK = 300e9
MOVES = (0.85, 1, 1.15)
on_every_card = pytest.mark.parametrize("card", CARDS)


def resident_decode(driver, card, weights_on_l4, bytes_per_s_on_l4, busy_percent):
    """The model grows with the card. On an H100, a third of the peak is an ordinary speed for 7 GB."""
    driver.reset()
    gpu = driver.add(card)
    weights, bytes_per_s = (one / L4_PEAK * gpu.peak for one in (weights_on_l4, bytes_per_s_on_l4))
    gpu.runs((PID, weights + 1e9, busy_percent))
    gpu.set(
        busy_percent=min(busy_percent, 100),
        hbm_bytes_per_s=bytes_per_s,
        rx_bytes_per_s=2e7,
        tx_bytes_per_s=1e7,
    )
    return verdict(judge("decode", 3, ModelFacts(round(weights)), steps_per_s=bytes_per_s / weights))


@on_every_card
@pytest.mark.parametrize(
    ("weights", "bytes_per_s", "busy_percent", "expected"),
    [
        pytest.param(F16, 183e9, 98, ("decode", "hbm", "saturated"), id="F16 through cuBLAS"),
        pytest.param(Q8, 250e9, 98, ("decode", "hbm", "saturated"), id="a tuned Q8 kernel"),
        pytest.param(Q8, 86e9, 98, ("decode", "hbm", "inefficient_kernels"), id="a naive Q8 kernel"),
        pytest.param(Q8, 45e9, 20, ("decode", "none", "host_overhead"), id="small launches with a sync each"),
    ],
)
def test_resident_decode(driver, card, weights, bytes_per_s, busy_percent, expected):
    for rate, busy in itertools.product(MOVES, MOVES):
        assert resident_decode(driver, card, weights, bytes_per_s * rate, busy_percent * busy) == expected


@on_every_card
@pytest.mark.parametrize("busy_percent", [8, 100])  # A copy counts as a kernel on some drivers.
@pytest.mark.parametrize(("weights", "resident", "steps_per_s"), [(Q8, 0.5e9, 0.6), (F16, 12e9, 2.34)])
def test_weights_uploaded_on_every_token(driver, card, busy_percent, weights, resident, steps_per_s):
    for link, pace in zip((*MOVES, 0.85, 1.15), (*MOVES, 1.15, 0.85), strict=True):
        driver.reset()
        gpu = driver.add(card, busy_percent=busy_percent, rx_bytes_per_s=4.5e9 * link, tx_bytes_per_s=3e8)
        gpu.set(hbm_bytes_per_s=weights * steps_per_s)
        gpu.runs((PID, resident, busy_percent))
        found = judge(
            "decode", 9, ModelFacts(round(weights)), steps_per_s=steps_per_s * pace, engine="custom"
        )
        assert verdict(found) == ("decode", "pcie", "weights_not_resident")


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("cores", [4, 8])
@pytest.mark.parametrize("host_scale", [0.3, 1, 4])
@pytest.mark.parametrize(("weights", "expected"), [(Q8, ("dram", "saturated")), (Q4, ("none", "compute"))])
def test_decode_on_the_cpu(driver, weights, expected, host_scale, cores, move):
    ceilings = Ceilings(82e9 * host_scale, cores=8, cache_bytes=40 * 2**20)
    host = Host(cores, accelerated=False)
    found = judge(
        "decode", 5, ModelFacts(round(weights)), host, ceilings, steps_per_s=host_scale * move / 0.092
    )
    assert verdict(found) == ("decode", *expected)


@on_every_card
@pytest.mark.parametrize("move", MOVES)
def test_a_fresh_instance_fetches_its_model(driver, card, move):
    driver.add(card)
    host = Host(host={"network_rx_bytes": 7.7e9 / 20 * move})
    found = judge("model_load", 20, ModelFacts(stored_bytes=round(7.7e9)), host)
    assert verdict(found) == ("model_load", "network", "download")


@on_every_card
@pytest.mark.parametrize("move", MOVES)
def test_it_then_fills_the_gpu(driver, card, move):
    driver.add(card, rx_bytes_per_s=4.3e9 * move).runs((PID, Q8, 0))
    found = judge("model_load", Q8 / 4.3e9, ModelFacts(round(Q8), round(7.7e9)))
    assert verdict(found) == ("model_load", "pcie", "upload")
