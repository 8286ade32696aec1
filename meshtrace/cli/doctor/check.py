"""One row of the output."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal
from urllib.parse import urlsplit

from meshtrace.records.model import SettingChange

CALIBRATE = "run `meshtrace calibrate` while the machine is idle"
NO_RUN_QUEUE = "its wait for a core cannot be read, so compute-bound work cannot be diagnosed"
WITHOUT_A_CEILING = "so slow decode on the CPU cannot be diagnosed"


@dataclass(frozen=True)
class Check:
    subject: str
    # "slow": it slows calls now. "note": it has done so, or may. Only what is broken fails the command.
    state: Literal["ok", "note", "slow", "absent", "broken"]
    finding: str
    remedy: str = ""
    setting: SettingChange | None = None


def as_step(sentence: str) -> str:
    """A remedy follows a colon."""
    return sentence[:1].lower() + sentence[1:]


def without_credentials(url: str) -> str:
    return urlsplit(url if "://" in url else f"//{url}").netloc.rpartition("@")[2]
