"""From journals, and others' data, to summaries, what-ifs, comparisons and a page. No app imports this."""

from typing import Any

Entry = dict[str, Any]  # One request, shaped as a line of the journal.


# What goes wrong when a line is JSON, but not of the shape that it should be.
SHAPE_ERRORS = (KeyError, TypeError, ValueError, AttributeError, IndexError, OverflowError)
