import json

import pytest

from baton_operator.settings import OperatorSettings
from benchmarks.harness.control_plane import CHART
from tests.operator.chart import dashboard_of, documents, offline_helm, rules_of, template
from tests.operator.harness import variables
from tests.support.apiserver import Refused


@pytest.fixture
def helm(tmp_path):
    return offline_helm(tmp_path)


def test_the_chart_lints(helm):
    assert "0 chart(s) failed" in helm("lint", "--strict", "--kube-version=1.34.0", CHART)
    monitoring = "podMonitor.enabled=true,alerts.enabled=true,dashboard.enabled=true"
    assert "0 chart(s) failed" in helm("lint", "--strict", "--kube-version=1.34.0", "--set", monitoring, CHART)


def test_each_blank_of_the_worker_image_comes_from_the_image(helm):
    found = variables(
        template(helm, "image.repository=r", "image.pullPolicy=Never", "workerImage.tag=cuda")["Deployment"]
    )
    assert (found["BATON_IMAGE"], found["BATON_WORKER_IMAGE"]) == ("r:dev", "r:cuda")
    assert found["BATON_WORKER_IMAGE_PULL_POLICY"] == "Never"


def test_a_namespaced_release_has_no_rights_in_the_cluster(helm):
    objects = template(helm, "watchNamespace=team", "installCRD=false", "nodeSelector.pool=system")
    assert set(objects) == {"ServiceAccount", "Role", "RoleBinding", "Deployment"}
    assert objects["Role"]["metadata"]["namespace"] == "team"
    assert objects["Deployment"]["spec"]["template"]["spec"]["nodeSelector"] == {"pool": "system"}


@pytest.mark.parametrize(
    "value",
    [
        "workerimage.tag=cuda",
        "podMonitor.enable=true",
        "scaleDownSeconds=1",
        "logFormat=xml",
        "watchNamespaces={A}",
        "alerts.firstTokenMs=0",
        "dashboard.label.a=b",
    ],
)
def test_a_misspelt_value_is_refused(helm, value):
    with pytest.raises(Refused, match=value.partition("=")[0].partition(".")[0]):
        template(helm, value)


def test_pod_monitors_select_the_operator_and_the_pools(helm):
    values = "podMonitor.enabled=true", "podMonitor.labels.release=prometheus", "watchNamespaces={a,b}"
    operator, pools = [each for each in documents(helm, *values) if each["kind"] == "PodMonitor"]
    pod = template(helm)["Deployment"]["spec"]["template"]
    assert operator["spec"]["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    assert operator["spec"]["podMetricsEndpoints"][0]["port"] == pod["spec"]["containers"][0]["ports"][0]["name"]
    assert pools["spec"]["namespaceSelector"] == {"matchNames": ["a", "b"]}
    assert pools["metadata"]["labels"]["release"] == "prometheus"
    assert template(helm, "podMonitor.enabled=true")["PodMonitor"]["spec"]["namespaceSelector"] == {"any": True}


def test_alerts_take_labels_and_can_be_left_out_by_name(helm):
    values = "alerts.enabled=true", "alerts.labels.release=prometheus", "alerts.ruleLabels.team=ml"
    made = template(helm, *values, "alerts.disabled={BatonSlowTokens}")["PrometheusRule"]
    rules, every = rules_of(made), rules_of(template(helm, *values)["PrometheusRule"])
    assert made["metadata"]["labels"]["release"] == "prometheus"
    assert every.keys() - rules.keys() == {"BatonSlowTokens"}
    assert rules["BatonRequestsFailing"]["labels"] == {"severity": "critical", "team": "ml"}
    assert rules["BatonRefusing"]["labels"] == {"severity": "warning", "team": "ml"}
    with pytest.raises(Refused, match="names no alert: BatonSlow"):
        template(helm, *values, "alerts.disabled={BatonSlow}")
    with pytest.raises(Refused, match="on-call"):  # Prometheus would refuse the whole file for it
        template(helm, *values, "alerts.ruleLabels.on-call=ml")


def test_the_dashboard_is_where_the_sidecar_looks_and_no_panel_covers_another(helm):
    made = template(helm, "dashboard.enabled=true")["ConfigMap"]
    assert made["metadata"]["labels"]["grafana_dashboard"] == "1"
    values = "dashboard.namespace=monitoring", "dashboard.labels.board=baton", "dashboard.annotations.folder=LLMs"
    moved = template(helm, "dashboard.enabled=true", *values)["ConfigMap"]["metadata"]
    assert (moved["namespace"], moved["annotations"]) == ("monitoring", {"folder": "LLMs"})
    assert moved["labels"]["board"] == "baton" and "grafana_dashboard" not in moved["labels"]

    panels = dashboard_of(made)["panels"]
    places = [panel["gridPos"] for panel in panels]
    cells = [(at["x"] + x, at["y"] + y) for at in places for x in range(at["w"]) for y in range(at["h"])]
    assert len(set(cells)) == len(cells) and max(x for x, _ in cells) == 23
    assert len({panel["id"] for panel in panels}) == len(panels)
    for panel in (each for each in panels if each["type"] != "row"):
        assert len({target["refId"] for target in panel["targets"]} - {""}) == len(panel["targets"]) > 0


def test_network_policies_are_valid_and_need_namespaces(helm, namespace):
    with pytest.raises(Refused, match=r"networkPolicy\.namespaces"):
        template(helm, "networkPolicy.enabled=true", "networkPolicy.clientsFrom[0].podSelector.matchLabels.app=web")
    peer = "networkPolicy.metricsFrom[0].namespaceSelector.matchLabels.team=watchers"
    values = "networkPolicy.enabled=true", f"watchNamespace={namespace.name}", peer
    assert not [each for each in documents(helm, *values) if each["metadata"]["name"].endswith("-routers")]
    made = documents(helm, *values, "networkPolicy.clientsFrom[0].podSelector.matchLabels.app=web")
    policies = {each["metadata"]["name"].rpartition("-")[2]: each for each in made if each["kind"] == "NetworkPolicy"}
    for policy in policies.values():
        namespace.server.tools.kubectl(
            "create", "--dry-run=server", "--validate=strict", "-f", "-", stdin=json.dumps(policy)
        )
    assert [[rule.get("ports") for rule in policies[each]["spec"]["ingress"]] for each in sorted(policies)] == [
        [[{"port": 8000}]],
        [[{"port": 8000}]],
    ]
    assert set(policies) == {"operator", "routers"}  # policies add up, so one for workers could only open them
    assert all(rule["from"] for each in policies.values() for rule in each["spec"]["ingress"])
    assert len(policies["routers"]["spec"]["ingress"][0]["from"]) == 3


@pytest.mark.parametrize(
    ("values", "peers"),
    [
        ([], []),
        (["podMonitor.enabled=true"], [{"namespaceSelector": {}}]),
        (["podMonitor.enabled=true", "networkPolicy.enabled=true"], []),
        (["networkPolicy.metricsFrom[0].ipBlock.cidr=10.0.0.0/8"], [{"ipBlock": {"cidr": "10.0.0.0/8"}}]),
    ],
)
def test_the_operator_learns_who_may_scrape_workers(helm, monkeypatch, values, peers):
    monkeypatch.setenv("BATON_METRICS_FROM", variables(template(helm, *values)["Deployment"])["BATON_METRICS_FROM"])
    assert OperatorSettings(image="image").metrics_from == peers
