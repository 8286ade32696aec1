"""From the bytes and times of an exchange to a model call with its phases. No I/O, and no tracing state."""
