"""The pod templates of workers, routers and Redis."""

from baton.config import adapters_file, environment
from baton.config.environment import OWN_REDIS_PASSWORD, REDIS_PASSWORD
from baton.config.keys import ADMIN_FILE_VARIABLE, FILE_VARIABLE
from baton.config.settings import BOOTSTRAP_PORT, HTTP_PORT, ROUTER_PROBE_PATH
from baton.config.spec import ROLES, PodsSpec, PoolSpec, Role, is_in_redis
from baton.protocol.wire import WORKER_PROTOCOL
from baton.utils.sockets import http_url
from baton_operator.resources.objects import Object, PoolRef, condition, is_terminating, merge
from baton_operator.settings import OperatorSettings

REDIS_PORT = 6379
TOKEN_KEY = "token"
ADMIN_KEY = "ADMIN_KEY"
PROTOCOL_FLAG = "--worker-protocol"
LOAD_SECONDS = 3600
_USER = 65532  # as in the Dockerfile
ADAPTERS_KEY = "adapters.json"
STATE_KEY = "state.json"
_CACHE, _KV_CACHE, _ADAPTERS, _STATE = "/cache", "/kv-cache", "/live", "/state"
_WORKER_GRACE_SECONDS = 610
_ROUTER_GRACE_SECONDS = 310
_REDIS_GRACE_SECONDS = 30
_EXIT_SECONDS = 10  # the part of a grace period that is kept for exiting, after draining
_ROUTER_RESOURCES = {"requests": {"cpu": "100m", "memory": "256Mi"}}
_SECURITY_CONTEXT = {
    "allowPrivilegeEscalation": False,
    "readOnlyRootFilesystem": True,
    "capabilities": {"drop": ["ALL"]},
}


def worker_image(spec: PoolSpec, settings: OperatorSettings) -> str:
    return spec.image or settings.worker_image or settings.image


def release_service_name(role: str) -> str:
    """The name, after the pool's, of the headless Service that lists the workers of this release's protocol."""
    return f"{role}-v{WORKER_PROTOCOL}"


def worker_pod(pool: PoolRef, spec: PoolSpec, role: Role, revision: str, settings: OperatorSettings) -> Object:
    variables = environment.worker_environment(spec, role) | {
        "BATON_REVISION": revision,
        adapters_file.FILE_VARIABLE: f"{_ADAPTERS}/{ADAPTERS_KEY}",
        "BATON_STATE_FILE": f"{_STATE}/{STATE_KEY}",
        "HOME": "/tmp",  # the cache may be read-only
        "HF_HOME": f"{_CACHE}/huggingface",
        "FLASHINFER_WORKSPACE_BASE": _CACHE,
    }
    if spec.kv_cache.disk_size:
        variables["BATON_KV_DISK_PATH"] = _KV_CACHE
    main = _container(pool, role, worker_image(spec, settings), variables, "/ready")
    main["args"].append(f"{PROTOCOL_FLAG}={WORKER_PROTOCOL}")
    if main["image"] == (settings.worker_image or settings.image):
        main["imagePullPolicy"] = settings.worker_image_pull_policy or settings.image_pull_policy
    if spec.model.secret_name:
        main["env"].append(_from_secret("HF_TOKEN", spec.model.secret_name, "HF_TOKEN"))
    if role == "prefill":
        main["ports"].append({"name": "rooms", "containerPort": BOOTSTRAP_PORT})
    claim = spec.model.cache_claim_name
    volumes: dict[str, Object] = {
        "/dev/shm": {"name": "shm", "emptyDir": {"medium": "Memory"}},
        _CACHE: {"name": "cache", **({"persistentVolumeClaim": {"claimName": claim}} if claim else {"emptyDir": {}})},
        # Mounted even with no adapter, so that adding the first restarts no pod.
        _ADAPTERS: {"name": "live", "configMap": {"name": pool.adapters_map, "optional": True}},
        _STATE: {"name": "state", "configMap": {"name": pool.state_map, "optional": True}},
    }
    if spec.kv_cache.disk_size:
        volumes[_KV_CACHE] = {"name": "kv-cache", "emptyDir": {}}
    return _with_redis(_pod(main, volumes, spec.workers(role), _WORKER_GRACE_SECONDS), pool, spec, role)


