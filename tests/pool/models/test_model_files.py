"""Real workers with the same weights, of which one has another tokenizer."""

import shutil

import pytest

from tests.support.pool import prompt, running_pool
from tests.support.waiting import eventually


@pytest.mark.slow
def test_a_worker_with_another_tokenizer_gets_none_of_the_others_requests(numbered_model, tmp_path):
    other = shutil.copytree(numbered_model, tmp_path / "other", symlinks=True)
    tokenizer = other / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace('"<1', '"<9991'))
    decodes = [{"model": other}, {}]
    with running_pool(numbered_model, tmp_path, decode=decodes, transport="tcp", forked=True) as pool:
        stranger, partner = pool.decodes
        assert stranger.status().fingerprint == partner.status().fingerprint
        prompts = [prompt(40, seed) for seed in range(8)]
        answers = pool.router.complete_together(prompts, 8)
        assert pool.moved_bytes() and not stranger.computed()
        assert answers == partner.complete_together(prompts, 8)

        partner.stop()
        eventually(lambda: pool.router.probe("/ready") != 200)
