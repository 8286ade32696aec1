import http.client
import importlib
import sys
import threading

import aiohttp
import httpx

import meshtrace
from tests.support import clients
from tests.support.traced import Traced, read_journal, run_python


def patched():
    owners = (http.client.HTTPConnection, httpx.HTTPTransport, aiohttp.StreamReader, threading.Thread)
    return [{name: id(value) for name, value in vars(owner).items()} for owner in owners]


def test_shutdown_undoes_every_patch_and_init_works_again(engine, tmp_path):
    before = patched()
    meshtrace.init(console=False)
    assert all(now != then for now, then in zip(patched(), before, strict=True))
    meshtrace.shutdown()
    assert patched() == before
    traced = Traced(tmp_path / "journal")
    clients.ask("httpx", engine.url, clients.NATIVE, False)
    assert len(traced.all()) == 1


def test_only_the_named_integrations_are_used(engine, tmp_path):
    traced = Traced(tmp_path / "journal", instrument=["httpx"])
    for name in ("urllib", "httpx"):
        clients.ask(name, engine.url, clients.NATIVE, False)
    assert len(traced.all()) == 1


def test_a_library_whose_internals_moved_is_named_once_and_left_alone(engine, tmp_path, monkeypatch, caplog):
    monkeypatch.delattr(aiohttp.StreamReader, "_read_nowait_chunk")
    connect = vars(aiohttp.BaseConnector)["connect"]
    traced = Traced(tmp_path / "journal")
    assert vars(aiohttp.BaseConnector)["connect"] is connect
    assert ["aiohttp" in record.getMessage() for record in caplog.records] == [True]
    clients.ask("urllib", engine.url, clients.NATIVE, False)
    assert len(traced.all()) == 1


def test_an_app_s_own_package_with_a_framework_s_name(tmp_path, monkeypatch, caplog):
    (tmp_path / "agents.py").write_text("NAME = 'mine'")
    monkeypatch.syspath_prepend(tmp_path)
    meshtrace.init(console=False)
    assert importlib.import_module("agents").NAME == "mine"
    del sys.modules["agents"]
    assert not caplog.records


def test_import_is_light_and_a_library_may_be_imported_after_init(engine, tmp_path):
    run_python(
        """
        import sys, meshtrace
        assert not {"opentelemetry", "psutil", "wrapt", "prometheus_client"} & set(sys.modules)
        meshtrace.init(journal=sys.argv[1])
        assert not {"httpx", "rich", "meshtrace.cli"} & set(sys.modules)
        import httpx
        httpx.post(sys.argv[2] + "/api/chat", json={"model": "smol"})
        """,
        tmp_path / "journal",
        engine.url,
    )
    assert len(read_journal(tmp_path / "journal")) == 1
    assert "/api/show" in engine.looked_up  # A short script's only request still gets its facts.
