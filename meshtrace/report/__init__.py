"""From journals, and others' data, to summaries, what-ifs, comparisons and a page. No app imports this."""
