"""promtool plays an hour of made-up series to each alert. test_monitoring.py shows that real ones have these names."""

import re
import subprocess

import pytest
import yaml

from tests.operator.chart import offline_helm, rules_of, template
from tests.support.tools import ROOT, tool

POOL = {"namespace": "team", "serving_baton_dev_pool": "llama"}
OPERATOR = {"job": "default/baton-operator"}


def series(name, values, of=POOL, **labels):
    """A sample each minute. `5x60` holds at 5, and `0+5x60` grows by 5."""
    inside = ", ".join(f'{key}="{value}"' for key, value in (of | labels).items())
    return {"series": f"{name}{{{inside}}}", "values": values}


def ready(role, count):
    return series("baton_ready_workers", f"{count}x60", role=role)


def counter(name, each_minute, **labels):
    return series(name, f"0+{each_minute}x60", **labels)


def one_burst(name, **labels):
    """Not long before the end, so that it is still in the rule's window."""
    return series(name, "0x56 100x3", **labels)


def latency(name, bound, slow_percent):
    counts = {bound: 100 - slow_percent, 10 * bound: 100, "+Inf": 100}
    return [counter(f"{name}_bucket", count, le=le) for le, count in counts.items()]


def outcomes(**each_minute):
    return [counter("baton_requests_total", count, outcome=outcome) for outcome, count in each_minute.items()]


def quarantine(values):
    return [
        series("baton_kv_pages", each, pod="a", state=state)
        for state, each in [("quarantined", values), ("free", "80x60")]
    ]


def queue_up(values):
    return [series("baton_shared_queue_up", each, pod=pod) for pod, each in [("a", "1x60"), ("b", values)]]


def slow_path(pod, values):
    return series("baton_slow_path", values, pod=pod, kind="graphs")


WAITING = series("baton_open_requests", "2x60", state="waiting")
SERVED = counter("baton_request_seconds_count", 100)
PREFILL_POD = series("up", "1x60", serving_baton_dev_role="prefill")

