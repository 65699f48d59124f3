"""The served model as the API layer sees it: it tokenizes prompts, and turns them into jobs."""

import copy
import secrets
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import accumulate
from typing import TYPE_CHECKING

from msgspec import structs
from pydantic import ValidationError

from baton.api.errors import invalid
from baton.api.input.chat_template.builder import MediaParts, PromptBuilder
from baton.api.input.chat_template.control_tokens import ControlTokens, unescape
from baton.api.input.chat_template.template import ChatTemplate
from baton.api.input.fields import check_ids
from baton.api.input.model_files import Files, read_json
from baton.api.input.multimodal.attachments import MAX_ATTACHMENTS, Attachment, MediaNotFetchedError
from baton.api.input.sampling_options import SamplingDefaults, SamplingOptions
from baton.api.input.structured_output.constraints import Constraint
from baton.api.input.tokenizer import TOKENS_PER_CUT, encode_ids, end_tokens, load_tokenizer, vocabulary_digest
from baton.api.output.detokenizer import TokenPieces
from baton.api.output.parsers.base import MarkerSentinels
from baton.api.output.parsers.formats import ChatFormat
from baton.api.pooling.inputs import PoolingTokenizer
from baton.config.hf_config import parse_vision
from baton.protocol.job import MAX_PROMPT_LOGPROBS, Job, Media, SamplingParams
from baton.protocol.model_card import ModelCard, ModelTask
from baton.protocol.wire import AdapterStatus
from baton.utils.errors import BatonError, RequestError, prompt_too_long
from baton.utils.parsing import explain

if TYPE_CHECKING:
    from baton.api.input.multimodal.placeholders import PlaceholderExpander
    from baton.api.input.multimodal.processor import MultimodalProcessor

MAX_BATCH_CHOICES = 2048  # prompts times `n`
MAX_BATCH_TOKENS = 2 << 20  # of all prompts together
MAX_BATCH_GRAMMAR_CHARACTERS = 16 << 20  # every job carries its own copy of the grammar
_SLICE_CHARACTERS = 1 << 16
GREEDY_BELOW = 1e-5  # dividing logits by a smaller temperature could overflow
_DEFAULTED_OPTIONS = frozenset(SamplingDefaults.model_fields)
_TASKS: dict[ModelTask, str] = {"generate": "generate text", "embed": "make embeddings", "rerank": "rerank"}


