"""When a worker reads an adapter's folder."""

from types import SimpleNamespace

import pytest

from baton.utils.errors import BatonError
from baton.worker.core import lora
from tests.support.lora import write_list


@pytest.fixture
def weights(tmp_path):
    (path := tmp_path / "adapter_model.safetensors").write_text("first")
    return path


@pytest.fixture
def reads():
    return []


@pytest.fixture
def manager():
    return lora.LoRARefCounter()


@pytest.fixture
def registry(manager, tmp_path, weights, reads, monkeypatch):
    def read(folder, others):
        reads.append(text := weights.read_text())
        if text == "bad":
            raise BatonError("No.")
        return SimpleNamespace(digest=text)

    monkeypatch.setattr(lora, "RETRY_SECONDS", -1)
    registry = lora.LoRARegistry(write_list(tmp_path / "list.json", a=tmp_path), "model", read, manager, lambda _: None)
    registry.refresh()
    return registry


def test_files_that_are_still_changing_are_not_read(registry, manager, weights, reads):
    for text in ("se", "second"):
        weights.write_text(text)
        registry.refresh()
        assert list(manager.available) == ["first"]
    registry.refresh()
    assert reads == ["first", "second"] and list(manager.available) == ["second"]


def test_a_folder_that_was_refused_is_not_read_again_until_it_changes(registry, manager, weights, reads):
    weights.write_text("bad")
    for _ in range(5):
        registry.refresh()
    assert reads == ["first", "bad"] and not manager.available
