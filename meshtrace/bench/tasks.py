"""What is asked, and what an acceptable answer is."""

from __future__ import annotations

import json
import random
import re
from dataclasses import dataclass
from typing import Any

from meshtrace.errors import InputError
from meshtrace.report import files

# Common words, which nearly every tokeniser holds as one token each.
_WORDS = (  # noqa: SIM905
    "bank rent food paid loan cash month year tax bill fund rate cost home car water power school travel "
    "income saved spent small large early late first last account family market price share"
).split()
_SENTENCE_WORDS = 12
_KEYS = ("name", "prompt", "matches", "forbids", "json")


@dataclass(frozen=True)
class Task:
    name: str
    prompt: str
    matches: str = r"\S"
    forbids: str | None = None
    json: bool = False

    def rejection(self, answer: str) -> str | None:
        """Why the answer is not acceptable. It is recorded, so it quotes nothing of the answer."""
        if not re.search(self.matches, answer, re.IGNORECASE):
            return f"{self.name}: the answer does not match the task's pattern"
        if self.forbids and re.search(self.forbids, answer, re.IGNORECASE):
            return f"{self.name}: the answer matches the task's forbidden pattern"
        try:
            if self.json:
                json.loads(answer)
        except (ValueError, RecursionError):
            return f"{self.name}: the answer is not JSON"
        return None


def built_in(seed: int) -> list[Task]:
    """The tools' results are fixtures, written into the prompts."""
    draw = random.Random(seed)
    lakhs, years, percent = draw.randint(5, 90), draw.randint(2, 12), draw.randint(4, 9)
    value = str(round(lakhs * 100_000 * (1 + percent / 100) ** years))
    return [
        Task(
            "calculation",
            f"Project INR {lakhs} lakh for {years} years at {percent}%. The tool returned {value}. "
            "State that value in one sentence.",
            r"[, ]?".join(value),
        ),
        Task(
            "summary",
            "A family earns INR 90,000 a month, and pays 30,000 in rent and 12,000 on a car loan. "
            "Summarise its position in detail, and name its largest expense.",
            r"\brent",
        ),
        Task(
            "clarification",
            "I want a projection of my savings, but I have given no amount. Ask me for it.",
            r"\?",
        ),
        Task(
            "unavailable tool",
            "What is today's price of gold? The price tool is offline. Say so if you cannot answer.",
            r"cannot|can.t|unable|not (?:available|able|have)|unavailable|offline|don.t have",
        ),
    ]


def from_file(path: str) -> list[Task]:
    skipped = files.Skipped()
    tasks = [_task(path, number, value) for number, value, _ in files.values(path, skipped, lambda _: None)]
    for problem in skipped.listed:  # A mix with a task left out would measure something else.
        raise InputError(f"{path}, line {problem['line']}: {problem['reason']}")
    if not tasks:
        raise InputError(f"{path} has no task")
    return tasks


def filler(words: int, draw: random.Random) -> str:
    chosen = draw.choices(_WORDS, k=max(words, 0))
    return "".join(
        f"{' '.join(chosen[at : at + _SENTENCE_WORDS])}. " for at in range(0, len(chosen), _SENTENCE_WORDS)
    )


def _task(path: str, number: int, value: Any) -> Task:
    where = f"{path}, line {number}"
    if not isinstance(value, dict) or not isinstance(value.get("prompt"), str):
        raise InputError(f'{where}: a task needs a "prompt"')
    for key, held in value.items():
        if key not in _KEYS:
            raise InputError(f"{where}: {key!r} is not one of {', '.join(_KEYS)}")
        if not isinstance(held, bool if key == "json" else str):
            raise InputError(f"{where}: {key} must be {'true or false' if key == 'json' else 'a string'}")
        try:
            if key in ("matches", "forbids"):
                re.compile(str(held))
        except re.error as error:
            raise InputError(f"{where}: {key} is not a regular expression ({error})") from None
    return Task(**{"name": f"task {number}", **value})
