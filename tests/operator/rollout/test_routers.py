"""The upgrade planner, against a cluster in which routers and workers start and drain in any order."""

from dataclasses import replace

import pytest

from baton.config.spec import ROLES
from baton_operator.autoscaler.policy import ReplicaRange
from baton_operator.autoscaler.router_reports import RouterReports
from baton_operator.rollout.desired_state import desired_counts
from baton_operator.rollout.replica_counts import ReplicaCounts
from baton_operator.rollout.routers import RouterCounts, plan_upgrade
from tests.operator.resources.test_render import spec_of
from tests.operator.rollout.test_workers import SHAPES, Cluster, total


class Upgrading(Cluster):
    """Revision `a` is of the previous release. Each release's routers catch up with their count at random moments."""

    routers = RouterCounts(wanted=2, need_prefill=False)

    def begin(self, need_prefill):
        self.routers, self.steps = RouterCounts(2, need_prefill, old_replicas=1, old_pods=1), []
        self.edit("b")
        return self

    def groups(self):
        return [replace(each, outdated=each.revision == "a" != self.goal.revision) for each in super().groups()]

    def plan(self):
        step = plan_upgrade(self.groups(), self.goal, self.routers)
        if self.goal.revision != "a":
            self.steps.append((self.routers, step))
            self.routers = replace(self.routers, old_replicas=step.old_routers)
            for count, wanted in (("old_pods", step.old_routers), ("new_ready", step.new_routers)):
                if self.random.random() < 0.2:
                    self.routers = replace(self.routers, **{count: wanted})
        return step.workers

    def run(self):
        for _ in range(400):
            self.turn()
        return self.settle()


@pytest.mark.parametrize("surge", [0, 1, 2])
@pytest.mark.parametrize("always", [False, True])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_router_in_the_service_has_its_releases_workers(shape, always, surge):
    needed = ROLES if always and shape[0] else ["decode"]
    cluster = Upgrading(*shape, surge).begin(need_prefill="prefill" in needed)
    assert cluster.run() == cluster.wanted() and not cluster.routers.old_pods
    for (routers, step), groups in zip(cluster.steps, cluster.history, strict=True):
        old, new = ([each for each in groups if each.revision == revision] for revision in "ab")
        assert step.old_routers or routers.new_ready
        assert not routers.old_pods or all(total(old, role, "ready") for role in needed)
        # Without surge, a role's only worker goes first, and new routers hold requests meanwhile.
        if step.new_routers and (surge or min(cluster.goal.wanted[role] for role in needed) > 1):
            assert all(total(new, role, "available") for role in needed)
        assert all(total(groups, role, "pods") <= count + surge for role, count in cluster.goal.wanted.items())


def test_each_release_gets_a_share_of_the_connections_that_its_workers_can_serve():
    cluster = Upgrading(0, 20, surge=1).begin(need_prefill=False)
    cluster.run()
    for (_, step), groups in zip(cluster.steps, cluster.history, strict=True):
        if step.old_routers:
            workers = total([each for each in groups if each.revision == "b"], "decode", "available")
            assert abs(step.new_routers / (step.old_routers + step.new_routers) - workers / 20) <= 0.1


@pytest.mark.parametrize("broken", ROLES)
def test_a_release_whose_workers_fail_gets_no_request_and_takes_no_worker(broken):
    cluster = Upgrading(2, 3, surge=1).begin(need_prefill=True)
    cluster.broken = {("b", broken)}
    sizes = cluster.run()
    assert (sizes["a", "prefill"], sizes["a", "decode"]) == (2, 3)
    assert all(step.old_routers and not step.new_routers for _, step in cluster.steps)
    cluster.edit("c")
    assert cluster.run() == cluster.wanted()


def test_a_pool_neither_sleeps_nor_shrinks_while_the_previous_release_serves():
    spec = spec_of(**{role: {"replicas": 0, "maxReplicas": 4} for role in ROLES})
    body, idle = (
        {"status": {"prefill": {"desired": 0}, "decode": {"desired": 3}}},
        dict.fromkeys(ROLES, ReplicaRange(0, 0)),
    )
    for outdated, counts in ((True, [1, 3]), (False, [0, 0])):
        desired = desired_counts(
            body, spec, [ReplicaCounts("router", "", outdated=outdated)], RouterReports(replica_ranges=idle)
        )
        assert [desired[role] for role in ROLES] == counts