def router_pod(pool: PoolRef, spec: PoolSpec, settings: OperatorSettings) -> Object:
    prefill, decode = ([f"dns://{pool.host(release_service_name(role))}:{HTTP_PORT}"] for role in ROLES)
    variables = environment.router_environment(spec, prefill, decode)
    variables |= {"HOME": "/tmp", "BATON_STATE_FROM_OPERATOR": "true"}
    if spec.waits_for_workers:
        variables["BATON_WAIT_FOR_WORKERS"] = "true"
    volumes: dict[str, Object] = {}
    if secret := spec.router.api_key_secret_name:
        # Optional, so that a missing Secret is an empty folder. A new router then exits and names it, which reaches
        # the pool's status, and a running one refuses everyone. Otherwise the kubelet would only post an event.
        folder = variables[FILE_VARIABLE] = f"/secrets/{secret}"
        volumes[folder] = {"name": "api-keys", "secret": {"secretName": secret, "optional": True}}
    admin_secret = pool.admin_secret(spec)
    folder = variables[ADMIN_FILE_VARIABLE] = f"/admin-key/{admin_secret}"
    source = {"secretName": admin_secret, "optional": True, "items": [{"key": ADMIN_KEY, "path": ADMIN_KEY}]}
    volumes[folder] = {"name": "admin-key", "secret": source}
    main = _container(pool, "router", settings.image, variables, ROUTER_PROBE_PATH)
    main["imagePullPolicy"] = settings.image_pull_policy
    # Nodes go on sending connections to a pod for a moment after it is told to stop.
    main["lifecycle"] = {"preStop": {"sleep": {"seconds": 3}}}
    if not spec.router.resources and not _sets_resources(spec.router.template):
        main["resources"] = _ROUTER_RESOURCES
    spread = {
        "topologyKey": "kubernetes.io/hostname",
        "maxSkew": 1,
        "whenUnsatisfiable": "ScheduleAnyway",  # so that a cluster of one node still runs every router
        "labelSelector": {"matchLabels": pool.selector("router")},
        "matchLabelKeys": ["pod-template-hash"],  # Pods that a rollout is about to remove do not count.
    }
    pod = _pod(main, volumes, spec.router, _ROUTER_GRACE_SECONDS, topologySpreadConstraints=[spread])
    return _with_redis(pod, pool, spec, "router")


def redis_pod(spec: PoolSpec, token_secret: str, settings: OperatorSettings) -> Object:
    """Its password is the pool token. Its data survives a container restart, and a new pod only on a volume claim."""
    options = environment.redis_options(spec) | {"dir": "/data", "requirepass": f"$({REDIS_PASSWORD})"}
    main = {
        "name": "main",
        "image": settings.redis_image,
        "command": ["redis-server"],
        "args": [word for name, value in options.items() for word in (f"--{name}", value)],
        "env": [_from_secret(REDIS_PASSWORD, token_secret, TOKEN_KEY)],
        "ports": [{"name": "redis", "containerPort": REDIS_PORT}],
        "readinessProbe": {"tcpSocket": {"port": "redis"}, "periodSeconds": 2},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": _SECURITY_CONTEXT,
    }
    resources = spec.redis.resources or {"requests": {"cpu": "50m", "memory": str(environment.redis_bytes(spec))}}
    theirs = PodsSpec(resources=resources, template=spec.redis.template)
    return _pod(main, {"/data": {"name": "data", "emptyDir": {}}}, theirs, _REDIS_GRACE_SECONDS)


def _with_redis(pod: Object, pool: PoolRef, spec: PoolSpec, role: str) -> Object:
    """Add the variables for reaching Redis, if the pod uses it. The user's own variables win."""
    variables: list[Object] = []
    if bool(spec.redis.url or spec.needs_own_redis) if role == "router" else spec.kv_cache.shared:
        own_url = f"redis://{pool.host('redis')}:{REDIS_PORT}"
        values = environment.redis_environment(spec, f"{pool.namespace}/{pool.name}", own_url)
        variables += [{"name": name, "value": value} for name, value in values.items()]
        if spec.needs_own_redis:
            variables.append(_from_secret(OWN_REDIS_PASSWORD, pool.token_secret, TOKEN_KEY))
    if secret := redis_secret(spec, role):
        variables.append(_from_secret(REDIS_PASSWORD, secret, REDIS_PASSWORD))
    missing = [each for each in variables if each["name"] not in variables_of(pod)]
    return merge(pod, {"spec": {"containers": [{"name": "main", "env": missing}]}}) if missing else pod


