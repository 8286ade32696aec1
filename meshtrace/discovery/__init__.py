"""Which engine and whose hardware is behind an endpoint, and which models it serves."""
