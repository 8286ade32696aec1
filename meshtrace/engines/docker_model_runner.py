"""Docker Model Runner. It starts a llama-server for each model, on a Unix socket, and relays its replies."""

from __future__ import annotations

import copy

from meshtrace.engines import command_line, llama_server
from meshtrace.engines.engine import Engine
from meshtrace.engines.metadata import Metadata
from meshtrace.records.model import ModelFacts


class DockerModelRunner(Engine):
    name = "docker_model_runner"
    title = "Docker Model Runner"
    programs = ("model-runner", "dmr serve")
    timed_by = "replies"
    batches = offloads_to_cpu = loads_on_demand = loads_in_a_child = True

    def look_up(self, metadata: Metadata, model: str) -> ModelFacts | None:
        """Nothing says which process has which model, so one must be the only one that generates."""
        generating = [command for command in metadata.child_commands() if "--embeddings" not in command]
        if len(generating) != 1 or not command_line.program(generating[0])[0].endswith("llama-server"):
            return None
        of_the_child = copy.copy(metadata)
        of_the_child.command = generating[0]
        return llama_server.ENGINE.look_up(of_the_child, model)


ENGINE = DockerModelRunner()
