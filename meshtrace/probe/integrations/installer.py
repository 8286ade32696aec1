"""Applies the integrations, and takes them off again."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable, Collection
from types import ModuleType

import wrapt

from meshtrace import faults
from meshtrace.probe.integrations import INTEGRATIONS
from meshtrace.probe.integrations.patches import Patches


class Integrations:
    """Patches each library when it is imported, or at once if it already is. It imports none itself."""

    def __init__(self, names: Collection[str]) -> None:
        self._installed: list[Patches] = []
        self._removed = False
        for name in names:
            for module, installer in INTEGRATIONS[name].items():
                wrapt.register_post_import_hook(self._hook(installer), module)

    def remove(self) -> None:
        self._removed = True
        while self._installed:
            self._installed.pop().undo()

    def _hook(self, installer: str) -> Callable[[ModuleType], None]:
        def install(library: ModuleType) -> None:
            if self._removed or _hides_a_standard_module(library):
                return
            file, _, function = installer.partition(":")
            patches = Patches()
            try:
                tap = importlib.import_module(f"{__package__}.{file}")
                getattr(tap, function)(library, patches)
                self._installed.append(patches)
            except Exception as error:  # This runs inside the app's own `import`.
                patches.undo()
                faults.drop("integration_off")
                faults.warn_once(
                    library.__name__,
                    f"this version of {library.__name__} is not supported, so it is not traced ({error!r})",
                )

        return install


def import_all() -> None:
    """Whatever the probe would import later, for an app whose modules would then hide Python's."""
    installers = (one for modules in INTEGRATIONS.values() for one in modules.values())
    ours = ("probe.wrappers", "probe.declared", "records.verdict", "stderr")
    taps = (f"{__package__}.{one.partition(':')[0]}" for one in installers)
    for module in ("logging", *taps, *(f"meshtrace.{one}" for one in ours)):
        importlib.import_module(module)


def _hides_a_standard_module(module: ModuleType) -> bool:
    """Such as a queue.py beside the script, which hides Python's."""
    is_named_so = module.__name__ in sys.stdlib_module_names
    folder = os.path.dirname(getattr(module, "__file__", None) or os.__file__)
    return is_named_so and folder != os.path.dirname(os.__file__)
