"""Renders the objects that a pool should own, from its spec."""

from baton.config.adapters_file import encode_adapters
from baton.config.environment import worker_environment
from baton.config.settings import HTTP_PORT
from baton.config.spec import GROUP, ROLES, PoolSpec
from baton.protocol.wire import WORKER_PROTOCOL
from baton_operator.resources import objects, pods
from baton_operator.resources.objects import POOL_LABEL, ROLE_LABEL, THIS_PROTOCOL, Object, PoolRef, digest, merge
from baton_operator.settings import OperatorSettings

# Routers find workers by DNS, which clusters cache for this long. Until then a ready worker replaces no other.
_DNS_CACHE_SECONDS = 30


def revision_of(spec: PoolSpec, settings: OperatorSettings) -> str:
    """A digest of the protocol, the image and the worker fields that the user set. Both roles share it."""
    facts: Object = {
        "protocol": WORKER_PROTOCOL,
        "image": pods.worker_image(spec, settings),
        "secret": spec.model.secret_name,
        "claim": spec.model.cache_claim_name,
        "redis": pods.redis_secret(spec, "decode"),
    }
    for role in ROLES:
        workers = spec.workers(role)
        facts[f"{role}.env"] = worker_environment(spec, role)
        facts[f"{role}.resources"] = workers.resources
        facts[f"{role}.template"] = workers.template
    return digest({name: value for name, value in facts.items() if value})[:10]


def render(
    pool: PoolRef, spec: PoolSpec, token: str, settings: OperatorSettings, upgrading: bool = False
) -> list[Object]:
    """Return the token's Secret first, and last the prefill, decode and router Deployments. `token` is base64.

    Workers have no replicas until `worker_patch` sets some. `upgrading` says that two releases have routers.
    """
    revision = revision_of(spec, settings)
    rendered = [_object(pool, "Secret", pool.token_secret, type="Opaque", data={pods.TOKEN_KEY: token})]
    rendered += [_service(pool, role) for role in ROLES] + [_router_service(pool, spec, upgrading)]
    rendered += [_budget(pool, role) for role in objects.COMPONENTS]
    rendered += [*(_release_service(pool, role) for role in ROLES), _network_policy(pool, spec, settings)]
    for role in ROLES:
        pod = pods.worker_pod(pool, spec, role, revision, settings)
        workers = _deployment(pool, role, 0, pod, revision)
        workers["metadata"]["annotations"] = {objects.TEMPLATE_ANNOTATION: digest(pod)[:16]}
        workers["spec"] |= {"minReadySeconds": _DNS_CACHE_SECONDS, "progressDeadlineSeconds": 2 * pods.LOAD_SECONDS}
        rendered.append(workers)
    pod = merge(pods.router_pod(pool, spec, settings), _token_annotation(pool, token))
    return [*rendered, _deployment(pool, "router", spec.router.replicas, pod)]


def render_admin_secret(pool: PoolRef, spec: PoolSpec, base64_key: str) -> Object:
    return _object(pool, "Secret", pool.admin_secret(spec), type="Opaque", data={pods.ADMIN_KEY: base64_key})


def render_temporary(routers: Object, replicas: int) -> Object:
    """A Deployment for this release's routers, while the router Deployment still runs an earlier release."""
    label = {objects.TEMPORARY_LABEL: "true"}
    main = {"name": "main", "env": [{"name": "BATON_UPGRADING", "value": "true"}]}
    template = {"metadata": {"labels": label}, "spec": {"containers": [main]}}
    spec = {"replicas": replicas, "selector": {"matchLabels": label}, "template": template}
    return merge(routers, {"metadata": {"name": f"{objects.name_of(routers)}-next"}, "spec": spec})


def render_adapters(pool: PoolRef, spec: PoolSpec) -> Object:
    """The ConfigMap through which the list of adapters reaches running workers."""
    return _object(pool, "ConfigMap", pool.adapters_map, data={pods.ADAPTERS_KEY: encode_adapters(spec.model.adapters)})


def render_state(pool: PoolRef, text: str) -> Object:
    return _object(pool, "ConfigMap", pool.state_map, data={pods.STATE_KEY: text})


def render_redis(pool: PoolRef, spec: PoolSpec, token: str, settings: OperatorSettings) -> list[Object]:
    """The Service and the Deployment of a pool that `needs_own_redis`."""
    pod = merge(pods.redis_pod(spec, pool.token_secret, settings), _token_annotation(pool, token))
    deployment = _deployment(pool, "redis", 1, pod)
    deployment["spec"]["strategy"] = {"type": "Recreate"}  # Two at once would split the queue.
    return [_service(pool, "redis"), deployment]


def scale_patch(pool: PoolRef, token: str, replicas: int) -> Object:
    """The fields of a Deployment that stay up to date, whichever revision or release made the rest."""
    return {"spec": {"replicas": replicas, "template": _token_annotation(pool, token)}}


