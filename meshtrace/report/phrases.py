"""The phrases of `--what-if`: changes as a person says them."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence

from meshtrace import units
from meshtrace.diagnosis.what_if import Change
from meshtrace.errors import InputError
from meshtrace.records.timeline import PHASES, WAITING_PHASES

EXAMPLES = (
    '"tool search twice as fast", "prefill 3x faster", "half the output tokens", "30% fewer prompt tokens", '
    '"weights of 4 GB", "half the weights", "300 GB/s", "no queue", "no model load", '
    'or an action of the report, such as more_replicas or "add replicas"'
)
_WORDS = {"half": 0.5, "a third": 1 / 3, "a quarter": 0.25, "twice": 2, "double": 2, "triple": 3}
_WORDS |= {word: value for value, word in enumerate(("two", "three", "four", "five"), 2)} | {"ten": 10}
_AMOUNT = rf"(?P<amount>{'|'.join(_WORDS)}|\d*\.?\d+ ?%?)(?: ?(?:x|×|times))?"  # noqa: RUF001
_FILLER = frozenset(("a", "an", "the", "of", "in", "on", "to", "for", "with", "its", "make", "use"))


def parse(text: str) -> tuple[Change, list[str]]:
    """Several phrases add up to one change. Also gives the others, which may name actions."""
    change, others = Change(), []
    for phrase in re.split(r"\s*(?:,\s+(?:and\s+)?|\s+and\s+|;)\s*", " ".join(text.split())):
        for pattern, apply in _FORMS:
            if found := re.fullmatch(pattern, phrase, re.IGNORECASE):
                try:
                    apply(change, found)
                except units.QuantityError as error:
                    raise InputError(f"--what-if: {error}") from None
                break
        else:
            others.append(phrase)
    return change, others


def action_named(phrase: str, texts: Mapping[str, str]) -> str:
    """`texts` has the actions by id. A phrase is an id, or words of an id and of its text's first clause."""
    kinds = {name: name.partition(":")[0] for name in texts}
    words = _words(phrase)
    if phrase in texts:
        return phrase
    if same := [name for name in (*kinds.values(), *texts) if _words(name) == words]:
        return same[0]
    alike = [
        name
        for name, text in texts.items()
        if len(words) > 1 and words <= _words(name) | _words(re.split(r"[,:(]", text)[0])
    ]
    if len({kinds[name] for name in alike}) == 1:
        return alike[0] if len(alike) == 1 else kinds[alike[0]]
    if alike:
        raise InputError(f"--what-if: {phrase!r} could mean any of {', '.join(sorted(alike))}")
    raise InputError(
        f"--what-if does not understand {phrase!r}. It takes {EXAMPLES}.\n"
        f"The actions that apply to these requests are: {', '.join(sorted(texts)[:50]) or 'none'}"
    )


def _words(text: str) -> set[str]:
    return {word.removesuffix("s") for word in re.findall(r"[^\W_]+", text.lower()) if word not in _FILLER}


def _amount(found: re.Match[str]) -> float:
    text = found["amount"].lower()
    if text in _WORDS:
        return _WORDS[text]
    return units.parse_share(text) if text.endswith("%") else units.parse_number(text)


def _speed(change: Change, found: re.Match[str]) -> None:
    amount, how = _amount(found), found["how"].lower()
    if "%" in found["amount"] and not how.startswith("as"):
        amount += 1
    if not amount:
        raise units.QuantityError("a speed must be above zero")
    scale = amount if "slow" in how else 1 / amount
    subject = found["subject"].strip("\"'")
    phase = subject.lower().replace(" ", "_").removeprefix("all_").replace("tools", "tool")
    if phase in PHASES and not found["tool"]:
        change.phases[phase] = change.phases.get(phase, 1) * scale
    else:
        change.tools[subject] = scale


def _size(change: Change, found: re.Match[str]) -> None:
    amount, direction, what = _amount(found), (found["direction"] or "").lower(), found["what"].lower()
    if direction and "%" in found["amount"]:
        amount = 1 + amount if direction == "more" else 1 - amount
    elif direction in ("fewer", "less") and amount > 1:
        amount = 1 / amount
    if not 0 < amount <= 20:
        raise units.QuantityError("give the size as a share of the present one, such as half or 30% fewer")
    if what in ("output", "answer"):
        change.output_tokens *= amount
    elif what == "weights":
        change.weights *= amount
    else:
        change.prompt_tokens *= amount


def _weights(change: Change, found: re.Match[str]) -> None:
    change.weight_bytes = units.parse_size(found[1])


def _bandwidth(change: Change, found: re.Match[str]) -> None:
    change.bytes_per_s = units.parse_rate(found[1])


def _without(phases: Sequence[str]) -> Callable[[Change, re.Match[str]], None]:
    return lambda change, _: change.phases.update(dict.fromkeys(phases, 0))


_FORMS: tuple[tuple[str, Callable[[Change, re.Match[str]], None]], ...] = (
    (
        rf"(?:make )?(?P<tool>(?:the )?tool )?(?P<subject>.+?)(?: is| were)? {_AMOUNT} "
        r"(?P<how>as fast|faster|as slow|slower)",
        _speed,
    ),
    (
        rf"{_AMOUNT}(?: (?P<direction>fewer|less|more))?(?: of)?(?: the| as many)? "
        r"(?P<what>output|answer|prompt|input|context|weights)(?: tokens| length)?",
        _size,
    ),
    (r"(?:weights|model)(?: of| at)? (\d.*)", _weights),
    (r"(?:bandwidth (?:of )?)?(\d.*(?:/s|ps))(?: of bandwidth)?", _bandwidth),
    (r"no (?:queue|queueing|wait|waiting)", _without(WAITING_PHASES)),
    (r"no (?:model[ _]load|cold start)s?", _without(("model_load",))),
)
