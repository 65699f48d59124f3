"""A blocking client for the Kubernetes API server. Objects are plain JSON."""

import json
from typing import Any

import kubernetes
from kubernetes.client.exceptions import ApiException
from kubernetes.dynamic import DynamicClient

from baton.config.spec import API_VERSION, GROUP, PLURAL
from baton.utils.errors import BatonError
from baton_operator.resources.objects import MANAGER, RESOURCES, Object, name_of

_TIMEOUT_SECONDS = 15
_MERGE = "application/merge-patch+json"


class ApiError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.is_conflict = status in (404, 409)  # The object changed or went between a read and a write.


class KubeClient:
    def __init__(self) -> None:
        try:  # in the order that kopf tries them, so that both reach the same cluster
            kubernetes.config.load_incluster_config()
        except kubernetes.config.ConfigException:
            try:
                kubernetes.config.load_kube_config()
            except kubernetes.config.ConfigException as error:
                raise BatonError(f"Found no cluster, as a pod or through KUBECONFIG: {error}") from None
        self._client = DynamicClient(kubernetes.client.ApiClient(), discoverer=lambda *_: None)

    def has_crd(self) -> bool:
        listing = self._get(f"/apis/{API_VERSION}")
        return listing is not None and any(resource["name"] == PLURAL for resource in listing["resources"])

    def user_name(self) -> str:
        review = self._request("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", body={"metadata": {}})
        return str(review["status"]["userInfo"]["username"])

    def may_write_status(self, user: str, namespace: str) -> bool:
        """Whether the user may patch the status of pools. Rights that it has only through a group do not count."""
        action = {"namespace": namespace, "verb": "patch", "group": GROUP, "resource": PLURAL, "subresource": "status"}
        path = f"/apis/authorization.k8s.io/v1/namespaces/{namespace}/localsubjectaccessreviews"
        review = self._request("POST", path, body={"spec": {"user": user, "resourceAttributes": action}})
        return bool(review["status"]["allowed"])

    def get(self, kind: str, namespace: str, name: str) -> Object | None:
        return self._get(f"{_path(kind, namespace)}/{name}")

    def find(self, kind: str, namespace: str | None, selector: str | None = None) -> list[Object]:
        listing = self._request("GET", _path(kind, namespace), label_selector=selector)
        return [{"apiVersion": RESOURCES[kind][0], "kind": kind} | item for item in listing["items"]]

    def apply(self, wanted: Object, live: Object | None, dry_run: bool = False) -> Object:
        """Server-side apply. It fails with 409 if the object has changed since `live`, or has just been created."""
        version = live["metadata"]["resourceVersion"] if live else "1"  # which a create ignores, and no object has
        body = wanted | {"metadata": wanted["metadata"] | {"resourceVersion": version}}
        options = [("force", "true"), ("fieldValidation", "Strict"), *([("dryRun", "All")] if dry_run else [])]
        return self._write(_path_of(wanted), body, "application/apply-patch+yaml", query_params=options)

    def create(self, wanted: Object) -> None:
        self._request("POST", _path(wanted["kind"], wanted["metadata"]["namespace"]), body=wanted)

    def patch(self, live: Object, changes: Object, subresource: str = "") -> Object:
        metadata = changes.get("metadata", {}) | {"resourceVersion": live["metadata"]["resourceVersion"]}
        return self._write(_path_of(live) + subresource, changes | {"metadata": metadata}, _MERGE)

    def delete(self, live: Object) -> None:
        self._request("DELETE", _path_of(live), body={"preconditions": {"uid": live["metadata"]["uid"]}})

    def _write(self, path: str, body: Object, content_type: str, **options: Any) -> Object:
        return self._request("PATCH", path, body=body, content_type=content_type, field_manager=MANAGER, **options)

    def _get(self, path: str) -> Object | None:
        try:
            return self._request("GET", path)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    def _request(self, method: str, path: str, **options: Any) -> Object:
        try:
            response = self._client.request(method, path, serialize=False, _request_timeout=_TIMEOUT_SECONDS, **options)
        except ApiException as error:
            raise ApiError(error.status, _message(error)) from None
        answer: Object = json.loads(response.data)
        return answer


def _message(error: Any) -> str:
    try:
        return str(json.loads(error.body)["message"])
    except (TypeError, ValueError, KeyError):  # not the API server's own answer
        return f"{error.status} {error.reason}"


def _path(kind: str, namespace: str | None) -> str:
    api_version, plural = RESOURCES[kind]
    root = f"/apis/{api_version}" if "/" in api_version else f"/api/{api_version}"
    return f"{root}/namespaces/{namespace}/{plural}" if namespace else f"{root}/{plural}"


def _path_of(found: Object) -> str:
    return f"{_path(found['kind'], found['metadata']['namespace'])}/{name_of(found)}"
