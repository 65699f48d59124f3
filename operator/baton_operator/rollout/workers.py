"""The next step from the workers that there are to those that are wanted. It keeps no state.

Each role has room for what is wanted plus the surge, and a draining pod keeps its place. New workers fill that room a
batch at a time, and old ones are kept for whatever the new revision cannot do yet.
"""

from dataclasses import dataclass

from baton.config.spec import ROLES, Role
from baton_operator.rollout.replica_counts import ReplicaCounts, find, older_revisions

Counts = dict[Role, int]


@dataclass(frozen=True)
class RolloutTarget:
    revision: str
    wanted: Counts
    roles: frozenset[Role]  # that the pool has, though they may be asleep
    surge: int
    paused: bool = False  # no further new worker may start


@dataclass(frozen=True)
class RolloutStep:
    replicas: dict[str, Counts]  # by revision
    removed: set[str]  # revisions whose Deployments may be deleted


def plan(groups: list[ReplicaCounts], goal: RolloutTarget) -> RolloutStep:
    new = {role: find(groups, goal.revision, role) for role in ROLES}
    older = older_revisions(groups, goal.revision)
    fallbacks = _fallbacks(groups, older, goal)
    # Even in a pool that sleeps, a revision runs until it has shown that it can.
    proven = all(new[role].proven for role in goal.roles)
    targets = {role: max(goal.wanted[role], role in goal.roles and not proven) for role in ROLES}
    aims = _in_step(new, targets, goal) if fallbacks else targets
    floors = _floors(new, targets, aims, goal)

    replicas: dict[str, Counts] = {revision: dict.fromkeys(ROLES, 0) for revision in {goal.revision, *older}}
    for role in ROLES:
        room = targets[role] + goal.surge - sum(find(groups, revision, role).places for revision in older)
        count = replicas[goal.revision][role] = min(aims[role], max(room, new[role].replicas))
        old = [find(groups, revision, role) for revision in fallbacks]
        for revision, kept in zip(fallbacks, _share(floors[role], old, room - max(count, new[role].pods)), strict=True):
            replicas[revision][role] = kept

    # A lesser revision's decode workers need a prefill worker of their own too, while there is a place for it.
    for revision in fallbacks[1:]:
        spare = targets["prefill"] + goal.surge - aims["prefill"] - sum(replicas[each]["prefill"] for each in older)
        if spare > 0 and goal.wanted["prefill"] and replicas[revision]["decode"] and not replicas[revision]["prefill"]:
            replicas[revision]["prefill"] = min(1, find(groups, revision, "prefill").ready)

    empty = {revision for revision in older if not any(replicas[revision].values())}
    empty -= {group.revision for group in groups if group.pods}
    return RolloutStep(replicas, empty if proven else empty - set(fallbacks[:1]))


def _fallbacks(groups: list[ReplicaCounts], older: set[str], goal: RolloutTarget) -> list[str]:
    """The older revisions that have worked, best first. The others go at once: they may hold the only GPUs."""

    def merit(revision: str) -> tuple[bool, bool, int, str]:
        parts = [find(groups, revision, role) for role in goal.roles]
        answering = find(groups, revision, "decode").ready
        return all(part.proven for part in parts), all(part.ready for part in parts), answering, revision

    decodes = [find(groups, revision, "decode") for revision in older]
    return sorted((each.revision for each in decodes if each.proven or each.ready), key=merit, reverse=True)


def _in_step(new: dict[Role, ReplicaCounts], targets: Counts, goal: RolloutTarget) -> Counts:
    """How many new workers should run now. Decode leads, since it can serve alone, and by one batch at most."""
    batch = 0 if goal.paused else max(goal.surge, 1)
    limits: Counts = {
        "decode": _in_proportion(targets["decode"], new["prefill"].available + batch, targets["prefill"]),
        "prefill": _in_proportion(targets["prefill"], new["decode"].ready, targets["decode"]),
    }
    return {
        role: min(targets[role], max(new[role].replicas, min(limits[role], new[role].available + batch)))
        for role in ROLES
    }


def _floors(new: dict[Role, ReplicaCounts], targets: Counts, aims: Counts, goal: RolloutTarget) -> Counts:
    """How many old workers each role still needs."""
    whole = all(new[role].available for role in ROLES if targets[role])
    floors: Counts = {}
    for role in ROLES:
        makes_room = goal.surge == 0 and aims[role] > new[role].available
        floors[role] = max(0, goal.wanted[role] - (new[role].available if whole else 0) - makes_room)
    # Pairs never cross revisions, so a role's last old worker stays for the other role's, where that blocks nothing.
    if floors["decode"] and goal.wanted["prefill"] and goal.wanted["prefill"] + goal.surge > 1:
        floors["prefill"] = max(floors["prefill"], 1)
    if floors["prefill"] and goal.wanted["decode"] and goal.surge:
        floors["decode"] = max(floors["decode"], 1)
    return floors


def _share(count: int, old: list[ReplicaCounts], free: int) -> list[int]:
    """Ready workers are kept first. The best revision makes up the rest, and may grow into free room to do so."""
    kept: list[int] = []
    for group in old:
        kept.append(min(group.ready, count - sum(kept)))
    if old:
        kept[0] = min(kept[0] + count - sum(kept), old[0].replicas + max(free, 0))
    return kept


def _in_proportion(whole: int, done: int, out_of: int) -> int:
    return -(-whole * done // out_of) if out_of else whole
