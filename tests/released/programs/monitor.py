"""`meshtrace monitor` on a host with a stand-in GPU, where the only process is a canned llama-server."""

import json
import os
import runpy
import sys
from pathlib import Path

import psutil

from tests.support.canned_engine import REPLIES, CannedEngine
from tests.support.model_files import write_gguf
from tests.support.nvml_stand_in import Driver

SHAPE = {"block_count": 2, "embedding_length": 64, "attention.head_count": 4, "context_length": 4096}
port, engine_port = sys.argv[1:]

metadata = {"general.architecture": "llama"} | {f"llama.{key}": value for key, value in SHAPE.items()}
model = write_gguf(Path("model.gguf").absolute(), metadata, {"blk.0.attn_q.weight": ((4096, 4096), 1)})
engine = CannedEngine(int(engine_port))
props = json.loads(engine.pages["/props"]) | {"model_path": str(model)}
engine.pages = {
    "/props": json.dumps(props).encode(),
    "/metrics": (REPLIES / "llama-metrics.txt").read_bytes(),
}
if not (engine_pid := os.fork()):
    engine.serve_forever()
engine.socket.close()

# Only this monitor takes it for llama-server, and the machine's real engines are left alone.
psutil.pids = lambda: [engine_pid]
psutil.Process.cmdline = lambda _: ["llama-server"]
Driver().add("H100", hbm_bytes_per_s=2e12, rx_bytes_per_s=1e9).runs((engine_pid, 4e10, 90))

sys.argv = ["meshtrace", "monitor", "--port", port]
runpy.run_module("meshtrace", run_name="__main__")
