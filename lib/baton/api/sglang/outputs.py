"""Accumulates /generate's output. Every stream event repeats its whole choice, so lists are encoded incrementally."""

import struct
import time
from collections.abc import Iterable
from statistics import fmean
from typing import Any

from msgspec import UNSET, Raw, UnsetType
from msgspec.json import encode

from baton.api.output.choice import ChoiceDelta, DecodedLogprob, PositionLogprobs
from baton.api.output.detokenizer import TokenPieces
from baton.api.output.processor import PromptState
from baton.api.sglang.aborts import AbortSignal
from baton.api.sglang.protocol import FinishReason, GenerateResponse, LogprobTuple, MetaInfo, PromptItem


class _JsonList:
    def __init__(self, items: Iterable[Any] = ()) -> None:
        self.encoded = bytearray()
        self.extend(items)

    def extend(self, items: Iterable[Any]) -> None:
        for item in items:
            self.encoded += b"," + encode(item) if self.encoded else encode(item)

    def raw(self) -> Any:
        return Raw(b"".join([b"[", self.encoded, b"]"]))


class PromptOutput:
    """The state that all choices of one prompt share."""

    def __init__(
        self, rid: str, item: PromptItem, state: PromptState, abort: AbortSignal, pieces: TokenPieces, with_text: bool
    ) -> None:
        self.rid, self.item, self.state, self.abort, self.pieces = rid, item, state, abort, pieces
        self._with_text = with_text
        self.has_logprobs = False
        self.mean: float | None = None
        # The list starts with the token at `logprob_start_len` (by default the last), which has no logprob.
        first = state.job.prompt[item.logprob_start_len :][:1]
        self.logprobs = _JsonList(self.logprob(DecodedLogprob(token, b"", 0.0), known=False) for token in first)
        self.top_logprobs = _JsonList(None for _ in first)

    def add_logprobs(self, logprobs: list[PositionLogprobs]) -> None:
        positions = [position for position in logprobs if position.has_logprob]
        self.logprobs.extend(self.logprob(position.chosen) for position in positions)
        self.top_logprobs.extend(map(self.top, positions))
        self.mean, self.has_logprobs = fmean(position.chosen.logprob for position in positions), True

    def logprob(self, decoded: DecodedLogprob, known: bool = True) -> LogprobTuple:
        text = self.pieces.label(decoded.token, decoded.piece) if self._with_text else None
        return decoded.logprob if known else None, decoded.token, text

    def top(self, position: PositionLogprobs) -> list[LogprobTuple]:
        return [self.logprob(other) for other in position.top]


class ChoiceOutput:
    """One choice's output so far."""

    def __init__(self, prompt: PromptOutput) -> None:
        self.prompt = prompt
        self._text = bytearray()
        self._count = 0
        self._finish: FinishReason | None = None
        self._ids, self._logprobs, self._top_logprobs, self._hidden = _JsonList(), _JsonList(), _JsonList(), _JsonList()

    @property
    def size(self) -> int:
        """The approximate size of its response, in bytes."""
        prompt = self.prompt
        lists = self._ids, self._logprobs, self._top_logprobs, self._hidden, prompt.logprobs, prompt.top_logprobs
        return len(self._text) + sum([len(each.encoded) for each in lists])

    def add(self, delta: ChoiceDelta) -> None:
        self._text += delta.text.encode()
        self._ids.extend(delta.tokens)
        for position in delta.logprobs or ():
            self._logprobs.extend([self.prompt.logprob(position.chosen)])
            self._top_logprobs.extend([self.prompt.top(position)])
        for hidden in delta.hidden or ():
            vector = struct.unpack(f"<{len(hidden) // 4}f", hidden)
            # SGLang's first entry has a row for each prompt token that it computed. Baton has only the last row.
            self._hidden.extend([vector if self._hidden.encoded else [vector]])
        self._count += len(delta.tokens)
        if delta.finish:
            self._finish_with(delta)

    def _finish_with(self, delta: ChoiceDelta) -> None:
        if delta.finish == "stop":
            self._finish = FinishReason("stop", matched=delta.matched)
            if (matched := delta.matched) is not None and self.prompt.item.sampling_params.no_stop_trim:
                self._text += matched.encode() if isinstance(matched, str) else self.prompt.pieces[matched]
        elif self.prompt.abort.is_set and not delta.tokens:
            self._finish = FinishReason("abort", message="Aborted by /abort_request.")
        else:
            self._finish = FinishReason("length", length=self._count)

    def response(self, arrived: float, index: int | UnsetType = UNSET) -> GenerateResponse:
        prompt, item = self.prompt, self.prompt.item
        job = prompt.state.job
        token_counts = len(job.prompt), self._count, prompt.state.cached_tokens
        info = MetaInfo(prompt.rid, self._finish, *token_counts, job.fingerprint)
        if item.return_logprob:
            info.input_token_logprobs, info.output_token_logprobs = prompt.logprobs.raw(), self._logprobs.raw()
            info.normalized_prompt_logprob = prompt.mean
            if item.top_logprobs_num:
                info.input_top_logprobs, info.output_top_logprobs = prompt.top_logprobs.raw(), self._top_logprobs.raw()
        if self._finish:
            info.e2e_latency = time.monotonic() - arrived
            if item.return_hidden_states:
                info.hidden_states = self._hidden.raw()
        return GenerateResponse(self._text.decode(errors="replace"), self._ids.raw(), info, index)
