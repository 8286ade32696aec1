"""Bounds on what tracing holds in memory. Whatever exceeds one is counted in `meshtrace_dropped_total`."""

SPANS_PER_REQUEST = 10_000
PAUSES_PER_SPAN = 50_000
OPEN_REQUESTS = 100_000
REQUEST_AGE_S = 3600
MEMORY_BYTES = 64 * 2**20  # For open and finished requests together.
PROMPT_BYTES = 8 * 2**20  # The part of it for the prompts of calls that have ended.
SPANS_PER_REQUEST_WHEN_FULL = 32
REQUEST_BODY_BYTES = 4 * 2**20
ENDPOINTS = 64
MODELS = 256
NAME_CHARS = 200
APP_ATTRIBUTES = 128
