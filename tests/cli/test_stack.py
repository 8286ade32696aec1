import json
import zipfile

import pytest

from meshtrace.stack import wheel


def test_it_writes_the_whole_stack_with_the_site_s_addresses_and_labels(command, tmp_path):
    options = {
        "--grafana-url": "https://grafana.test/",
        "--jaeger-url": "http://127.0.0.1:3000",  # Grafana's default, which must not be replaced twice.
        "--runbook-url": "https://wiki.test/runbook",
        "--webhook-url": "https://pager.test/hook?team=a&b=c",
        "--remote-write-url": "http://mimir:9009/api/v1/push",
        "--trace-store": "tempo:4317",
        "--target": "advisor:9000",
        "--datasource-uid": "mine",
        "--image": "registry.test/meshtrace:7",
        "--label": "release=kps",
    }
    command("stack", tmp_path, *(part for pair in options.items() for part in pair))
    for name, expected in {
        "rules.yaml": [
            "https://grafana.test/d/meshtrace-slow",
            "http://127.0.0.1:3000/search?",
            "runbook#meshtrace",
        ],
        "alertmanager.yaml": ['\n    webhook_configs: [{url: "https://pager.test/hook?team=a&b=c"}]'],
        "collector.yaml": ["endpoint: http://mimir:9009/api/v1/push", 'endpoint: "tempo:4317"'],
        "targets.yaml": ['\n- {"targets": ["advisor:9000"], "labels": {"__metrics_path__": "/metrics"}}'],
        "compose.yaml": ["- ./dashboards/json:"],
        "kubernetes/monitor.yaml": ["image: registry.test/meshtrace:7", 'labels: {"release": "kps"}'],
        "kubernetes/proxy.yaml": ['labels: {"release": "kps"}'],
        "kubernetes/sidecar/patch.yaml": ["image: registry.test/meshtrace:7"],
        "kubernetes/rules.yaml": ['labels: {"release": "kps"}'],
        "dashboards/provisioning/alerting/meshtrace.yaml": ["datasourceUid: mine"],
        "dashboards/provisioning/datasources/meshtrace.yaml": ["uid: mine", "http://127.0.0.1:3000/trace/"],
        "runbook.md": ["## MeshtraceEngineHung"],
        "pages/runbook.html": ['id="meshtraceenginehung"'],
        "Dockerfile": ["COPY image/"],
    }.items():
        assert [text for text in expected if text not in (tmp_path / name).read_text()] == [], name
    assert json.loads((tmp_path / "dashboards/json/what-is-slow.json").read_text())["uid"] == "meshtrace-slow"
    assert "meshtrace/cli/monitor.py" in zipfile.ZipFile(tmp_path / "image" / wheel.NAME).namelist()


def test_a_proxy_is_scraped_at_its_own_path_and_the_token_is_named_but_not_copied(command, tmp_path):
    token, folder = tmp_path / "the token", tmp_path / "stack"
    token.write_text("SECRET-1")
    targets = "--target=gpu1:11435", "--target=gpu2:8080/meshtrace/metrics"
    assert "add --token-file" in command("stack", folder, *targets)
    assert "SECRET-1" not in command("stack", folder, "--token-file", "SECRET-1", status=2)
    command("stack", folder, *targets, "--token-file", token)
    assert (folder / "targets.yaml").read_text().count('"__metrics_path__": "/meshtrace/metrics"') == 2
    assert f'\n    authorization: {{credentials_file: "{token}"}}' in (folder / "prometheus.yaml").read_text()
    assert f'"{token}:{token}:ro"]' in (folder / "compose.yaml").read_text()
    assert not any(b"SECRET-1" in path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_it_updates_its_own_files_and_overwrites_no_edit_unasked(command, tmp_path):
    (tmp_path / "targets.yaml").write_text("was here first")
    command("stack", tmp_path, status=1)
    (tmp_path / "alertmanager.yaml").write_text("edited")
    said = command("stack", tmp_path, "--grafana-url", "https://grafana.test", status=1)
    assert (
        "alertmanager.yaml, targets.yaml" in said and "grafana.test" in (tmp_path / "rules.yaml").read_text()
    )
    assert [(tmp_path / name).read_text() for name in ("targets.yaml", "alertmanager.yaml")] == [
        "was here first",
        "edited",
    ]
    command("stack", tmp_path, "--overwrite")
    assert "Nothing to write" in command("stack", tmp_path)


@pytest.mark.parametrize(
    "option", ["--grafana-url=grafana", "--grafana-url=http://a/{{ x }}", "--label=a", "--image=a: b"]
)
def test_a_value_that_would_change_a_file_s_meaning_is_refused(command, tmp_path, option):
    assert "is not like" in command("stack", tmp_path / "new", option, status=2)
    assert not (tmp_path / "new").exists()


def test_a_folder_that_cannot_be_written_is_named(command, tmp_path):
    (tmp_path / "file").touch()
    assert "cannot write" in command("stack", tmp_path / "file", status=2)
