"""Published measurements of decode speed, one to a row of a CSV file."""

import csv
from dataclasses import dataclass
from functools import cached_property

from meshtrace.performance.step_cost import Device, Step
from meshtrace.records.model import KvLayers, ModelFacts


@dataclass(frozen=True, eq=False)
class Run:
    row: dict

    def number(self, column):
        try:
            return float(self.row.get(column) or "")
        except ValueError:  # Left empty, or given in words.
            return None

    @property
    def source(self):
        return self.row["source"]

    @property
    def is_primary(self):
        return self.row["primary"] == "1"

    @property
    def is_stock(self):
        """transformers launches each kernel from Python, which the cost model does not describe."""
        return self.row["engine"] != "transformers"

    @cached_property
    def step_s(self):
        return 1 / self.number("tokens_per_s")

    @cached_property
    def facts(self):
        step_bytes, weights = self.number("step_weight_bytes"), self.number("active_params")
        return ModelFacts(
            step_bytes=round(step_bytes),
            stored_bytes=round(self.number("stored_bytes") or 0) or None,
            kv=(KvLayers(self.number("kv_bytes_per_seq") / self.number("context")),),
            bits_per_weight=8 * step_bytes / weights if weights else None,
            layers=int(self.row["layers"]),
            experts=round(self.number("experts") or 0) or None,
            experts_used=int(self.row["experts_used"]),
            expert_bytes=int(self.row["expert_bytes"]) or None,
        )

    @cached_property
    def step(self):
        return Step(self.facts, self.number("context"), self.number("batch"))

    @cached_property
    def device(self):
        return Device(
            (self.number("spec_gb_s") or 0) * 1e9,
            gpus=int(self.row["gpu_count"]),
            tensor_parallel=self.row["engine"] in ("vllm", "sglang", "trtllm"),
        )

    def described_by(self, *columns):
        return tuple(self.row.get(column) for column in columns)


def read(folder, name):
    with (folder / f"{name}.csv").open(encoding="utf-8", newline="") as file:
        return [Run(row) for row in csv.DictReader(file)]
