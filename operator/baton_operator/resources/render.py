"""From a pool to the objects that it should own."""

from dataclasses import dataclass

from baton.config.adapters_file import encode_adapters
from baton.config.environment import worker_environment
from baton.config.settings import HTTP_PORT
from baton.config.spec import API_VERSION, GROUP, KIND, ROLES, PoolSpec
from baton.protocol.wire import WORKER_PROTOCOL
from baton_operator.resources.objects import (
    COMPONENTS,
    MANAGER,
    POOL_LABEL,
    PROVEN_LABEL,
    REVISION_LABEL,
    ROLE_LABEL,
    TEMPLATE_ANNOTATION,
    TEMPORARY_LABEL,
    THIS_PROTOCOL,
    TOKEN_ANNOTATION,
    Object,
    digest,
    merge,
)
from baton_operator.resources.pods import (
    ADAPTERS_KEY,
    ADMIN_KEY,
    LOAD_SECONDS,
    REDIS_PORT,
    STATE_KEY,
    TOKEN_KEY,
    redis_pod,
    redis_secret,
    router_pod,
    with_redis,
    worker_image,
    worker_pod,
)
from baton_operator.settings import OperatorSettings

# Routers find workers by DNS, which clusters cache for this long. Until then a ready worker replaces no other.
_DNS_CACHE_SECONDS = 30


@dataclass(frozen=True)
class Pool:
    name: str
    namespace: str
    uid: str

    @classmethod
    def of(cls, body: Object) -> "Pool":
        return cls(body["metadata"]["name"], body["metadata"]["namespace"], body["metadata"]["uid"])

    @property
    def config_map(self) -> str:
        return f"{self.name}-live"

    @property
    def token_secret(self) -> str:
        return f"{self.name}-token"

    @property
    def state_map(self) -> str:
        return f"{self.name}-state"

    def admin_secret(self, spec: PoolSpec) -> str:
        return spec.router.admin_key_secret_name or f"{self.name}-admin-key"

    @property
    def url(self) -> str:
        return f"http://{self.host('router')}:{HTTP_PORT}"

    def host(self, role: str) -> str:
        return f"{self.name}-{role}.{self.namespace}.svc"


def revision_of(spec: PoolSpec, settings: OperatorSettings) -> str:
    """Both roles share it. It covers the protocol, the image and what the user set, but no default."""
    facts: Object = {
        "protocol": WORKER_PROTOCOL,
        "image": worker_image(spec, settings),
        "secret": spec.model.secret_name,
        "claim": spec.model.cache_claim_name,
        "redis": redis_secret(spec, "decode"),
    }
    for role in ROLES:
        workers = spec.workers(role)
        facts[f"{role}.env"] = worker_environment(spec, role)
        facts[f"{role}.resources"] = workers.resources
        facts[f"{role}.template"] = workers.template
    return digest({name: value for name, value in facts.items() if value})[:10]


def render(pool: Pool, spec: PoolSpec, token: str, settings: OperatorSettings, upgrading: bool = False) -> list[Object]:
    """The Secret comes first, and the Deployments last: prefill, decode and routers. `token` is base64.

    Workers have no replicas until `steering` gives them some. `upgrading` says that two releases have routers.
    """
    revision = revision_of(spec, settings)
    objects = [_object(pool, "v1", "Secret", pool.token_secret, {}) | {"type": "Opaque", "data": {TOKEN_KEY: token}}]
    objects += [_service(pool, role) for role in ROLES] + [_router_service(pool, spec, upgrading)]
    objects += [_budget(pool, role) for role in COMPONENTS]
    objects += [*(_release_service(pool, role) for role in ROLES), _network_policy(pool, spec, settings)]
    for role in ROLES:
        pod = _reaching_redis(
            worker_pod(spec, role, revision, pool.token_secret, pool.config_map, pool.state_map, settings),
            pool,
            spec,
            role,
        )
        labels = {ROLE_LABEL: role, REVISION_LABEL: revision}
        workers = _deployment(pool, f"{pool.name}-{role}-{revision}", labels, 0, pod)
        workers["metadata"]["annotations"] = {TEMPLATE_ANNOTATION: digest(pod)[:16]}
        workers["spec"] |= {"minReadySeconds": _DNS_CACHE_SECONDS, "progressDeadlineSeconds": 2 * LOAD_SECONDS}
        objects.append(workers)
    hosts = {role: pool.host(_of_this_release(role)) for role in ROLES}
    pod = router_pod(spec, pool.name, hosts, pool.token_secret, pool.admin_secret(spec), settings)
    pod = merge(_reaching_redis(pod, pool, spec, "router"), _token_stamp(pool, token))
    return [*objects, _deployment(pool, f"{pool.name}-router", {ROLE_LABEL: "router"}, spec.router.replicas, pod)]


