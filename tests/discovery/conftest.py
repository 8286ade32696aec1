import psutil
import pytest


@pytest.fixture(autouse=True)
def only_the_test_s_own_processes(monkeypatch):
    children = psutil.Process().children
    monkeypatch.setattr(psutil, "pids", lambda: [child.pid for child in children(recursive=True)])
