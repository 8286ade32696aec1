"""The app's own work."""

from __future__ import annotations

from collections import defaultdict

from meshtrace import units
from meshtrace.diagnosis.case import Case, Finding
from meshtrace.records.verdict import Evidence


def app_code(case: Case) -> Finding:
    by_name: dict[str, float] = defaultdict(float)
    for span, owned_s in case.binding_spans():
        if not span.generates:
            by_name[span.name] += owned_s
    name, spent_s = max(by_name.items(), key=lambda item: item[1], default=(case.timeline.root.name, 0.0))
    if case.phase == "other":
        detail = f"{units.seconds(spent_s)} went to code in {name} that no marker covers"
        lever = "mark that code with tool, prompt_prep or assembly, or profile it"
    else:
        detail = f"{units.seconds(spent_s)} went to the app's own code in {name}"
        lever = f"profile {name}: halving it saves {units.seconds(spent_s / 2)}"
    return Finding(
        "none",
        "app_code",
        detail,
        [Evidence("span_time", spent_s, "s", "measured")],
        [lever, "A faster model or GPU will not shorten it"],
    )
