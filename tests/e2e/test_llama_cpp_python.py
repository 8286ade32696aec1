"""Real llama-cpp-python, in the app's process and as a server."""

import sysconfig

from tests.support import clients, real_engines
from tests.support.clients import COMPATIBLE
from tests.support.traced import ROOT, calls, read_journal

APP = """
import site, sys, time
site.addsitedir(sys.argv[1])
import llama_cpp, meshtrace

def answers():
    model = llama_cpp.Llama(sys.argv[2], verbose=False)
    ask = {"messages": [{"role": "user", "content": "Write a long guide."}], "max_tokens": 16}
    ask["temperature"] = 0
    whole = model.create_chat_completion(**ask)["choices"][0]["message"]
    parts = model.create_chat_completion(**ask, stream=True)
    return whole, [time.sleep(0.02) or part["choices"][0]["delta"] for part in parts]

untraced = answers()
meshtrace.init(journal=sys.argv[3])
with meshtrace.request():
    assert answers() == untraced
"""


def test_in_the_process_it_is_a_model_call_with_its_phases(shell, tmp_path):
    python, packages = real_engines.python_with_llama_cpp(), sysconfig.get_path("purelib")
    shell(python, "-c", APP, packages, real_engines.gguf("Q8_0"), tmp_path / "journal", PYTHONPATH=ROOT)
    (entry,) = read_journal(tmp_path / "journal")
    whole, streamed = (span["call"] for span in calls(entry))
    assert whole.items() >= {"engine": "llama-cpp-python", "output_tokens": 16, "decode_steps": 15}.items()
    assert streamed["cached_tokens"] == streamed["input_tokens"] - 1
    assert not any("outcome" in span for span in calls(entry))
    assert {"model_load", "prefill", "decode"} <= entry["phases_s"].keys()
    assert entry["phases_s"]["other"] >= 15 * 0.02  # The consumer's time is not decode.


def test_its_server_is_local(traced):
    with real_engines.llama_cpp_python() as server:
        for stream in (True, True, False):
            clients.ask("openai", server.url, COMPATIBLE, stream, tokens=48)
        entry = traced.all()[-1]
    assert calls(entry)[0]["call"].items() >= {"engine": "llama-cpp-python", "split": "estimated"}.items()
    assert "bytes_per_step" in {one["name"] for one in entry["diagnosis"]["evidence"]}
