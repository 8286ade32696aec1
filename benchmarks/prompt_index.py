"""The prompt index: its reusable tokens on recorded conversations, and its cost at scale."""

from __future__ import annotations

import argparse
import gc
import json
import random
import string
import time
from collections.abc import Iterator
from itertools import count, takewhile
from multiprocessing import Pool
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from meshtrace.calls.prompts.reuse import PromptComparer, PromptHistory, SentPrompt
from meshtrace.protocols.prompt_parts import DigestCache
from meshtrace.protocols.reply import Reply
from meshtrace.protocols.request_body import read_request_body
from meshtrace.protocols.routes import ROUTES
from meshtrace.records.prompts import PromptReuse

_CHARS_PER_TOKEN = 4
_TOKENS, _MESSAGES = 100_000, 130  # A recorded coding agent adds about 1,500 tokens with each two messages.
_draw = random.Random(0)
_WORDS = ["".join(_draw.choices(string.ascii_lowercase, k=_draw.randint(2, 8))) for _ in range(5000)]


class Analyser:
    def __init__(self) -> None:
        self._digests, self._known, self._clock = DigestCache(), PromptHistory(), count(1)
        self._comparer = PromptComparer(self._digests)

    def send(self, body: bytes, model: str = "m", tokens: int | None = None) -> PromptReuse:
        prompt = read_request_body(ROUTES["/v1/messages"], body, self._digests).prompt
        sent = SentPrompt(prompt, next(self._clock), next(self._clock), Reply(input_tokens=tokens))
        reuse = self._comparer.compare(("engine", model), self._known, sent)
        assert reuse
        return reuse


def _body(texts: list[str]) -> bytes:
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return json.dumps({"model": "m", "messages": messages}).encode()


def _lines(draw: random.Random, tokens: int) -> str:
    """A word is a token. Lines are as short as those of code."""
    words = draw.choices(_WORDS, k=tokens)
    return "".join(word + ("\n" if draw.random() < 1 / 7 else " ") for word in words)


def _calls(requests: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for request in requests:
        yield from [request] if "hash_ids" in request else _calls(request.get("requests", []))


def _reusable(analyser: Analyser, file: Path, blocks_per_message: int) -> Iterator[tuple[float, int]]:
    """For each call, the index's tokens and the block ids'."""
    trace = json.loads(file.read_text())
    size, texts = trace["block_size"], dict[int, str]()
    seen: set[tuple[str, int]] = set()
    for call in _calls(trace["requests"]):
        ids, model = call["hash_ids"], call["model"]
        for block in set(ids) - texts.keys():
            texts[block] = _lines(random.Random(f"{file.name} {block}"), size)
        starts = range(0, len(ids), blocks_per_message)
        messages = ["".join(texts[block] for block in ids[at : at + blocks_per_message]) for at in starts]
        messages[-1] += _lines(_draw, max(call["in"] - size * len(ids), 0))
        reuse = analyser.send(_body(messages), model, call["in"])
        true_blocks = len(list(takewhile(seen.__contains__, ((model, block) for block in ids))))
        seen.update((model, block) for block in ids)
        yield reuse.prefix_share * call["in"], size * true_blocks


def recorded(folder: Path) -> None:
    files = sorted(folder.glob("*.json"))
    if not files:
        raise SystemExit(f"{folder} holds no trace of kv-cache-tester's format")
    for name, blocks in (("messages of 12 blocks", 12), ("one message", 10**9)):
        analyser = Analyser()
        calls = [one for file in files for one in _reusable(analyser, file, blocks)]
        errors = [abs(found - true) / max(true, 1) for found, true in calls]
        within = sum(error <= 0.05 for error in errors)
        print(f"As {name}: {within} of {len(calls)} calls within 5%; the worst is off by {max(errors):.2%}")


def _at_scale(conversations: int) -> float:
    lines = _lines(_draw, 60_000).splitlines()

    def text(seed: str, tokens: float) -> str:
        chosen = random.Random(seed).choices(lines, k=int(tokens / 8))
        return "\n".join(chosen)[: int(tokens * _CHARS_PER_TOKEN)]

    def history(number: int) -> list[str]:
        return [text(f"{number} {at}", _TOKENS / _MESSAGES) for at in range(_MESSAGES - 1)]

    def cost_s(texts: list[str], least_share: float) -> float:
        body = _body(texts)
        began_s = time.process_time()
        reuse = analyser.send(body)
        assert reuse.prefix_share >= least_share, "The index forgot a conversation."
        return time.process_time() - began_s

    gc.collect()
    analyser, before = Analyser(), psutil.Process().memory_info().rss
    first_s = median(cost_s(history(number), 0) for number in range(conversations))
    turn_s, sampled = {}, range(0, conversations, max(conversations // 90, 1))
    for at, tokens in enumerate((100, 1000, 10_000)):
        chats = ([*history(one), text(f"a{one}", 20), text(f"q{one}", tokens)] for one in sampled[at::3])
        turn_s[tokens] = median(cost_s(chat, 0.85) for chat in chats)
    grown = psutil.Process().memory_info().rss - before
    print(f"{conversations:,} conversations of {_TOKENS:,} tokens: the process grew by {grown / 1e6:.0f} MB")
    print(f"  all new: {first_s * 1e3:.1f} ms of CPU")
    for tokens, seconds in turn_s.items():
        print(f"  {tokens:,} new tokens: {seconds / first_s:.1%} of that", flush=True)
    return turn_s[1000]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recorded", type=Path, help="a folder of traces in kv-cache-tester's format")
    parser.add_argument("--conversations", type=int, nargs="*", default=[2000, 200])
    arguments = parser.parse_args()
    if arguments.recorded:
        recorded(arguments.recorded)
        return
    sizes = sorted(arguments.conversations, reverse=True)
    with Pool(1, maxtasksperchild=1) as processes:  # Memory that one size has freed would hide the next's.
        costs_s = processes.map(_at_scale, sizes, chunksize=1)
    if len(sizes) > 1:
        print(
            f"A turn costs {costs_s[0] / costs_s[-1]:.2f} times as much at {sizes[0]:,} as at {sizes[-1]:,}"
        )


if __name__ == "__main__":
    main()
