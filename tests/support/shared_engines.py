"""Journal lines of agents that share engines. The analyser's own fields are set on the stored line."""

from meshtrace.records import codec
from meshtrace.records.prompts import PromptCache
from tests.support.journals import request


def turn(
    at_s, seconds=2, server="127.0.0.1:8000", cache=None, engine_s=None, behind=None, actions=None, **more
):
    """`cache` is the arguments of a PromptCache, and `behind` has the seconds lost to each agent."""
    line = request(("decode", 0, seconds), at_s=at_s, trace_id=round(at_s * 1000) + 1, **more)
    call = line["spans"][1]["call"]
    call |= {"server": server, "engine_s": engine_s, "cache": cache and codec.encode(PromptCache(*cache))}
    line["diagnosis"]["delays"] = [
        {"agent": agent, "endpoint": f"http://{server}", "seconds": lost_s}
        for agent, lost_s in (behind or {}).items()
    ]
    if actions is not None:
        line["diagnosis"]["actions"] = codec.encode(actions)
    return line


def chat_beside_a_batch_job(**more):
    chat = {
        "name": "chat",
        "engine_s": 1,
        "cache": (100, 800, 100, "digits"),
        "behind": {"batch": 6, "chat": 1},
    }
    return [
        line
        for at in range(10)
        for line in (
            turn(20 * at, 8, session=f"user-{at % 2}", **chat, **more),
            turn(20 * at + 1, 9, name="batch", engine_s=9, **more),
        )
    ]
