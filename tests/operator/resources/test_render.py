import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton.config.settings import RouterSettings, WorkerSettings
from baton.config.spec import PoolSpec
from baton_operator.resources.objects import THIS_PROTOCOL, PoolRef
from baton_operator.resources.pods import redis_pod
from baton_operator.resources.render import render, revision_of
from baton_operator.settings import OperatorSettings
from tests.operator.harness import main_container, pool, variables

SETTINGS = OperatorSettings(image="base:1", worker_image="cpu:1", image_pull_policy="Never")


def spec_of(**fields):
    return PoolSpec.model_validate(pool(**fields)["spec"])


def rendered(kind="Deployment", settings=SETTINGS, **fields):
    """By name, without the pool's name and the revision."""
    objects = render(PoolRef("smollm", "team", "uid"), spec := spec_of(**fields), "dG9rZW4=", settings)
    names = re.compile(f"^smollm-|-{revision_of(spec, settings)}$")
    return {names.sub("", each["metadata"]["name"]): each for each in objects if each["kind"] == kind}


def as_the_kubelet_sets_them(deployment):
    """`$$` becomes `$`, and `$(NAME)` the value of an earlier variable."""
    environment = {}
    for name, value in variables(deployment).items():
        text = value if isinstance(value, str) else "a secret"
        environment[name] = re.sub(r"\$\$|\$\((\w+)\)", lambda m: environment.get(m[1], m[0]) if m[1] else "$", text)
    return environment


def settings_of(kind, deployment, monkeypatch):
    for name, value in as_the_kubelet_sets_them(deployment).items():
        if name.startswith("BATON_"):
            monkeypatch.setenv(name, value)
    return kind.load()


def test_a_worker_reads_back_what_the_pool_says(monkeypatch):
    fields = {
        "model": {"source": "org/model", "dtype": "float32", "configOverrides": {"rope_theta": 1e6}},
        "kvCache": {"pageSize": 32},
        "decode": {"engine": {"prefixCache": False}},
    }
    worker = settings_of(WorkerSettings, rendered(**fields)["decode"], monkeypatch)
    assert (worker.model, worker.dtype, worker.page_size, worker.prefix_cache) == ("org/model", "float32", 32, False)
    assert worker.config_overrides == {"rope_theta": 1e6}
    assert (worker.host, worker.revision) == ("*", revision_of(spec_of(**fields), SETTINGS))
    assert worker.pool_token.get_secret_value() == "a secret"


def test_a_router_finds_workers_through_headless_services(monkeypatch):
    router = settings_of(RouterSettings, rendered()["router"], monkeypatch)
    assert router.prefill == ["dns://smollm-prefill-v3.team.svc:8000"]
    assert router.decode == ["dns://smollm-decode-v3.team.svc:8000"]
    for name, service in rendered("Service").items():
        role, _, protocol = name.partition("-v")
        labels = {"pool": "smollm", "role": role} | ({"protocol": protocol} if protocol else {})
        assert service["spec"]["selector"] == {f"serving.baton.dev/{key}": value for key, value in labels.items()}
        assert service["spec"]["selector"].items() <= rendered()[role]["spec"]["template"]["metadata"]["labels"].items()
        assert (service["spec"].get("clusterIP") == "None") == (role != "router")
        assert service["spec"].get("publishNotReadyAddresses", False) == (role != "router")


@given(st.lists(st.sampled_from(["$", "(", ")", "$(BATON_POOL_TOKEN)", "{{ x }}", "é\n"]), min_size=1).map("".join))
def test_a_chat_template_reaches_the_worker_unexpanded(text):
    decode = rendered(model={"source": "org/model", "chatTemplate": text})["decode"]
    assert as_the_kubelet_sets_them(decode)["BATON_CHAT_TEMPLATE"] == text


def test_pods_are_locked_down_and_only_workers_get_the_hub_token_and_cache():
    deployments = rendered(model={"source": "org/model", "secretName": "hub", "cacheClaimName": "weights"})
    for role, deployment in deployments.items():
        pod, main, worker = deployment["spec"]["template"]["spec"], main_container(deployment), role != "router"
        assert main["args"] == [role] + ["--worker-protocol=3"] * worker
        assert main["securityContext"]["readOnlyRootFilesystem"] and pod["securityContext"]["runAsNonRoot"]
        assert pod["automountServiceAccountToken"] is pod["enableServiceLinks"] is False
        assert not variables(deployment).keys() & {"UCX_NET_DEVICES", "HF_HUB_CACHE"}
        assert ("HF_TOKEN" in variables(deployment)) == worker
        assert ({"name": "cache", "persistentVolumeClaim": {"claimName": "weights"}} in pod["volumes"]) == worker


