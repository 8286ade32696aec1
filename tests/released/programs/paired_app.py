"""Calls an engine until a request has the readings of a GPU, which only a monitor can give. It prints it."""

import json
import sys
import time
from pathlib import Path

import meshtrace
from tests.support.canned_engine import MESSAGES
from tests.support.real_engines import http
from tests.support.traced import calls, read_journal

journal = Path("paired.jsonl")
meshtrace.init(journal=journal)
deadline, paired = time.monotonic() + 30, []
while len(paired) < 2 and time.monotonic() < deadline:  # The second asks only for the newer samples.
    http(f"{sys.argv[1]}/v1/chat/completions", {"model": "smol", "messages": MESSAGES})
    meshtrace.flush(30)
    paired = [
        entry
        for entry in read_journal(journal)
        if any(one["device"].startswith("GPU-00000000") for one in entry["readings"])
        and calls(entry)[0]["call"].get("weight_bytes")
    ]
assert len(paired) >= 2, "the monitor's readings never came"
print(json.dumps(paired[-1]))
