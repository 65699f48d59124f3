"""Whether an answer leaves Reference's only where the two best sampling scores all but tie.

No route gives those scores, so they are worked out here as `baton serve` does it, with its kernels and its sampler.
"""

import math

import torch
from msgspec import structs
from torch import Tensor

from baton.api.model import ServedModel
from baton.api.openai.protocol import CompletionRequest
from baton.api.output.choice import ChoiceProcessor as Reader
from baton.api.output.detokenizer import Detokenizer
from baton.engine.executor.kv_pool import KVPool
from baton.engine.plan import SequenceSegment
from baton.engine.sampling import sampler
from baton.engine.sampling.penalties import SparsePenalties
from baton.engine.sampling.sampler import SamplingMetadata
from baton.kernels.sampling import gumbel, scaled
from baton.kernels.selector import choose_kernels
from baton.models.registry import build_model
from baton.protocol.job import Job, Tokens
from baton.protocol.model_card import ModelCard
from baton.store.weights.checkpoint import read_checkpoint
from baton.store.weights.source import fetch_model
from benchmarks.chaos.record import Answer, Body, Case, Choice

TIE = 1e-4
_CONTEXT_TOKENS = 1024
_PAGE_SIZE = 16


def sampling_scores(logits: Tensor, row: SamplingMetadata, prompt: list[int], answer: list[int]) -> Tensor:
    """From [1, vocabulary]: the scores, of which the sampler takes the best."""
    penalties = SparsePenalties()
    penalties.add(row.sequence, prompt, answer)
    penalties.apply(logits, [row])
    if not row.sampling.temperature:
        return logits[0]
    scores = scaled(logits[0], row.sampling.temperature)
    scores[scores < sampler.row_floor(scores, row.sampling)] = -math.inf
    key = torch.tensor(sampler.noise_key(row), dtype=torch.int32)
    return scores + gumbel(key, torch.arange(len(scores), dtype=torch.int32))


class TieChecker:
    def __init__(self, model: str, tie: float = TIE) -> None:
        checkpoint = read_checkpoint(fetch_model(model))
        self._tie, self._model = tie, build_model(checkpoint.config)
        self._layout = structs.replace(self._model.kv_cache_spec(_PAGE_SIZE, "float32"), windows=())
        kernels = choose_kernels("auto", "auto", torch.float32, self._model.attention_shape(self._layout))
        self._model.load_weights(checkpoint, kernels, torch.float32, _CONTEXT_TOKENS)
        self._pool = KVPool(self._model, self._layout, self._layout.pages_for(_CONTEXT_TOKENS), 1, _CONTEXT_TOKENS)
        card = ModelCard(
            name=model,
            fingerprint="",
            context_tokens=_CONTEXT_TOKENS,
            vocab_size=self._model.vocab_size,
            end_tokens=[],
            files=checkpoint.files,
        )
        self._served = ServedModel(card)

    def excuses(self, case: Case, answer: Answer) -> bool:
        """Some choice has another text than Reference's, and each that has is explained by near ties alone."""
        pairs = enumerate(zip(answer.choices, case.reference.choices, strict=True))
        differing = [(index, each) for index, pair in pairs if pair[0].text != pair[1].text for each in pair]
        return bool(differing) and all(self.may_give(case.body, *each) for each in differing)

    def may_give(self, body: Body, index: int, wanted: Choice) -> bool:
        """Whether the choice comes out to its very end, if either token may be taken at a near tie."""
        request = CompletionRequest.model_validate(body)
        job = self._served.job(self._served.encode_text(body["prompt"]), request, "prompt")

        def leads_there(answer: list[int]) -> bool:
            while True:
                reader = Reader(index, Detokenizer(self._served.pieces, continues_text=True), request.stop, 0)
                said = reader.read(Tokens(answer, "length" if len(answer) == job.max_tokens else None))
                if said.finish or not wanted.text.startswith(said.text):
                    return (said.text, said.finish) == (wanted.text, wanted.finish)
                scores, tokens = self._scores(job, index, answer).topk(2)
                if scores[0] - scores[1] <= self._tie and leads_there([*answer, int(tokens[1])]):
                    return True
                answer = [*answer, int(tokens[0])]

        return leads_there([])

    @torch.inference_mode()
    def _scores(self, job: Job, index: int, answer: list[int]) -> Tensor:
        """The pool must hold the KV of all but the answer's last token."""
        length, tokens = len(job.prompt) + len(answer), answer[-1:] or job.prompt
        segment = SequenceSegment(0, length - len(tokens), tokens, [list(range(self._layout.pages_for(length)))])
        batch, model = self._pool.forward_batch([segment]), self._model
        batch.output_rows = torch.tensor([len(tokens) - 1], device=model.kernels.device)
        embeddings = model.embed_tokens(torch.tensor(tokens, device=model.kernels.device))
        logits = model.lm_head(model(embeddings, batch)).float().cpu()
        return sampling_scores(logits, SamplingMetadata(job.sampling, index, len(answer)), job.prompt, answer)
