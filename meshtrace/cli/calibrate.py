"""`meshtrace calibrate`"""

from __future__ import annotations

import argparse
import importlib.util
from dataclasses import replace

import psutil
from rich.console import Console

from meshtrace import units
from meshtrace.cli import terminal
from meshtrace.errors import InputError
from meshtrace.hardware import calibration, ceilings, gpu
from meshtrace.hardware.sampler import Sampler
from meshtrace.records.hardware import Ceilings

# Other work takes cores and bandwidth from the measurement. Too low a ceiling makes decode look saturated.
_MOST_BUSY_SHARE = 0.25


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="measure even though the machine is busy")


def run(arguments: argparse.Namespace) -> int:
    console = terminal.console()
    if not arguments.force and (busy_share := _busy_share()) > _MOST_BUSY_SHARE:
        raise InputError(
            f"the CPUs are {busy_share:.0%} busy, so the ceiling would come out too low. "
            "Run `meshtrace calibrate` while the machine is idle, or pass --force."
        )
    cores = ceilings.usable_cores()
    try:
        with console.status(f"Reading memory on {units.plural(cores, 'core')}"):
            dram = ceilings.dram_bytes_per_s(cores)
    except ceilings.MeasurementError as error:
        raise InputError(str(error)) from error
    console.print(f"DRAM  {units.rate(dram)} on {units.plural(cores, 'core')}")

    try:
        earlier = calibration.load()  # A GPU's figures stay, though this environment may lack torch.
    except calibration.CalibrationError:
        earlier = Ceilings()
    measured = replace(
        earlier, dram_bytes_per_s=dram, cores=cores, cache_bytes=ceilings.cache_bytes(), rough=False
    )
    measured = _with_gpus(console, measured) if _has_gpu() else measured
    try:
        console.print(terminal.text(f"Saved in {calibration.save(measured)}", "dim"), soft_wrap=True)
    except OSError as error:
        raise InputError(
            f"cannot write {calibration.path()}: {error.strerror}. Set XDG_CACHE_HOME."
        ) from error
    return 0


def _busy_share() -> float:
    """The quietest of a few looks, so that a passing burst does not count."""
    least = 1.0
    for _ in range(5):
        least = min(least, psutil.cpu_percent(0.3) / 100)
        if least <= _MOST_BUSY_SHARE:
            break
    return least


def _has_gpu() -> bool:
    return bool(Sampler([source() for source in gpu.SOURCES], 1).sample().gpus)


def _with_gpus(console: Console, measured: Ceilings) -> Ceilings:
    if importlib.util.find_spec("torch") is None:
        console.print("HBM and PCIe were not measured: that needs torch. The GPU's specification is used.")
        return measured
    hbm, pcie = dict(measured.hbm_bytes_per_s), dict(measured.pcie_bytes_per_s)
    try:
        import torch

        if not torch.cuda.is_available():
            raise RuntimeError("torch sees no GPU")
        for uuid, hbm[uuid], pcie[uuid] in ceilings.gpu_bytes_per_s(torch):
            console.print(f"HBM   {units.rate(hbm[uuid])} on {uuid}\nPCIe  {units.rate(pcie[uuid])} into it")
    except (RuntimeError, OSError, ImportError, AttributeError) as error:
        console.print(terminal.text(f"HBM and PCIe were not measured: {str(error).partition(chr(10))[0]}"))
    return replace(measured, hbm_bytes_per_s=hbm, pcie_bytes_per_s=pcie)
