"""llama-cpp-python, as a server or in the app's own process. Its replies have no timings and no mark."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from meshtrace.engines import weights
from meshtrace.engines.command_line import option, positive
from meshtrace.engines.engine import Engine, Setting
from meshtrace.engines.metadata import Metadata
from meshtrace.records.model import ModelFacts


class LlamaCppPython(Engine):
    name = title = "llama-cpp-python"
    programs = ("llama_cpp.server",)
    settings: ClassVar[Mapping[Setting, str]] = {
        "context": "n_ctx",
        "gpu_layers": "n_gpu_layers",
        "kv_type": "type_k and type_v",
        "output_limit": "max_tokens",
        "prefill_chunk": "n_batch",
        "threads": "n_threads",
        "weight_format": "llama-quantize",
    }
    offloads_to_cpu = serves_in_turn = True
    serves_choices = False

    def look_up(self, metadata: Metadata, model: str) -> ModelFacts | None:
        """It is asked nothing: a request for /v1/models would cut off the stream in progress."""
        command = metadata.command
        if not command:
            return None
        return replace(
            weights.gguf_file(metadata, option(command, "--model")) or ModelFacts(),
            slots=1,
            context_tokens=positive(option(command, "--n-ctx")),
            threads=positive(option(command, "--n-threads")),
        )


ENGINE = LlamaCppPython()
