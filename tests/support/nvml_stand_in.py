"""Builds and loads the stand-in driver. The real pynvml then finds it by the library's name."""

import ctypes
import functools
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

NOT_SUPPORTED, GPU_IS_LOST, VERSION_MISMATCH = 3, 15, 18
GRAPHICS, MPS_CLIENT = 1, 2
MIB, GIB = 2**20, 2**30
_FIRST_INSTANCE = 8
# From the data sheets: bus width, memory clock, memory, PCIe generation, and the stated bandwidth.
CARDS = {
    "L4": (192, 6251, 24 * GIB, 4, 300e9),
    "T4": (256, 5001, 16 * GIB, 3, 320e9),
    "RTX 4090": (384, 10501, 24 * GIB, 4, 1008e9),
    "A100": (5120, 1593, 80 * GIB, 4, 2039e9),
    "H100": (5120, 2619, 80 * GIB, 5, 3350e9),
    # Its clock and its memory are what driver 590 answers in utkuozdemir/nvidia_gpu_exporter's captures.
    "H200": (6016, 3201, 143771 * MIB, 5, 4800e9),
}


@functools.cache
def _library():
    compiler = ["cc"] if shutil.which("cc") else [sys.executable, "-m", "ziglang", "cc"]
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "libnvidia-ml.so.1")
        flags = ["-shared", "-fPIC", "-fno-sanitize=all", f"-Wl,-soname,{built.name}"]
        subprocess.run([*compiler, *flags, "-o", built, Path(__file__).with_suffix(".c")], check=True)
        library = ctypes.CDLL(str(built))
    library.stand_in_set.argtypes = ctypes.c_int, ctypes.c_char_p, ctypes.c_double
    return library


class Driver:
    def __init__(self):
        import pynvml

        self.reset()
        pynvml.nvmlLib = _library()  # Also where the machine has a real driver.
        pynvml._nvmlGetFunctionPointer_cache.clear()

    def reset(self):
        _library().stand_in_reset()
        self.gpus = []

    def set(self, **figures):
        _set(-1, figures)

    def add(self, card="L4", **figures):
        gpu = Gpu(len(self.gpus))
        self.gpus.append(gpu)
        self.set(count=len(self.gpus))
        bus_bits, memory_mhz, total, generation, gpu.peak = CARDS[card]
        _library().stand_in_name(gpu.index, f"NVIDIA {card}".encode())
        gpu.set(bus_bits=bus_bits, memory_mhz=memory_mhz, total=total, gpm=card.startswith("H"))
        gpu.set(max_generation=generation, generation=generation, max_width=16, width=16)
        gpu.set(max_sm_mhz=2000, sm_mhz=1900)
        gpu.set(**figures)
        return gpu


class Gpu:
    def __init__(self, index):
        self.index = index
        self.uuid = f"{'GPU' if index < _FIRST_INSTANCE else 'MIG'}-{index:08}-0000-0000-0000-000000000000"

    def partition(self, *sizes_mib):
        """Turns MIG on, and gives the instances. Only one card can have them."""
        instances = [Gpu(_FIRST_INSTANCE + index) for index in range(len(sizes_mib))]
        self.set(mig=1, **{f"instance{index}": 0 for index in range(7)})
        for index, (instance, size_mib) in enumerate(zip(instances, sizes_mib, strict=True)):
            self.set(**{f"instance{index}": instance.index})
            instance.set(instance=1, total=size_mib * MIB)
        return instances

    def set(self, **figures):
        _set(self.index, figures)

    def runs(self, *processes):
        """Each is a pid, its bytes, its percentage of the GPU's time, and its kind unless that is CUDA."""
        self.set(processes=len(processes), used=sum(max(process[1], 0) for process in processes))
        for index, process in enumerate(processes):
            figures = zip(("pid", "bytes", "percent", "kind"), (*process, 0), strict=False)
            self.set(**{f"{key}{index}": value for key, value in figures})


def _set(index, figures):
    for key, value in figures.items():
        _library().stand_in_set(index, key.encode(), value)
