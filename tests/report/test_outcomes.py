import pytest

from meshtrace.report.formats.outcomes import UnknownOutcomeError, outcome_of
from tests.support.canned_engine import REPLIES
from tests.support.journals import write

SPELLINGS = {
    "accepted": [
        {},
        *({"status": value} for value in (200, "200", 200.0, "200 OK", "OK", "Success", "completed", True)),
        *({"success": value} for value in (True, 1, "true", "True", "yes")),
        *({"error": value} for value in (None, "", False, "false", 0, "None", "-", [], float("nan"))),
        {"error_code": 200, "was_cancelled": None, "timeout": 30, "user.status": "active", "result": "false"},
        {"success": True, "status": None},
    ],
    "error": [
        *(
            {"status": value}
            for value in (500, "500", "503 Service Unavailable", "FAILED", "Error: reset", False)
        ),
        *({"success": value} for value in (False, 0, "0", "false", "FALSE", "no")),
        *(
            {name: 502}
            for name in ("statusCode", "http_status", "http.response.status_code", "res.statusCode")
        ),
        *({name: "boom"} for name in ("error", "Exception", "error_msg", "err.stack", "error.message")),
        {"status.code": "STATUS_CODE_ERROR"},
        {"status": "StatusCode.UNAVAILABLE"},
        {"status": 200, "error": "the stream broke"},
        {"outcome": "accepted", "failed": 1},
        {"error": True},
        {"error_code": 429},
        {"state": "failed"},
    ],
    "timeout": [{"status": "TIMED_OUT"}, {"status": 504}, {"timedOut": True, "error": "slow"}],
    "cancelled": [
        {"status": "canceled"},
        {"status": 499},
        {"metadata.was_cancelled": True, "error.code": 499},
    ],
    "rejected": [{"status": "429"}, {"accepted": "false"}, {"outcome": "Rejected", "error": "no schema"}],
}


@pytest.mark.parametrize("outcome", SPELLINGS)
def test_an_outcome_is_read_as_logs_spell_it(outcome):
    assert [fields for fields in SPELLINGS[outcome] if outcome_of(fields) != outcome] == []


@pytest.mark.parametrize(
    "fields", [{"status": "degraded"}, {"status": 0}, {"status": None}, {"success": 2}, {"ok": "?"}], ids=str
)
def test_a_value_that_is_not_understood_is_named(fields):
    with pytest.raises(
        UnknownOutcomeError, match="{} is {!r}".format(*next(iter(fields.items()))).replace("?", ".")
    ):
        outcome_of(fields)


@pytest.mark.parametrize(
    "failure",
    [
        {"status": "500"},
        {"status": "FAILED"},
        {"success": 0},
        {"success": "false"},
        {"response": {"status": 503}, "latency_ms": -1},
        {"error": "refused", "latency_ms": "n/a"},
    ],
    ids=str,
)
def test_compare_fails_a_release_in_which_half_the_requests_failed(command, tmp_path, failure):
    good = {"latency_ms": 900}
    before, after = write(tmp_path / "a", [good] * 40), write(tmp_path / "b", [good, good | failure] * 20)
    assert "acceptance rate fell" in command("compare", before, after, "--max-regression", "10%", status=1)


def test_report_skips_an_outcome_that_it_cannot_read_and_compare_refuses_it(command, tmp_path):
    good = {"latency_ms": 900, "status": "ok"}
    before, after = (
        write(tmp_path / "a", [good] * 4),
        write(tmp_path / "b", [good, good | {"status": "KAPUT"}] * 2),
    )
    said = command("report", after)
    assert "2 attempts: 2 accepted" in said and "line 2: status is 'KAPUT'" in said
    assert "outcome of 2 requests" in command("compare", before, after, "--max-regression", "10%", status=2)


def test_an_error_among_saved_ollama_replies_is_an_attempt_of_the_same_agent(as_json, tmp_path):
    (tmp_path / "replies").write_bytes(
        b'{"error": "server busy"}\n' + (REPLIES / "ollama-chat.json").read_bytes()
    )
    (agent,) = as_json("report", tmp_path / "replies")["agents"]
    assert (agent["name"], list(agent["outcomes"])) == ("chat smol", ["accepted", "error"])
