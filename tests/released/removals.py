"""All that a release offered and that was taken away on purpose. Nothing else may be missing."""

import re
from typing import NamedTuple


class Removal(NamedTuple):
    upgrade_step: str  # Words of its step in CHANGELOG.md, under "When you upgrade".
    lines: str  # A pattern for whole lines of the recordings.


REMOVALS = (
    Removal("Replace `compare --fail-over` with `--max-regression`", r"compare --fail-over .*"),
    Removal("read `max_regression` in place of `fail_over`", r"compare\.fail_over: number"),
    Removal(
        "Upgrade apps before their monitors",
        r"readings\.([^:]+|.*\.(rough|ended|partitioned|unified): boolean|.*\.kv\[]\.kind: text)",
    ),
    Removal(
        "A value of an `OTEL_*` variable that meshtrace cannot use",
        r"init checks OTEL_\w+",
    ),
    Removal("a conversation id no longer joins calls", r"joined by X-[\w-]+-Id has 2 calls and 0 tools"),
)


def is_removed(line):
    return any(re.fullmatch(removal.lines, line) for removal in REMOVALS)