def redis_secret(spec: PoolSpec, role: str) -> str | None:
    """The Secret with the password of the user's Redis, if this role connects to one."""
    sources = spec.model.source, (spec.decode.engine.draft_model or "") if role == "decode" else ""
    worker_uses_it = any(map(is_in_redis, sources)) or (spec.redis.url and spec.kv_cache.shared)
    return spec.redis.secret_name if (spec.redis.url if role == "router" else worker_uses_it) else None


def main_container(pod: Object) -> Object:
    return next((each for each in pod["spec"]["containers"] if each["name"] == "main"), {})


def variables_of(pod: Object) -> set[str]:
    return {variable["name"] for container in pod["spec"]["containers"] for variable in container.get("env", [])}


def is_keyless_router(router: Object) -> bool:
    """Whether the router pod serves requests and was started without API keys."""
    return not is_terminating(router) and FILE_VARIABLE not in variables_of(router)


def router_urls(routers: list[Object]) -> dict[str, bool]:
    """Map each router pod's URL to whether it is ready. One that is not ready may still hold requests."""
    return {
        http_url(address, port["containerPort"]): condition(pod, "Ready").get("status") == "True"
        and not is_terminating(pod)
        for pod in routers
        if (address := pod.get("status", {}).get("podIP"))
        for port in main_container(pod).get("ports", [])
        if port.get("name") == "http"
    }


def _container(pool: PoolRef, command: str, image: str, variables: dict[str, str], ready_path: str) -> Object:
    # The kubelet expands $(NAME) and $$ in values, and a chat template may hold either.
    token = _from_secret("BATON_POOL_TOKEN", pool.token_secret, TOKEN_KEY)
    plain = [{"name": name, "value": value.replace("$", "$$")} for name, value in sorted(variables.items())]
    return {
        "name": "main",
        "image": image,
        "args": [command],
        "env": [{"name": "BATON_HOST", "value": "*"}, token, *plain],
        "ports": [{"name": "http", "containerPort": HTTP_PORT}],
        # /health answers while a model loads, so a load may take longer still.
        "startupProbe": _probe("/health", period=2, failures=LOAD_SECONDS // 2),
        "livenessProbe": _probe("/health", period=10, failures=6),
        "readinessProbe": _probe(ready_path, period=2, failures=3),
        # A server that cannot start says why in its last line, which reaches the pool's status this way.
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": _SECURITY_CONTEXT,
    }


def _pod(main: Object, volumes: dict[str, Object], theirs: PodsSpec, grace: int, **more: object) -> Object:
    their_spec = theirs.template.get("spec")
    their_grace = their_spec.get("terminationGracePeriodSeconds") if isinstance(their_spec, dict) else None
    seconds = their_grace if isinstance(their_grace, int) else grace  # The API server rejects anything else.
    main["env"].append({"name": "BATON_DRAIN_SECONDS", "value": str(max(seconds - _EXIT_SECONDS, seconds // 2, 0))})
    volumes = {"/tmp": {"name": "tmp", "emptyDir": {}}} | volumes
    mounts = [{"name": volume["name"], "mountPath": path} for path, volume in volumes.items()]
    ours = {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": grace,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": _USER,
            "runAsGroup": _USER,
            "fsGroup": _USER,
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [merge(main, {"volumeMounts": mounts, "resources": theirs.resources or main.get("resources")})],
        "volumes": list(volumes.values()),
    }
    return merge({"spec": ours | more}, theirs.template)


def _sets_resources(template: Object) -> bool:
    """Whether the user's template sets the main container's resources, which a default request could conflict with."""
    match template:
        case {"spec": {"containers": [*containers]}}:
            return any(isinstance(it, dict) and it.get("name") == "main" and "resources" in it for it in containers)
    return False


def _probe(path: str, period: int, failures: int) -> Object:
    request = {"path": path, "port": "http"}
    return {"httpGet": request, "periodSeconds": period, "timeoutSeconds": 5, "failureThreshold": failures}


def _from_secret(variable: str, secret: str, key: str) -> Object:
    return {"name": variable, "valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}
