"""mlx-lm's server. Its replies have no timings, and it loads whichever model a call names."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from meshtrace.engines import weights
from meshtrace.engines.command_line import option, positive
from meshtrace.engines.engine import Engine
from meshtrace.engines.metadata import Metadata
from meshtrace.engines.options import Option
from meshtrace.json_fields import Json, name
from meshtrace.records.model import ModelFacts

_DRAFTS = Option("--draft-model", is_switch=True)
_DEFAULT_NAMES = ("", "default_model")
_FINGERPRINT = re.compile(r"\d+\.\d+[\w.]*-\d+\.\d+[\w.+]*-(macOS|Linux)-")  # Its version, MLX's, the system.


class MlxLm(Engine):
    name = title = "mlx-lm"
    programs = ("mlx_lm.server", "mlx_lm server")
    variables = weights.HUB_VARIABLES
    options: ClassVar[Mapping[str, Option]] = {"drafts": _DRAFTS}
    batches = loads_on_demand = holds_back_tool_calls = True
    serves_choices = False

    def recognises(self, frame: Json) -> bool:
        return bool(_FINGERPRINT.match(name(frame, "system_fingerprint") or ""))

    def look_up(self, metadata: Metadata, model: str) -> ModelFacts | None:
        command = metadata.command
        facts = weights.folder(metadata, option(command, "--model") if model in _DEFAULT_NAMES else model)
        slots = positive(option(command, "--decode-concurrency"))
        return facts and replace(facts, slots=slots, settings=_DRAFTS.read(command, {}))


ENGINE = MlxLm()
