"""The queries in the shipped dashboards and rules."""

import json

import yaml

from tests.support.traced import ROOT


def _rules(path):
    return yaml.safe_load((ROOT / path).read_text())["groups"][0]["rules"]


def prometheus_rules():
    return _rules("collector/rules.yaml")


def grafana_rules():
    return _rules("dashboards/provisioning/alerting/meshtrace.yaml")


def grafana_targets():
    """Each with its panel. An alert rule's query has none."""
    boards = [json.loads(path.read_text()) for path in (ROOT / "dashboards/json").iterdir()]
    in_panels = [
        (panel, target) for board in boards for panel in board["panels"] for target in panel["targets"]
    ]
    return in_panels + [({}, step["model"]) for rule in grafana_rules() for step in rule["data"][:-1]]


def all_queries():
    return [target["expr"] for _, target in grafana_targets()] + [rule["expr"] for rule in prometheus_rules()]
