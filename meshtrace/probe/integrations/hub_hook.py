"""huggingface_hub: a file fetched during a request is a download."""

from __future__ import annotations

from typing import Any

from meshtrace import probe
from meshtrace.probe.integrations.patches import Args, Kwargs, Patches


def install(file_download: Any, patches: Patches) -> None:
    patches.wrap(file_download, "http_get", _download)
    if hasattr(file_download, "xet_get"):
        patches.wrap(file_download, "xet_get", _download)


def _download(wrapped: Any, _: Any, args: Args, kwargs: Kwargs) -> Any:
    recorder = probe.active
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
