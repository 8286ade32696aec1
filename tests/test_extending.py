"""An engine is one file, and so is a cause. Each is put into a copy of the package, with no other change."""

import json
import shutil
import subprocess
import sys

from tests.support.canned_engine import Answer
from tests.support.traced import ROOT, read_journal, verdict

ENGINE = """
from meshtrace.engines.engine import Engine
from meshtrace.engines.options import Option

class Acme(Engine):
    name, title = "acme", "Acme"
    options = {"threads": Option("--tokenizer-threads")}

    def recognises(self, frame):
        return "acme_seconds" in frame

    def read_timings(self, frame, reply):
        reply.prefill_s, reply.decode_s = frame["acme_seconds"]

ENGINE = Acme()
"""
CAUSE = """
from meshtrace.diagnosis.rule import Alert, Cause, Finding, Rule, Order

class SlowTokenizer(Rule):
    cause = Cause(
        "slow_tokenizer", "the tokenizer is slow", "Acme says so.", "Give it threads.", "#123456",
        "scripted readings", Alert("SlowTokenizer", "Read Acme's log."),
    )
    phases = ("prefill",)
    order = Order.STALLS - 2

    def claim(self, interval):
        return 0.9 * (interval.engine.name == "acme")

    def explain(self, claims):
        return Finding("it tokenised for long")

    def propose(self, claims):
        yield claims.removal("tokenizer_threads", "it has cores").by_setting(claims.main.change("threads", 4))

RULES = (SlowTokenizer(),)
"""
APP = """
import http.client, sys, meshtrace
meshtrace.init(journal="journal.jsonl")
connection = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]))
connection.request("POST", "/v1/chat/completions", '{"model": "m", "messages": []}')
connection.getresponse().read()
meshtrace.flush(30)
"""
GENERATE = """
from dashboards.generate import alerts, causes
print(*(alert.summary for alert in alerts.alerts(10, 0.99) if alert.name == "SlowTokenizer"))
print(causes.page(), causes.with_sampled_verdicts("key: meshtrace.bottleneck.cause\\n  values: []"))
"""


def test_a_new_engine_and_a_new_cause_reach_the_verdict_the_report_and_the_alerts(
    engine, tmp_path, monkeypatch
):
    for package in ("meshtrace", "dashboards"):
        shutil.copytree(ROOT / package, tmp_path / package)
    (tmp_path / "meshtrace/engines/acme.py").write_text(ENGINE)
    (tmp_path / "meshtrace/diagnosis/causes/tokenizer.py").write_text(CAUSE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    def python(*arguments):
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    reply = {"choices": [{"message": {}, "finish_reason": "stop"}], "acme_seconds": [0.98, 0.01]}
    engine.answers = [Answer(json.dumps(reply).encode(), wait_s=1)]
    python("-c", APP, engine.server_port)
    (entry,) = read_journal(tmp_path / "journal.jsonl")
    assert verdict(entry) == ("prefill", "none", "slow_tokenizer")

    report = " ".join(python("-m", "meshtrace", "report", "journal.jsonl", "--html", "page.html").split())
    assert "the tokenizer is slow" in report and "Set --tokenizer-threads 4" in report
    assert "#123456" in (tmp_path / "page.html").read_text()
    generated = python("-c", GENERATE)
    assert ": the tokenizer is slow" in generated
    assert "### slow_tokenizer" in generated and "slow_tokenizer," in generated.rpartition("values:")[2]