class ServedModel:
    """The constructor and the methods that tokenize are blocking. Only short prompts may run on the event loop."""

    def __init__(self, card: ModelCard) -> None:
        self.card = card
        self.adapters: dict[str, AdapterStatus] = {}  # by name; the backend replaces the dict when they change
        self.adapter = ""  # the digest of the adapter that this copy serves
        self.created = int(time.time())
        self._tokenizer, self.special_tokens = load_tokenizer(card.files)
        self.template = ChatTemplate(card, self.special_tokens)
        self._defaults = _sampling_defaults(card.files)
        self._longest_token = max(map(len, self._tokenizer.get_vocab()), default=0)
        self.pieces = TokenPieces(self._tokenizer)
        self.format = ChatFormat.of(card.parser, self.template.all_sources, self._tokenizer)
        if self.format.is_harmony and not card.chat_template:
            from baton.api.input.chat_template import harmony

            if encoding := harmony.load_encoding(self._tokenizer):
                self.template = harmony.HarmonyTemplate(card, self.special_tokens, encoding)
        self.sentinels = MarkerSentinels(self.format, self.pieces)
        self._end_tokens = end_tokens(card, self._tokenizer, self.special_tokens)
        vision = parse_vision(read_json(card.files, "config.json"))
        reserved = {*self._end_tokens, *self.format.tokens.values(), *([vision.image_token_id] if vision else [])}
        unknown = self.special_tokens.get("unk_token")
        self.control_tokens = ControlTokens(self._tokenizer, self.template.all_sources, reserved, unknown)
        # These two are computed on first use, once for the model and all its copies.
        self.tokenizer_digest = cache(partial(vocabulary_digest, self._tokenizer))
        self._pooling_tokenizer = cache(partial(PoolingTokenizer, card, self._tokenizer))
        if "generate" not in card.tasks:
            self._pooling_tokenizer()  # raises if the pooling settings are bad
        self.processor: MultimodalProcessor | None = None
        self._expander: PlaceholderExpander | None = None
        media = None
        if vision:
            from baton.api.input.multimodal import registry

            if not (placeholder := self._tokenizer.id_to_token(vision.image_token_id)):
                raise BatonError(f"The tokenizer has no token {vision.image_token_id}, which is the image placeholder")
            self.processor = registry.processor_for(vision, card.files, placeholder)
            media = MediaParts(placeholder, {"image": {"type": "image"}, "video": self.processor.video_part()})
        self.prompt_builder = PromptBuilder(self.template, self.control_tokens, self.format, media)

    @property
    def max_input_tokens(self) -> int:
        """The limit that the server advertises: the context length, or a pooling model's own lower limit."""
        if "generate" not in self.card.tasks or "modules.json" in self.card.files:
            with suppress(RequestError):  # a generative model is served even if its pooling settings are bad
                return self.pooling_tokenizer(self.card.tasks[-1]).settings.max_tokens
        return self.card.context_tokens

    def named(self, name: str | None, param: str = "model") -> "ServedModel":
        """Return the base model, or a copy of it that serves the LoRA adapter of that name."""
        if name is None or name == self.card.name:
            return self
        if not (status := self.adapters.get(name)):
            others = ", and the adapters that /v1/models lists" if self.adapters else ""
            message = f"The model {name!r:.200} does not exist. This server has {self.card.name!r}{others}."
            raise RequestError("model_not_found", message, param)
        if status.refusal:
            raise invalid(param, f"the adapter {name} cannot be served. {status.refusal.rstrip('.')}")
        if not status.digest:
            advice = "If this lasts, its workers hold different content under that name: pin its revision."
            raise RequestError("unavailable", f"The adapter {name} is still loading. {advice}", param)
        adapted = copy.copy(self)
        adapted.card, adapted.adapter = structs.replace(self.card, name=name), status.digest
        return adapted

    def with_weights(self, card: ModelCard) -> "ServedModel":
        """Return a copy for a card that differs only in its fingerprint."""
        model = copy.copy(self)
        model.card = card
        return model

    def require(self, task: ModelTask) -> None:
        if task not in self.card.tasks:
            supported = " and ".join(_TASKS[each] for each in self.card.tasks)
            raise invalid("model", f"{self.card.name} cannot {_TASKS[task]}. It can {supported}")

    def pooling_tokenizer(self, task: ModelTask) -> PoolingTokenizer:
        """A generative model is served even if its pooling settings are bad, so it reads them only on first use."""
        self.require(task)
        try:
            return self._pooling_tokenizer()
        except BatonError as error:
            raise invalid("model", str(error)) from None

    def with_media(self, fetched: Mapping[str, bytes]) -> "ServedModel":
        """Return a copy for one request, whose remote media files have been fetched."""
        from baton.api.input.multimodal.placeholders import PlaceholderExpander

        assert self.processor
        model = copy.copy(self)
        model._expander = PlaceholderExpander(self.processor, fetched)
        return model

    def check_attachments(self, attachments: Sequence[Attachment], param: str) -> None:
        """Call it with all of a request's attachments, before encoding any prompt."""
        if attachments and not self.processor:
            raise invalid(param, f"{self.card.name} takes only text, and no {attachments[0].kind}")
        if len(attachments) > MAX_ATTACHMENTS:
            raise invalid(param, f"a request may have at most {MAX_ATTACHMENTS} images and videos")
        if attachments and not self._expander:
            raise MediaNotFetchedError(attachments)

    def encode_prompt(
        self,
        prompt: str | list[int],
        attachments: Sequence[Attachment],
        add_special_tokens: bool,
        param: str,
        limit: int | None = None,
        is_escaped: bool = False,
    ) -> tuple[list[int], list[Media]]:
        """A chat prompt is escaped (see ControlTokens). Any other prompt is raw, and may spell control tokens."""

        def encode(text: str, is_full_prompt: bool) -> list[int]:
            if not is_escaped:
                return self.encode_text(text, add_special_tokens and is_full_prompt, param, limit)
            self._check_length(unescape(text), param, limit)
            return self.control_tokens.encode(text, add_special_tokens and is_full_prompt)

        if not attachments:
            return encode(prompt, True) if isinstance(prompt, str) else prompt, []
        assert self._expander
        return self._expander.expand(prompt, attachments, encode, limit or self.card.context_tokens, param)

    def encode_text(
        self, text: str, add_special_tokens: bool = True, param: str = "prompt", limit: int | None = None
    ) -> list[int]:
        self._check_length(text, param, limit)
        return encode_ids(self._tokenizer, text, add_special_tokens)

    def decode(self, tokens: list[int]) -> str:
        """The text includes special tokens."""
        check_ids(tokens, self.card.vocab_size, "tokens")
        text: str = self._tokenizer.decode_batch([tokens], skip_special_tokens=False)[0]
        return text

    def job(self, prompt: list[int], options: SamplingOptions, param: str, constraint: Constraint | None = None) -> Job:
        """`param` is the request field that the prompt came from."""
        card = self.card
        self.require("generate")
        if not prompt:
            raise invalid(param, "gives no tokens")
        if len(prompt) >= card.context_tokens:
            raise prompt_too_long(len(prompt), card.context_tokens, param)
        check_ids(prompt, card.vocab_size, param)
        check_ids(options.stop_token_ids, card.vocab_size, "stop_token_ids")
        check_ids(options.logit_bias, card.vocab_size, "logit_bias")
        num_logprobs, scored_from = options.num_logprobs(), options.prompt_logprobs_start()
        if scored_from:
            check_prompt_logprobs(len(prompt) - scored_from, num_logprobs or 0, "logprobs")
        remaining, limit = card.context_tokens - len(prompt), options.token_limit()
        return Job(
            id="",  # set by the OutputProcessor
            fingerprint=card.fingerprint,
            files_digest=card.files_digest,
            prompt=prompt,
            max_tokens=remaining if limit is None else min(limit, remaining),
            sampling=self._sampling(options),
            end_tokens=sorted({*options.stop_token_ids, *(() if options.ignore_eos else self._end_tokens)}),
            choices=[[] for _ in range(options.n)],
            logprobs=num_logprobs,
            scored_from=scored_from,
            cache_salt=options.cache_salt,
            priority=options.priority,
            grammar=constraint.grammar() if constraint else None,
            adapter=self.adapter,
        )

    def _check_length(self, text: str, param: str, limit: int | None) -> None:
        """Reject text that is clearly over `limit` tokens (by default the context) without tokenizing all of it."""
        if self._exceeds(text, limit or self.card.context_tokens):
            context = self.card.context_tokens
            message = f"This model's maximum context length is {context} tokens. The prompt has {len(text)} characters."
            raise RequestError("context_length_exceeded", message, param)

    def _exceeds(self, text: str, limit: int) -> bool:
        """Tokenizing takes hundreds of bytes for each token, so a suspiciously long text is counted in slices."""
        if len(text) > limit * self._longest_token:
            return True
        if len(text.encode()) <= max(8 * limit, _SLICE_CHARACTERS):
            return False
        slices = (text[at : at + _SLICE_CHARACTERS] for at in range(0, len(text), _SLICE_CHARACTERS))
        counts = accumulate(len(encode_ids(self._tokenizer, each, False)) for each in slices)
        return any(count > limit + number * TOKENS_PER_CUT for number, count in enumerate(counts, 1))

    def _sampling(self, options: SamplingOptions) -> SamplingParams:
        given = options.model_fields_set & _DEFAULTED_OPTIONS
        params = self._defaults
        if given:
            params = params.model_copy(update={name: getattr(options, name) for name in given})
        greedy = params.temperature < GREEDY_BELOW or params.top_p == 0
        return SamplingParams(
            temperature=0.0 if greedy else params.temperature,
            top_p=params.top_p or 1.0,
            top_k=params.top_k if 0 < params.top_k < self.card.vocab_size else 0,
            min_p=params.min_p,
            repetition_penalty=params.repetition_penalty,
            seed=secrets.randbits(63) if options.seed is None else options.seed,
            logit_bias=options.logit_bias,
            frequency_penalty=options.frequency_penalty,
            presence_penalty=options.presence_penalty,
        )


