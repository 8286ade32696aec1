"""Reads an error's body. Its message may quote the prompt, so only a known opening and figures are taken."""

from __future__ import annotations

import re

from meshtrace.json_fields import Json, child, count, name
from meshtrace.records.failures import Failure, FailureReason
from meshtrace.units import CHARS_PER_TOKEN

_REASONS: dict[str, FailureReason] = {
    "exceed_context_size_error": "context",
    "context_length_exceeded": "context",
    "insufficient_quota": "quota",
    "not_supported_error": "unsupported",
}
_TYPES = {
    *_REASONS,
    # llama-server's, Ollama's, OpenAI's and Anthropic's.
    *("invalid_request_error", "authentication_error", "permission_error", "not_found_error", "api_error"),
    *("server_error", "unavailable_error", "overloaded_error", "rate_limit_error", "request_too_large"),
    *("invalid_api_key", "model_not_found", "rate_limit_exceeded"),
    *("BadRequestError", "NotFoundError", "InternalServerError"),  # vLLM's and SGLang's.
}
# Ollama gives no type, and vLLM one for every bad request. Each pattern must match from the message's start.
_OPENINGS: dict[str, FailureReason] = {
    r"the input length exceeds the context length": "context",
    r"This model's maximum context length is (?P<context>\d{1,9}) tokens\. However, "
    r"(?:you requested (?P<output>\d{1,9}) output tokens)?"
    r"(?:[\w (]{0,80}?(?P<least>at least )?"
    r"\b(?P<prompt>\d{1,9}) (?:input tokens|in the messages))?": "context",
    r"The engine prompt length (?P<prompt>\d{1,9}) exceeds the max_model_len (?P<context>\d{1,9})": "context",
    r"prompt is too long: (?P<prompt>\d{1,9}) tokens > (?P<context>\d{1,9}) maximum": "context",
    r"max_\w+=\d+ ?cannot be greater than (?:max_\w+=){1,2}(?P<context>\d{1,9})": "output_limit",
    r"'max_tokens' or 'max_completion_tokens' is too large": "output_limit",
    r"model requires more system memory|memory layout cannot be allocated": "memory",
    r"llama runner process has terminated: [\w :]{0,60}(?:out of memory|unable to allocate)": "memory",
    r"Context size has been exceeded": "kv_cache",
    r"input \((?P<prompt>\d{1,9}) tokens\) is too large to process\. increase the physical": "batch_size",
    r'"auto" tool choice requires --enable-auto-tool-choice': "tool_parser",
    r"Loading model$": "loading",
    r"\S{1,200} does not support (?:tools|thinking|chat|generate|embeddings|vision)$": "unsupported",
}


def read_error(frame: Json, prompt_chars: int) -> Failure | None:
    """The error is the frame's `error`, that of its `response`, or in vLLM's older form the frame itself."""
    error = child(frame, "error") or child(child(frame, "response"), "error") or frame
    # OpenAI's `code` is the more exact of the two.
    kind = next((one for one in (name(error, "code"), name(error, "type")) if one in _TYPES), None)
    reason, figures = _by_opening(name(error, "message") or name(frame, "error") or "")
    reason = _REASONS.get(kind or "", reason)
    if reason not in ("context", "output_limit"):
        return Failure(kind, reason, int(figures.get("prompt") or 0) or None) if kind or reason else None
    context = count(error, "n_ctx") or int(figures.get("context") or 0) or None
    counted = count(error, "n_prompt_tokens") or int(figures.get("prompt") or 0)
    is_estimated = not counted or bool(figures.get("least"))  # vLLM stops counting at the limit.
    prompt = max(counted, prompt_chars // CHARS_PER_TOKEN) if is_estimated else counted
    if counted and context and prompt < context:
        reason = "output_limit"
    return Failure(
        kind, reason, prompt or None, context, is_estimated, int(figures.get("output") or 0) or None
    )


def _by_opening(message: str) -> tuple[FailureReason | None, dict[str, str | None]]:
    for pattern, reason in _OPENINGS.items():
        if found := re.match(pattern, message):
            return reason, found.groupdict()
    return None, {}
