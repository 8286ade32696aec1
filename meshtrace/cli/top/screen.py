"""Lays out `top` as lines of plain text. Nothing in it depends on colour."""

from __future__ import annotations

import contextlib
import io
import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Literal, NamedTuple

from rich.cells import cell_len, set_cell_size
from rich.console import Console

from meshtrace import units
from meshtrace.cli.top.sources import Update
from meshtrace.cli.waterfall import waterfall
from meshtrace.export.console import printable
from meshtrace.json_fields import Json
from meshtrace.records.activity import OpenRequest
from meshtrace.records.codec import DecodeError
from meshtrace.records.journal import Line, unix_time
from meshtrace.records.timeline import FAILED_OUTCOMES
from meshtrace.report import summary, wording
from meshtrace.report.engines import Engines
from meshtrace.report.requests import Requests

NOW_S = 300  # Before the newest request.
_WIDE_COLUMNS = 140
_DOMAIN_COLUMNS = 37


class Row(NamedTuple):
    text: str
    style: Literal["plain", "heading", "chosen"] = "plain"


def digest(lines: Sequence[Line]) -> Json | None:
    """What the report would say of the last few minutes."""
    if not lines:
        return None
    since, requests, engines = _ended_at(lines[-1]) - NOW_S, Requests(""), Engines()
    for line in lines:
        if not _ended_at(line) < since:
            with contextlib.suppress(DecodeError):
                requests.add(line)
                engines.add(line)
    return summary.summarise(requests) | {"engines": engines.summary()} if len(requests) else None