# For each alert: its labels, the cases in which it fires, and those in which it must not.
CASES = {
    "BatonNoDecodeWorker": (
        POOL,
        {
            "requests wait": [ready("decode", 0), ready("prefill", 1), WAITING],
            "requests are refused": [ready("decode", 0), counter("baton_refusals_total", 1, code="unavailable")],
        },
        {
            "asleep": [ready("decode", 0), series("baton_open_requests", "0x60", state="waiting")],
            "waking": [ready("decode", 0), series("baton_open_requests", "0x55 1x4", state="waiting")],
            "busy": [ready("decode", 1), WAITING],
            "another pool's requests": [
                ready("decode", 0),
                series("baton_open_requests", "2x60", state="waiting", serving_baton_dev_pool="other"),
            ],
        },
    ),
    "BatonRequestsFailing": (
        POOL,
        {"6%": outcomes(stop=94, worker_lost=2, transfer_failed=2, internal_error=2)},
        {
            "4%": outcomes(stop=96, worker_lost=4),
            "clients leave": outcomes(closed=9, worker_lost=0),
            "idle": outcomes(worker_lost=0),
        },
    ),
    "BatonRefusing": (
        POOL,
        {"6 of 106": [SERVED, counter("baton_refusals_total", 6, code="overloaded")]},
        {
            "5 of 105": [SERVED, counter("baton_refusals_total", 5, code="overloaded")],
            "bad keys": [SERVED, counter("baton_refusals_total", 50, code="unauthorized")],
        },
    ),
    "BatonSlowFirstTokens": (
        POOL,
        {"12% over the chart's value": latency("baton_first_token_seconds", 0.5, 12)},
        {"8%": latency("baton_first_token_seconds", 0.5, 8)},
    ),
    "BatonSlowTokens": (
        POOL,
        {"12% over the default": latency("baton_inter_token_seconds", 0.2, 12)},
        {"8%": latency("baton_inter_token_seconds", 0.2, 8)},
    ),
    "BatonSlowPath": (
        POOL | {"pod": "a", "kind": "graphs"},
        {"one of two": [slow_path("a", "1x60"), slow_path("b", "0x60")]},
        {"none": [slow_path("a", "0x60")], "restarted since": [slow_path("a", "1x50 0x9")]},
    ),
    "BatonNoPrefillWorker": (
        POOL,
        {"a pod that is never ready": [ready("prefill", 0), ready("decode", 1), PREFILL_POD]},
        {
            "colocated": [ready("prefill", 0), series("up", "1x60", serving_baton_dev_role="decode")],
            "ready": [ready("prefill", 1), PREFILL_POD],
        },
    ),
    "BatonPodUnreachable": (
        POOL | {"pod": "a"},
        {"one of two": [series("up", "0x60", pod="a"), series("up", "1x60", pod="b")]},
        {
            "a restart": [series("up", "1x55 0x4", pod="a")],
            "not of a pool": [series("up", "0x60", of={"namespace": "team"})],
            "another release's": [series("up", "0x60", namespace="elsewhere")],
        },
    ),
    "BatonStreamsInterrupted": (
        POOL | {"cause": "lost"},
        {"again and again": [counter("baton_resumptions_total", 1, cause="lost")]},
        {
            "once": [one_burst("baton_resumptions_total", cause="lost")],
            "a rollout": [counter("baton_resumptions_total", 9, cause="drain")],
        },
    ),
    "BatonRetracting": (
        POOL,
        {"6%": [SERVED, counter("baton_retractions_total", 6)]},
        {"4%": [SERVED, counter("baton_retractions_total", 4)]},
    ),
    "BatonPagesQuarantined": (
        POOL | {"pod": "a"},
        {"a fifth": quarantine("20x60")},
        {"a few": quarantine("5x60"), "the usual two minutes": quarantine("0x57 20x2")},
    ),
    "BatonTierFailing": (
        POOL | {"tier": "disk"},
        {"all the time": [counter("baton_tier_failures_total", 1, tier="disk")]},
        {"once": [one_burst("baton_tier_failures_total", tier="disk")]},
    ),
    "BatonSharedQueueDown": (
        POOL,
        {"for one router": queue_up("0x60")},
        {"up": queue_up("1x60"), "a restart": queue_up("1x58 0x1")},
    ),
    "BatonPoolNotReady": (
        OPERATOR,
        {"for an hour": [series("baton_operator_pools", "1x60", OPERATOR, ready="false")]},
        {
            "starting": [series("baton_operator_pools", "0x40 1x19", OPERATOR, ready="false")],
            "ready": [series("baton_operator_pools", "1x60", OPERATOR, ready="true")],
        },
    ),
    "BatonOperatorDown": (
        {},
        {"no answer": [series("up", "0x60", OPERATOR)], "no pod": [PREFILL_POD]},
        {"one of two": [series("up", "0x60", OPERATOR, pod="a"), series("up", "1x60", OPERATOR, pod="b")]},
    ),
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    values = "alerts.enabled=true", "alerts.firstTokenMs=500", "watchNamespaces={lab,team}"
    return template(offline_helm(tmp_path_factory.mktemp("helm")), *values)["PrometheusRule"]


def promtool(folder, *arguments):
    result = subprocess.run([tool("promtool"), *arguments], cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_rules_are_valid_documented_and_all_tested(made, tmp_path):
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(made["spec"]))
    assert f"{len(CASES)} rules found" in promtool(tmp_path, "check", "rules", "--lint-fatal", "rules.yaml")
    assert set(re.findall(r"^\| `(Baton\w+)`", (ROOT / "docs/reference/metrics.md").read_text(), re.M)) == CASES.keys()
    for name, rule in rules_of(made).items():
        assert rule["annotations"].keys() == {"summary", "description"}
        assert set(re.findall(r"\$labels\.(\w+)", str(rule["annotations"]))) <= CASES[name][0].keys()


@pytest.mark.parametrize("name", CASES)
def test_an_alert_fires_when_it_should_and_only_then(made, tmp_path, name):
    rule, (labels, loud, quiet) = rules_of(made)[name], CASES[name]
    firing = series("ALERTS", None, labels | rule["labels"], alertname=name, alertstate="firing")["series"]

    def case(title, inputs, expected):
        check = {"expr": 'ALERTS{alertstate="firing"}', "eval_time": "60m", "exp_samples": expected}
        return {"name": title, "interval": "1m", "input_series": inputs, "promql_expr_test": [check]}

    cases = [case(*each, [{"labels": firing, "value": 1}]) for each in loud.items()]
    cases += [case(*each, []) for each in quiet.items()]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump({"groups": [{"name": "one", "rules": [rule]}]}))
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"rule_files": ["rules.yaml"], "tests": cases}))
    assert "SUCCESS" in promtool(tmp_path, "test", "rules", "test.yaml")
