"""One pass over one pool: look, put right what differs, report."""

import base64
import logging
import secrets
from datetime import UTC, datetime

from pydantic import ValidationError

from baton.core.spec import KIND, PoolSpec
from baton.core.validation import explain
from baton_operator.cluster import ApiError, Cluster
from baton_operator.drift import claim_edits, fingerprint
from baton_operator.merge import merge
from baton_operator.objects import Object, condition, is_going, is_owned, title
from baton_operator.pods import TOKEN_KEY, is_open_router
from baton_operator.render import Pool, render, revision_of, token_stamp, without_overlap
from baton_operator.rollout import Group, removable, superseded
from baton_operator.settings import OperatorSettings
from baton_operator.status import Reason, diagnose, pool_status

log = logging.getLogger(__name__)

_REFUSALS = {400, 403, 413, 422, 500}  # an apply answers 500 to a field that its kind does not have


class Reconciler:
    def __init__(self, cluster: Cluster, settings: OperatorSettings) -> None:
        self._cluster = cluster
        self._settings = settings
        # The fingerprints of each pool's objects as last applied. Losing them costs one apply that changes nothing.
        self._applied: dict[tuple[str, str], set[str]] = {}

    def reconcile(self, namespace: str, name: str) -> None:
        """Two passes over one pool must not overlap."""
        body = self._cluster.get(KIND, namespace, name)
        if body is None or is_going(body):
            self._applied.pop((namespace, name), None)
            return
        try:
            spec = PoolSpec.model_validate(body.get("spec"))
        except ValidationError as error:  # the CRD is of another release than this operator
            fault = Reason("InvalidSpec", explain(error, lambda path: f"spec.{path}"))
            self._report(body, None, body.get("status", {}).get("revision", ""), fault)
        else:
            revision = revision_of(spec, self._settings)
            self._report(body, spec, revision, self._converge(body, spec, revision))

    def _converge(self, body: Object, spec: PoolSpec, revision: str) -> Reason | None:
        pool = Pool.of(body)
        secret = self._cluster.get("Secret", pool.namespace, pool.token_secret)
        token = (secret or {}).get("data", {}).get(TOKEN_KEY) or _mint_token()
        wanted = render(pool, spec, token, self._settings)
        if spec.router.api_key_secret_name and self._has_open_router(pool):
            wanted[-1] = without_overlap(wanted[-1])  # or a missing Secret would leave the open routers serving
        found = [secret, *(self._cluster.get(w["kind"], pool.namespace, w["metadata"]["name"]) for w in wanted[1:])]
        if foreign := [title(live) for live in found if live and not is_owned(live, body)]:
            return Reason("Conflict", f"Not this pool's, but under a name that it needs: {', '.join(foreign)}")

        before = self._applied.get((pool.namespace, pool.name), set())
        applied, faults = set(), []
        for each, live in zip(wanted, found, strict=True):
            try:
                if live is None or fingerprint(each, live) not in before:
                    live = self._apply(each, live)
                applied.add(fingerprint(each, live))
            except ApiError as error:
                if error.status not in _REFUSALS:
                    raise
                faults.append(Reason("Rejected", f"{title(each)} was refused: {error}"))
                if each["kind"] == "Secret":  # pods must not be restarted for a token that was not stored
                    return faults[0]
        self._applied[pool.namespace, pool.name] = applied
        self._tend_old_revisions(body, revision, token_stamp(pool, token))
        return faults[0] if faults else None

    def _has_open_router(self, pool: Pool) -> bool:
        return any(map(is_open_router, self._cluster.find("Pod", pool.namespace, pool.name)))

    def _apply(self, wanted: Object, live: Object | None) -> Object:
        if live and (managed_fields := claim_edits(live)):
            live = self._cluster.patch(live, {"metadata": {"managedFields": managed_fields}})
        result = self._cluster.apply(wanted, live)
        if live is None or result["metadata"]["resourceVersion"] != live["metadata"]["resourceVersion"]:
            log.info("%s %s in %s", "Updated" if live else "Created", title(wanted), wanted["metadata"]["namespace"])
        return result

    def _tend_old_revisions(self, body: Object, revision: str, stamp: Object) -> None:
        deployments = {live["metadata"]["name"]: live for live in self._deployments(body)}
        groups = [Group.of(live) for live in deployments.values()]
        going = removable(groups, revision)
        for group in superseded(groups, revision):
            live = deployments[group.name]
            if group in going:
                self._cluster.delete(live)
                log.info("Deleted %s in %s", title(live), live["metadata"]["namespace"])
            elif merge(live["spec"]["template"], stamp) != live["spec"]["template"]:
                self._cluster.patch(live, {"spec": {"template": stamp}})

    def _report(self, body: Object, spec: PoolSpec | None, revision: str, fault: Reason | None) -> None:
        pool = Pool.of(body)
        deployments = self._deployments(body)
        fault = fault or diagnose(deployments, self._cluster.find("Pod", pool.namespace, pool.name), revision)
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        status = pool_status(body, spec, revision, [Group.of(live) for live in deployments], fault, now)
        if status != body.get("status"):
            updated = self._cluster.patch(body, {"status": status}, "/status")
            ready, progressing = (condition(updated, kind) for kind in ("Ready", "Progressing"))
            log.info("Pool %s in %s: %s; %s", pool.name, pool.namespace, ready["reason"], progressing["message"])

    def _deployments(self, body: Object) -> list[Object]:
        pool = Pool.of(body)
        found = self._cluster.find("Deployment", pool.namespace, pool.name)
        return [live for live in found if is_owned(live, body) and not is_going(live)]


def _mint_token() -> str:
    return base64.b64encode(secrets.token_urlsafe(32).encode()).decode()
