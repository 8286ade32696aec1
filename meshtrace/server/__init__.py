"""The programs that run beside an engine."""
