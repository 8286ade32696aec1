"""Lays out `top` as lines of plain text. Nothing in it depends on colour."""

from __future__ import annotations

import contextlib
import io
import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from rich.cells import cell_len, set_cell_size
from rich.console import Console

from meshtrace import units
from meshtrace.cli.top.sources import News
from meshtrace.cli.waterfall import waterfall
from meshtrace.export.console import printable
from meshtrace.records.activity import OpenRequest
from meshtrace.records.codec import DecodeError
from meshtrace.records.journal import Line, unix_time
from meshtrace.report import summary, wording
from meshtrace.report.requests import Requests

NOW_S = 300  # Before the newest request.
_WIDE_COLUMNS = 140
_DOMAIN_COLUMNS = 37


class Row(NamedTuple):
    text: str
    style: Literal["plain", "heading", "chosen"] = "plain"


def digest(lines: Sequence[Line]) -> dict[str, Any] | None:
    """What the report would say of the last few minutes."""
    if not lines:
        return None
    since, requests = _ended_at(lines[-1]) - NOW_S, Requests("")
    for line in lines:
        if not _ended_at(line) < since:
            with contextlib.suppress(DecodeError):
                requests.add(line)
    return summary.summarise(requests) if len(requests) else None


def overview(
    title: str,
    lines: Sequence[Line],
    now: dict[str, Any] | None,
    news: News,
    chosen: Line | None,
    width: int,
    height: int,
) -> list[Row]:
    rows = [Row(title, "heading"), *map(Row, _headline(now, lines)), Row("")]
    causes_count = 4 if height < 34 else 8
    left = _causes(now, causes_count, min(width - _DOMAIN_COLUMNS - 2, 70))
    right = _domains(now, width >= _WIDE_COLUMNS)
    for at in range(max(len(left), len(right))):
        cause, domain = (side[at] if at < len(side) else "" for side in (left, right))
        rows.append(
            Row(f"{fit(cause, min(width - _DOMAIN_COLUMNS - 2, 70))}  {domain}", "plain" if at else "heading")
        )
    rows += [Row(""), *_in_flight(news, max((height - len(rows)) // 4 - 1, 1), width), Row("")]
    rows += _recent(lines, chosen, height - len(rows) - 1, width)
    rows += [Row("")] * (height - len(rows) - 1)
    return [*rows[: height - 1], Row("Up and Down choose a request, Enter opens it, q quits.")]


def request(line: Line, width: int) -> list[Row]:
    try:
        drawn = waterfall(line.entry().assessment, width)
    except DecodeError as error:
        return [Row(f"This request cannot be drawn: {error}")]
    console = Console(file=io.StringIO(), width=width, markup=False, emoji=False, highlight=False)
    first, *rest = (
        "".join(one.text for one in segments) for segments in console.render_lines(drawn, pad=False)
    )
    return [Row(first, "heading"), *map(Row, rest), Row(f"Trace {line.header.trace_id or 'not known'}")]


def fit(text: str, width: int) -> str:
    text = printable(text)
    return (
        set_cell_size(text, width)
        if cell_len(text) <= width
        else set_cell_size(text, max(width - 1, 0)) + "…"
    )


def _where(request: OpenRequest) -> str:
    return f"{request.phase} ({request.target})" if request.target else request.phase


def _headline(now: dict[str, Any] | None, lines: Sequence[Line]) -> Iterator[str]:
    if now is None:
        yield from ("No request has ended yet.", "", "")
        return
    latency, quiet_s = now["latency_s"]["all_attempts"], time.time() - _ended_at(lines[-1])
    failed = sum(now["outcomes"].get(name, {}).get("count", 0) for name in ("error", "timeout"))
    yield (
        f"The last {units.plural(latency['n'], 'request')}: p50 {units.seconds(latency['p50'])}, "
        f"slowest {units.seconds(latency['max'])}{f', {failed} failed' * bool(failed)}."
        + (f" None for {units.seconds(quiet_s)}." if quiet_s > 60 else "")
    )
    by_phase: Counter[str] = Counter({one["phase"]: one["share"] for one in now["phases"]})
    parts = [
        part for phase, _ in by_phase.most_common(1) for part in now["breakdown"] if part["phase"] == phase
    ]
    yield f"Bound by  {wording.verdict(parts[0])} ({wording.meaning(parts[0])})" if parts else ""
    if now["levers"]:
        yield f"Do first  Save {wording.percent(now['levers'][0]['share'])}: {now['levers'][0]['lever']}"
    else:
        yield next((f"Do first  {one['text']}" for one in now["actions_without_estimate"]), "")


def _causes(now: dict[str, Any] | None, most: int, width: int) -> list[str]:
    seconds: Counter[str] = Counter()
    for part in now["breakdown"] if now else ():
        seconds[part["cause"]] += part["mean_s"]
    total_s, columns = sum(seconds.values()) or 1, max(width - 35, 0)
    return ["Seconds by cause, for each request"] + [
        f"{fit(cause, 20)} {units.seconds(mean_s):>8} {mean_s / total_s:4.0%} "
        + "█" * round(mean_s / total_s * columns)
        for cause, mean_s in seconds.most_common(most)
        if mean_s >= total_s / 200
    ]


def _domains(now: dict[str, Any] | None, with_bars: bool) -> list[str]:
    rows = [f"{'Domain':7} {'Mean':>10} {'Ceiling':>10} {'Share':>5}"]
    for domain, title in wording.DOMAINS.items():
        found = [one for one in (now["domains"] if now else ()) if one["domain"] == domain]
        if not found:
            rows.append(f"{title:7} {'no reading':>10}")
            continue
        one = max(found, key=lambda one: (one["share"] or 0, one["mean_bytes_per_s"]))
        used = f"{title:7} {units.rate(one['mean_bytes_per_s']):>10}"
        if one["share"] is None:
            rows.append(f"{used} {'not known':>10}")
        else:
            filled = round(min(one["share"], 1) * 24)
            bar = f" {'█' * filled}{'░' * (24 - filled)}" * with_bars
            rows.append(f"{used} {units.rate(one['ceiling_bytes_per_s']):>10} {one['share']:5.0%}{bar}")
    return rows


def _in_flight(news: News, most: int, width: int) -> list[Row]:
    if news.open is None:
        return [Row("In flight: a journal has only finished requests. An address shows these too.")]
    name_columns = _name_columns(width)
    rows = [Row(f"{fit(f'In flight: {news.in_flight}', name_columns + 9)} {'Age':>8}  Phase", "heading")]
    for one in news.open[:most]:
        rows.append(Row(f"{fit(one.name, name_columns + 9)} {units.seconds(one.age_s):>8}  {_where(one)}"))
    return rows + [Row("")] * (most + 1 - len(rows))  # So that the list below stands still.


def _recent(lines: Sequence[Line], chosen: Line | None, height: int, width: int) -> list[Row]:
    newest_first, room, name_columns = list(reversed(lines)), max(height - 1, 1), _name_columns(width)
    first = max(newest_first.index(chosen) - room + 1, 0) if chosen in newest_first else 0
    rows = [Row(f"{'Ended':8} {fit('Agent', name_columns)} {'Latency':>8}  Bound by", "heading")]
    for line in newest_first[first : first + room]:
        header, ended_at = line.header, _ended_at(line)
        clock = "" if math.isnan(ended_at) else time.strftime("%H:%M:%S", time.localtime(ended_at))
        said = "" if header.outcome == "accepted" else f"[{header.outcome}] "
        if verdict := header.diagnosis:
            said += wording.verdict(
                {"phase": verdict.phase, "domain": verdict.domain, "cause": verdict.cause}
            )
            if width >= _WIDE_COLUMNS:
                detail = next((part.detail for part in verdict.breakdown if part.phase == verdict.phase), "")
                said = f"{fit(said, 36)} {detail}"
        text = f"{clock:8} {fit(header.name, name_columns)} {units.seconds(header.duration_s):>8}  {said}"
        rows.append(Row(text, "chosen" if line is chosen else "plain"))
    return rows


def _name_columns(width: int) -> int:
    return 28 if width >= _WIDE_COLUMNS else 18


def _ended_at(line: Line) -> float:
    return unix_time(line.header.started_at) + line.header.duration_s