def test_a_router_reads_its_keys_from_the_mounted_secret(monkeypatch):
    router = rendered(router={"apiKeySecretName": "team.keys"})["router"]
    folder = settings_of(RouterSettings, router, monkeypatch).api_keys_file
    assert folder.endswith("/team.keys")  # so that the router's complaint about the folder names the Secret
    assert {"name": "api-keys", "mountPath": folder} in main_container(router)["volumeMounts"]
    volume = {"name": "api-keys", "secret": {"secretName": "team.keys", "optional": True}}
    assert volume in router["spec"]["template"]["spec"]["volumes"]
    assert "BATON_API_KEYS_FILE" not in variables(rendered()["router"])


@pytest.mark.parametrize(("fields", "secret"), [({}, "smollm-admin-key"), ({"adminKeySecretName": "root"}, "root")])
def test_only_routers_get_the_admin_key_and_as_a_file(monkeypatch, fields, secret):
    pods = rendered(router=fields)
    settings = settings_of(RouterSettings, pods["router"], monkeypatch)
    assert settings.admin_key is None
    assert {"name": "admin-key", "mountPath": settings.admin_key_file} in main_container(pods["router"])["volumeMounts"]
    (volume,) = (each for each in pods["router"]["spec"]["template"]["spec"]["volumes"] if each["name"] == "admin-key")
    assert (volume["secret"]["secretName"], volume["secret"]["items"][0]["key"]) == (secret, "ADMIN_KEY")
    assert f'"{secret}"' not in json.dumps([pods["prefill"], pods["decode"]])


def test_by_default_two_routers_are_spread_and_request_resources():
    router = rendered()["router"]
    (spread,) = router["spec"]["template"]["spec"]["topologySpreadConstraints"]
    assert router["spec"]["replicas"] == 2 and spread["labelSelector"] == router["spec"]["selector"]
    assert set(main_container(router)["resources"]["requests"]) == {"cpu", "memory"}
    small = {"limits": {"memory": "200Mi"}}  # the API server refuses a request above a limit
    for fields in (
        {"resources": small},
        {"template": {"spec": {"containers": [{"name": "main", "resources": small}]}}},
    ):
        assert main_container(rendered(router=fields)["router"])["resources"] == small


@pytest.mark.parametrize(
    ("fields", "affinity"),
    [({}, "ClientIP"), ({"router": {"replicas": 2}}, "None"), ({"routing": {"sharedQueue": True}}, "None")],
)
def test_with_default_routers_a_client_finds_its_sessions(fields, affinity):
    assert rendered("Service", **fields)["router"]["spec"]["sessionAffinity"] == affinity


def test_only_the_pools_own_pods_reach_every_port_of_its_workers_and_redis():
    def policy(**fields):
        return rendered("NetworkPolicy", **fields)["workers"]["spec"]

    selector, own = policy()["podSelector"], {"serving.baton.dev/pool": "smollm"}
    assert selector["matchLabels"] == own and selector["matchExpressions"][0]["values"] == [
        "prefill",
        "decode",
        "redis",
    ]
    assert policy()["ingress"] == [members := {"from": [{"podSelector": {"matchLabels": own}}]}]
    peers = [{"namespaceSelector": {"matchLabels": {"team": "watchers"}}}]
    scraped = policy(settings=SETTINGS.model_copy(update={"metrics_from": peers}))
    assert scraped["ingress"] == [members, {"from": peers, "ports": [{"port": 8000}]}]
    on_the_host = policy(router={"template": {"spec": {"hostNetwork": True}}})
    assert on_the_host["ingress"] == [members, {"ports": [{"port": 8000}, {"port": 6379}]}]


