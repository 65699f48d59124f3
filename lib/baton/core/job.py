"""A request in flight, and the events that answer it."""

from typing import Literal

from msgspec import Struct

from baton.core.errors import ErrorCode, RequestError

JOB_VERSION = 1


class Sampling(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How the next token is chosen. Randomness is a function of (seed, choice, position) alone."""

    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    min_p: float = 0.0
    seed: int = 0  # any signed 64-bit integer
    logit_bias: dict[int, float] = {}
    frequency_penalty: float = 0.0  # over the answer so far
    presence_penalty: float = 0.0  # over the answer so far
    repetition_penalty: float = 1.0  # over the prompt and the answer so far

    @property
    def penalised(self) -> bool:
        return self.frequency_penalty != 0 or self.presence_penalty != 0 or self.repetition_penalty != 1


class Job(Struct, kw_only=True):
    """The whole record of a request: enough for any worker of the same fingerprint to carry it on."""

    id: str  # minted by the server, and unique
    fingerprint: str  # of the model whose tokenizer made `prompt`
    prompt: list[int]
    max_tokens: int  # of each choice, at least 1
    sampling: Sampling = Sampling()
    end_tokens: list[int] = []  # empty under `ignore_eos`
    choices: list[list[int]] = []  # the tokens that each choice has emitted so far
    version: int = JOB_VERSION

    def tokens(self, choice: int = 0) -> list[int]:
        """The prompt, then what the choice has emitted, as a new list."""
        return self.prompt + (self.choices[choice] if self.choices else [])


class Admitted(Struct, tag=True):
    """The job has its pages. It comes once, before any token."""

    cached_tokens: int  # found in this worker's own prefix cache


class Tokens(Struct, tag=True, omit_defaults=True):
    """New tokens of one choice. With `finish` they are its last, and on "stop" the very last is an end token."""

    tokens: list[int]
    finish: Literal["stop", "length"] | None = None
    choice: int = 0


class HandedOver(Struct, tag=True):
    """The job's room was committed: every page has landed on the decode worker."""

    transport: str
    bytes: int
    overlapped_bytes: int  # landed before the last layer was computed
    exposed_seconds: float = 0.0  # from the last layer to the commit


class Kept(Struct, tag=True):
    """So little of the prompt was uncached that decode reads it itself, and will not join the room."""


class Failed(Struct, tag=True):
    """A RequestError on its way between processes. Nothing follows it."""

    code: ErrorCode
    message: str
    param: str | None = None

    @classmethod
    def of(cls, error: RequestError) -> "Failed":
        return cls(error.code, error.message, error.param)

    def error(self) -> RequestError:
        return RequestError(self.code, self.message, self.param)


Event = Admitted | Tokens | HandedOver | Kept | Failed
