"""One row of the output."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal
from urllib.parse import urlsplit

CALIBRATE = "run `meshtrace calibrate` while the machine is idle"


@dataclass(frozen=True)
class Check:
    subject: str
    state: Literal["ok", "absent", "broken"]  # Only what is broken fails the command.
    finding: str
    remedy: str = ""


def without_credentials(url: str) -> str:
    return urlsplit(url if "://" in url else f"//{url}").netloc.rpartition("@")[2]