def test_each_server_drains_for_nearly_all_of_its_grace_and_a_template_wins():
    def grace(role, **fields):
        deployment = rendered(**fields)[role]
        seconds = deployment["spec"]["template"]["spec"]["terminationGracePeriodSeconds"]
        return seconds, int(variables(deployment)["BATON_DRAIN_SECONDS"])

    assert [grace(role) for role in ("prefill", "decode", "router")] == [(610, 600), (610, 600), (310, 300)]
    assert grace("router", router={"template": {"spec": {"terminationGracePeriodSeconds": 9}}}) == (9, 4)
    assert grace("decode", decode={"template": {"spec": {"terminationGracePeriodSeconds": 3610}}}) == (3610, 3600)


def test_a_model_may_take_an_hour_to_load():
    decode = rendered()["decode"]
    probe = main_container(decode)["startupProbe"]
    assert probe["periodSeconds"] * probe["failureThreshold"] >= 3600 < decode["spec"]["progressDeadlineSeconds"]


def test_a_router_waits_for_workers_only_where_a_role_may_sleep(monkeypatch):
    assert not settings_of(RouterSettings, rendered(decode={"maxReplicas": 2})["router"], monkeypatch).wait_for_workers
    router = settings_of(RouterSettings, rendered(prefill={"replicas": 0, "maxReplicas": 2})["router"], monkeypatch)
    assert router.wait_for_workers and router.prefill == ["dns://smollm-prefill-v3.team.svc:8000"]


def test_the_charts_pull_policy_is_for_the_charts_images():
    assert main_container(rendered()["decode"])["imagePullPolicy"] == "Never"
    own = rendered(image="mine:2")
    assert [main_container(own[role])["image"] for role in ("prefill", "decode", "router")] == ["mine:2"] * 2 + [
        "base:1"
    ]
    assert "imagePullPolicy" not in main_container(own["decode"])


def test_a_template_is_merged_by_name_and_the_user_wins():
    from_secret = {"secretKeyRef": {"name": "mine", "key": "host"}}
    main = {
        "name": "main",
        "env": [{"name": "BATON_HOST", "valueFrom": from_secret}, {"name": "UCX_TLS", "value": "rc"}],
        "readinessProbe": {"periodSeconds": 9},
        "livenessProbe": None,
        "volumeMounts": [{"name": "mine", "mountPath": "/tmp"}, {"name": "mine", "mountPath": "/models"}],
    }
    volumes = [{"name": "cache", "hostPath": {"path": "/fast"}}, {"name": "shm", "emptyDir": {"sizeLimit": "1Gi"}}]
    template = {
        "metadata": {"labels": {"team": "a", "serving.baton.dev/role": "other"}},
        "spec": {"containers": [{"name": "sidecar", "image": "s"}, main], "volumes": volumes},
    }
    before = json.dumps(template)
    decode = rendered(decode={"template": template, "resources": {"limits": {"cpu": 2}}})["decode"]
    pod, merged = decode["spec"]["template"], main_container(decode)
    assert [each["name"] for each in pod["spec"]["containers"]] == ["main", "sidecar"]
    assert main["env"][0] in merged["env"] and variables(decode)["UCX_TLS"] == "rc"
    assert variables(decode)["BATON_MODEL"] == "org/model"
    assert (merged["readinessProbe"]["periodSeconds"], merged["readinessProbe"]["httpGet"]["path"]) == (9, "/ready")
    assert "livenessProbe" not in merged
    assert merged["resources"] == {"limits": {"cpu": 2}}
    mounts = {mount["mountPath"]: mount["name"] for mount in merged["volumeMounts"]}
    assert mounts == {
        "/tmp": "mine",
        "/dev/shm": "shm",
        "/cache": "cache",
        "/live": "live",
        "/state": "state",
        "/models": "mine",
    }
    assert volumes[0] in pod["spec"]["volumes"]
    assert {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "1Gi"}} in pod["spec"]["volumes"]
    assert pod["metadata"]["labels"] == decode["spec"]["selector"]["matchLabels"] | {"team": "a"} | THIS_PROTOCOL
    assert json.dumps(template) == before


