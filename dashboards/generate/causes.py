"""What the registry of causes gives to the manual and to the Collector."""

import re
from typing import get_args

from meshtrace.diagnosis.causes import CAUSES, RULES
from meshtrace.diagnosis.warnings import WARNINGS
from meshtrace.records.timeline import PHASES
from meshtrace.records.verdict import Domain


def with_sampled_verdicts(collector_yaml):
    """An alert that waits for slow requests has its traces kept for their duration."""
    names = [one.name for one in CAUSES.values() if one.alert and not one.alert.only_when_slow]
    domains = [domain for domain in get_args(Domain) if domain not in ("none", "unknown")]
    for key, values in (("cause", names), ("domain", domains)):
        listed = rf"(key: meshtrace\.bottleneck\.{key}\n\s+values: )\[[^\]]*\]"
        collector_yaml = re.sub(listed, rf"\1[{', '.join(values)}]", collector_yaml)
    return collector_yaml


def page():
    lines = [
        "# Causes and warnings",
        "",
        "Written by `make generate` from `meshtrace/diagnosis`. [Get a first verdict](first-verdict.md) says how to read one.",
        "",
        "| Cause | Phases | Domain | It means |",
        "|---|---|---|---|",
    ]
    for name, cause in CAUSES.items():
        rules = [rule for rule in RULES if rule.cause is cause]
        phases = [phase for phase in PHASES if any(phase in rule.phases for rule in rules)]
        domains = dict.fromkeys(domain for rule in rules for domain in rule.domains)
        where = "any" if len(phases) == len(PHASES) else ", ".join(phases)
        lines.append(f"| [`{name}`](#{name}) | {where} | {', '.join(domains)} | {_sentence(cause.meaning)} |")
    lines += ["", "## Warnings", "", "| Warning | It means | It is raised when |", "|---|---|---|"]
    lines += [f"| `{name}` | {_sentence(kind.text)} | {kind.when} |" for name, kind in WARNINGS.items()]
    lines += ["", "## Causes"]
    for name, cause in CAUSES.items():
        lines += ["", f"### {name}", "", f"- **Evidence:** {cause.evidence}", f"- **Do:** {cause.advice}"]
        lines.append(f"- **Tested on** {cause.tested_on}.")
    return "\n".join(lines) + "\n"


def _sentence(clause):
    return f"{clause[0].upper()}{clause[1:]}."