def overview(
    title: str,
    lines: Sequence[Line],
    now: Json | None,
    update: Update,
    chosen: Line | None,
    width: int,
    height: int,
) -> list[Row]:
    rows = [Row(title, "heading"), *map(Row, _headline(now, lines))]
    rows += [*map(Row, _service_lines(now, 1 if height < 30 else 3) if now else ()), Row("")]
    left_columns = min(width - _DOMAIN_COLUMNS - 2, 70)
    left = _causes(now, 4 if height < 34 else 8, left_columns)
    right = _domains(now, width >= _WIDE_COLUMNS)
    for at, (cause, domain) in enumerate(zip_longest(left, right, fillvalue="")):
        rows.append(Row(f"{fit(cause, left_columns)}  {domain}", "plain" if at else "heading"))
    rows += [Row(""), *_in_flight(update, max((height - len(rows)) // 4 - 1, 1), width), Row("")]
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
    if cell_len(text) <= width:
        return set_cell_size(text, width)
    return set_cell_size(text, max(width - 1, 0)) + "…"


def _where(request: OpenRequest) -> str:
    return f"{request.phase} ({request.target})" if request.target else request.phase


def _headline(now: Json | None, lines: Sequence[Line]) -> Iterator[str]:
    if now is None:
        yield from ("No request has ended yet.", "", "")
        return
    latency, ended_at = now["latency_s"]["all_attempts"], _ended_at(lines[-1])
    failed = sum(now["outcomes"].get(name, {}).get("count", 0) for name in FAILED_OUTCOMES)
    unexplained = now["unexplained"]["requests"]
    yield (
        f"The last {units.plural(latency['n'], 'request')}: p50 {units.seconds(latency['p50'])}, "
        f"slowest {units.seconds(latency['max'])}{f', {failed} failed' * bool(failed)}"
        + f"{f', {unexplained} {wording.NOT_EXPLAINED}' * bool(unexplained)}."
        + (
            time.strftime(" None since %b %d %H:%M.", time.localtime(ended_at))
            if time.time() - ended_at > 60
            else ""
        )
    )
    by_phase: Counter[str] = Counter({one["phase"]: one["share"] for one in now["phases"]})
    if now["unexplained"]["share"] > max(by_phase.values(), default=0):
        yield from ("Bound by  not known: the analyser has fallen behind", "")
        return
    parts = [
        part for phase, _ in by_phase.most_common(1) for part in now["breakdown"] if part["phase"] == phase
    ]
    yield f"Bound by  {wording.verdict(parts[0])}  {wording.meaning_in(now, parts[0])}" if parts else ""
    yield (
        "Do first  Nothing to fix"
        if now["nothing_to_fix"]
        else "".join(map(_do_first, wording.actions(now)[:1]))
    )


def _do_first(action: Json) -> str:
    """The action comes last, since a narrow screen cuts the line."""
    gain = f"saves {wording.percent(action['share'])}" if "share" in action else None
    about = ", ".join(filter(None, (action["kind"], gain)))
    return f"Do first  {f'[{about}] ' if about else ''}{action['text']}"


def _service_lines(now: Json, most: int) -> Iterator[str]:
    for one in sorted(now["objectives"], key=lambda one: one["share"])[:most]:
        met = f"met by {one['met']:,} of {one['of']:,} ({wording.percent(one['share'])})"
        yield f"Objective {wording.objective(one)}: {met}"
    if cache := now["cache"]:
        reasons = [f"; {wording.miss_reason(name)}" for name in cache["miss_reasons"]]
        yield f"Cache     {wording.cache(cache)}{''.join(reasons[:1])}"
    for engine in wording.shared_engines(now["engines"])[:most]:
        yield f"Engine    {engine['engine']}: {', '.join(map(_use, engine['agents']))}"


def _use(use: Json) -> str:
    share = "" if use["share"] is None else f" {wording.percent(use['share'])}"
    cost = f" (cost others {units.seconds(use['cost_others_s'])})" if use["delayed_s"] else ""
    return f"{use['name']}{share}{cost}"


def _causes(now: Json | None, most: int, width: int) -> list[str]:
    seconds: Counter[str] = Counter()
    for part in now["breakdown"] if now else ():
        seconds[part["cause"]] += part["mean_s"]
    if now and now["unexplained"]["mean_s"]:
        seconds[wording.NOT_EXPLAINED] = now["unexplained"]["mean_s"]
    total_s, columns = sum(seconds.values()) or 1, max(width - 35, 0)
    return ["Seconds by cause, in the mean request"] + [
        f"{fit(cause, 20)} {units.seconds(mean_s):>8} {mean_s / total_s:4.0%} "
        + "█" * round(mean_s / total_s * columns)
        for cause, mean_s in seconds.most_common(most)
        if mean_s >= total_s / 200
    ]


def _domains(now: Json | None, with_bars: bool) -> list[str]:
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


def _in_flight(update: Update, most: int, width: int) -> list[Row]:
    if update.open is None:
        return [Row("In flight: not in a journal. Give an app's or a proxy's address to see them.")]
    name_columns = _name_columns(width)
    rows = [Row(f"{fit(f'In flight: {update.in_flight}', name_columns + 9)} {'Age':>8}  Phase", "heading")]
    for one in update.open[:most]:
        rows.append(Row(f"{fit(one.name, name_columns + 9)} {units.seconds(one.age_s):>8}  {_where(one)}"))
    return rows + [Row("")] * (most + 1 - len(rows))  # So that the list below stands still.


def _recent(lines: Sequence[Line], chosen: Line | None, height: int, width: int) -> list[Row]:
    newest_first, room, name_columns = list(reversed(lines)), max(height - 1, 1), _name_columns(width)
    first = max(newest_first.index(chosen) - room + 1, 0) if chosen in newest_first else 0
    zone = time.strftime("%Z")  # This machine's, while reports are in UTC.
    rows = [Row(f"{f'End {zone}'[:8]:8} {fit('Agent', name_columns)} {'Latency':>8}  Bound by", "heading")]
    for line in newest_first[first : first + room]:
        header, ended_at = line.header, _ended_at(line)
        clock = "" if math.isnan(ended_at) else time.strftime("%H:%M:%S", time.localtime(ended_at))
        said = "" if header.outcome == "accepted" else f"[{header.outcome}] "
        said += wording.bound_by(summary.listed(line))
        if (verdict := header.diagnosis) and width >= _WIDE_COLUMNS:
            detail = next((part.detail for part in verdict.breakdown if part.phase == verdict.phase), "")
            said = f"{fit(said, 44)} {detail}"
        text = f"{clock:8} {fit(header.name, name_columns)} {units.seconds(header.duration_s):>8}  {said}"
        rows.append(Row(text, "chosen" if line is chosen else "plain"))
    return rows


def _name_columns(width: int) -> int:
    return 28 if width >= _WIDE_COLUMNS else 18


def _ended_at(line: Line) -> float:
    return unix_time(line.header.started_at) + line.header.duration_s
