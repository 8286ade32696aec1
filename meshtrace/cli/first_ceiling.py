"""The rough DRAM ceiling that `run`, `monitor` and `demo` take on a machine that has none."""

from __future__ import annotations

import argparse
import os
import sys
from dataclasses import replace

import psutil

from meshtrace import settings, units
from meshtrace.export.console import printable
from meshtrace.hardware import calibration, ceilings

_LOOK_S = 0.1
_LOOKS = 2  # So that a passing burst does not count.
# A few cores can take much of a large host's bandwidth, so the share that may be busy is small.
_MOST_BUSY_CORES = 0.4
_MOST_BUSY_SHARE = 0.03


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--no-calibrate",
        action="store_true",
        help="do not measure a first DRAM ceiling; the same as MESHTRACE_CALIBRATE=0",
    )


def take(arguments: argparse.Namespace) -> None:
    """It never stops the command."""
    if not settings.may_calibrate() or arguments.no_calibrate:
        return
    try:
        if calibration.load().dram_bytes_per_s:
            return
        calibration.path().parent.mkdir(parents=True, exist_ok=True)
        if not os.access(calibration.path().parent, os.W_OK):
            raise PermissionError
        if not _is_idle():
            raise ceilings.MeasurementError("the machine is busy")
        cores = ceilings.usable_cores()
        dram = ceilings.rough_dram_bytes_per_s(cores)
        stored = calibration.load()  # `meshtrace calibrate` may have finished meanwhile.
        if stored.dram_bytes_per_s:
            return
        cached = ceilings.cache_bytes()
        calibration.save(replace(stored, dram_bytes_per_s=dram, cores=cores, cache_bytes=cached, rough=True))
        said = f"measured a rough DRAM ceiling of {units.rate(dram)}. `meshtrace calibrate` refines it."
    except calibration.CalibrationError:  # Whatever reads the file says so.
        return
    except ceilings.MeasurementError as error:
        said = f"no DRAM ceiling was measured: {error}. Run `meshtrace calibrate` while the machine is idle."
    except OSError:
        said = (
            f"no DRAM ceiling was measured: {calibration.path().parent} is not writable. Set XDG_CACHE_HOME."
        )
    print(
        f"meshtrace: {printable(said)} (MESHTRACE_CALIBRATE=0 turns this off.)", file=sys.stderr, flush=True
    )


def _is_idle() -> bool:
    most_share = _MOST_BUSY_CORES / (psutil.cpu_count() or 1) + _MOST_BUSY_SHARE
    return any(psutil.cpu_percent(_LOOK_S) / 100 <= most_share for _ in range(_LOOKS))