def check_prompt_logprobs(positions: int, num_logprobs: int, param: str) -> None:
    if positions * (1 + num_logprobs) > MAX_PROMPT_LOGPROBS:
        raise invalid(param, f"a prompt may have at most {MAX_PROMPT_LOGPROBS} logprobs, top logprobs included")


def collect_batch(jobs: Iterable[Job], param: str) -> list[Job]:
    """Collect a request's jobs. Given a generator, it stops tokenizing once the batch is too large."""
    batch, choices, tokens, grammars = [], 0, 0, 0
    for job in jobs:
        batch.append(job)
        choices += len(job.choices)
        tokens += len(job.prompt)
        grammars += len(job.grammar or "")
        if grammars > MAX_BATCH_GRAMMAR_CHARACTERS:
            raise invalid(param, f"a batch may have at most {MAX_BATCH_GRAMMAR_CHARACTERS} characters of grammar")
        if choices > MAX_BATCH_CHOICES:
            raise invalid(param, f"a request may have at most {MAX_BATCH_CHOICES} choices: `n` for each prompt")
        if tokens > MAX_BATCH_TOKENS and len(batch) > 1:
            raise invalid(param, f"a batch may have at most {MAX_BATCH_TOKENS} tokens in all")
    return batch


def _sampling_defaults(files: Files) -> SamplingDefaults:
    config = read_json(files, "generation_config.json")
    if config.get("do_sample") is False:
        config["temperature"] = 0.0
    try:
        return SamplingDefaults.model_validate(config)
    except ValidationError as error:
        raise BatonError(f"Bad value in generation_config.json: {explain(error)}") from None
