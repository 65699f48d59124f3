"""Mapping one copy of packed weights. Two loads in one process find each other as those of two workers do."""

import fcntl
import os
import subprocess
import sys

import psutil
import pytest
import torch

from baton.kernels.cpu import shared_weights
from baton.kernels.cpu.backend import NativeKernels
from baton.kernels.cpu.shared_weights import share_weights
from baton.utils import weight_folder
from baton.utils.memfds import can_share_memfds
from tests.support.shared_memory import weight_files

pytestmark = pytest.mark.skipif(not can_share_memfds(), reason="It needs memfd and /proc")

KERNELS, ME = NativeKernels(torch.float32), psutil.Process()
WEIGHT = torch.randn(1100, 512, generator=torch.Generator().manual_seed(0))  # over one huge page
ALL_ROWS = torch.arange(len(WEIGHT))


def load(folder, *weights):
    with share_weights(folder):
        return [KERNELS.linear(each) for each in weights]


def test_equal_weights_are_one_file_until_the_last_user_frees_them(tmp_path):
    first, second = load(tmp_path, WEIGHT, -WEIGHT), load(tmp_path, WEIGHT, -WEIGHT)
    (file,) = weight_files(ME)
    del first
    assert weight_files(ME).keys() == {file}
    assert torch.equal(second[0].rows(ALL_ROWS), WEIGHT) and torch.equal(second[1].rows(ALL_ROWS), -WEIGHT)
    third = load(tmp_path, WEIGHT, -WEIGHT)
    assert weight_files(ME).keys() == {file}

    del second, third
    assert not weight_files(ME) and not any(link.exists() for link in tmp_path.glob("*/*"))
    load(tmp_path)
    assert not list(tmp_path.glob("*/*"))


def test_weights_that_differ_in_a_value_that_the_digest_skips_are_not_shared(tmp_path):
    (other := WEIGHT.clone())[501, 77] += 1
    (first,), (second,) = load(tmp_path, WEIGHT), load(tmp_path, other)
    assert len({link.stem for link in tmp_path.glob("*/*")}) == 1 and len(weight_files(ME)) == 2
    assert torch.equal(first.rows(ALL_ROWS), WEIGHT) and torch.equal(second.rows(ALL_ROWS), other)


def test_what_is_packed_before_or_after_a_load_stays_private_and_does_not_stop_the_sharing(tmp_path):
    layers = [*load(tmp_path, WEIGHT), KERNELS.linear(2 * WEIGHT), *load(tmp_path, WEIGHT), KERNELS.linear(3 * WEIGHT)]
    assert len(weight_files(ME)) == 1
    assert all(torch.equal(it.rows(ALL_ROWS), n * WEIGHT) for it, n in zip(layers, [1, 2, 1, 3], strict=True))


def test_a_finished_block_is_shared_before_the_load_ends(tmp_path):
    with share_weights(tmp_path):
        large = KERNELS.linear(torch.ones(4200, 1024))
        assert sum(weight_files(ME).values()) == pytest.approx(large.packed.nbytes, rel=0.01)


def test_a_block_is_closed_to_other_users_and_to_every_writer(tmp_path):
    _layers = load(tmp_path, WEIGHT)
    (link,) = tmp_path.glob("*/*")
    assert link.stat().st_mode & 0o777 == 0o400
    with pytest.raises(PermissionError), link.open("r+b", buffering=0) as file:
        file.write(b"x")


def test_links_of_a_dead_worker_and_links_to_other_files_are_passed_over(tmp_path):
    layers = load(tmp_path, WEIGHT)
    (link,) = tmp_path.glob("*/*")
    del layers
    with subprocess.Popen([sys.executable, "-c", ""]) as dead:
        (gone := tmp_path / str(dead.pid)).mkdir()
        (gone / link.name).symlink_to(f"/proc/{dead.pid}/fd/9")
    (reused := tmp_path / str(os.getppid())).mkdir()
    (reused / link.name).symlink_to(f"/proc/{os.getpid()}/fd/0")

    (layer,) = load(tmp_path, WEIGHT)
    assert torch.equal(layer.rows(ALL_ROWS), WEIGHT) and len(weight_files(ME)) == 1 and not gone.exists()


def test_a_frozen_worker_that_holds_the_lock_stops_no_load(tmp_path, monkeypatch):
    monkeypatch.setattr(weight_folder, "_LOCK_SECONDS", 0.01)
    fcntl.flock(held := os.open(tmp_path, os.O_RDONLY), fcntl.LOCK_EX)
    _layers = load(tmp_path, WEIGHT), load(tmp_path, WEIGHT)
    os.close(held)
    assert len(weight_files(ME)) == 1


def test_a_copy_that_fails_half_way_is_never_offered_and_the_worker_keeps_its_own(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(shared_weights, "_seals", lambda: -1)
    (layer,) = load(tmp_path, WEIGHT)
    assert torch.equal(layer.rows(ALL_ROWS), WEIGHT) and "keeps a copy of its own" in caplog.text
    assert not weight_files(ME) and not list(tmp_path.glob("*/*"))
