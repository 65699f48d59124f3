"""Writes a pool's owned objects to match its spec, and takes one step of its rollout."""

import base64
import secrets
from collections.abc import Callable, Iterator
from dataclasses import replace

from baton.config.spec import ROLES, PoolSpec, Role
from baton_operator.controller.drift import has_older_template
from baton_operator.controller.kube_client import ApiError
from baton_operator.controller.owned_objects import OwnedObjects
from baton_operator.resources import objects, pods, render
from baton_operator.resources.objects import Object, display_name, is_outdated, merge, name_of
from baton_operator.rollout.desired_state import rollout_target, router_counts
from baton_operator.rollout.replica_counts import ReplicaCounts, find
from baton_operator.rollout.routers import RouterCounts, UpgradeStep, plan_upgrade
from baton_operator.rollout.workers import Counts, RolloutStep
from baton_operator.settings import OperatorSettings
from baton_operator.status.diagnosis import ConditionReason, outdated_image

_REJECTIONS = {400, 403, 413, 422, 500}  # An apply answers 500 to a field that its kind does not have.
_BUDGET = "PodDisruptionBudget"


class PoolSync:
    def __init__(self, owned: OwnedObjects, spec: PoolSpec, settings: OperatorSettings) -> None:
        self._owned, self._pool, self._spec, self._settings = owned, owned.pool, spec, settings
        self.revision = render.revision_of(spec, settings)
        secret = owned.get("Secret", owned.pool.token_secret) or {}
        self.token: str = secret.get("data", {}).get(pods.TOKEN_KEY) or _new_token()  # in base64

    def run(self, desired: Counts) -> ConditionReason | None:
        """Apply every object, and return the first fault."""
        owned, pool, spec = self._owned, self._pool, self._spec
        routers = router_counts(spec, owned.groups, owned.routers)
        upgrading = bool(routers.old_replicas and routers.new_ready)
        secret, *others, prefill, decode, router = render.render(pool, spec, self.token, self._settings, upgrading)
        if spec.router.api_key_secret_name and any(map(pods.is_keyless_router, owned.routers)):
            router = render.stop_old_pods_first(router)  # or a missing Secret would leave the keyless routers serving
        budgets = [each for each in others if each["kind"] == _BUDGET]
        others = [each for each in others if each["kind"] != _BUDGET]
        redis = render.render_redis(pool, spec, self.token, self._settings)
        others += redis if spec.needs_own_redis else []
        adapters = render.render_adapters(pool, spec)
        others += [adapters] if spec.model.adapters or (owned.live(adapters) and not owned.is_foreign(adapters)) else []
        needed = [secret, *others, prefill, decode, router]
        needed += [render.render_temporary(router, 0)] if any(group.outdated for group in owned.groups) else []
        if foreign := [display_name(each) for each in needed if owned.is_foreign(each)]:
            return ConditionReason(
                "Conflict", f"The pool needs the names of objects that it does not own: {', '.join(foreign)}"
            )
        if fault := _try(owned.apply, secret):  # Pods must not be restarted for a token that was not stored.
            return fault

        faults = [self._create_admin_key(), *(_try(owned.apply, each) for each in others)]
        if not spec.needs_own_redis and any(group.role == "redis" for group in owned.groups):
            unused = (owned.live(each) for each in redis if not owned.is_foreign(each))
            faults += [_try(owned.delete, each) for each in unused if each]
        faults += self._sync_budgets(budgets, [prefill, decode, router])
        rollout_faults = self._roll_out({"decode": decode, "prefill": prefill}, router, routers, desired)
        return next(filter(None, [*rollout_faults, *faults]), None)

    def _roll_out(
        self, workers: dict[Role, Object], router: Object, routers: RouterCounts, desired: Counts
    ) -> list[ConditionReason | None]:
        owned = self._owned
        target = rollout_target(self._spec, self.revision, desired, owned.groups, owned.routers)
        # Only old workers can report the pool's state. Until it is stored, no new worker may replace the last of them.
        at_risk = not target.surge or not any(each.ready for each in owned.groups if each.role == "decode")
        if routers.old_replicas and at_risk and not owned.get("ConfigMap", self._pool.state_map):
            target = replace(target, paused=True)
        blockers = [self._dry_run(wanted, role) for role, wanted in workers.items()]
        if not any(blockers):
            blockers = [self._check_image(workers["decode"])]
        if not any(blockers):
            step = plan_upgrade(owned.groups, target, routers)
            blockers = [self._scale_current(wanted, role, step.workers) for role, wanted in workers.items()]
        if any(blockers):  # A revision that cannot be created replaces no worker, but older ones are still scaled.
            step = plan_upgrade(owned.groups, replace(target, paused=True), routers)
        return [*blockers, *self._scale_routers(router, routers, step), *self._scale_older(step.workers)]

    def _create_admin_key(self) -> ConditionReason | None:
        """An existing Secret is never written to, so the user may edit or replace it."""
        wanted = render.render_admin_secret(self._pool, self._spec, _new_token())
        if self._spec.router.admin_key_secret_name or self._owned.live(wanted):
            return None
        return _try(self._owned.apply, wanted)

    def _dry_run(self, wanted: Object, role: Role) -> ConditionReason | None:
        """Have the API server validate a new Deployment that holds the user's own template or resources."""
        workers = self._spec.workers(role)
        if not (workers.template or workers.resources) or self._owned.live(wanted):
            return None
        return _try(lambda each: self._owned.kube.apply(each, None, dry_run=True), wanted)

    def _check_image(self, wanted: Object) -> ConditionReason | None:
        """An image that an earlier release's workers run is outdated. Only the operator's own may reuse its tag."""
        image = pods.main_container(wanted["spec"]["template"]).get("image")
        templates = (each["spec"]["template"] for each in self._owned.deployments)
        old = (each for each in templates if is_outdated(each) and objects.role_of(each) in ROLES)
        if image and image != self._settings.image and any(pods.main_container(it).get("image") == image for it in old):
            return outdated_image(image)
        return None

    def _scale_routers(
        self, wanted: Object, routers: RouterCounts, step: UpgradeStep
    ) -> Iterator[ConditionReason | None]:
        owned, temporary = self._owned, render.render_temporary(wanted, step.new_routers)
        if not step.new_routers:
            has_workers = any(group.replicas and group.revision and not group.outdated for group in owned.groups)
            temporary = render.outside_the_service(render.render_temporary(wanted, int(has_workers)))
        live = owned.live(wanted)
        if live and is_outdated(live["spec"]["template"]) and (live["spec"]["replicas"] or routers.old_pods):
            yield _try(owned.apply, temporary)
            yield _try(owned.patch, live, render.scale_patch(self._pool, self.token, step.old_routers))
            return
        yield _try(owned.apply, wanted)
        by_name = {name_of(each): each for each in owned.deployments}
        if leftover := by_name.get(name_of(temporary)):
            permanent = by_name.get(name_of(wanted))
            replaced = permanent and not (group := ReplicaCounts.of(permanent, [])).outdated and group.settled
            yield _try(owned.delete, leftover) if replaced else _try(owned.apply, temporary)

    def _sync_budgets(self, budgets: list[Object], deployments: list[Object]) -> Iterator[ConditionReason | None]:
        """A user's own disruption budget replaces the pool's, since a pod under two budgets can never be evicted."""
        owned, theirs = self._owned, self._owned.kube.find(_BUDGET, self._pool.namespace, f"!{objects.POOL_LABEL}")
        for wanted, deployment in zip(budgets, deployments, strict=True):
            if owned.is_foreign(wanted):
                continue
            labels = deployment["spec"]["template"]["metadata"]["labels"]
            if not any(objects.selects(each, labels) for each in theirs if name_of(each) != name_of(wanted)):
                yield _try(owned.apply, wanted)
            elif live := owned.live(wanted):
                yield _try(owned.delete, live)

    def _scale_current(self, wanted: Object, role: Role, step: RolloutStep) -> ConditionReason | None:
        owned, patch = self._owned, self._worker_patch(self.revision, role, step)
        if (live := owned.live(wanted)) and has_older_template(wanted, live):
            return _try(owned.patch, live, merge(patch, {"metadata": {"labels": wanted["metadata"]["labels"]}}))
        return _try(owned.apply, merge(wanted, patch))

    def _scale_older(self, step: RolloutStep) -> Iterator[ConditionReason | None]:
        for live in self._owned.deployments:
            group = ReplicaCounts.of(live, self._owned.pods)
            if group.revision in step.removed:
                self._owned.delete(live)
            elif group.role in ROLES and group.revision not in ("", self.revision):
                yield _try(self._owned.patch, live, self._worker_patch(group.revision, group.role, step))

    def _worker_patch(self, revision: str, role: Role, step: RolloutStep) -> Object:
        proven = find(self._owned.groups, revision, role).proven
        return render.worker_patch(self._pool, self._spec, self.token, step.replicas[revision][role], proven)


def _try(write: Callable[..., object], subject: Object, *arguments: Object) -> ConditionReason | None:
    """Make a write, and return the API server's rejection if there is one. Errors that a retry may fix are raised."""
    try:
        write(subject, *arguments)
    except ApiError as error:
        if error.status not in _REJECTIONS:
            raise
        return ConditionReason("Rejected", f"{display_name(subject)} was refused: {error}")
    return None


def _new_token() -> str:
    return base64.b64encode(secrets.token_urlsafe(32).encode()).decode()
