import random
from unittest import mock

import pytest
import torch

from baton.engine.executor import step_inputs as module
from baton.engine.executor.step_inputs import SampledTokens, sample_bounds, step_inputs
from baton.engine.plan import PENDING, SequenceSegment
from baton.layers.parallel import SINGLE_RANK, TensorParallelGroup

CPU = torch.device("cpu")


def random_steps(seed):
    """A step's samples, the next step, and what its tokens and its counts of rejected drafts must be."""
    rng = random.Random(seed)
    earlier, sampled, later = [], [], []
    for number in range(rng.randint(1, 9)):
        drafts, samples = rng.choices([0, 1], k=rng.choice([0, 0, 1, 2, 5])), rng.random() < 0.8
        drafts = drafts if samples else []
        own = [draft if rng.random() < 0.7 else 100 + len(sampled) + at for at, draft in enumerate(drafts)]
        own += [200 + number] * samples
        earlier.append(SequenceSegment(number, 9, [7] * rng.randint(1, 3) + drafts, [], samples, len(drafts)))
        sampled += own
        new = rng.choices(range(9), k=rng.choice([0, 0, 3]))
        if samples and rng.random() < 0.8:
            accepted = next((at for at, draft in enumerate(drafts) if own[at] != draft), len(drafts))
            segment = SequenceSegment(number, 20, [PENDING, *new], [], True, len(new), unverified=len(drafts))
            later.append((segment, [own[accepted], *new], len(drafts) - accepted))
        else:
            later.append((SequenceSegment(number, 20, [5, *new], [], rng.random() < 0.5), [5, *new], 0))
    segments, tokens, rejected = zip(*rng.sample(later, rng.randint(1, len(later))), strict=True)
    inputs = torch.tensor([token for each in earlier for token in each.tokens])
    last = SampledTokens(earlier, sample_bounds(earlier), torch.tensor(sampled, dtype=torch.int64), inputs)
    return last, segments, tokens, list(rejected) if any(each.unverified for each in segments) else None


def values(inputs):
    return (
        inputs.tokens.tolist(),
        inputs.logit_rows.tolist(),
        None if inputs.rejected is None else inputs.rejected.tolist(),
    )


def test_one_upload_gives_the_tokens_the_logit_rows_and_the_rejected_counts():
    for seed in range(300):
        last, segments, tokens, rejected = random_steps(seed)
        flat, rows = [], []
        for segment, own in zip(segments, tokens, strict=True):
            flat += own
            rows += range(len(flat) - segment.samples - segment.drafts, len(flat))
        with mock.patch.object(module, "upload", wraps=module.upload) as upload:
            inputs = step_inputs(segments, last, SINGLE_RANK, CPU)
        assert values(inputs) == (flat, rows, rejected) and upload.call_count <= 1
        assert inputs.rejected is None or inputs.rejected.dtype == torch.int32


def decode_steps(*numbers):
    earlier = [SequenceSegment(number, 9, [7], [], True) for number in (0, 1)]
    later = [SequenceSegment(number, 10, [PENDING], [], True) for number in numbers]
    return SampledTokens(earlier, [0, 1, 2], torch.tensor([30, 31]), torch.tensor([7, 7])), later


@pytest.mark.parametrize(("numbers", "uploads"), [((0, 1), 0), ((1, 0), 1), ((1,), 1)])
def test_a_decode_step_of_the_same_sequences_uploads_nothing(numbers, uploads):
    last, segments = decode_steps(*numbers)
    with mock.patch.object(module, "upload", wraps=module.upload) as upload:
        inputs = step_inputs(segments, last, SINGLE_RANK, CPU)
    assert values(inputs) == ([30 + each for each in numbers], list(range(len(numbers))), None)
    assert upload.call_count == uploads


@pytest.mark.parametrize("steps", [*map(random_steps, range(12)), decode_steps(0, 1)])
def test_a_follower_gets_the_same_from_at_most_one_broadcast(steps):
    last, segments, *_ = steps
    leader, follower, sent = TensorParallelGroup(0, 2), TensorParallelGroup(1, 2), []
    leader.broadcast = lambda tensor: sent.append(tensor.clone()) or tensor
    follower.broadcast = lambda tensor: tensor.copy_(sent.pop())
    expected = values(step_inputs(segments, last, leader, CPU))
    assert len(sent) == any(PENDING in each.tokens for each in segments)
    assert values(step_inputs(segments, None, follower, CPU)) == expected and not sent
