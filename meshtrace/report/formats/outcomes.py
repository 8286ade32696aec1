"""How a request ended, as other programs' logs spell it."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from meshtrace.json_fields import Json
from meshtrace.records.codec import DecodeError
from meshtrace.records.timeline import Outcome

_SPELLINGS: dict[Outcome, str] = {  # The more specific failure comes first. gRPC's codes are among them.
    "timeout": "timeout timedout deadlineexceeded gatewaytimeout",
    "cancelled": "cancelled canceled abort aborted interrupted disconnected",
    "error": "error errored err fail failed failure fatal exception crashed ko false internal internalerror "
    "servererror internalservererror unavailable serviceunavailable badgateway",
    "rejected": "rejected refused denied blocked invalid throttled ratelimited toomanyrequests badrequest "
    "notfound forbidden unauthorized unauthenticated permissiondenied invalidargument resourceexhausted",
    "accepted": "accepted ok success successful succeeded done complete completed finished pass passed true",
}
_WORDS = {word: outcome for outcome, words in _SPELLINGS.items() for word in words.split()}
_HTTP_CODES: dict[int, Outcome] = {408: "timeout", 499: "cancelled", 504: "timeout"}
_FLAGS = dict.fromkeys(("true", "yes", "y", "1"), True) | dict.fromkeys(("false", "no", "n", "0"), False)
_NOTHING = ("", "-", "none", "null", "nil", "nan", "n/a")

# Fields' names, without case or punctuation. Deeper in a line, the same names are about other things.
_PLACE = r"(?:http|request|response|resp|res|result|event|metadata|meta|upstream|attributes){0,3}"
_KINDS_OF_FIELD = {
    "status": r"outcome|status(?:code)?|(?:response|http)code",
    "success": r"(?:is|was)?(?:ok|success|successful|succeeded)",
    "accepted": r"(?:is|was)?accepted",
    "failed": r"(?:is|was|has)?failed",
    "cancelled": r"(?:is|was)?cancell?ed",
    "timeout": r"(?:is)?timedout|istimeout",
    "error": r"(?:is|has)?(?:errors?|err|exception)(?:code|msg|message|type|class|kind)?",
    "maybe": r"result|state|finishreason",  # They often hold something else, so only a failure counts.
}
_FIELD = re.compile(
    _PLACE + "(?:" + "|".join(f"(?P<{kind}>{names})" for kind, names in _KINDS_OF_FIELD.items()) + ")"
)
_FLAG_MEANS: dict[str, tuple[Outcome, Outcome]] = {  # When it is false, and when it is true.
    "success": ("error", "accepted"),
    "accepted": ("rejected", "accepted"),
    "failed": ("accepted", "error"),
    "cancelled": ("accepted", "cancelled"),
    "timeout": ("accepted", "timeout"),
}


class UnknownOutcomeError(DecodeError):
    def __init__(self, field: str, value: object) -> None:
        super().__init__(f"is {value!r:.40}, which is not known as a success or as a failure", field)


def outcome_of(fields: Json) -> Outcome:
    """`fields` are flat, with dots in their names. Any failure wins. A line with no such field succeeded."""
    readings = list(_readings(fields))
    said = {outcome for *_, outcome in readings}
    for _, value, outcome in readings:
        if outcome and outcome != "accepted" and str(value).lower() == outcome:  # In our own terms.
            return outcome
    if failure := next((outcome for outcome in _SPELLINGS if outcome in said - {"accepted"}), None):
        return failure
    for name, value, outcome in readings:
        if outcome is None and not (_is_nothing(value) and "accepted" in said):
            raise UnknownOutcomeError(name, value)
    return "accepted"


def _readings(fields: Json) -> Iterator[tuple[str, Any, Outcome | None]]:
    for name, value in fields.items():
        if (kind := _kind_of_field(name)) is None:
            continue
        flag = _flag(value)
        is_unset = _is_nothing(value) or flag is False
        if kind == "status":
            yield name, value, _status(value)
        elif kind == "error":
            if not is_unset and (flag or _status(value) != "accepted"):
                yield name, value, "error"
        elif kind == "maybe":
            outcome = _WORDS.get(_bare(str(value)[:40]))
            if flag is None and outcome in ("error", "timeout", "cancelled"):
                yield name, value, outcome
        elif not (is_unset and kind in ("failed", "cancelled", "timeout")):
            yield name, value, None if flag is None else _FLAG_MEANS[kind][flag]


@lru_cache(maxsize=1024)
def _kind_of_field(name: str) -> str | None:
    found = _FIELD.fullmatch(_bare(name)) or _FIELD.fullmatch(_bare(name.rpartition(".")[0]))
    if found and found.string != _bare(name) and found.lastgroup != "error":
        return None  # Only an error may be an object with fields of any name.
    return found.lastgroup if found else None


def _status(value: Any) -> Outcome | None:
    """A number is HTTP's. Zero is not one: it is a success to gRPC, and a lost connection to a load test."""
    text = str(value).strip()
    if found := re.fullmatch(r"(?:HTTP\S* ?)?([1-5]\d\d)(?:\.0)?(?:[ :].*)?", text, re.ASCII | re.IGNORECASE):
        code = int(found[1])
        return _HTTP_CODES.get(code) or (
            "error" if code >= 500 else "rejected" if code >= 400 else "accepted"
        )
    return _WORDS.get(_bare(text.partition(":")[0].rpartition(".")[2]).removeprefix("statuscode"))


def _flag(value: Any) -> bool | None:
    return _FLAGS.get(str(value).strip().lower().removesuffix(".0"))


def _is_nothing(value: Any) -> bool:
    if isinstance(value, float):
        return math.isnan(value)
    return value in (None, [], {}) or (isinstance(value, str) and value.strip().lower() in _NOTHING)


def _bare(text: str) -> str:
    return re.sub(r"[\W_]+", "", text).lower()
