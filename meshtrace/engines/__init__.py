"""The engines that meshtrace knows. Each is one file here that defines ENGINE, and is found by that alone."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Sequence

from meshtrace.engines import command_line
from meshtrace.engines.engine import Engine
from meshtrace.engines.metadata import Metadata
from meshtrace.json_fields import Json, children
from meshtrace.records.model import ModelFacts

_MODULES = [importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)]
ENGINES: dict[str, Engine] = {one.ENGINE.name: one.ENGINE for one in _MODULES if hasattr(one, "ENGINE")}
UNKNOWN = Engine()
# By the name of its program or module. Any other process on a port may be a tunnel or a proxy.
PROGRAMS = {program: engine for engine in ENGINES.values() for program in engine.programs}


def named(name: str | None) -> Engine:
    return ENGINES.get(name or "", UNKNOWN)


def of_command(command: Sequence[str]) -> Engine | None:
    """The engine that a command line starts."""
    words = command_line.program(command)
    if not words:
        return None
    # A name may go on, as in "vllm.entrypoints.openai.api_server".
    names = (" ".join(words[:2]), words[0], words[0].partition(".")[0])
    return next((PROGRAMS[name] for name in names if name in PROGRAMS), None)


def identify(protocol: str, frames: Sequence[Json]) -> Engine:
    """The engine that sent a reply: by its native protocol, or by its marks in the closing frames."""
    marked = (engine for engine in ENGINES.values() if any(map(engine.recognises, frames)))
    native = (engine for engine in ENGINES.values() if engine.native_protocol == protocol)
    return next(native, None) or next(marked, UNKNOWN)


def answering(metadata: Metadata) -> Engine:
    """The engine at an endpoint whose replies do not name it.

    Shared routes are left alone: on some servers even /v1/models waits for the model, or cuts off a stream.
    """
    for path, key in dict.fromkeys(engine.own_page for engine in ENGINES.values() if engine.own_page):
        if key in metadata.get(path):
            first, *rivals = (engine for engine in ENGINES.values() if engine.own_page == (path, key))
            if not rivals:
                return first
            # An API key hides that page only on vLLM.
            served = children(metadata.get("/v1/models"), "data") or [{"owned_by": "vllm"}]
            return next(
                (one for one in (first, *rivals) if one.model_owner == served[0].get("owned_by")), UNKNOWN
            )
    return UNKNOWN


def is_hosted(model: str | None, frames: Sequence[Json] = ()) -> bool:
    """Whether the call only passes through its endpoint."""
    return any(engine.is_hosted(model or "", frames) for engine in ENGINES.values())


def look_up(engine: Engine, metadata: Metadata, model: str) -> ModelFacts | None:
    return (answering(metadata) if engine is UNKNOWN else engine).look_up(metadata, model)
