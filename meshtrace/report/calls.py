"""A line's model calls, read at a fraction of the cost of its whole entry. Nothing in a line is trusted."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple

from meshtrace.json_fields import Json, child, children, count, figure, name
from meshtrace.records.journal import Line
from meshtrace.records.timeline import EMBEDDINGS, IN_PROCESS, PULL

_LOOPBACK = re.compile(r"(?:127(?:\.\d+){3}|localhost|::1):(\w+)")


class EngineAddress(NamedTuple):
    """Each replica's sidecar calls its engine at the same address, so on loopback the host counts too."""

    address: str
    host: str = ""

    def __str__(self) -> str:
        return self.address.replace("127.0.0.1", self.host) if self.host else self.address


class CacheCounts(NamedTuple):
    hit: int
    miss: int
    new: int
    reason: str


class StoredCall(NamedTuple):
    engine: EngineAddress
    model: str
    generates: bool
    start_s: float
    duration_s: float
    engine_s: float | None
    prompt_tokens: int | None
    cached_tokens: int | None
    cache: CacheCounts | None


def engine_at(address: str, line: Line) -> EngineAddress:
    """`address` is a host and a port, or an endpoint."""
    return _engine(address, name(line.to_json(), "host") or "")


@lru_cache(maxsize=1024)
def _engine(address: str, host: str) -> EngineAddress:
    address = re.split("[/#]", address.rpartition("://")[2])[0].replace("[", "").replace("]", "")
    if found := _LOOPBACK.fullmatch(address):
        return EngineAddress(f"127.0.0.1:{found[1]}", host)
    return EngineAddress(address)


@lru_cache(maxsize=1)  # Several tallies ask for each line in turn.
def calls_of(line: Line) -> list[StoredCall]:
    found = []
    for span in children(line.to_json(), "spans"):
        if (call := child(span, "call")) and call.get("operation") != PULL:
            cache = _cache(child(call, "cache"))
            found.append(
                StoredCall(
                    engine_at(name(call, "server") or IN_PROCESS, line),
                    name(call, "model") or "unknown",
                    call.get("operation") != EMBEDDINGS,
                    figure(span, "start_s") or 0,
                    figure(span, "duration_s") or 0,
                    figure(call, "engine_s"),
                    cache.hit + cache.miss + cache.new if cache else count(call, "input_tokens"),
                    cache.hit if cache else count(call, "cached_tokens"),
                    cache,
                )
            )
    return found


def cache_use(line: Line) -> CacheCounts | None:
    """Of all its calls, with the reason of the largest miss."""
    uses = [call.cache for call in calls_of(line) if call.cache]
    if not uses:
        return None
    hit, miss, new = (sum(column) for column in zip(*(use[:3] for use in uses), strict=True))
    return CacheCounts(hit, miss, new, max(uses, key=lambda use: use.miss).reason)


def _cache(stored: Json) -> CacheCounts | None:
    hit, miss, new = (count(stored, key) for key in ("hit_tokens", "miss_tokens", "new_tokens"))
    if hit is None or miss is None or new is None:
        return None
    return CacheCounts(hit, miss, new, name(stored, "reason") or "unknown")
