"""Stores this machine's measured ceilings."""

from __future__ import annotations

import hashlib
import json
import os
import platform
from datetime import datetime, timezone
from functools import cache, cached_property
from pathlib import Path

import psutil

from meshtrace import faults
from meshtrace.hardware.source import read_text
from meshtrace.records import codec
from meshtrace.records.hardware import Ceilings

SCHEMA = 1


class CalibrationError(ValueError):
    pass


@cache
def machine() -> str:
    """Names the hardware, not the host: containers on one machine, and identical nodes, share a result."""
    rows = (line.partition(":") for line in (read_text("/proc/cpuinfo") or "").splitlines())
    cpu = dict.fromkeys(
        value.strip() for key, _, value in rows if key.strip() in ("model name", "cpu family", "model")
    )
    board = (read_text("/sys/class/dmi/id/product_name") or "").strip()
    ram_gib = round(psutil.virtual_memory().total / 2**30)
    parts = (
        platform.machine(),
        "/".join(cpu) or platform.node(),
        board,
        f"{psutil.cpu_count()} CPUs",
        f"{ram_gib} GiB",
    )
    return ", ".join(filter(None, parts))


def path() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    key = hashlib.sha256(machine().encode()).hexdigest()[:12]
    return Path(home, "meshtrace", f"calibration-{key}.json")


def save(ceilings: Ceilings) -> Path:
    measured_at = datetime.now(timezone.utc).isoformat(timespec="seconds")
    stored = {
        "schema": SCHEMA,
        "machine": machine(),
        "measured_at": measured_at,
        **codec.encode(ceilings, defaults=True),
    }
    target = path()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_suffix(f".{os.getpid()}.tmp")
    draft.write_text(json.dumps(stored, indent=2) + "\n", encoding="utf-8")
    draft.replace(target)
    return target


def load() -> Ceilings:
    """Empty where this machine has not been calibrated. Raises CalibrationError for a bad file."""
    source = path()
    try:
        stored = json.loads(source.read_bytes())
        if stored["schema"] != SCHEMA:
            raise ValueError(f"its schema is {stored['schema']!r}, and this version reads {SCHEMA}")
        return check(codec.decode(Ceilings, stored)) if stored["machine"] == machine() else Ceilings()
    except FileNotFoundError:
        return Ceilings()
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else error
        raise CalibrationError(f"{source} is unusable ({reason}); run `meshtrace calibrate`") from error


def check(ceilings: Ceilings) -> Ceilings:
    """Raises ValueError."""
    by_gpu = (*ceilings.hbm_bytes_per_s.values(), *ceilings.pcie_bytes_per_s.values())
    for figure in (ceilings.dram_bytes_per_s, ceilings.cores, ceilings.cache_bytes, *by_gpu):
        if figure is not None and figure <= 0:
            raise ValueError(f"{figure} is not a positive number")
    return ceilings


class StoredCeilings:
    """Follows the file, so that a running app gains from a calibration made after it started."""

    def __init__(self) -> None:
        self._version: int | None = None
        self._ceilings = Ceilings()

    @cached_property
    def _path(self) -> Path:
        return path()

    def current(self) -> Ceilings:
        try:
            version = self._path.stat().st_mtime_ns
        except OSError:
            return Ceilings()
        if version != self._version:
            self._version = version
            try:
                self._ceilings = load()
            except CalibrationError as error:
                self._ceilings = Ceilings()
                faults.warn_once("calibration", str(error))
        return self._ceilings
