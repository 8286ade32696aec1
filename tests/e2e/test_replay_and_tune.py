"""From a recorded journal to a proved fix, on a real llama-server."""

import json
import shlex

from benchmarks import replay
from benchmarks.advice import servers
from tests.support.traced import calls, read_journal


def hit_tokens(journal):
    return sum(
        span["call"].get("cached_tokens", 0) for entry in read_journal(journal) for span in calls(entry)
    )


def test_a_replay_has_the_recorded_cache_hits_and_tune_turns_the_cache_back_on(shell, tmp_path):
    journal, healthy = tmp_path / "journal.jsonl", servers.healthy("llama-server")
    with servers.started("llama-server", healthy) as client:
        replay.record(client, journal, 1, 4, 0.05)
        replayed = shell("meshtrace", "bench", "--replay", journal, "--json", "--output", tmp_path / "replay")
    found = json.loads(replayed.stdout)
    (run,) = found["runs"]
    assert (run["requests"], run["failed"]) == (4, 0)
    assert abs(run["cache_hit_share"] - found["recorded"]["cache_hit_share"]) < 0.1

    wrong = shlex.split(str(healthy.with_setting("--no-cache-prompt", "")))
    tuned = json.loads(shell("meshtrace", "tune", journal, "--json", "--", *wrong, cwd=tmp_path).stdout)
    trial = tuned["trials"][0]
    assert trial["change"]["name"] == "--no-cache-prompt" and trial["mean_s"] > 0
    # Whether so short a history shows a gain depends on the machine, so the cache's hits are compared.
    before, after = (hit_tokens(tmp_path / "tune-results" / f"run-{number}.jsonl") for number in (1, 2))
    assert before == 0 < after
    assert ("--no-cache-prompt" in tuned["command"]) != (tuned["improved"] and trial["kept"])
