"""Which processor a model runs on, where the drivers say little."""

from dataclasses import replace

import pytest

from meshtrace.records.hardware import Ceilings, GpuReading
from meshtrace.records.model import ModelFacts
from tests.support.scenes import PID, Host, judge, scene, verdict

MODEL = ModelFacts(4_600_000_000)
MAC = GpuReading("Apple-0", memory_used_bytes=10**9, busy=1.0, peak_bytes_per_s=273e9, unified=True)
RADEON = GpuReading("AMD-0000:03:00.0", process_bytes={PID: 6 * 10**9}, busy=0.99, peak_bytes_per_s=960e9)
HIDDEN = None  # Another user's descriptors, or any process's outside Linux.


class HostWith(Host):
    def __init__(self, gpus, cores, accelerated):
        super().__init__(cores, accelerated)
        self.gpus = gpus

    def read(self):
        return {**super().read(), "gpus": self.gpus}


def placed(*gpus, cores=1, accelerated=HIDDEN, facts=MODEL):
    _, runs = scene("decode", 3, facts, HostWith(gpus, cores, accelerated), Ceilings(80e9), 15)
    (run,) = runs.values()
    found = run.conditions["decode"]
    return found.processor, found.gpu and found.gpu.uuids


@pytest.mark.parametrize("accelerated", [True, HIDDEN])
@pytest.mark.parametrize("cores", [1, 8])
def test_a_model_that_may_be_on_a_gpu_that_we_cannot_read_is_never_on_the_cpu(cores, accelerated):
    assert placed(cores=cores, accelerated=accelerated)[0] != "cpu"


def test_workers_that_spin_beside_busy_gpus_are_not_a_cpu_engine():
    assert placed(replace(RADEON, process_bytes={1: 10**11}), cores=8) == ("unknown", None)


def test_on_a_mac_the_gpu_that_works_while_the_engine_waits_is_the_engine_s():
    assert placed(MAC, cores=0.3) == ("gpu", ("Apple-0",))


def test_on_a_mac_busy_cores_beside_an_idle_gpu_are_the_cpu():
    assert placed(replace(MAC, busy=0.08), cores=8) == ("cpu", None)


def test_a_held_gpu_of_unknown_size_that_idles_beside_busy_cores_is_not_taken_for_the_model_s():
    integrated = replace(RADEON, process_bytes={PID: None}, busy=0.02, unified=True)
    assert placed(integrated, cores=8, accelerated=True) == ("unknown", None)


@pytest.mark.parametrize(("device", "gpu"), [("mps", MAC), ("GPU-66353166-3864", RADEON), ("cuda:0", RADEON)])
def test_torch_s_name_for_a_device_leads_to_its_readings(device, gpu):
    assert placed(gpu, facts=replace(MODEL, device=device)) == ("gpu", (gpu.uuid,))


@pytest.mark.parametrize(("card", "size_mib", "steps_per_s"), [("H200", 33280, 190), ("A100", 9728, 42)])
def test_an_engine_on_a_mig_instance_is_judged_from_the_driver_s_answers(driver, card, size_mib, steps_per_s):
    driver.set(privileged=1)
    other, own = driver.add(card).partition(size_mib, size_mib)
    other.runs((999, 8e9, 0))
    own.runs((PID, 8e9, 0))
    own.set(busy_percent=98)  # An A100 has no way to say so.
    assert verdict(judge("decode", 3, MODEL, steps_per_s=steps_per_s)) == ("decode", "hbm", "saturated")


def test_a_mac_s_decode_is_bound_by_dram():
    found = judge("decode", 3, MODEL, HostWith((MAC,), 0.3, HIDDEN), steps_per_s=45)
    assert verdict(found) == ("decode", "dram", "saturated")
