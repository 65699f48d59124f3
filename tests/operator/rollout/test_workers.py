"""The planner, against a cluster in which pods start, fail and drain in any order."""

import random
from dataclasses import dataclass, field, replace

import pytest

from baton.config.spec import ROLES
from baton_operator.rollout.replica_counts import ReplicaCounts
from baton_operator.rollout.workers import RolloutTarget, plan

LIFE = ["loading", "ready", "available"]


@dataclass
class Workers:
    replicas: int = 0
    pods: list = field(default_factory=list)  # states, of LIFE or "draining"
    proven: bool = False

    def count(self, *states):
        return sum(state in states for state in self.pods)


class Cluster:
    def __init__(self, prefill, decode, surge, seed=0):
        roles = frozenset(role for role, count in (("prefill", prefill), ("decode", decode)) if count)
        self.goal = RolloutTarget("a", {"prefill": prefill, "decode": decode}, roles, surge)
        self.random, self.broken, self.workers, self.history = random.Random(seed), set(), {}, []
        self.settle()

    def edit(self, revision=None, **wanted):
        self.goal = replace(self.goal, revision=revision or self.goal.revision, wanted=self.goal.wanted | wanted)
        self.history = []

    def groups(self):
        return [
            ReplicaCounts(
                role,
                revision,
                replicas=each.replicas,
                pods=len(each.pods),
                ready=each.count("ready", "available"),
                available=each.count("available"),
                proven=each.proven,
            )
            for (revision, role), each in self.workers.items()
        ]

    def plan(self):
        return plan(self.groups(), self.goal)

    def turn(self):
        """One reconcile, and then one thing happens to one pod. Return whether anything changed."""
        before, step = self.groups(), self.plan()
        for revision, counts in step.replicas.items():
            for role, count in counts.items():
                each = self.workers.setdefault((revision, role), Workers())
                each.replicas = count
                living = sorted((state for state in each.pods if state in LIFE), key=LIFE.index, reverse=True)
                each.pods = (living + ["loading"] * count)[:count] + ["draining"] * (
                    len(each.pods) - len(living[:count])
                )
                if revision in step.removed:
                    assert not self.workers.pop((revision, role)).pods
        self.history.append(self.groups())
        movable = [
            (each, index)
            for key, each in self.workers.items()
            for index, state in enumerate(each.pods)
            if state == "draining" or (state != "available" and key not in self.broken)
        ]
        if movable:
            each, index = self.random.choice(movable)
            if (state := each.pods.pop(index)) != "draining":
                each.pods.append(LIFE[LIFE.index(state) + 1])
            each.proven |= "available" in each.pods
        return self.groups() != before

    def settle(self):
        for _ in range(2000):
            if not self.turn():
                return {key: each.replicas for key, each in self.workers.items()}
        pytest.fail("It never settles")

    def wanted(self):
        return {(self.goal.revision, role): count for role, count in self.goal.wanted.items()}

    def paired(self, groups, role):
        """Ready workers whose revision has the other role too."""
        halves = [
            {group.revision for group in groups if group.role == each and group.ready} for each in self.goal.roles
        ]
        return sum(
            group.ready for group in groups if group.role == role and group.revision in set.intersection(*halves)
        )


def total(groups, role, what):
    return sum(getattr(group, what) for group in groups if group.role == role)


SHAPES = [(1, 1), (0, 1), (0, 3), (2, 2), (1, 4), (4, 1), (2, 5), (7, 3)]


@pytest.mark.parametrize("surge", [0, 1, 2, 10])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_rollout_stays_within_its_surge_and_keeps_its_capacity(shape, surge):
    for seed in range(5):
        cluster = Cluster(*shape, surge, seed)
        cluster.edit("b")
        assert cluster.settle() == cluster.wanted()
        for groups in cluster.history:
            for role, count in cluster.goal.wanted.items():
                assert total(groups, role, "pods") <= count + surge
                assert cluster.paired(groups, role) >= count if surge else total(groups, role, "ready") >= count - 1
            assert surge or min(shape) < 2 or cluster.paired(groups, "decode")


@pytest.mark.parametrize("surge", [0, 1])
@pytest.mark.parametrize("shape", [(1, 1), (4, 4), (2, 8), (9, 3)], ids=str)
def test_decode_starts_first_and_neither_role_runs_ahead(shape, surge):
    cluster = Cluster(*shape, surge)
    cluster.edit("b")
    cluster.settle()
    for groups in cluster.history:
        prefill, decode = (next(each for each in groups if (each.revision, each.role) == ("b", role)) for role in ROLES)
        assert decode.ready or not prefill.replicas
        assert abs(prefill.replicas / shape[0] - decode.replicas / shape[1]) <= 1 / shape[0] + 1 / shape[1]


