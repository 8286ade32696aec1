"""Bounds on what tracing holds in memory. Whatever exceeds one is counted in `meshtrace_dropped_total`."""

SPANS_PER_REQUEST = 10_000
PAUSES_PER_SPAN = 50_000
OPEN_REQUESTS = 100_000
OPEN_SPANS = 64_000  # Of all a worker's open requests, at about 1 kB each.
SPANS_PER_REQUEST_WHEN_FULL = 32
OUTBOX_BYTES = 64 * 2**20  # Of the events that wait in a worker.
REQUEST_BODY_BYTES = 4 * 2**20
PROMPT_INDEX_BYTES = 150 * 2**20  # Beyond either, the oldest prompts are forgotten. That is not counted.
INDEXED_PROMPTS = 8192
ENDPOINTS = 64
MODELS = 256
NAME_CHARS = 200
APP_ATTRIBUTES = 128
