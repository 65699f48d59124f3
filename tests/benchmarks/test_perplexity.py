"""The perplexity benchmark, on a tiny model."""

import math
import sys
from pathlib import Path

import pytest
import torch

from baton.utils.errors import BatonError
from benchmarks import gguf_logprobs, perplexity
from tests.support.checkpoints import byte_tokenizer, reference_logprobs, tiny_checkpoint
from tests.support.quantised import quantized_on_load


@pytest.mark.slow
def test_it_reports_what_transformers_computes_with_the_same_weights(tmp_path, capsys):
    source = tiny_checkpoint(tmp_path / "source")
    (text := tmp_path / "text").write_text(" ".join(map(str, range(1000))))
    perplexity.main(["--model", str(source), "--text", str(text), "--windows", "1", "--cases", "load-int4"])
    tokens = byte_tokenizer().encode(text.read_text())[: perplexity.WINDOW_TOKENS]
    logprobs = reference_logprobs(quantized_on_load(source, tmp_path / "plain", "int4"), tokens[:-1])
    expected = math.exp(-logprobs.gather(1, torch.tensor(tokens[1:])[:, None]).mean())
    name, _, reported, _ = map(str.strip, capsys.readouterr().out.strip().splitlines()[-1].strip("|").split("|"))
    assert (name, float(reported)) == ("load-int4", pytest.approx(expected, rel=1e-4))


def test_a_peers_logits_score_each_next_token():
    logits, window = 30 * torch.randn(5, 11, generator=torch.Generator().manual_seed(0)), [3, 0, 10, 4, 4]
    expected = logits.log_softmax(1)[range(4), window[1:]].tolist()
    assert gguf_logprobs.next_token_logprobs(logits.numpy(), window) == pytest.approx(expected, abs=1e-4)


def test_errors_of_both_signs_show_in_the_distance_and_not_in_the_perplexity():
    first, other = perplexity.Score("a", 2, [-1.0, -3.0]), perplexity.Score("b", 1, [-1.5, -2.5])
    assert perplexity._row(other, first) == ["b", "1", f"{math.exp(2):.3f}", "0.5000"]


def test_a_missing_file_or_peer_is_named(tmp_path):
    with pytest.raises(BatonError, match=r"absent\.gguf could not be scored"):
        perplexity._measure_gguf(Path(sys.executable), tmp_path / "absent.gguf", [[1, 2]])
    (file := tmp_path / "model.gguf").touch()
    with pytest.raises(BatonError, match="has neither llama-cpp-python nor"):
        perplexity._measure_gguf(Path(sys.executable), file, [[1, 2]])
