"""An engine's performance settings: how each is spelt, read and changed.

A name that starts with "-" is a flag, an upper-case one is a variable, and any other is a request's option.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from meshtrace.records.model import SettingChange

# What the evidence may ask for. The comments say what its amount is.
Setting = Literal[
    "attention",
    "batch_size",  # At least so many prompt tokens in a step.
    "batch_threads",  # Threads for prompts, where those are set apart.
    "context",  # Tokens of one prompt and its answer.
    "cpu_weight_type",  # As `weight_type`, where a CPU computes.
    "exact_context",  # Tokens, also where they are fewer than now.
    "gpu_layers",  # Free bytes on the GPU.
    "graphs",
    "keep_loaded",
    "kv_memory",  # Tokens of all sequences at once.
    "kv_type",  # To 8 bits.
    "loaded_models",
    "prefill_chunk",  # At most so many prompt tokens in a step.
    "prefix_cache",  # Tokens of all active conversations.
    "reasoning",
    "slots",  # Calls at once.
    "tensor_parallel",  # GPUs.
    "threads",
    "weight_type",  # The type that the weights are converted to as they load.
]
EngineSettings = Mapping[str, str]

# These two keys of `EngineSettings` are no options.
COMPLETE = "complete"  # The engine's process was read, so an option that is not listed has its default.
PROTOCOL = "protocol"  # Of the call whose options are included.
HEADROOM = 1.25  # Prompts grow and loads vary. A judgement, not a fit.

_OFF = frozenset(("0", "false", "off", "disabled"))
# A number with a unit, a list of cores, or a word. Never a path, and too short for a key.
_PLAIN = re.compile(r"-?[0-9][\w.,-]{0,15}|[A-Za-z]\w{0,11}")


@dataclass(frozen=True)
class Option:
    spellings: str  # Those that win come first. Of a flag's aliases, the first is the one to show.
    default: str | None = None
    is_switch: bool = False  # Its flags take no value, and its variable is removed to turn it off.

    @property
    def names(self) -> list[str]:
        return self.spellings.split()

    def given_as(self, settings: EngineSettings) -> str | None:
        return next((name for name in self.names if name in settings), None)

    def value(self, settings: EngineSettings) -> str | None:
        name = self.given_as(settings)
        return settings[name] if name else self.default if COMPLETE in settings else None

    def number(self, settings: EngineSettings) -> float | None:
        """vLLM takes "2k" for 2,000 and "2K" for 2,048."""
        found = re.fullmatch(r"(-?[0-9]+(?:\.[0-9]+)?)([kKmMgG]?)", self.value(settings) or "")
        if found is None:
            return None
        power = " kmg".index(found[2].lower() or " ")
        return float(found[1]) * float((1024 if found[2].isupper() else 1000) ** power)

    def count(self, settings: EngineSettings) -> int | None:
        """Engines take zero or less to mean that they should choose."""
        return max(int(self.number(settings) or 0), 0) or None

    def seconds(self, settings: EngineSettings) -> float | None:
        """Of "90" or "1m30s". None for a negative time, which means never."""
        text = self.value(settings) or ""
        parts = re.findall(r"([0-9]+(?:\.[0-9]+)?)(ms|[smh]|$)", text)
        if not parts or text.startswith("-"):
            return None
        return sum(float(number) * {"ms": 1e-3, "m": 60, "h": 3600}.get(unit, 1) for number, unit in parts)

    def is_off(self, settings: EngineSettings) -> bool:
        name = self.given_as(settings)
        return name is not None and (self._is_bare(name) or self.is_switch or settings[name].lower() in _OFF)

    def to(self, settings: EngineSettings, value: object, also: str = "") -> SettingChange | None:
        """It is changed where it is set, since that place may win over the others."""
        name, current = self.given_as(settings) or self.names[0], self.value(settings)
        return None if current == str(value) else SettingChange(name, current, str(value), also)

    def at_least(self, settings: EngineSettings, wanted: float) -> SettingChange | None:
        current = self.count(settings)
        return self.to(settings, math.ceil(wanted)) if current and current < wanted else None

    def at_most(self, settings: EngineSettings, wanted: float) -> SettingChange | None:
        current = self.count(settings)
        return self.to(settings, int(wanted)) if current and current > wanted >= 1 else None

    def removed(self, settings: EngineSettings, also: str = "") -> SettingChange | None:
        name = self.given_as(settings)
        return SettingChange(name, settings[name], None, also) if name else None

    def turned_on(self, settings: EngineSettings) -> SettingChange | None:
        """For what is on by default."""
        if not self.is_off(settings):
            return None
        name = self.given_as(settings) or ""
        if self.is_switch or self._is_bare(name):
            return self.removed(settings)
        return self.to(settings, self.default or "true")

    def read(self, command: Sequence[str], environment: EngineSettings) -> dict[str, str]:
        flags = [name for name in self.names if name.startswith("-")]
        found = {name: environment[name] for name in self.names if name.isupper() and name in environment}
        found = {name: value.strip("\"' ") for name, value in found.items()}  # A compose file keeps quotes.
        found = {name: value for name, value in found.items() if not (self.is_switch and value in _OFF)}
        for word, following in zip(command, [*command[1:], ""], strict=False):
            typed, joined, value = word.partition("=")
            flag = typed.replace("_", "-")
            if flag in flags and self._is_bare(flag):
                found = {flag: ""}
            elif flag in flags:
                found = {flags[0]: value if joined else following}
            elif {flag.replace("--", "--no-", 1), flag.replace("--no-", "--", 1)} & {*flags}:
                found = {}  # Its opposite came later.
        plain = {name: value for name, value in found.items() if _PLAIN.fullmatch(value)}
        return dict.fromkeys(found, "") | plain

    def _is_bare(self, name: str) -> bool:
        """Whether it counts by its presence alone."""
        return "_NO_" in name or (name.startswith("-") and (self.is_switch or "--no-" in self.spellings))


def read(options: Iterable[Option], command: Sequence[str], environment: EngineSettings) -> dict[str, str]:
    """Only what is set, and only of these options."""
    found = {COMPLETE: ""} if command else {}
    for option in options:
        found |= option.read(command, environment)
    return found


def variables(options: Iterable[Option]) -> tuple[str, ...]:
    return tuple(name for option in options for name in option.names if name.isupper() and name[0] != "-")


def rounded_up(amount: float) -> int:
    """A power of two, with room to grow."""
    return 1 << math.ceil(math.log2(max(amount * HEADROOM, 1)))


def larger_context(wanted: float, current: int | None, trained: int | None) -> int | None:
    """None where the context holds so many tokens already, or the model could not."""
    if not current or wanted <= current or (trained and wanted > trained):
        return None
    return min(rounded_up(wanted), trained or rounded_up(wanted))
