"""trtllm-serve. It has no load series: a read of its /metrics empties a queue that its owner may need."""

from __future__ import annotations

from dataclasses import replace

from meshtrace.engines import options, weights
from meshtrace.engines.command_line import program
from meshtrace.engines.engine import Engine
from meshtrace.engines.metadata import Metadata
from meshtrace.engines.options import Option, Setting
from meshtrace.json_fields import Json, children, figure
from meshtrace.protocols.reply import Reply
from meshtrace.records.model import ModelFacts, SettingChange

_TOKENS_PER_STEP = "avg_decoded_tokens_per_iter"
_OPTIONS = {
    "slots": Option("--max-batch-size"),
    "tensor_parallel": Option("--tp-size --tensor-parallel-size", "1"),
    "pipeline": Option("--pp-size --pipeline-parallel-size", "1"),
}


class TensorrtLlm(Engine):
    name = model_owner = "tensorrt_llm"
    title = "TensorRT-LLM"
    programs = ("trtllm-serve",)
    variables = weights.HUB_VARIABLES
    options = _OPTIONS
    own_page = ("/version", "version")
    batches = claims_memory_at_start = streams_by_step = True

    def recognises(self, frame: Json) -> bool:
        return any(_TOKENS_PER_STEP in choice for choice in children(frame, "choices"))

    def read_timings(self, frame: Json, reply: Reply) -> None:
        for choice in children(frame, "choices")[:1]:
            if per_step := figure(choice, _TOKENS_PER_STEP):
                reply.drafted, reply.drafted_is_known = per_step > 1, True
                if reply.drafted and reply.output_tokens and reply.choices <= 1:
                    reply.decode_steps = max(round(reply.output_tokens / per_step) - 1, 0)

    def look_up(self, metadata: Metadata, model: str) -> ModelFacts | None:
        """Its pages give only the last part of a folder's name, so the command line is all there is."""
        words = program(metadata.command)[1:]
        facts = weights.folder(metadata, next((word for word in words[:2] if word != "serve"), None))
        settings = options.read(_OPTIONS.values(), metadata.command, metadata.environment)
        return facts and replace(facts, slots=_OPTIONS["slots"].count(settings), settings=settings)

    def change(self, setting: Setting, amount: float | None, facts: ModelFacts) -> SettingChange | None:
        """It takes its flags only with underscores."""
        change = super().change(setting, amount, facts)
        return change and replace(change, name="--" + change.name[2:].replace("-", "_"))


ENGINE = TensorrtLlm()
