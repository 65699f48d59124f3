"""Plans the next step of an upgrade to a release with another worker protocol. It keeps no state.

A router serves only its own release's workers, so each release has its own routers behind the pool's Service:

1. Workers roll as for any edit. New routers start in a temporary Deployment, outside the Service. They give the new
   workers the pool's state, and join the Service once those can serve.
2. The Service spreads connections evenly over routers, so each release has routers in proportion to its decode workers.
3. The old routers drain before the last old workers stop.
4. The router Deployment takes this release's template, and then the temporary one goes.
"""

import math
from dataclasses import dataclass, replace

from baton.config.spec import ROLES
from baton_operator.rollout.replica_counts import ReplicaCounts, find
from baton_operator.rollout.workers import RolloutStep, RolloutTarget, plan

_MAX_TRAFFIC_SHARES = 10  # the granularity of the traffic split, unless the pool has more routers than this


@dataclass(frozen=True)
class RouterCounts:
    wanted: int
    need_prefill: bool
    old_replicas: int = 0  # of the router Deployment, while it has the earlier release's template
    old_pods: int = 0  # including draining ones
    new_ready: int = 0


@dataclass(frozen=True)
class UpgradeStep:
    workers: RolloutStep
    old_routers: int = 0
    new_routers: int = 0  # in the Service


def plan_upgrade(groups: list[ReplicaCounts], target: RolloutTarget, routers: RouterCounts) -> UpgradeStep:
    """For a pool with no router of an earlier release, `workers` is a step of an ordinary rollout."""
    if not routers.old_replicas and not routers.old_pods:  # so nothing can reach that release's workers
        useful = [replace(each, ready=0, proven=False) if each.outdated else each for each in groups]
        return UpgradeStep(plan(useful, target), 0, routers.wanted)

    # A new worker replaces no old one until a router can use it.
    reachable = [each if each.outdated or routers.new_ready else replace(each, available=0) for each in groups]
    step = plan(reachable, target)
    outdated = {each.revision for each in groups if each.outdated and each.role in ROLES}
    old_decodes = sum(
        counts["decode"]
        for revision, counts in step.replicas.items()
        if revision in outdated and (counts["prefill"] or not routers.need_prefill)
    )
    if not (old_decodes and routers.old_replicas and routers.wanted):
        waits = routers.wanted and not routers.new_ready
        return UpgradeStep(_keep_one_old_worker(step, groups), routers.old_replicas if waits else 0, routers.wanted)

    def share(decodes: int) -> int:
        wanted = max(target.wanted["decode"], decodes, 1)
        return math.ceil(max(routers.wanted, min(wanted, _MAX_TRAFFIC_SHARES)) * decodes / wanted)

    new_decodes = sum(
        each.available
        for each in groups
        if each.role == "decode"
        and not each.outdated
        and (find(groups, each.revision, "prefill").available or not routers.need_prefill)
    )
    return UpgradeStep(step, routers.old_replicas if target.paused else share(old_decodes), share(new_decodes))


def _keep_one_old_worker(step: RolloutStep, groups: list[ReplicaCounts]) -> RolloutStep:
    """Leave each outdated Deployment one worker, for the requests that old routers still hold."""
    replicas = {revision: counts.copy() for revision, counts in step.replicas.items()}
    removed = step.removed.copy()
    for revision, counts in replicas.items():
        for role in ROLES:
            if (group := find(groups, revision, role)).outdated and group.replicas:
                counts[role] = max(counts[role], 1)
                removed.discard(revision)
    return RolloutStep(replicas, removed)
