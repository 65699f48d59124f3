"""Adapters that peft makes and saves, and what peft makes of them."""

import copy
import json

import torch

from tests.support.checkpoints import reference_model

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
KINDS = [
    {"r": 4, "target_modules": ["q_proj", "v_proj"]},
    {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"},
    {"r": 3, "use_rslora": True, "target_modules": ["k_proj", "up_proj"]},
    {"r": 8, "target_modules": ["o_proj", "gate_proj", "down_proj"], "layers_to_transform": [0, 2]},
    {"r": 8, "target_modules": ATTENTION, "rank_pattern": {"1.self_attn.q_proj": 20}, "alpha_pattern": {"v_proj": 3}},
    {"r": 1, "target_modules": ["down_proj"]},
    {"r": 32, "lora_alpha": 16, "target_modules": ["gate_proj", "up_proj"]},
    {"r": 16, "lora_alpha": 8, "target_modules": ATTENTION},
]


class Lora:
    def __init__(self, base, folder, seed, strength=0.05, **config):
        from peft import LoraConfig, get_peft_model

        shared = {id(each): each for each in reference_model(base).parameters()}
        self._model = get_peft_model(
            copy.deepcopy(reference_model(base), shared), LoraConfig(**config or KINDS[seed % 8])
        )
        generator = torch.Generator().manual_seed(seed)
        for name, parameter in self._model.named_parameters():
            if "lora_" in name:
                scale = strength if "lora_B" in name else parameter.shape[-1] ** -0.5
                parameter.data = scale * torch.randn(parameter.shape, generator=generator)
        self._model.eval().save_pretrained(folder)
        self.folder = folder

    def tokens(self, prompt, count):
        ids = torch.tensor([prompt])
        return self._model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=count)[
            0, len(prompt) :
        ].tolist()

    def logprobs(self, tokens):
        with torch.inference_mode():
            return self._model(torch.tensor([tokens])).logits[0].log_softmax(-1)


def write_list(path, **folders):
    """At one stroke, as the kubelet does."""
    (draft := path.with_suffix(".draft")).write_text(
        json.dumps([{"name": k, "source": str(v)} for k, v in folders.items()])
    )
    return draft.replace(path)


def assert_mixed_batches_match_peft(runner, base, folder, tolerance, **options):
    """Three rounds through four slots. Each brings new modules and ranks, and the last also earlier adapters."""
    from baton.engine.lora.peft import read_adapter
    from tests.support.checkpoints import reference_logprobs
    from tests.support.steps import generate_with_logprobs, make_prompts

    loras = [Lora(base, folder / f"adapter-{seed}", seed) for seed in range(8)]
    adapters = [read_adapter(each.folder, runner.adapters.targets, runner.dtype, []) for each in loras]
    runner.adapters.find = {each.digest: each for each in adapters}.__getitem__
    prompts, counts = make_prompts(1, 4, 5, 16, 23), [9, 8, 7, 6, 3]
    for numbers in [0, None, 0, 5, None], [1, 2, 3, 4, None], [None, 6, 7, 0, 2]:
        digests = ["" if number is None else adapters[number].digest for number in numbers]
        answers, logprobs = generate_with_logprobs(runner, prompts, counts, adapters=digests, **options)
        for number, prompt, answer, actual in zip(numbers, prompts, answers, logprobs, strict=True):
            plain = reference_logprobs(base, tokens := prompt + answer[:-1])
            expected = plain if number is None else loras[number].logprobs(tokens)
            torch.testing.assert_close(actual, expected[len(prompt) - 1 :], atol=tolerance, rtol=0)
            assert number is None or (expected - plain).abs().max() > 5 * tolerance, "the adapter changes too little"
