"""The cards' figures are from the captures in ilya-zlobintsev/LACT@238e315, and the MI300X's memory from
cmontemuino/amd-mi300x-ml-benchmarks. The processes' files follow the kernel's documentation."""

import pytest

from meshtrace.hardware.gpu.amd import AmdSource
from meshtrace.hardware.sampler import Sampler

GIB = 2**30
APU_METRICS = "x\0\2\1"


class Machine:
    def __init__(self, root):
        self.root, self.cards = root, 0
        self.source = AmdSource(root)

    def write(self, path, text):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(f"{text}\n")

    def card(self, chip, vram_total, driver="amdgpu", **files):
        index, self.cards = self.cards, self.cards + 1
        files = {"mem_info_vram_total": vram_total, "mem_info_vram_used": 668274688, **files}
        files["uevent"] = f"DRIVER={driver}\nPCI_ID=1002:{chip}\nPCI_SLOT_NAME=0000:0{index}:00.0"
        files[f"drm/renderD{128 + index}/dev"] = f"226:{128 + index}"
        for name, text in files.items():
            self.write(f"sys/class/drm/card{index}/device/{name}", text)
        node = f"sys/class/kfd/kfd/topology/nodes/{index + 1}"
        self.write(f"{node}/gpu_id", 5000 + index)
        self.write(f"{node}/properties", f"simd_count 192\ndrm_render_minor {128 + index}")

    def rocm_process(self, pid, *sizes):
        for index, size in enumerate(sizes):
            self.write(f"sys/class/kfd/kfd/proc/{pid}/vram_{5000 + index}", size)

    def vulkan_engine(self, pid, descriptor, card, vram_kib, gtt_kib):
        lines = [f"drm-client-id:\t{card}", f"drm-pdev:\t0000:0{card}:00.0"]
        for word in ("resident", "memory"):  # Newer kernels give both.
            lines += [f"drm-{word}-vram:\t{vram_kib} KiB", f"drm-{word}-gtt: \t{gtt_kib} KiB"]
        self.write(f"proc/{pid}/fdinfo/{descriptor}", "\n".join(lines))
        (self.root / f"proc/{pid}/fd").mkdir(exist_ok=True)
        (self.root / f"proc/{pid}/fd/{descriptor}").symlink_to(f"/dev/dri/renderD{128 + card}")
        self.source.engine_pids = lambda: [pid]

    def gpus(self):
        return Sampler([self.source], 1).sample().gpus


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_a_card_gives_its_memory_and_how_busy_it_is(machine):
    machine.card("73BF", 17163091968, gpu_busy_percent=3, mem_busy_percent=0)
    (gpu,) = machine.gpus()
    assert (gpu.memory_used_bytes, gpu.memory_total_bytes) == (668274688, 17163091968)
    assert (gpu.busy, gpu.memory_busy, gpu.unified, gpu.pcie_rx_bytes_per_s) == (0.03, 0, False, None)


@pytest.mark.parametrize(
    ("chip", "vram_total", "peak"),
    [
        ("744C", 24 * GIB, 960e9),
        ("744C", 20 * GIB, 800e9),
        ("74A1", 206141652992, 5300e9),
        ("7550", 12 * GIB, None),  # A cut-down card of a known chip has a narrower bus.
        ("744C", "", None),
        ("67DF", 4 * GIB, None),
    ],
)
def test_the_peak_goes_by_the_chip_and_its_memory_and_is_never_guessed(machine, chip, vram_total, peak):
    machine.card(chip, vram_total)
    assert [(gpu.peak_bytes_per_s, gpu.busy) for gpu in machine.gpus()] == [(peak, None)]


def test_a_partitioned_card_has_no_peak(machine):
    machine.card("74A1", 206141652992, current_compute_partition="CPX")
    assert [(gpu.partitioned, gpu.peak_bytes_per_s) for gpu in machine.gpus()] == [(True, None)]


def test_a_rocm_process_holds_only_the_card_that_has_its_memory(machine):
    machine.card("74A1", 206141652992)
    machine.card("74A1", 206141652992)
    machine.rocm_process(41, 8192, 170 * GIB)
    assert [gpu.process_bytes for gpu in machine.gpus()] == [None, {41: 170 * GIB}]


def test_a_vulkan_engine_is_found_by_its_descriptors_and_each_client_counts_once(machine):
    machine.card("744C", 24 * GIB)
    machine.card("744C", 24 * GIB)
    machine.vulkan_engine(41, 5, 0, 12, 2048)
    machine.vulkan_engine(41, 6, 1, 8 * 2**20, 2**20)
    machine.vulkan_engine(41, 7, 1, 8 * 2**20, 2**20)
    assert [gpu.process_bytes for gpu in machine.gpus()] == [None, {41: 8 * GIB}]


def test_in_a_container_the_engine_is_not_its_own_neighbour(machine):
    machine.card("744C", 24 * GIB)
    machine.rocm_process(90210, 8 * GIB)
    machine.vulkan_engine(41, 5, 0, 8 * 2**20, 0)
    assert machine.gpus()[0].process_bytes == {41: 8 * GIB}


def test_cards_that_cannot_be_told_apart_are_all_named(machine):
    machine.card("7550", 16 * GIB)
    assert [(gpu.name, gpu.peak_bytes_per_s) for gpu in machine.gpus()] == [
        ("AMD RX 9070 or RX 9070 XT", 640e9)
    ]


def test_a_laptop_s_integrated_gpu_counts_only_while_it_holds_a_model(machine):
    files = {"mem_info_vram_used": 514580480, "mem_info_gtt_used": 3946811392, "gpu_metrics": APU_METRICS}
    machine.card("150E", 536870912, **files)
    assert machine.gpus() == ()
    machine.vulkan_engine(41, 5, 0, 12, 3 * 2**20)
    (gpu,) = machine.gpus()
    assert (gpu.unified, gpu.process_bytes, gpu.peak_bytes_per_s) == (True, {41: None}, None)
    assert (gpu.memory_used_bytes, gpu.memory_total_bytes) == (514580480 + 3946811392, None)


def test_strix_halo_is_unified_and_has_its_peak_whatever_is_set_aside_for_it(machine):
    machine.card("1586", 536870912)
    assert [(gpu.unified, gpu.peak_bytes_per_s) for gpu in machine.gpus()] == [(True, 256e9)]


def test_a_card_that_sleeps_is_not_asked(machine):
    machine.card("7480", 8 * GIB, gpu_busy_percent=77, **{"power/runtime_status": "suspended"})
    assert machine.gpus()[0].busy == 0


def test_another_maker_s_card_is_passed_over_in_silence(machine, caplog):
    machine.card("46A6", "", driver="i915")
    assert (machine.gpus(), caplog.records) == ((), [])
