"""The component benchmarks do the work that they claim to time. No test here looks at how long it takes."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from baton.api.input.tokenizer import load_tokenizer
from baton.kernels.torch_backend import TorchKernels
from baton.store.weights.checkpoint import read_checkpoint
from baton.utils.errors import BatonError
from benchmarks import experts
from benchmarks.harness import hardware, random_model
from benchmarks.harness.compression import bfloat16_share
from benchmarks.suites import scale, scheduler, transfer
from tests.support import SMOLLM
from tests.support.checkpoints import reference_logprobs
from tests.support.pool import Server, tokens_in
from tests.support.steps import generate, generate_with_logprobs, make_prompts, make_runner

SMALL = random_model.LLAMA_3_8B | {
    "vocab_size": 20000,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return random_model.write_random_model(tmp_path_factory.mktemp("random"), SMALL)


@pytest.fixture(scope="module")
def small_moe(tmp_path_factory):
    sizes = {"vocab_size": 20000, "hidden_size": 256, "intermediate_size": 128, "num_hidden_layers": 2}
    config = experts.GRANITE_1B_A400M | sizes | {"num_local_experts": 4, "num_experts_per_tok": 3}
    return random_model.write_random_model(tmp_path_factory.mktemp("random"), config)


def plain_runner(folder):
    return make_runner(folder, lambda dtype, _: TorchKernels(torch.device("cpu"), dtype))


def test_a_random_model_as_deep_as_llama_has_logits_of_unit_scale(small):
    prompts = make_prompts(5)
    _, (logprobs,) = generate_with_logprobs(plain_runner(small), prompts, [1])
    assert 0.5 < logprobs.std() < 2
    torch.testing.assert_close(logprobs[0], reference_logprobs(small, prompts[0])[-1], atol=1e-3, rtol=0)
    tokenizer, _ = load_tokenizer(read_checkpoint(small).files)
    assert tokenizer.encode("<19999><7>two words").ids == [19999, 7, 0, 0]


@pytest.mark.slow
def test_a_random_model_is_served(small, tmp_path):
    with Server("serve", tmp_path, model=small, kv_cache_tokens=256) as server:
        assert len(server.wait_until_ready().complete([1000, 19999], 5)) == 5
        messages = [{"role": "user", "content": "Hello there"}]
        reply = server.client.chat.completions.create(model="model", messages=messages, max_tokens=3, temperature=0)
        assert len(tokens_in(reply.choices[0].message.content)) == 3


def test_a_token_touches_its_own_experts_and_the_head_but_not_the_embedding(small_moe):
    head, routers, attention, own_experts = 20000 * 256, 2 * 4 * 256, 2 * 3 * 256 * 256, 2 * 3 * 3 * 256 * 128
    plain = 2 * bfloat16_share()
    assert experts.touched_bytes(small_moe, {}) == pytest.approx(plain * (head + routers + attention + own_experts))
    in_int4 = (attention + own_experts) * (16 + 3) / 32  # A group has a scale in bfloat16, and a zero.
    expected = head * (32 + 2) / 32 + plain * routers + in_int4
    assert experts.touched_bytes(small_moe, {"quantization": "int4"}) == pytest.approx(expected)


@pytest.mark.slow
def test_the_experts_benchmark_gives_the_share_of_the_bandwidth_that_it_measured(small_moe, monkeypatch, capsys):
    monkeypatch.setattr(hardware, "measure_limits", lambda: hardware.Limits("", 1e9, 1e9))
    experts.main(["--model", str(small_moe), "--formats", "compressed-mxfp4", "--repeats", "1"])
    name, _, rate, bandwidth, share, _ = map(str.strip, capsys.readouterr().out.splitlines()[-1].strip("|").split("|"))
    touched = 2 * bfloat16_share() * (20000 + 2 * 4) * 256 + 2 * 3 * 256 * (256 + 3 * 128) * 17 / 32
    assert (name, bandwidth) == ("compressed-mxfp4", "1.00")
    assert float(share.partition("%")[0]) == pytest.approx(100 * float(rate) * touched / 1e9, abs=0.6)


@pytest.mark.slow
async def test_scale_serves_only_the_first_layers(small, monkeypatch):
    monkeypatch.setattr(scale, "CASES", {"1x": (1, 128), "10x requests": (10, 128)})
    samples = await scale.measure(str(small))
    token_bytes = scale.LAYERS * 2 * 16 * 2  # keys and values of one head, in bfloat16
    assert samples["10x requests", "kv_mb"] == [10 * (128 + scale.TOKENS_OUT) * token_bytes / scale.MB]
    assert samples["10x requests", "time_ratio"][0] > 0


def test_the_default_model_goes_by_the_device(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert random_model.default_model(tmp_path) == SMOLLM and not list(tmp_path.iterdir())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(random_model, "LLAMA_3_8B", SMALL | {"num_hidden_layers": 1})
    monkeypatch.chdir(tmp_path)
    assert random_model.default_model("scratch") == str(tmp_path / "scratch" / "random-llama-3-8b")


def test_a_model_that_the_disk_cannot_hold_is_refused_before_it_is_written(tmp_path):
    with pytest.raises(BatonError, match="no space for"):
        random_model.write_random_model(tmp_path, SMALL | {"hidden_size": 2**30})
    assert not list(tmp_path.iterdir())


def test_the_least_work_of_smollm_is_its_weights_and_its_kv(smollm):
    weights, kv = 134_515_008, 23_040
    _, *decode = hardware.least_work(smollm, 16, 512, 128)
    assert [step.bytes for step in decode] == [2 * weights + 16 * kv * length for length in range(513, 640)]
    assert decode[0].flops == 16 * (2 * weights + 30 * 4 * 576 * 513)


def test_bandwidth_counts_compressed_weights_at_their_stored_size(smollm):
    weights, kv = 134_515_008, 23_040
    seconds = (1.5 * weights + kv * 513) / 30e9
    shares = hardware.shares(hardware.Limits("", 30e9, 200e9, bfloat16_share=0.75), smollm, 1, 512, 2, 1, 1 + seconds)
    assert shares["decode_bandwidth"] == pytest.approx(1)


def test_the_least_arithmetic_is_just_under_what_a_real_prefill_does(small):
    runner = plain_runner(small)
    with FlopCounterMode(display=False) as counter:
        generate(runner, make_prompts(8, 8), [1, 1], chunk=8)
    (prefill,) = hardware.least_work(small, 2, 8, 1)
    assert prefill.flops == pytest.approx(counter.get_total_flops(), rel=0.02)


def test_each_step_is_bound_by_its_own_limit_and_an_ideal_run_has_whole_shares(smollm):
    limits, (prefill, *decode) = hardware.Limits("", 30e9, 200e9), hardware.least_work(smollm, 1, 512, 128)
    first = prefill.flops / 200e9
    total = first + sum(step.bytes for step in decode) / 30e9
    assert hardware.ideal_seconds(limits, smollm, 1, 512, 128) == pytest.approx(total)
    shares = hardware.shares(limits, smollm, 1, 512, 128, 2 * first, total + first)
    assert shares == pytest.approx({"decode_bandwidth": 1, "prefill_arithmetic": 0.5})
    wide = hardware.least_work(smollm, 256, 16, 4)
    assert hardware.ideal_seconds(limits, smollm, 256, 16, 4) == pytest.approx(sum(step.flops for step in wide) / 200e9)


def test_the_processors_limits_are_measured_and_a_missing_compiler_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for name, value in {"TRIAL_SECONDS": 0, "CPU_READ_BYTES": 16 << 20, "_ROUNDS": 1 << 20}.items():
        monkeypatch.setattr(hardware, name, value)
    limits = hardware.measure_limits()
    assert limits.bytes_per_second > 0 and limits.flops_per_second > 0 and "core" in limits.name
    monkeypatch.setenv("CC", str(tmp_path / "absent"))
    with pytest.raises(BatonError, match="needs a C compiler"):
        hardware.measure_limits()


@pytest.mark.parametrize("options", [{}, {"fragmented": True}, {"waiting": 40}])
def test_the_scheduler_is_timed_with_every_place_taken_and_requests_turning_over(options):
    simulation = scheduler.Simulation(scheduler.Case(running=127, tokens_in=64, prefixes=2, **options))
    assert simulation.engine.scheduler.load().pages.free == 0
    simulation.milliseconds(10)
    load = simulation.engine.scheduler.load()
    assert (load.running, load.waiting, load.retractions) == (126, options.get("waiting", 0), 0)
    assert simulation.finished >= 10 and load.prompt_tokens_computed > 64 * (127 + 8)


@pytest.mark.slow
def test_both_senders_of_the_bandwidth_benchmark_deliver_every_page():
    samples = transfer.measure_bandwidth(repeats=1, turns=1)
    assert len(samples) == 6 and all(value > 0 for (value,) in samples.values())


@pytest.mark.slow
async def test_the_exposed_transfer_is_read_from_a_real_pair(small):
    samples = await transfer.measure_exposed(str(small), tokens=128, repeats=2)
    assert [figure for _, figure in samples] == ["exposed_ms", "afterwards_ms", "exposed_percent"]
    assert all(len(values) == 2 and min(values) > 0 for values in samples.values())
