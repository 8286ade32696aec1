"""Where a request's report goes: traces, metrics, the journal and the console."""
