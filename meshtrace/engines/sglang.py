"""SGLang. Its replies have no timings, and it has a metrics page only with --enable-metrics."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from meshtrace.engines import weights
from meshtrace.engines.command_line import option, positive
from meshtrace.engines.engine import Engine, Setting
from meshtrace.engines.metadata import Metadata
from meshtrace.json_fields import Json, children, count
from meshtrace.records.model import ModelFacts


class Sglang(Engine):
    name = "sglang"
    title = "SGLang"
    programs = ("sglang.launch_server", "sglang serve")
    variables = weights.HUB_VARIABLES
    own_page = ("/model_info", "is_generation")
    settings: ClassVar[Mapping[Setting, str]] = {
        "context": "--context-length",
        "kv_memory": "--mem-fraction-static",
        "kv_type": "--kv-cache-dtype fp8_e4m3",
        "output_limit": "max_tokens",
        "prefill_chunk": "--chunked-prefill-size",
        "reasoning": "reasoning_effort",
        "slots": "--max-running-requests",
        "weight_format": "--quantization or --dtype",
    }
    load_series: ClassVar[Mapping[str, str]] = {
        "sglang:num_running_reqs": "running",
        "sglang:num_queue_reqs": "waiting",
        "sglang:token_usage": "kv_used_share",
        "sglang:num_retracted_requests_total": "preemptions",
        'sglang:realtime_tokens_total{mode="prefill_compute"}': "prompt_tokens",
    }
    metrics_flag = "--enable-metrics"
    batches = tensor_parallel = claims_memory_at_start = streams_by_step = True

    def recognises(self, frame: Json) -> bool:
        return any("matched_stop" in choice for choice in children(frame, "choices"))

    def look_up(self, metadata: Metadata, model: str) -> ModelFacts | None:
        command = metadata.command
        facts = weights.served_by_torch(metadata, metadata.get("/model_info").get("model_path"))
        served = children(metadata.get("/v1/models"), "data")
        if not (facts or served):
            return None
        return replace(
            facts or ModelFacts(),
            context_tokens=count(served[0], "max_model_len") if served else None,
            slots=positive(option(command, "--max-running-requests")),
        )


ENGINE = Sglang()
