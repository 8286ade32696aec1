"""Readings of GPUs. A vendor is one file here that defines SOURCE, and is found by that alone."""

from __future__ import annotations

import importlib
import pkgutil

from meshtrace.hardware.gpu.vendor import GpuSource

_MODULES = [importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)]
SOURCES: list[type[GpuSource]] = [module.SOURCE for module in _MODULES if hasattr(module, "SOURCE")]
