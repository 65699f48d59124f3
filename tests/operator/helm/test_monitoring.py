"""The chart's queries, in a real Prometheus that scrapes a real pool and operator. A misspelt name finds nothing."""

import itertools
import math
import re
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import requests
import yaml

from baton_operator.resources.objects import POOL_LABEL, REVISION_LABEL, ROLE_LABEL
from benchmarks.harness.control_plane import free_ports, running
from benchmarks.harness.redis_server import LocalRedis
from tests.operator.chart import dashboard_of, documents, offline_helm, rules_of
from tests.operator.harness import Namespace, operator_of
from tests.support.pool import prompt, running_pool
from tests.support.tools import tool
from tests.support.waiting import eventually

VARIABLES = {"$namespace": "team", "$pool": "llama", "$__rate_interval": "10m"}
SELECTOR = re.compile(r"\b(\w+)\{([^}]*)\}")


def target(monitor, url, namespace, pod, pod_labels):
    """With the labels that the Prometheus Operator gives a PodMonitor's pods."""
    labels = {"job": "{namespace}/{name}".format(**monitor["metadata"]), "namespace": namespace, "pod": pod}
    labels |= {re.sub(r"\W", "_", name): pod_labels[name] for name in monitor["spec"].get("podTargetLabels", [])}
    return {"targets": [url.removeprefix("http://")], "labels": labels}


@contextmanager
def prometheus(folder, targets, rules):
    """Gives a function that calls its API."""
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": ["rules.yaml"],
        "scrape_configs": [{"job_name": "pods", "static_configs": targets}],
    }
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    (folder / "rules.yaml").write_text(yaml.safe_dump(rules))
    address = f"127.0.0.1:{free_ports(1)[0]}"
    flags = ["--config.file=prometheus.yaml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    with running([tool("prometheus"), *flags], folder / "prometheus.log", cwd=folder), requests.Session() as http:
        http.trust_env = False

        def call(path, **parameters):
            reply = http.get(f"http://{address}/api/v1/{path}", params=parameters, timeout=30)
            assert reply.ok, reply.text
            return reply.json()["data"]

        yield call


@pytest.fixture(scope="module")
def operator(server):
    """Of an empty namespace: the pools that other tests have left are not ready."""
    tool("prometheus")  # skip before anything more is started
    with operator_of(server, watch=Namespace(server, "monitored").name) as operator:
        yield operator


@pytest.fixture(scope="module")
def watched(operator, numbered_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("monitoring")
    values = "podMonitor.enabled=true", "alerts.enabled=true", "dashboard.enabled=true", "watchNamespace=team"
    made = {
        each["metadata"]["name"]: each
        for each in documents(offline_helm(folder), *values)
        if each["kind"] in ("PodMonitor", "PrometheusRule", "ConfigMap")
    }
    with LocalRedis(tool("redis-server"), folder) as redis:
        router = {"shared_queue": True, "redis_url": redis.url}
        with running_pool(numbered_model, folder, router=router, forked=True, kv_host_size="16Mi") as pool:
            targets = [target(made["baton-operator"], operator.url, "default", "operator", {})]
            for server in pool.servers:
                labels = {POOL_LABEL: "llama", ROLE_LABEL: server.command, REVISION_LABEL: "abc"}
                targets.append(target(made["baton-pools"], server.url, "team", f"llama-{server.command}", labels))
            with prometheus(folder, targets, made["baton-alerts"]["spec"]) as call:

                def query(text):
                    return call("query", query=text)["result"]

                # A rate needs a sample before the requests, and one after.
                eventually(lambda: len(query("up == 1")) == len(targets), 60)
                pool.router.complete_together([prompt(200, seed) for seed in range(3)], 8)
                yield SimpleNamespace(
                    call=call,
                    query=query,
                    rules=rules_of(made["baton-alerts"]),
                    dashboard=dashboard_of(made["baton-dashboard"]),
                )


def filled(text):
    return re.sub(r"\$\w+", lambda variable: VARIABLES[variable[0]], text)


def selectors(query):
    """Each alternative of a regular expression apart, since one that matches would hide the others."""
    assert "baton_" not in re.sub(r"serving_baton_dev_\w+", "", SELECTOR.sub("", query)), "a metric of no pool"
    for name, matchers in SELECTOR.findall(query):
        each = re.findall(r'(\w+)(=~|!=|=)"([^"]*)"', matchers)
        forms = [[f'{label}{sign}"{value}"' for value in values.split("|")] for label, sign, values in each]
        yield from (f"{name}{{{','.join(chosen)}}}" for chosen in itertools.product(*forms))


def assert_every_name_exists(watched, query):
    series = [each for selector in selectors(query) for each in eventually(lambda it=selector: watched.query(it))]
    grouped = {name for names in re.findall(r"\b(?:by|on) \(([^)]*)\)", query) for name in names.split(", ")}
    assert series and grouped <= {label for each in series for label in each["metric"]}, query


@pytest.mark.slow
def test_every_query_of_the_dashboard_draws_a_line_for_its_legend(watched):
    def numbers(query):
        return [each for each in watched.query(query) if math.isfinite(float(each["value"][1]))]

    targets = [target for panel in watched.dashboard["panels"] for target in panel.get("targets", [])]
    assert targets
    for target in targets:
        print(query := filled(target["expr"]))
        assert_every_name_exists(watched, query)
        for line in eventually(lambda query=query: numbers(query)):
            assert line["metric"].keys() == set(re.findall(r"{{(\w+)}}", target["legendFormat"]))


@pytest.mark.slow
def test_the_dashboard_offers_the_pool(watched):
    offered = {}
    for variable in (each for each in watched.dashboard["templating"]["list"] if each["type"] == "query"):
        selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", filled(variable["query"])).groups()
        offered[variable["name"]] = watched.call(f"label/{label}/values", **{"match[]": selector})
    assert offered == {"namespace": ["team"], "pool": ["llama"]}


@pytest.mark.slow
def test_every_selector_of_an_alert_matches_and_a_healthy_pool_raises_none(watched):
    for name, rule in watched.rules.items():
        print(name)
        assert_every_name_exists(watched, rule["expr"])
        if not name.startswith("BatonSlow"):  # which depends on the machine
            eventually(lambda rule=rule: not watched.query(rule["expr"]))

    def health():
        return {rule["name"]: rule["health"] for group in watched.call("rules")["groups"] for rule in group["rules"]}

    eventually(lambda: health() == dict.fromkeys(watched.rules, "ok"))