def render_admin_secret(pool: Pool, spec: PoolSpec, key: str) -> Object:
    """`key` is base64."""
    return _object(pool, "v1", "Secret", pool.admin_secret(spec), {}) | {"type": "Opaque", "data": {ADMIN_KEY: key}}


def render_temporary(routers: Object, replicas: int) -> Object:
    """This release's routers, for as long as the router Deployment holds an earlier release's."""
    mark = {TEMPORARY_LABEL: "true"}
    main = {"name": "main", "env": [{"name": "BATON_UPGRADING", "value": "true"}]}
    template = {"metadata": {"labels": mark}, "spec": {"containers": [main]}}
    spec = {"replicas": replicas, "selector": {"matchLabels": mark}, "template": template}
    result: Object = merge(routers, {"metadata": {"name": f"{routers['metadata']['name']}-next"}, "spec": spec})
    return result


def render_live(pool: Pool, spec: PoolSpec) -> Object:
    """What reaches running pods."""
    return _object(pool, "v1", "ConfigMap", pool.config_map, {}) | {
        "data": {ADAPTERS_KEY: encode_adapters(spec.model.adapters)}
    }


def render_state(pool: Pool, text: str) -> Object:
    return _object(pool, "v1", "ConfigMap", pool.state_map, {}) | {"data": {STATE_KEY: text}}


def render_redis(pool: Pool, spec: PoolSpec, token: str, settings: OperatorSettings) -> list[Object]:
    """The Service and the Deployment of a pool that `needs_own_redis`."""
    pod = merge(redis_pod(spec, pool.token_secret, settings), _token_stamp(pool, token))
    deployment = _deployment(pool, f"{pool.name}-redis", {ROLE_LABEL: "redis"}, 1, pod)
    deployment["spec"]["strategy"] = {"type": "Recreate"}  # two at once would split the queue
    return [_service(pool, "redis"), deployment]