@pytest.mark.parametrize("broken", [["decode"], ["prefill"], ROLES], ids=str)
@pytest.mark.parametrize("surge", [0, 1, 3])
@pytest.mark.parametrize("shape", [shape for shape in SHAPES if shape[0]], ids=str)
def test_a_bad_revision_takes_nothing_with_surge_and_one_of_each_role_without(shape, surge, broken):
    cluster = Cluster(*shape, surge)
    cluster.broken = {(revision, role) for revision in "bc" for role in broken}
    for revision in "bc":  # a second bad edit must not take a second worker
        cluster.edit(revision)
        cluster.settle()
        for role, count in cluster.goal.wanted.items():
            assert cluster.workers["a", role].count("available") >= count - (surge == 0)
    cluster.edit("a")
    assert cluster.settle() == cluster.wanted()


@pytest.mark.parametrize("seed", range(300))
def test_any_edits_at_any_moments_converge_and_with_surge_something_always_serves(seed):
    chance = random.Random(seed)
    cluster = Cluster(*chance.choice(SHAPES), chance.choice([0, 1, 1, 2]), seed)
    cluster.broken = {("x", chance.choice(ROLES))}
    for _ in range(5):
        sizes = {role: chance.randint(1, 5) for role in sorted(cluster.goal.roles) if chance.random() < 0.3}
        cluster.edit(chance.choice("abcx"), **sizes)
        for _ in range(chance.randrange(25)):
            cluster.turn()
        assert not cluster.goal.surge or all(cluster.paired(groups, "decode") for groups in cluster.history)
    cluster.edit(chance.choice("abd"))
    assert cluster.settle() == cluster.wanted()


@pytest.mark.parametrize("turns", range(0, 40, 2))
@pytest.mark.parametrize("shape", [(1, 1), (2, 3)], ids=str)
def test_a_revert_removes_no_serving_worker_before_its_successor_is_ready(shape, turns):
    cluster = Cluster(*shape, surge=1, seed=turns)
    cluster.edit("b")
    for _ in range(turns):
        cluster.turn()
    cluster.edit("a")
    assert cluster.settle() == cluster.wanted()
    for role, count in cluster.goal.wanted.items():
        assert min(cluster.paired(groups, role) for groups in cluster.history) >= count


def test_the_good_revision_is_scaled_while_a_bad_one_is_stuck_and_kept_while_its_pods_restart():
    cluster = Cluster(1, 2, surge=1)
    cluster.broken = {("b", "decode")}
    cluster.edit("b", decode=5)
    assert cluster.settle() == {("a", "prefill"): 1, ("a", "decode"): 5, ("b", "prefill"): 0, ("b", "decode"): 1}
    cluster.edit(decode=3)
    before = cluster.settle()
    assert before["a", "decode"] == 3
    cluster.workers["a", "decode"].pods, cluster.workers["a", "prefill"].pods = ["loading"] * 3, ["loading"]
    assert cluster.settle() == before


def test_a_bad_edit_in_mid_rollout_leaves_both_older_revisions_a_prefill_worker():
    cluster = Cluster(1, 4, surge=1)
    cluster.edit("b")
    while cluster.workers["a", "decode"].replicas > 2:
        cluster.turn()
    cluster.broken = {("c", "decode")}
    cluster.edit("c")
    cluster.settle()
    assert cluster.paired(cluster.groups(), "decode") == 4


def test_a_revision_that_never_worked_frees_its_pods_at_once():
    groups = [ReplicaCounts(role, "bad", replicas=2, pods=2) for role in ROLES]
    goal = RolloutTarget("new", dict.fromkeys(ROLES, 2), frozenset(ROLES), surge=0)
    assert plan(groups, goal).replicas == {"bad": dict.fromkeys(ROLES, 0), "new": dict.fromkeys(ROLES, 0)}
    step = plan([ReplicaCounts(role, "bad") for role in ROLES], goal)
    assert (step.replicas["new"], step.removed) == (goal.wanted, {"bad"})


def test_a_sleeping_pool_tries_a_revision_before_it_forgets_the_last():
    cluster = Cluster(1, 1, surge=1)
    cluster.broken = {("bad", "prefill")}
    cluster.edit("bad", prefill=0, decode=0)
    assert cluster.settle() == {("a", "prefill"): 0, ("a", "decode"): 0, ("bad", "prefill"): 1, ("bad", "decode"): 1}
    cluster.edit(prefill=1, decode=1)
    cluster.settle()
    assert cluster.workers["a", "prefill"].pods == cluster.workers["a", "decode"].pods == ["available"]
    cluster.edit("good", prefill=0, decode=0)
    assert cluster.settle() == cluster.wanted()
    assert all(cluster.workers["good", role].proven for role in ROLES)


@pytest.mark.parametrize("surge", [0, 1])
def test_a_paused_rollout_moves_nothing(surge):
    cluster = Cluster(2, 2, surge)
    cluster.goal = replace(cluster.goal, revision="b", paused=True)
    assert cluster.settle() == {("a", "prefill"): 2, ("a", "decode"): 2, ("b", "prefill"): 0, ("b", "decode"): 0}
