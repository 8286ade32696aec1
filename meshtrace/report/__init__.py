"""From journals, and others' data, to summaries, what-ifs, comparisons and a page. No app imports this."""

from typing import Any

Entry = dict[str, Any]
SHAPE_ERRORS = (KeyError, TypeError, ValueError, AttributeError, IndexError, OverflowError)
