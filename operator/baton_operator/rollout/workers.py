"""Plans the next step of a rolling update of workers. It keeps no state.

Each role may run its desired replicas plus maxSurge, and a draining pod still counts. New workers fill that capacity
a batch at a time, and old ones are kept for as much as the new revision cannot serve yet.
"""

from dataclasses import dataclass

from baton.config.spec import ROLES, Role
from baton_operator.rollout.replica_counts import ReplicaCounts, find, older_revisions

Counts = dict[Role, int]


@dataclass(frozen=True)
class RolloutTarget:
    revision: str
    wanted: Counts
    roles: frozenset[Role]  # the roles that the pool has, even if they are scaled to zero now
    surge: int
    paused: bool = False  # no further new worker may start


@dataclass(frozen=True)
class RolloutStep:
    replicas: dict[str, Counts]  # by revision
    removed: set[str]  # revisions whose Deployments may be deleted


def plan(groups: list[ReplicaCounts], target: RolloutTarget) -> RolloutStep:
    new = {role: find(groups, target.revision, role) for role in ROLES}
    older = older_revisions(groups, target.revision)
    fallbacks = _fallbacks(groups, older, target)
    # Even in a pool that is scaled to zero, a new revision runs one worker of each role until it has been available.
    proven = all(new[role].proven for role in target.roles)
    desired = {role: max(target.wanted[role], role in target.roles and not proven) for role in ROLES}
    new_counts = _next_batch(new, desired, target) if fallbacks else desired
    old_needed = _old_needed(new, desired, new_counts, target)

    replicas: dict[str, Counts] = {revision: dict.fromkeys(ROLES, 0) for revision in {target.revision, *older}}
    for role in ROLES:
        capacity = desired[role] + target.surge - sum(find(groups, revision, role).occupied for revision in older)
        count = replicas[target.revision][role] = min(new_counts[role], max(capacity, new[role].replicas))
        old = [find(groups, revision, role) for revision in fallbacks]
        free = capacity - max(count, new[role].pods)
        for revision, kept in zip(fallbacks, _distribute(old_needed[role], old, free), strict=True):
            replicas[revision][role] = kept

    # The decode workers of the other old revisions also need a prefill worker of their own, if there is capacity.
    for revision in fallbacks[1:]:
        prefills = new_counts["prefill"] + sum(replicas[each]["prefill"] for each in older)
        lacks_prefill = target.wanted["prefill"] and replicas[revision]["decode"] and not replicas[revision]["prefill"]
        if lacks_prefill and prefills < desired["prefill"] + target.surge:
            replicas[revision]["prefill"] = min(1, find(groups, revision, "prefill").ready)

    empty = {revision for revision in older if not any(replicas[revision].values())}
    empty -= {group.revision for group in groups if group.pods}
    return RolloutStep(replicas, empty if proven else empty - set(fallbacks[:1]))


def _fallbacks(groups: list[ReplicaCounts], older: set[str], target: RolloutTarget) -> list[str]:
    """The older revisions that have worked, best first. The others go at once: they may hold the only GPUs."""

    def rank(revision: str) -> tuple[bool, bool, int, str]:
        parts = [find(groups, revision, role) for role in target.roles]
        ready_decodes = find(groups, revision, "decode").ready
        return all(part.proven for part in parts), all(part.ready for part in parts), ready_decodes, revision

    decodes = [find(groups, revision, "decode") for revision in older]
    return sorted((each.revision for each in decodes if each.proven or each.ready), key=rank, reverse=True)


def _next_batch(new: dict[Role, ReplicaCounts], desired: Counts, target: RolloutTarget) -> Counts:
    """How many new workers should run now. Decode leads, since it can serve alone, and by one batch at most."""
    batch = 0 if target.paused else max(target.surge, 1)
    limits: Counts = {
        "decode": _in_proportion(desired["decode"], new["prefill"].available + batch, desired["prefill"]),
        "prefill": _in_proportion(desired["prefill"], new["decode"].ready, desired["decode"]),
    }
    return {
        role: min(desired[role], max(new[role].replicas, min(limits[role], new[role].available + batch)))
        for role in ROLES
    }


def _old_needed(new: dict[Role, ReplicaCounts], desired: Counts, new_counts: Counts, target: RolloutTarget) -> Counts:
    """How many old workers each role still needs."""
    whole = all(new[role].available for role in ROLES if desired[role])
    old_needed: Counts = {}
    for role in ROLES:
        frees_a_slot = target.surge == 0 and new_counts[role] > new[role].available
        old_needed[role] = max(0, target.wanted[role] - (new[role].available if whole else 0) - frees_a_slot)
    # Pairs never cross revisions, so a role's last old worker stays for the other role's, where that blocks nothing.
    if old_needed["decode"] and target.wanted["prefill"] and target.wanted["prefill"] + target.surge > 1:
        old_needed["prefill"] = max(old_needed["prefill"], 1)
    if old_needed["prefill"] and target.wanted["decode"] and target.surge:
        old_needed["decode"] = max(old_needed["decode"], 1)
    return old_needed


def _distribute(count: int, old: list[ReplicaCounts], free: int) -> list[int]:
    """Ready workers are kept first. The best revision makes up the rest, and may grow into free capacity to do so."""
    kept: list[int] = []
    for group in old:
        kept.append(min(group.ready, count - sum(kept)))
    if old:
        kept[0] = min(kept[0] + count - sum(kept), old[0].replicas + max(free, 0))
    return kept


def _in_proportion(whole: int, done: int, out_of: int) -> int:
    return -(-whole * done // out_of) if out_of else whole
