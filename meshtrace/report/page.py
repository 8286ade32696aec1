"""One HTML file, with no script and nothing to fetch."""

from __future__ import annotations

import re
from typing import Any

import jinja2
from markupsafe import Markup

from meshtrace import units
from meshtrace.export.console import printable
from meshtrace.json_fields import Json
from meshtrace.report import charts, wording
from meshtrace.report.requests import Agents
from meshtrace.version import __version__

_MOST_AGENTS = 20  # In full. The rest get a line each.


def render(template: str, **values: Any) -> str:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__ or ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    pages.filters |= {
        "seconds": units.seconds,
        "rate": units.rate,
        "size": units.size,
        "number": units.number,
        "percent": wording.percent,
        "thousands": "{:,}".format,
        "code": _with_code,
        "width": lambda share: f"{100 * share:.3f}%",
    }
    return pages.get_template(template).render(version=__version__, wording=wording, **values)


def _with_code(text: str) -> Markup:
    """Marks up commands and flags, so that no line breaks inside one."""
    pieces = re.split(r"(`[^`]+`|(?<!\S)--[\w-]+)", printable(text))
    return Markup().join(
        Markup("<code>{}</code>").format(piece.strip("`")) if at % 2 else piece
        for at, piece in enumerate(pieces)
    )


def report_page(report: Json, agents: Agents) -> str:
    sections = []
    for agent in report["agents"][:_MOST_AGENTS]:
        requests = agents[agent["name"]]
        latency = agent["latency_s"]["all_attempts"]
        drawn = {
            "over_time": charts.over_time(requests),
            "distribution": latency and charts.distribution(requests, latency),
            "waterfalls": [
                (title, entry, charts.waterfall(entry.assessment))
                for title, entry in charts.examples(requests, agent)
            ],
        }
        sections.append(agent | drawn)
    return render("report.html", report=report, sections=sections, others=report["agents"][_MOST_AGENTS:])
