"""Bounds on what tracing holds in memory. Whatever exceeds one is counted in `meshtrace_dropped_total`."""

SPANS_PER_REQUEST = 10_000
PAUSES_PER_SPAN = 50_000
OPEN_REQUESTS = 100_000
REQUEST_AGE_S = 3600
QUEUE_BYTES = 64 * 2**20
REQUEST_BODY_BYTES = 4 * 2**20
ENDPOINTS = 64
MODELS = 256
NAME_CHARS = 200
APP_ATTRIBUTES = 128
