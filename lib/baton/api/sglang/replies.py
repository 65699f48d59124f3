"""What /generate answers. Each event of a stream repeats its whole choice, so lists are encoded as they grow."""

import struct
import time
from collections.abc import Iterable
from statistics import fmean
from typing import Any, Literal

from msgspec import UNSET, Raw, Struct, UnsetType
from msgspec.json import encode

from baton.api.output.choice import DecodedLogprob, Delta, PositionLogprobs
from baton.api.output.detokenizer import TokenPieces
from baton.api.output.processor import PromptState
from baton.api.sglang.aborts import Switch
from baton.api.sglang.requests import Item

_Logprob = tuple[float | None, int, str | None]  # with the token, and its text if that was asked for


class FinishReason(Struct, omit_defaults=True):
    type: Literal["stop", "length", "abort"]
    matched: str | int | None = None
    length: int | None = None
    message: str | None = None


class MetaInfo(Struct):
    id: str
    finish_reason: FinishReason | None
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    weight_version: str
    e2e_latency: float | UnsetType = UNSET
    input_token_logprobs: list[_Logprob] | UnsetType = UNSET
    output_token_logprobs: list[_Logprob] | UnsetType = UNSET
    input_top_logprobs: list[list[_Logprob] | None] | UnsetType = UNSET
    output_top_logprobs: list[list[_Logprob]] | UnsetType = UNSET
    normalized_prompt_logprob: float | UnsetType | None = UNSET
    hidden_states: list[list[float | list[float]]] | UnsetType = UNSET


class Generation(Struct):
    text: str
    output_ids: list[int]
    meta_info: MetaInfo
    index: int | UnsetType = UNSET  # in a stream of several choices


class _List:
    def __init__(self, items: Iterable[Any] = ()) -> None:
        self.encoded = bytearray()
        self.extend(items)

    def extend(self, items: Iterable[Any]) -> None:
        for item in items:
            self.encoded += b"," + encode(item) if self.encoded else encode(item)

    def raw(self) -> Any:
        return Raw(b"".join([b"[", self.encoded, b"]"]))


class Prompt:
    """What the choices of one prompt share."""

    def __init__(
        self, rid: str, item: Item, task: PromptState, switch: Switch, pieces: TokenPieces, with_text: bool
    ) -> None:
        self.rid, self.item, self.task, self.switch, self.pieces = rid, item, task, switch, pieces
        self._with_text = with_text
        self.scored = False
        self.mean: float | None = None
        # Until there are scores, and if there are none to be had: the token at `logprob_start_len`, or else the last.
        first = task.job.prompt[item.logprob_start_len :][:1]
        self.logprobs = _List(self.logprob(DecodedLogprob(token, b"", 0.0), scored=False) for token in first)
        self.alternatives = _List(None for _ in first)

    def score(self, positions: list[PositionLogprobs]) -> None:
        scored = [position for position in positions if position.scored]
        self.logprobs.extend(self.logprob(position.chosen) for position in scored)
        self.alternatives.extend(map(self.likeliest, scored))
        self.mean, self.scored = fmean(position.chosen.logprob for position in scored), True

    def logprob(self, of: DecodedLogprob, scored: bool = True) -> _Logprob:
        text = self.pieces.label(of.token, of.piece) if self._with_text else None
        return of.logprob if scored else None, of.token, text

    def likeliest(self, position: PositionLogprobs) -> list[_Logprob]:
        return [self.logprob(other) for other in position.alternatives]


class Draft:
    """One choice so far."""

    def __init__(self, prompt: Prompt) -> None:
        self.prompt = prompt
        self._text = bytearray()
        self._count = 0
        self._finish: FinishReason | None = None
        self._ids, self._logprobs, self._alternatives, self._hidden = _List(), _List(), _List(), _List()

    @property
    def size(self) -> int:
        """About how many bytes its reply has."""
        prompt = self.prompt
        lists = self._ids, self._logprobs, self._alternatives, self._hidden, prompt.logprobs, prompt.alternatives
        return len(self._text) + sum([len(each.encoded) for each in lists])

    def add(self, delta: Delta) -> None:
        self._text += delta.text.encode()
        self._ids.extend(delta.tokens)
        for position in delta.positions or ():
            self._logprobs.extend([self.prompt.logprob(position.chosen)])
            self._alternatives.extend([self.prompt.likeliest(position)])
        for state in delta.hidden or ():
            vector = struct.unpack(f"<{len(state) // 4}f", state)
            # SGLang's first entry has a row for each token of the prompt that it computed. This is the last of those.
            self._hidden.extend([vector if self._hidden.encoded else [vector]])
        self._count += len(delta.tokens)
        if delta.finish:
            self._end(delta)

    def _end(self, delta: Delta) -> None:
        if delta.finish == "stop":
            self._finish = FinishReason("stop", matched=delta.matched)
            if (matched := delta.matched) is not None and self.prompt.item.sampling_params.no_stop_trim:
                self._text += matched.encode() if isinstance(matched, str) else self.prompt.pieces[matched]
        elif self.prompt.switch.thrown and not delta.tokens:
            self._finish = FinishReason("abort", message="Aborted by /abort_request.")
        else:
            self._finish = FinishReason("length", length=self._count)

    def reply(self, arrived: float, index: int | UnsetType = UNSET) -> Generation:
        prompt, item = self.prompt, self.prompt.item
        job = prompt.task.job
        info = MetaInfo(
            prompt.rid, self._finish, len(job.prompt), self._count, prompt.task.cached_tokens, job.fingerprint
        )
        if item.return_logprob:
            info.input_token_logprobs, info.output_token_logprobs = prompt.logprobs.raw(), self._logprobs.raw()
            info.normalized_prompt_logprob = prompt.mean
            if item.top_logprobs_num:
                info.input_top_logprobs, info.output_top_logprobs = prompt.alternatives.raw(), self._alternatives.raw()
        if self._finish:
            info.e2e_latency = time.monotonic() - arrived
            if item.return_hidden_states:
                info.hidden_states = self._hidden.raw()
        return Generation(self._text.decode(errors="replace"), self._ids.raw(), info, index)