def worker_patch(pool: PoolRef, spec: PoolSpec, token: str, replicas: int, proven: bool) -> Object:
    """`scale_patch` for workers. Their strategy applies to a new token, and to `kubectl rollout restart`."""
    surge, labels = spec.rollout.max_surge, {objects.PROVEN_LABEL: "true"} if proven else {}
    strategy = {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": surge, "maxUnavailable": int(not surge)}}
    return merge(scale_patch(pool, token, replicas), {"metadata": {"labels": labels}, "spec": {"strategy": strategy}})


def outside_the_service(routers: Object) -> Object:
    """Give the pods a readiness gate that is never set, so that no Service sends them a request."""
    gate = {"readinessGates": [{"conditionType": f"{GROUP}/workers-available"}]}
    return stop_old_pods_first(merge(routers, {"spec": {"template": {"spec": gate}}}))


def stop_old_pods_first(deployment: Object) -> Object:
    """Stop the old pods at once, where a rolling update would keep them until new ones are ready."""
    return merge(deployment, {"spec": {"strategy": {"rollingUpdate": {"maxUnavailable": "100%"}}}})


def _token_annotation(pool: PoolRef, token: str) -> Object:
    """Part of a pod template. Pods read the token only as they start, so a new token must restart them."""
    return {"metadata": {"annotations": {objects.TOKEN_ANNOTATION: digest([pool.uid, token])[:16]}}}


def _service(pool: PoolRef, role: str) -> Object:
    name, port = ("redis", pods.REDIS_PORT) if role == "redis" else ("http", HTTP_PORT)
    ports = [{"name": name, "port": port, "targetPort": name}]
    spec: Object = {"type": "ClusterIP", "selector": pool.selector(role), "ports": ports}
    if role in ROLES:  # Routers ask each worker whether it is ready.
        spec |= {"clusterIP": "None", "publishNotReadyAddresses": True}
    return _object(pool, "Service", f"{pool.name}-{role}", {ROLE_LABEL: role}, spec=spec)


def _release_service(pool: PoolRef, role: str) -> Object:
    """The headless Service that lists the workers which this release's routers can use."""
    name = f"{pool.name}-{pods.release_service_name(role)}"
    return merge(_service(pool, role), {"metadata": {"name": name}, "spec": {"selector": THIS_PROTOCOL}})


def _router_service(pool: PoolRef, spec: PoolSpec, upgrading: bool) -> Object:
    """Without Redis a session lives in one router, so clients get session affinity unless the user set `replicas`.

    In an upgrade each router reaches only its own release's workers, so a client's connections must be spread.
    """
    sticky = not ("replicas" in spec.router.model_fields_set or spec.redis.url or spec.needs_own_redis or upgrading)
    return merge(_service(pool, "router"), {"spec": {"sessionAffinity": "ClientIP" if sticky else "None"}})


def _network_policy(pool: PoolRef, spec: PoolSpec, settings: OperatorSettings) -> Object:
    """The pool's pods may reach every port of its workers and Redis, since KV transfer ports are chosen at start."""
    own = {POOL_LABEL: pool.name}
    ingress: list[Object] = [{"from": [{"podSelector": {"matchLabels": own}}]}]
    if settings.metrics_from:
        ingress.append({"from": settings.metrics_from, "ports": [{"port": HTTP_PORT}]})
    pod_specs = (each.template.get("spec") for each in (spec.prefill, spec.decode, spec.router))
    if any(isinstance(each, dict) and each.get("hostNetwork") is True for each in pod_specs):
        # No selector matches a pod on the host network. Both of these ports require the pool token.
        ingress.append({"ports": [{"port": HTTP_PORT}, {"port": pods.REDIS_PORT}]})
    roles = [{"key": ROLE_LABEL, "operator": "In", "values": [*ROLES, "redis"]}]
    selector = {"matchLabels": own, "matchExpressions": roles}
    policy = {"podSelector": selector, "policyTypes": ["Ingress"], "ingress": ingress}
    return _object(pool, "NetworkPolicy", f"{pool.name}-workers", spec=policy)


def _budget(pool: PoolRef, role: str) -> Object:
    """One pod of a role may be evicted at a time, across revisions. Even one replica never blocks a node's drain."""
    selector = {"matchLabels": pool.selector(role)}
    spec = {"maxUnavailable": 1, "unhealthyPodEvictionPolicy": "AlwaysAllow", "selector": selector}
    return _object(pool, "PodDisruptionBudget", f"{pool.name}-{role}", {ROLE_LABEL: role}, spec=spec)


def _deployment(pool: PoolRef, role: str, replicas: int, pod: Object, revision: str = "") -> Object:
    labels = pool.selector(role) | ({objects.REVISION_LABEL: revision} if revision else {})
    template = merge(pod, {"metadata": {"labels": labels | (THIS_PROTOCOL if role in objects.COMPONENTS else {})}})
    spec = {"replicas": replicas, "revisionHistoryLimit": 1, "selector": {"matchLabels": labels}, "template": template}
    return _object(pool, "Deployment", "-".join(filter(None, [pool.name, role, revision])), labels, spec=spec)


def _object(pool: PoolRef, kind: str, name: str, labels: dict[str, str] | None = None, **content: object) -> Object:
    metadata = {
        "name": name,
        "namespace": pool.namespace,
        "labels": {"app.kubernetes.io/managed-by": objects.MANAGER, POOL_LABEL: pool.name} | (labels or {}),
        "ownerReferences": [pool.reference() | {"controller": True}],
    }
    return {"apiVersion": objects.RESOURCES[kind][0], "kind": kind, "metadata": metadata} | content
