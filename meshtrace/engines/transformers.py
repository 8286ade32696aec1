"""transformers, in the app's own process."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

from meshtrace.engines.engine import Engine, Setting


class Transformers(Engine):
    name = title = "transformers"
    settings: ClassVar[Mapping[Setting, str]] = {
        "gpu_layers": "device_map",
        "output_limit": "max_new_tokens",
        "threads": "torch.set_num_threads",
        "weight_format": "dtype or quantization_config",
    }


ENGINE = Transformers()
