"""transformers, in the app's own process or as `transformers serve`, whose replies have no timings."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

from meshtrace.engines import weights
from meshtrace.engines.command_line import option
from meshtrace.engines.engine import Engine
from meshtrace.engines.metadata import Metadata
from meshtrace.engines.options import Option
from meshtrace.records.model import ModelFacts


class Transformers(Engine):
    name = title = "transformers"
    programs = ("transformers serve",)
    variables = weights.HUB_VARIABLES
    options: ClassVar[Mapping[str, Option]] = {"threads": Option("torch.set_num_threads")}
    serves_in_turn = loads_on_demand = True
    serves_choices = False

    def look_up(self, metadata: Metadata, model: str) -> ModelFacts | None:
        command = metadata.command
        facts = weights.folder(metadata, model.removesuffix("@main"))
        if facts is None:
            return None
        if not command or option(command, "--quantization"):
            return weights.served_as(facts, None)
        dtype = option(command, "--dtype") or "auto"  # "auto" keeps the file's.
        bits = round(facts.bits_per_weight or 16) if dtype == "auto" else weights.DTYPE_BITS.get(dtype)
        return weights.served_as(facts, bits)


ENGINE = Transformers()
