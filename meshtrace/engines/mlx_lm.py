"""mlx-lm's server. Its replies have no timings, and it loads whichever model a call names."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from meshtrace.engines import weights
from meshtrace.engines.command_line import option, positive
from meshtrace.engines.engine import Engine, Setting
from meshtrace.engines.metadata import Metadata
from meshtrace.json_fields import Json, name
from meshtrace.records.model import ModelFacts

_DEFAULT_NAMES = ("", "default_model")
_FINGERPRINT = re.compile(r"\d+\.\d+[\w.]*-\d+\.\d+[\w.+]*-(macOS|Linux)-")  # Its version, MLX's, the system.


class MlxLm(Engine):
    name = title = "mlx-lm"
    programs = ("mlx_lm.server", "mlx_lm server")
    variables = weights.HUB_VARIABLES
    settings: ClassVar[Mapping[Setting, str]] = {
        "kv_type": "--kv-bits 8",
        "output_limit": "max_tokens",
        "prefill_chunk": "--prefill-step-size",
        "prefix_cache": "--prompt-cache-size",
        "slots": "--decode-concurrency",
        "weight_format": "mlx_lm.convert --quantize",
    }
    batches = loads_on_demand = holds_back_tool_calls = True
    serves_choices = False

    def recognises(self, frame: Json) -> bool:
        return bool(_FINGERPRINT.match(name(frame, "system_fingerprint") or ""))

    def look_up(self, metadata: Metadata, model: str) -> ModelFacts | None:
        command = metadata.command
        facts = weights.folder(metadata, option(command, "--model") if model in _DEFAULT_NAMES else model)
        if facts and option(command, "--draft-model"):  # Its replies do not say how many steps they took.
            facts = weights.served_as(facts, None)
        return facts and replace(facts, slots=positive(option(command, "--decode-concurrency")))


ENGINE = MlxLm()
