"""Whether an engine's KV cache has room, by the share of it that is in use."""

from __future__ import annotations

from meshtrace.performance.shares import ramp

# Both are judgements. Running sequences still grow, so above the first a further one may not fit.
ROOMY_SHARE = 0.7
FULL_SHARE = 0.9  # The next long prompt no longer fits.


def lacks_room(used_share: float) -> float:
    """How sure it is, from 0 to 1."""
    return ramp(used_share, ROOMY_SHARE, FULL_SHARE)
