"""huggingface_hub: a file fetched during a request is a download."""

from __future__ import annotations

from typing import Any

from meshtrace import tracing
from meshtrace.integrations.patches import Patches


def install(file_download: Any, patches: Patches) -> None:
    patches.wrap(file_download, "http_get", _download)
    if hasattr(file_download, "xet_get"):
        patches.wrap(file_download, "xet_get", _download)


def _download(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    recorder = tracing.active
    span = recorder and recorder.enter("download", "model_load", "download")
    if not recorder or not span:
        return wrapped(*args, **kwargs)
    try:
        result = wrapped(*args, **kwargs)
    except BaseException as error:
        recorder.exit(span, error)
        raise
    size_bytes = kwargs.get("expected_size")
    span.size_bytes = size_bytes if isinstance(size_bytes, int) else None
    recorder.exit(span)
    return result
