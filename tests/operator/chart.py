"""What the chart renders, as the release `baton` in the namespace `default`."""

import json

import yaml

from benchmarks.harness.control_plane import CHART
from tests.support.apiserver import Tools


def offline_helm(folder):
    return Tools(folder / "no-cluster", folder).helm


def documents(helm, *values):
    text = helm("template", "baton", CHART, "--kube-version=1.34.0", *(f"--set={value}" for value in values))
    return list(filter(None, yaml.safe_load_all(text)))


def template(helm, *values):
    return {each["kind"]: each for each in documents(helm, *values)}


def rules_of(prometheus_rule):
    return {rule["alert"]: rule for group in prometheus_rule["spec"]["groups"] for rule in group["rules"]}


def dashboard_of(config_map):
    (text,) = config_map["data"].values()
    return json.loads(text)
