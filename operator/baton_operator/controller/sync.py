"""Puts a pool's objects right, by one step of its rollout."""

import base64
import secrets
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from baton.config.spec import ROLES, PoolSpec, Role
from baton_operator.controller.drift import is_of_another_release
from baton_operator.controller.kube_client import ApiError, KubeClient
from baton_operator.controller.owned_objects import OwnedObjects
from baton_operator.resources.objects import POOL_LABEL, ROLE_LABEL, Object, covers, is_outdated, merge, title
from baton_operator.resources.pods import TOKEN_KEY, image_of, is_open_router
from baton_operator.resources.render import (
    Pool,
    old_router_patch,
    outside_the_service,
    render,
    render_admin_secret,
    render_live,
    render_redis,
    render_temporary,
    revision_of,
    steering,
    without_overlap,
)
from baton_operator.rollout.desired_state import goal_of, routers_of
from baton_operator.rollout.replica_counts import ReplicaCounts, find
from baton_operator.rollout.routers import RouterCounts, UpgradeStep, plan_upgrade
from baton_operator.rollout.workers import Counts, RolloutStep
from baton_operator.settings import OperatorSettings
from baton_operator.status.diagnosis import Reason, outdated_image

_REFUSALS = {400, 403, 413, 422, 500}  # an apply answers 500 to a field that its kind does not have
_BUDGET = "PodDisruptionBudget"


