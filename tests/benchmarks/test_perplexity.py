"""The perplexity benchmark, on a tiny model."""

import math

import pytest
import torch

from benchmarks import perplexity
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
    name, _, reported = map(str.strip, capsys.readouterr().out.strip().splitlines()[-1].strip("|").split("|"))
    assert (name, float(reported)) == ("load-int4", pytest.approx(expected, rel=1e-4))
