import re

import pytest

from meshtrace.cli import terminal
from meshtrace.cli.demo import models, own_engine
from meshtrace.cli.demo.agent import Advisor
from meshtrace.discovery import ports


@pytest.fixture(autouse=True)
def no_engine_of_the_machine_s(monkeypatch, engine):
    monkeypatch.setattr(ports, "engine_ports", lambda *_, **__: [])
    monkeypatch.setenv("OLLAMA_HOST", engine.url)


def test_the_demo_finds_an_ollama_whose_process_it_cannot_see(engine):
    engine.pages |= {"/api/version": b'{"version": "1"}', "/v1/models": b'{"data": [{"id": "smol:latest"}]}'}
    assert models.served(None, "smol", terminal.console())("Be brief.", "Name three fruits.", 8)
    assert len(engine.received) == 1


def test_the_demo_names_an_engine_that_is_not_there(command, engine):
    assert "no engine with a model answers" in command("demo", "--engine", engine.url, status=2)
    assert "--engine must be a URL" in command("demo", "--engine", "olama", status=2)


def test_the_demo_s_check_asks_for_an_install_only_where_no_engine_has_a_model(command, engine, monkeypatch):
    monkeypatch.setattr(own_engine, "is_installed", lambda: False)
    command("demo", "--check", status=3)
    engine.pages["/v1/models"] = b'{"data": [{"id": "smol"}]}'
    assert "Using smol" in command("demo", "--check")
    assert not engine.received


def test_with_no_engine_at_all_the_demo_says_what_to_install(command, monkeypatch):
    monkeypatch.setattr(own_engine, "is_installed", lambda: False)
    assert "pip install 'meshtrace[demo]'" in command("demo", "--no-calibrate", status=2)


def test_the_demo_names_a_model_that_is_neither_served_nor_a_file(command, monkeypatch):
    monkeypatch.setattr(own_engine, "is_installed", lambda: True)
    output = command("demo", "--no-calibrate", "--model", "lama3", status=2)
    assert "no running engine has the model 'lama3'" in output


def test_the_demo_gives_the_words_of_an_engine_that_fails_to_start(command, monkeypatch, tmp_path):
    (tmp_path / "xllamacpp.py").write_text("raise SystemExit('no such instruction')")
    (tmp_path / "model.gguf").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(own_engine, "is_installed", lambda: True)
    output = command("demo", "--no-calibrate", "--model", str(tmp_path / "model.gguf"), status=2)
    assert "llama.cpp ended with status 1: no such instruction" in output


def test_the_demo_s_fix_only_moves_the_clock():
    sent = []
    advisor = Advisor(lambda system, question, tokens: sent.append((system, question, tokens)) or "")
    for _, load in advisor.loads()[-2:]:
        load()
    first, before, first_fixed, after = sent[-4:]
    assert first[0] != before[0] and first_fixed[0] == after[0]

    def words(call):
        return sorted(re.sub(r"\d\d:[\d:.]+", "", " ".join(map(str, call))).split())

    assert words(before) == words(after)
