"""The registry of causes. A cause is one file here that defines RULES, and is found by that alone."""

from __future__ import annotations

import importlib
import pkgutil

from meshtrace.diagnosis.rule import Cause, Rule
from meshtrace.records.timeline import PHASES, Phase

_MODULES = [importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)]
RULES: list[Rule] = sorted(
    (rule for module in _MODULES for rule in getattr(module, "RULES", ())),
    key=lambda rule: (rule.order, rule.cause.name),
)
RULES_BY_PHASE: dict[Phase, list[Rule]] = {
    phase: [rule for rule in RULES if phase in rule.phases] for phase in PHASES
}
CAUSES: dict[str, Cause] = {rule.cause.name: rule.cause for rule in RULES}
