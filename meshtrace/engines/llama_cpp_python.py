"""llama-cpp-python, as a server or in the app's own process. Its replies have no timings and no mark."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from meshtrace.engines import weights
from meshtrace.engines.command_line import option, positive
from meshtrace.engines.engine import Engine
from meshtrace.engines.metadata import Metadata
from meshtrace.engines.options import COMPLETE, Option, Setting
from meshtrace.records.model import ModelFacts, SettingChange


class LlamaCppPython(Engine):
    name = title = "llama-cpp-python"
    programs = ("llama_cpp.server",)
    options: ClassVar[Mapping[str, Option]] = {
        "threads": Option("n_threads"),
        "batch_threads": Option("n_threads_batch", "all"),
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
            settings={COMPLETE: ""},
        )

    def change(self, setting: Setting, amount: float | None, facts: ModelFacts) -> SettingChange | None:
        """The server's flags are the arguments of `Llama()`."""
        change = super().change(setting, amount, facts)
        return replace(change, name=f"--{change.name}") if change and COMPLETE in facts.settings else change


ENGINE = LlamaCppPython()