class PoolSync:
    def __init__(
        self, cluster: KubeClient, holdings: OwnedObjects, pool: Pool, spec: PoolSpec, settings: OperatorSettings
    ) -> None:
        self._cluster, self._holdings, self._pool, self._spec, self._settings = cluster, holdings, pool, spec, settings
        self.revision = revision_of(spec, settings)
        secret = holdings.get("Secret", pool.token_secret) or {}
        self.token: str = secret.get("data", {}).get(TOKEN_KEY) or _mint_token()  # in base64

    def run(self, desired: Counts) -> Reason | None:
        """Return the first fault."""
        holdings, spec = self._holdings, self._spec
        counts = routers_of(spec, holdings.groups, holdings.routers)
        upgrading = bool(counts.old_replicas and counts.new_ready)
        secret, *others, prefill, decode, router = render(self._pool, spec, self.token, self._settings, upgrading)
        if spec.router.api_key_secret_name and any(map(is_open_router, holdings.routers)):
            router = without_overlap(router)  # or a missing Secret would leave the open routers serving
        budgets = [each for each in others if each["kind"] == _BUDGET]
        others = [each for each in others if each["kind"] != _BUDGET]
        redis = render_redis(self._pool, spec, self.token, self._settings)
        others += redis if spec.needs_own_redis else []
        live = render_live(self._pool, spec)
        others += [live] if spec.model.adapters or (holdings.live(live) and not holdings.is_foreign(live)) else []
        needed = [secret, *others, prefill, decode, router]
        needed += [render_temporary(router, 0)] if any(group.outdated for group in holdings.groups) else []
        if foreign := [title(each) for each in needed if holdings.is_foreign(each)]:
            return Reason("Conflict", f"Not this pool's, but under a name that it needs: {', '.join(foreign)}")
        if fault := _refusal(holdings.apply, secret):  # pods must not be restarted for a token that was not stored
            return fault

        faults = [self._mint_admin_key(), *(_refusal(holdings.apply, each) for each in others)]
        if not spec.needs_own_redis and any(group.role == "redis" for group in holdings.groups):
            ours = (holdings.live(each) for each in redis if not holdings.is_foreign(each))
            faults += [_refusal(holdings.delete, each) for each in ours if each]
        faults += self._tend_budgets(budgets, [prefill, decode, router])
        return next(filter(None, [*self._roll({"decode": decode, "prefill": prefill}, router, desired), *faults]), None)

    def _roll(self, workers: dict[Role, Object], router: Object, desired: Counts) -> list[Reason | None]:
        holdings = self._holdings
        goal = goal_of(self._spec, self.revision, desired, holdings.groups, holdings.routers)
        routers = routers_of(self._spec, holdings.groups, holdings.routers)
        # Only old workers can show the pool's state. Until it is stored, no new worker may take the place of the last.
        at_risk = not goal.surge or not any(each.ready for each in holdings.groups if each.role == "decode")
        if routers.old_replicas and at_risk and not holdings.get("ConfigMap", self._pool.state_map):
            goal = replace(goal, paused=True)
        blocks = [_refusal(self._rehearse, each) for role, each in workers.items() if self._is_untried(each, role)]
        if not any(blocks):
            blocks = [self._outdated_image(workers["decode"])]
        if not any(blocks):
            step = plan_upgrade(holdings.groups, goal, routers)
            blocks = [self._size_current(wanted, role, step.workers) for role, wanted in workers.items()]
        if any(blocks):  # No worker goes for a revision that cannot be made, but the older ones are still scaled.
            step = plan_upgrade(holdings.groups, replace(goal, paused=True), routers)
        return [*blocks, *self._size_routers(router, routers, step), *self._size_older(step.workers)]

    def _mint_admin_key(self) -> Reason | None:
        """A Secret that exists is never written to, so the user may edit or replace it."""
        wanted = render_admin_secret(self._pool, self._spec, _mint_token())
        if self._spec.router.admin_key_secret_name or self._holdings.live(wanted):
            return None
        return _refusal(self._holdings.apply, wanted)

    def _outdated_image(self, wanted: Object) -> Reason | None:
        """An earlier release's workers run the wanted image. Only the operator's own can have kept its name."""
        image = image_of(wanted["spec"]["template"])
        templates = [each["spec"]["template"] for each in self._holdings.deployments]
        if image and image != self._settings.image and image in map(image_of, filter(_is_outdated_worker, templates)):
            return outdated_image(image)
        return None

    def _size_routers(self, wanted: Object, routers: RouterCounts, step: UpgradeStep) -> Iterator[Reason | None]:
        holdings, temporary = self._holdings, render_temporary(wanted, step.new_routers)
        if not step.new_routers:
            has_workers = any(group.replicas and group.revision and not group.outdated for group in holdings.groups)
            temporary = outside_the_service(render_temporary(wanted, int(has_workers)))
        live = holdings.live(wanted)
        if live and is_outdated(live["spec"]["template"]) and (live["spec"]["replicas"] or routers.old_pods):
            yield _refusal(holdings.apply, temporary)
            yield _refusal(
                partial(holdings.amend, changes=old_router_patch(self._pool, self.token, step.old_routers)), live
            )
            return
        yield _refusal(holdings.apply, wanted)
        by_name = {each["metadata"]["name"]: each for each in holdings.deployments}
        if left := by_name.get(temporary["metadata"]["name"]):
            lasting = by_name.get(wanted["metadata"]["name"])
            replaced = lasting and not (group := ReplicaCounts.of(lasting, [])).outdated and group.settled
            yield _refusal(holdings.delete, left) if replaced else _refusal(holdings.apply, temporary)

    def _tend_budgets(self, budgets: list[Object], deployments: list[Object]) -> Iterator[Reason | None]:
        """One of the user's own stands in for ours."""
        holdings, theirs = self._holdings, self._cluster.find(_BUDGET, self._pool.namespace, f"!{POOL_LABEL}")
        for wanted, deployment in zip(budgets, deployments, strict=True):
            if holdings.is_foreign(wanted):
                continue
            labels, live = deployment["spec"]["template"]["metadata"]["labels"], holdings.live(wanted)
            others = (each for each in theirs if each["metadata"]["name"] != wanted["metadata"]["name"])
            if not any(covers(each, labels) for each in others):
                yield _refusal(holdings.apply, wanted)
            elif live:
                yield _refusal(holdings.delete, live)

    def _is_untried(self, wanted: Object, role: Role) -> bool:
        theirs = self._spec.workers(role)
        return bool(theirs.template or theirs.resources) and not self._holdings.live(wanted)

    def _rehearse(self, wanted: Object) -> None:
        self._cluster.apply(wanted, None, dry_run=True)

    def _size_current(self, wanted: Object, role: Role, step: RolloutStep) -> Reason | None:
        holdings = self._holdings
        changes = self._steering(self.revision, role, step)
        if (live := holdings.live(wanted)) and is_of_another_release(wanted, live):
            changes = merge(changes, {"metadata": {"labels": wanted["metadata"]["labels"]}})
            return _refusal(partial(holdings.amend, changes=changes), live)
        return _refusal(holdings.apply, merge(wanted, changes))

    def _size_older(self, step: RolloutStep) -> Iterator[Reason | None]:
        holdings = self._holdings
        for live in holdings.deployments:
            group = ReplicaCounts.of(live, holdings.pods)
            if group.revision in step.removed:
                holdings.delete(live)
            elif group.role in ROLES and group.revision not in ("", self.revision):
                changes = self._steering(group.revision, group.role, step)
                yield _refusal(partial(holdings.amend, changes=changes), live)

    def _steering(self, revision: str, role: Role, step: RolloutStep) -> Object:
        proven = find(self._holdings.groups, revision, role).proven
        return steering(self._pool, self._spec, self.token, step.replicas[revision][role], proven)


def _is_outdated_worker(pod: Object) -> bool:
    return is_outdated(pod) and pod["metadata"]["labels"][ROLE_LABEL] in ROLES


def _refusal(write: Callable[[Object], None], subject: Object) -> Reason | None:
    try:
        write(subject)
    except ApiError as error:
        if error.status not in _REFUSALS:
            raise
        return Reason("Rejected", f"{title(subject)} was refused: {error}")
    return None


def _mint_token() -> str:
    return base64.b64encode(secrets.token_urlsafe(32).encode()).decode()