def steering(pool: Pool, spec: PoolSpec, token: str, replicas: int, proven: bool) -> Object:
    """The part of a worker Deployment that follows the pool, whichever revision or release made the rest."""
    surge = spec.rollout.max_surge  # for a new token, and for `kubectl rollout restart`
    strategy = {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": surge, "maxUnavailable": int(not surge)}}
    return {
        "metadata": {"labels": {PROVEN_LABEL: "true"} if proven else {}},
        "spec": {"replicas": replicas, "strategy": strategy, "template": _token_stamp(pool, token)},
    }


def outside_the_service(routers: Object) -> Object:
    """Its pods have a readiness gate that nothing opens, so that no Service sends them a request."""
    gate = {"readinessGates": [{"conditionType": f"{GROUP}/workers-available"}]}
    return without_overlap(merge(routers, {"spec": {"template": {"spec": gate}}}))


def old_router_patch(pool: Pool, token: str, replicas: int) -> Object:
    """The part of an earlier release's router Deployment that follows the pool."""
    return {"spec": {"replicas": replicas, "template": _token_stamp(pool, token)}}


def without_overlap(deployment: Object) -> Object:
    """Its old pods stop at once, where a rollout would keep them until new ones are ready."""
    result: Object = merge(deployment, {"spec": {"strategy": {"rollingUpdate": {"maxUnavailable": "100%"}}}})
    return result


def _reaching_redis(pod: Object, pool: Pool, spec: PoolSpec, role: str) -> Object:
    return with_redis(pod, spec, role, f"{pool.namespace}/{pool.name}", pool.host("redis"), pool.token_secret)


def _token_stamp(pool: Pool, token: str) -> Object:
    """Part of a pod template. Pods read the token only as they start, so a new token must make new pods."""
    return {"metadata": {"annotations": {TOKEN_ANNOTATION: digest([pool.uid, token])[:16]}}}


def _service(pool: Pool, role: str) -> Object:
    name, port = ("redis", REDIS_PORT) if role == "redis" else ("http", HTTP_PORT)
    spec: Object = {
        "type": "ClusterIP",
        "selector": {POOL_LABEL: pool.name, ROLE_LABEL: role},
        "ports": [{"name": name, "port": port, "targetPort": name}],
    }
    if role in ROLES:  # routers ask each worker whether it is ready
        spec |= {"clusterIP": "None", "publishNotReadyAddresses": True}
    return _object(pool, "v1", "Service", f"{pool.name}-{role}", {ROLE_LABEL: role}) | {"spec": spec}


def _of_this_release(role: str) -> str:
    return f"{role}-v{WORKER_PROTOCOL}"


def _release_service(pool: Pool, role: str) -> Object:
    """Lists the workers that this release's routers can use."""
    changes = {"metadata": {"name": f"{pool.name}-{_of_this_release(role)}"}, "spec": {"selector": THIS_PROTOCOL}}
    service: Object = merge(_service(pool, role), changes)
    return service


def _router_service(pool: Pool, spec: PoolSpec, upgrading: bool) -> Object:
    """Without Redis a session lives in one router. So a client keeps to one, unless the user chose their number.

    In an upgrade each router reaches only its own release's workers, so a client's connections must be spread.
    """
    has_redis = spec.redis.url or spec.needs_own_redis
    sticky = not ("replicas" in spec.router.model_fields_set or has_redis or upgrading)
    service: Object = merge(_service(pool, "router"), {"spec": {"sessionAffinity": "ClientIP" if sticky else "None"}})
    return service


def _network_policy(pool: Pool, spec: PoolSpec, settings: OperatorSettings) -> Object:
    """The pool's own pods may reach every port of its workers and its Redis, since KV's ports are chosen at start."""
    own = {POOL_LABEL: pool.name}
    ingress: list[Object] = [{"from": [{"podSelector": {"matchLabels": own}}]}]
    if settings.metrics_from:
        ingress.append({"from": settings.metrics_from, "ports": [{"port": HTTP_PORT}]})
    if any(_uses_host_network(each.template) for each in (spec.prefill, spec.decode, spec.router)):
        # No selector matches such a pod. Both of these ports demand the pool token.
        ingress.append({"ports": [{"port": HTTP_PORT}, {"port": REDIS_PORT}]})
    roles = [{"key": ROLE_LABEL, "operator": "In", "values": [*ROLES, "redis"]}]
    policy = {
        "podSelector": {"matchLabels": own, "matchExpressions": roles},
        "policyTypes": ["Ingress"],
        "ingress": ingress,
    }
    return _object(pool, "networking.k8s.io/v1", "NetworkPolicy", f"{pool.name}-workers", {}) | {"spec": policy}


def _uses_host_network(template: Object) -> bool:
    return isinstance(pod := template.get("spec"), dict) and pod.get("hostNetwork") is True


def _budget(pool: Pool, role: str) -> Object:
    """One at a time, across revisions. It never blocks a node's drain for good, even with one replica."""
    spec = {
        "maxUnavailable": 1,
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
        "selector": {"matchLabels": {POOL_LABEL: pool.name, ROLE_LABEL: role}},
    }
    return _object(pool, "policy/v1", "PodDisruptionBudget", f"{pool.name}-{role}", {ROLE_LABEL: role}) | {"spec": spec}


def _deployment(pool: Pool, name: str, labels: dict[str, str], replicas: int, pod: Object) -> Object:
    selector = {POOL_LABEL: pool.name} | labels
    protocol = THIS_PROTOCOL if labels[ROLE_LABEL] in COMPONENTS else {}
    spec = {
        "replicas": replicas,
        "revisionHistoryLimit": 1,
        "selector": {"matchLabels": selector},
        "template": merge(pod, {"metadata": {"labels": selector | protocol}}),
    }
    return _object(pool, "apps/v1", "Deployment", name, labels) | {"spec": spec}


def _object(pool: Pool, api_version: str, kind: str, name: str, labels: dict[str, str]) -> Object:
    owner = {"apiVersion": API_VERSION, "kind": KIND, "name": pool.name, "uid": pool.uid, "controller": True}
    metadata = {
        "name": name,
        "namespace": pool.namespace,
        "labels": {"app.kubernetes.io/managed-by": MANAGER, POOL_LABEL: pool.name} | labels,
        "ownerReferences": [owner],
    }
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata}
