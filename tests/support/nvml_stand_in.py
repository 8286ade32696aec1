"""Builds and loads the stand-in driver. The real pynvml then finds it by the library's name."""

import ctypes
import functools
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

NOT_SUPPORTED, GPU_IS_LOST, VERSION_MISMATCH = 3, 15, 18
GIB = 2**30
# From the data sheets: bus width, memory clock, memory, PCIe generation, and the stated bandwidth.
CARDS = {
    "L4": (192, 6251, 24 * GIB, 4, 300e9),
    "T4": (256, 5001, 16 * GIB, 3, 320e9),
    "RTX 4090": (384, 10501, 24 * GIB, 4, 1008e9),
    "A100": (5120, 1593, 80 * GIB, 4, 2039e9),
    "H100": (5120, 2619, 80 * GIB, 5, 3350e9),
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
        gpu.set(bus_bits=bus_bits, memory_mhz=memory_mhz, total=total, gpm=card == "H100")
        gpu.set(max_generation=generation, generation=generation, max_width=16, width=16)
        gpu.set(max_sm_mhz=2000, sm_mhz=1900)
        gpu.set(**figures)
        return gpu


class Gpu:
    def __init__(self, index):
        self.index = index
        self.uuid = f"GPU-{index:08}-0000-0000-0000-000000000000"

    def set(self, **figures):
        _set(self.index, figures)

    def runs(self, *processes):
        """Each is a pid, its bytes, and its percentage of the GPU's time."""
        self.set(processes=len(processes), used=sum(max(size, 0) for _, size, _ in processes))
        for index, (pid, size, percent) in enumerate(processes):
            self.set(**{f"pid{index}": pid, f"bytes{index}": size, f"percent{index}": percent})


def _set(index, figures):
    for key, value in figures.items():
        _library().stand_in_set(index, key.encode(), value)
