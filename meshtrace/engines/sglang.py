"""SGLang. Its replies have no timings, and it has a metrics page only with --enable-metrics."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from meshtrace.engines import options, weights
from meshtrace.engines.command_line import option
from meshtrace.engines.engine import Engine
from meshtrace.engines.metadata import Metadata
from meshtrace.engines.options import COMPLETE, Option
from meshtrace.json_fields import Json, children, count
from meshtrace.records.model import ModelFacts

_OPTIONS = {
    "context": Option("--context-length"),
    "slots": Option("--max-running-requests"),
    "prefill_chunk": Option("--chunked-prefill-size"),
    "graphs": Option("--disable-cuda-graph", is_switch=True),
    "prefix_cache": Option("--disable-radix-cache", is_switch=True),
    "tensor_parallel": Option("--tp-size --tensor-parallel-size --tp", "1"),
    "pipeline": Option("--pp-size --pipeline-parallel-size --pp", "1"),
    "data_parallel": Option("--dp-size --data-parallel-size --dp", "1"),
    "role": Option("--disaggregation-mode"),
    "drafts": Option("--speculative-algorithm --speculative-algo"),
}


class Sglang(Engine):
    name = "sglang"
    title = "SGLang"
    programs = ("sglang.launch_server", "sglang serve")
    variables = weights.HUB_VARIABLES
    options = _OPTIONS
    own_page = ("/model_info", "is_generation")
    load_series: ClassVar[Mapping[str, str]] = {
        "sglang:num_running_reqs": "running",
        "sglang:num_queue_reqs": "waiting",
        "sglang:token_usage": "kv_used_share",
        "sglang:num_retracted_requests_total": "preemptions",
        'sglang:realtime_tokens_total{mode="prefill_compute"}': "prompt_tokens",
    }
    overlapping_labels = ("priority", "tp_rank", "pp_rank", "moe_ep_rank")
    metrics_flag = "--enable-metrics"
    batches = claims_memory_at_start = streams_by_step = True

    def recognises(self, frame: Json) -> bool:
        return any("matched_stop" in choice for choice in children(frame, "choices"))

    def look_up(self, metadata: Metadata, model: str) -> ModelFacts | None:
        facts = weights.served_by_torch(metadata, metadata.get("/model_info").get("model_path"))
        served = children(metadata.get("/v1/models"), "data")
        if not (facts or served):
            return None
        settings = options.read(_OPTIONS.values(), metadata.command, metadata.environment)
        if option(metadata.command, "--config"):  # That file may set anything.
            del settings[COMPLETE]
        return replace(
            facts or ModelFacts(),
            context_tokens=count(served[0], "max_model_len") if served else None,
            slots=_OPTIONS["slots"].count(settings),
            settings=settings,
        )

    def receives_kv(self, facts: ModelFacts) -> bool:
        return _OPTIONS["role"].value(facts.settings) == "decode"


ENGINE = Sglang()
