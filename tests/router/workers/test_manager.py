"""Which model a request is tokenised for, when workers differ."""

from types import SimpleNamespace

from baton.protocol.wire import EngineLoad
from baton_router.workers.manager import WorkerManager
from tests.router.harness import Router


def manager_of(router, **names):
    """`names` has the model's name for each card digest."""
    manager = WorkerManager([], None, router.dispatcher)
    for digest, name in names.items():
        manager._models[digest] = SimpleNamespace(digest=digest, card=SimpleNamespace(name=name))
    return manager


def test_in_a_rollout_the_least_loaded_workers_model_is_used_unless_only_another_has_the_name():
    router = Router()
    router.add("d1", card_digest="old", load=EngineLoad(running=9))
    router.add("d2", card_digest="new", fingerprint="g")
    manager = manager_of(router, old="a", new="b")
    assert [manager.model(name).digest for name in (None, "a", "b", "unknown")] == ["new", "old", "new", "new"]


def test_of_workers_with_one_model_the_longest_context_is_offered():
    router = Router()
    router.add("d1", card_digest="short", context_tokens=10)
    router.add("d2", card_digest="long", context_tokens=20, load=EngineLoad(running=9))
    assert manager_of(router, short="a", long="a").model("a").digest == "long"


def test_the_model_follows_changes_of_card_readiness_and_discovery():
    router = Router()
    manager, registry = manager_of(router, first="a", second="a"), router.dispatcher.registry
    assert manager.model("a") is None
    router.add("d1", card_digest="first")
    assert manager.model("a").digest == "first"
    router.report("d1", card_digest="second")
    assert manager.model("a").digest == "second" and registry.longest_context("decode", "f")
    registry.set_discovered(router.workers["d1"], False)
    assert manager.model("a") is None and not registry.longest_context("decode", "f")
    registry.set_discovered(router.workers["d1"], True)
    assert manager.model("a")
    router.report("d1", ready=False)
    assert manager.model("a") is None