@pytest.mark.parametrize(
    "edit",
    [
        {"image": "cpu:2"},
        {"model": {"source": "org/other"}},
        {"model": {"source": "org/model", "implementation": "transformers"}},
        {"model": {"source": "org/model", "secretName": "hub"}},
        {"model": {"source": "org/model", "cacheClaimName": "weights"}},
        {"kvCache": {"pageSize": 32}},
        {"prefill": {"engine": {"maxRequests": 8}}},
        {"decode": {"resources": {"limits": {"cpu": 1}}}},
        {"decode": {"template": {"spec": {"nodeSelector": {"a": "b"}}}}},
        {"transfer": {"transport": "tcp"}},
    ],
    ids=json.dumps,
)
def test_what_reaches_one_worker_starts_a_revision_for_both_roles(edit):
    before, after = rendered(), rendered(**edit)
    for role in ("prefill", "decode"):
        assert after[role]["metadata"]["name"] != before[role]["metadata"]["name"]
        assert after[role]["spec"]["selector"] != before[role]["spec"]["selector"]
    assert variables(after["prefill"])["BATON_REVISION"] == variables(after["decode"])["BATON_REVISION"]


@pytest.mark.parametrize(
    "edit",
    [
        {"prefill": {"replicas": 0}, "decode": {"replicas": 7}},
        {"router": {"replicas": 2, "resources": {"limits": {"cpu": 1}}}},
        {"router": {"apiKeySecretName": "keys"}},
        {"routing": {"queueTimeoutSeconds": 5}},
        {"decode": {"maxReplicas": 9}, "rollout": {"maxSurge": 0}, "targets": {"interTokenMs": 9}},
        {"image": "cpu:1", "kvCache": {}, "decode": {"resources": {}, "engine": {}}},
    ],
    ids=json.dumps,
)
def test_other_edits_leave_workers_pods_alone(edit):
    for role in ("prefill", "decode"):
        assert rendered(**edit)[role]["spec"]["template"] == rendered()[role]["spec"]["template"]


def test_the_revision_of_a_pool_is_the_same_in_every_release_of_one_protocol():
    """Changing it restarts every worker of every user at their next upgrade."""
    assert revision_of(spec_of(decode={"engine": {"maxRequests": 8}}), SETTINGS) == "d1c5a808bc"


def test_tiers_and_the_queue_reach_the_pods_that_use_them(monkeypatch):
    cache = {"hostSize": "1.5Gi", "diskSize": 5000, "shared": True}
    pods = rendered(kvCache=cache, routing={"sharedQueue": True})
    worker = settings_of(WorkerSettings, pods["prefill"], monkeypatch)
    assert (worker.kv_host_size, worker.kv_disk_size, worker.kv_shared) == (3 << 29, 5000, True)
    assert {"name": "kv-cache", "mountPath": worker.kv_disk_path} in main_container(pods["prefill"])["volumeMounts"]
    for settings in (worker, router := settings_of(RouterSettings, pods["router"], monkeypatch)):
        assert (settings.redis_url, settings.pool_name) == ("redis://smollm-redis.team.svc:6379", "team/smollm")
    assert router.shared_queue


@pytest.mark.parametrize(
    ("fields", "holders"),
    [
        ({}, set()),
        ({"model": {"source": "redis://weights/name"}, "kvCache": {"shared": True}}, {"prefill", "decode"}),
        ({"decode": {"engine": {"draftModel": "redis://weights/small"}}}, {"decode"}),
        ({"redis": {"url": "rediss://theirs:1/2"}}, {"router"}),
        ({"redis": {"url": "rediss://theirs:1/2"}, "kvCache": {"shared": True}}, {"prefill", "decode", "router"}),
    ],
)
def test_only_pods_that_talk_to_your_redis_get_its_password(fields, holders):
    def with_secret(name):
        return fields | {"redis": fields.get("redis", {}) | {"secretName": name}}

    assert {
        role for role, each in rendered(**with_secret("a")).items() if "REDIS_PASSWORD" in variables(each)
    } == holders
    revisions = {revision_of(spec_of(**with_secret(name)), SETTINGS) for name in "ab"}
    assert len(revisions) == 1 + ("decode" in holders)


def test_the_pools_own_redis_takes_a_template_and_resources():
    volume, limits = {"name": "data", "persistentVolumeClaim": {"claimName": "queue"}}, {"limits": {"memory": "1Gi"}}
    redis = {"resources": limits, "template": {"spec": {"volumes": [volume]}}}
    spec = PoolSpec.model_validate({"model": {"source": "m"}, "routing": {"sharedQueue": True}, "redis": redis})
    pod = redis_pod(spec, "token", OperatorSettings(image="image"))["spec"]
    assert volume in pod["volumes"] and pod["containers"][0]["resources"] == limits
