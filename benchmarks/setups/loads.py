"""The loads, each with its right verdict. They are sized in seconds, by the engine's speed here."""

import random
from dataclasses import dataclass

LONG_S = 1.0  # Each load's main phase lasts about this long: four samples.
# The five calls before those that are judged: the seconds of each one's prompt and answer.
EARLIER_S = ((0.1, 0.5), (0.5, 0.15), (0.2, 0.3), (0.35, 0.4), (0.05, 0.2))
_WORDS = [
    "river",
    "stone",
    "garden",
    "window",
    "market",
    "letter",
    "winter",
    "doctor",
    "engine",
    "forest",
    "bridge",
    "table",
    "paper",
    "light",
    "horse",
    "water",
    "music",
    "field",
    "glass",
    "road",
    "house",
    "night",
    "train",
    "bread",
    "cloud",
    "island",
    "silver",
    "mountain",
    "school",
]
_STORY = "Write a long story."
# On a slow machine the calls take longer instead of shrinking to their fixed cost.
_LEAST_WORDS_PER_S, _LEAST_TOKENS_PER_S = 100, 20


@dataclass(frozen=True)
class Verdict:
    phase: str
    causes: tuple[str, ...]


@dataclass(frozen=True)
class Step:
    name: str
    call: tuple[str, int]
    right: Verdict | None = None
    ahead: tuple[tuple[str, int], ...] = ()
    head_start_s: float = 0
    unload: bool = False


class Loads:
    def __init__(self, kind, url):
        self._kind = kind
        self._random = random.Random(0)
        kind.time_a_call(url, self.prompt(8), 4)
        timed = [kind.time_a_call(url, self.prompt(100), 16) for _ in range(2)]
        self._words_per_s = max(one.prompt_tokens / one.prefill for one in timed)
        self._tokens_per_s = max(16 / one.decode for one in timed)

    def prompt(self, words):
        """New from its first word on, so that no cache holds it."""
        return f"{self._random.randrange(1000)} {' '.join(self._random.choices(_WORDS, k=words))}. {_STORY}"

    def call(self, prompt_s, answer_s):
        words = round(prompt_s * max(self._words_per_s, _LEAST_WORDS_PER_S))
        tokens = round(answer_s * max(self._tokens_per_s, _LEAST_TOKENS_PER_S))
        return self.prompt(min(words, 3000)), max(tokens, 2)

    def earlier(self):
        return [Step("earlier", self.call(*seconds)) for seconds in EARLIER_S]

    def long_prompt(self):
        return Step("long-prompt", self.call(1.5 * LONG_S, 0), Verdict("prefill", ("compute",)))

    def long_answer(self):
        # Whether memory or arithmetic binds so small a model differs from one CPU to the next.
        return Step("long-answer", self.call(0, 1.5 * LONG_S), Verdict("decode", ("saturated", "compute")))

    def queue(self):
        if slots := self._kind.slots:
            ahead = tuple(self.call(0, 2 * LONG_S / slots**0.5) for _ in range(slots))
        else:
            ahead = (self.call(2 * LONG_S, 0),)
        right = Verdict("engine_queue", ("overload" if slots else "prefill_interference",))
        return Step("queue", self.call(0, 0), right, ahead, head_start_s=0.3)

    def cold_start(self):
        """None for an engine that loads its model before it listens."""
        step = Step("cold-start", self.call(0, 0), Verdict("model_load", ("cold_load",)), unload=True)
        return step if self._kind.loads_on_demand else None


LOADS = {
    "long-prompt": Loads.long_prompt,
    "long-answer": Loads.long_answer,
    "queue": Loads.queue,
    "cold-start": Loads.cold_start,
}
