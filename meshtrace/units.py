"""Sizes, rates, counts and times, as people read them and as they type them. An ambiguous one is refused."""

from __future__ import annotations

import re

from meshtrace import limits

_FIGURE = re.compile(r"\s*((?:\d[\d,_]*\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?)\s*(.*?)\s*", re.IGNORECASE)
_PREFIXES = "kmgt"
NS_PER_S = 1_000_000_000
CHARS_PER_TOKEN, TOKENS_PER_WORD = 4, 1.3  # In English. Code has more tokens.
_TIME_SPELLINGS = {  # By the unit's length in seconds.
    1e-9: ("ns", "nanos", "nanoseconds"),
    1e-6: ("us", "µs", "micros", "microseconds"),
    1e-3: ("ms", "msec", "millis", "milliseconds"),
    1.0: ("s", "sec", "secs", "second", "seconds"),
    60.0: ("m", "min"),
    3600.0: ("h",),
    86400.0: ("d",),
}
_TIME_UNITS_S = {word: unit_s for unit_s, words in _TIME_SPELLINGS.items() for word in words}


class QuantityError(ValueError):
    pass


def to_ns(duration_s: float | None) -> int:
    return round((duration_s or 0) * NS_PER_S)


def number(value: float) -> str:
    """Three significant digits, without an exponent."""
    if abs(value) >= 99.95:
        return f"{value:,.0f}"
    return f"{value:.3g}" if abs(value) >= 0.001 else "0"


def size(count_bytes: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count_bytes >= scale:
            return f"{number(count_bytes / scale)} {unit}"
    return f"{count_bytes:.0f} B"


def rate(bytes_per_s: float) -> str:
    return f"{size(bytes_per_s)}/s"


def seconds(duration_s: float) -> str:
    return f"{number(duration_s)} s" if duration_s >= 0.9995 else f"{number(duration_s * 1000)} ms"


def plural(count: float, noun: str) -> str:
    return f"{number(count)} {noun}{'' if number(count) == '1' else 's'}"


def parse_size(text: str) -> float:
    value, unit = _split(text, "7.55GB or 24GiB")
    prefix = unit[:1].lower()
    if unit in ("B", "bytes") or (not unit and value >= 1e6):
        return value
    if prefix and prefix in _PREFIXES:
        power, ending, letter = _PREFIXES.index(prefix) + 1, unit[1:], prefix.upper()
        if ending.lower() == "ib" or ending == "i":  # The second is how Kubernetes writes it.
            return value * 1024.0**power
        if ending == "B" or (ending == "b" and unit.islower()):
            return value * 1000.0**power
        if ending == "b":
            raise QuantityError(f"does {text!r} mean bytes or bits? For bytes, write {value:g}{letter}B")
        if not ending:
            raise QuantityError(f"does {text!r} mean {value:g}{letter}B or {value:g}{letter}iB? Write which")
    if not unit:
        raise QuantityError(f"does {text!r} mean {value:g}GB, {value:g}MB or something else? Give the unit")
    raise QuantityError(f"{text!r} is not a size, such as 7.55GB or 24GiB")


def parse_rate(text: str) -> float:
    """Bytes a second."""
    if bits := re.fullmatch(r"(.*[KMGT])(?:bps|bit/s|b/s)\s*", text):
        return parse_size(f"{bits[1]}B") / 8
    stripped = re.sub(r"(/s|/sec|ps)\s*$", "", text)
    if stripped.lower().endswith("b") and text.lower().endswith("bps") and stripped[-1] == "b":
        raise QuantityError(f"does {text!r} mean bits or bytes? Write Gbit/s or GB/s")
    try:
        return parse_size(stripped)
    except QuantityError as error:
        raise QuantityError(
            str(error).replace("a size, such as 7.55GB or 24GiB", "a rate, such as 82GB/s")
        ) from None


def parse_count(text: str) -> int:
    """As for a context's length, 8k is 8,192."""
    value, unit = _split(text, "512 or 8k")
    scaled = value * {"": 1, "k": 1024, "m": 1024**2}.get(unit.lower(), 0)
    if not scaled or scaled != int(scaled):
        raise QuantityError(f"{text!r} is not a whole number, such as 512 or 8k")
    return int(scaled)


def parse_number(text: str) -> float:
    value, unit = _split(text, "15")
    if unit:
        raise QuantityError(f"{text!r} is not a plain number")
    return value


def parse_seconds(text: str) -> float:
    value, unit = _split(text, "10s or 500ms")
    if not unit:
        raise QuantityError(f"does {text!r} mean {value:g}s or {value:g}ms? Give the unit")
    if (scale := time_unit_s(unit)) is None:
        raise QuantityError(f"{text!r} is not a time, such as 10s or 500ms")
    return value * scale


def time_unit_s(unit: str) -> float | None:
    return _TIME_UNITS_S.get(unit.lower())


def parse_share(text: str) -> float:
    value, unit = _split(text, "10%", allow_zero=True)
    if unit != "%":
        raise QuantityError(f"{text!r} is not a percentage, such as 10%")
    return value / 100


def _split(text: str, example: str, *, allow_zero: bool = False) -> tuple[float, str]:
    found = _FIGURE.fullmatch(text)
    if not found:
        raise QuantityError(f"{text!r} does not start with a positive number, as {example} does")
    digits, unit = found[1].replace("_", ""), found[2]
    if "," in digits and not re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?", digits):
        raise QuantityError(
            f"is the comma in {text!r} a decimal point? Write {digits.replace(',', '.')}{unit}"
        )
    value = float(digits.replace(",", ""))
    if not (value or allow_zero) or value > 1e30:
        raise QuantityError(f"{text!r} must be above zero, and finite")
    return value, unit


def encodable(name: str) -> str:
    """A lone surrogate, as in a file's name, would make every exporter fail."""
    name = name[: limits.NAME_CHARS]
    return name if name.isascii() else name.encode(errors="backslashreplace").decode()
