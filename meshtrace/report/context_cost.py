"""How much longer a decode step takes for each token of context, as an agent's own calls show it."""

from __future__ import annotations

import math
from typing import Any

_FEWEST_CALLS = 6
_CLEAR_T = 3  # The slope must be this many times its standard error.


class ContextCost:
    """A least-squares line through step time against context length. Attention makes it straight."""

    def __init__(self) -> None:
        self._models: set[str] = set()
        self._count = 0
        self._x = self._y = self._xx = self._xy = self._yy = 0.0

    def add(self, call: dict[str, Any]) -> None:
        if all(call.get(key) for key in ("input_tokens", "output_tokens", "decode_steps", "decode_s")):
            tokens, step_s = (
                call["input_tokens"] + call["output_tokens"] / 2,
                call["decode_s"] / call["decode_steps"],
            )
            if len(self._models) < 2:
                self._models.add(str(call.get("model")))
            self._count += 1
            self._x, self._y = self._x + tokens, self._y + step_s
            self._xx, self._xy, self._yy = (
                self._xx + tokens**2,
                self._xy + tokens * step_s,
                self._yy + step_s**2,
            )

    @property
    def seconds_per_token(self) -> float | None:
        """None unless the calls are of one model, and show it clearly."""
        count = self._count
        if count < _FEWEST_CALLS or len(self._models) > 1:
            return None
        xx, xy, yy = (
            self._xx - self._x**2 / count,
            self._xy - self._x * self._y / count,
            self._yy - self._y**2 / count,
        )
        if not xx >= 1 or not xy > 0:
            return None
        slope = xy / xx
        error = math.sqrt(max(yy - slope * xy, 0) / (count - 2) / xx)
        # An empty context cannot cost less than nothing.
        return min(slope, self._y / self._x) if slope > _CLEAR_T * error else None
