"""A request in flight, and the events that answer it."""

from typing import Literal, get_args

from msgspec import Struct, field

from baton.utils.errors import ErrorCode, RequestError

JOB_VERSION = 1
MAX_CHOICES = 128
MAX_TOP_LOGPROBS = 20
MAX_PROMPT_LOGPROBS = 1 << 19  # of one job, alternatives included: 8 MB at most, which every link can carry
MAX_SALT_CHARACTERS = 1024
MAX_GRAMMAR_CHARACTERS = 1 << 19
MAX_PROCESSOR_CHARACTERS = 1 << 16  # of its name and parameters together
MAX_HIDDEN_STATES = 2048  # of one job: its choices times `max_tokens`
MAX_INPUTS = 256  # of one job
TOKENS_PER_WEIGHT = 1024
_MAX_WEIGHT = 2048  # so that any job fits an empty queue

PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
TransferPath = Literal["tcp", "shared-memory", "rdma"]
PATHS_SLOWEST_FIRST: tuple[TransferPath, ...] = get_args(TransferPath)


class SamplingParams(Struct, frozen=True, kw_only=True, omit_defaults=True):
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


class LogitProcessorSpec(Struct, frozen=True):
    """A logit processor that is installed on the workers, in the entry-point group `baton.logit_processors`."""

    name: str
    params: str = "null"  # JSON


class PoolingInput(Struct, frozen=True, array_like=True):
    """A run of a job's prompt that is read by itself, and becomes one vector."""

    length: int
    second: int = 0  # of a pair of texts: how many of its last tokens have the second type


class PlaceholderRange(Struct, frozen=True):
    """What the vision tower sees at once, and the run of the prompt's tokens that this replaces."""

    length: int
    start: int = 0
    grid: tuple[int, int] = (0, 0)  # rows and columns of the tiles that follow the first, and form one picture
    margins: tuple[int, int] = (0, 0)  # the patches at its top and its left that are padding, as at the opposite edge


class Media(Struct, frozen=True):
    """An image or a video. It travels as its file, which is far smaller than its pixels."""

    content: bytes
    digest: bytes  # of that, and of how it is processed
    views: list[PlaceholderRange]
    frames: list[int] = []  # of a video: which of them the views are


class RequestLabel(Struct, frozen=True, omit_defaults=True):
    """How logs and traces know a job's request."""

    request_id: str  # as its client was told it
    traceparent: str = ""  # this and the next are W3C Trace Context's headers
    tracestate: str = ""

    @property
    def trace_id(self) -> str:
        return self.traceparent[3:35]


class Job(Struct, kw_only=True):
    """The whole record of a request: enough for any worker of the same fingerprint to carry it on."""

    id: str  # minted by the server, and unique
    fingerprint: str  # of the model whose tokenizer made `prompt`
    files_digest: str = ""  # of that model's card. A stored job may have none, and then the fingerprint decides.
    prompt: list[int]
    max_tokens: int  # of each choice. With 0, each finishes with no token once the prompt is read.
    sampling: SamplingParams = SamplingParams()
    end_tokens: list[int] = []  # empty under `ignore_eos`
    choices: list[list[int]] = field(default_factory=lambda: [[]])  # the tokens that each has emitted so far
    ended: list[int] = []  # the choices that need no more
    logprobs: int | None = None  # if set, each token comes with its LogprobEntry and this many alternatives
    scored_from: int | None = None  # the first position of the prompt that is yet to be scored, from 1
    priority: int = 0  # lower is admitted sooner
    cache_salt: str = ""  # cached pages are shared only among jobs with the same
    grammar: str | None = None  # as `LLMatcher.grammar_from_*` gives it. Each choice matches it from its first token.
    processor: LogitProcessorSpec | None = None
    hidden_states: bool = False
    adapter: str = ""  # the digest of its LoRA adapter's content
    media: list[Media] = []
    inputs: list[PoolingInput] = []  # with any, the answer is one Tokens event whose `hidden` has a vector for each
    pooling: list[PoolingMode] = []  # their results side by side make that vector. With none, it is a pair's score.
    label: RequestLabel | None = None
    tenant: str = ""  # a keyed hash of its API key, or empty where none is asked for
    request: str = ""  # the same for all jobs of one HTTP request
    version: int = JOB_VERSION

    @property
    def owner(self) -> tuple[str, str]:
        """Whose share it counts against: its tenant's, and within that its request's."""
        return self.tenant, self.request or self.id

    @property
    def prompt_weight(self) -> int:
        """How many jobs it counts as in a bounded queue. A long prompt counts as several, as it takes more memory."""
        return min(len(self.prompt) // TOKENS_PER_WEIGHT, _MAX_WEIGHT) or 1

    @property
    def worker_weight(self) -> int:
        """Likewise on a worker, where each choice counts."""
        return max(len(self.choices), self.prompt_weight)

    @property
    def open_choices(self) -> list[int]:
        return [choice for choice in range(len(self.choices)) if choice not in self.ended]

    @property
    def finished(self) -> bool:
        return len(self.ended) == len(self.choices)

    @property
    def begun(self) -> bool:
        return any(self.choices)

    @property
    def longest(self) -> int:
        """The length of the prompt and the longest open choice."""
        return len(self.prompt) + max(len(self.choices[choice]) for choice in self.open_choices)

    def matches_model(self, fingerprint: str, files_digest: str) -> bool:
        """Whether a worker with these weights and these tokenizer, template and pooling files may serve it."""
        return self.fingerprint == fingerprint and self.files_digest in ("", files_digest)

    def marks(self, start: int = 0) -> list[tuple[int, bytes]]:
        """For the page hash: where each image begins, counted from `start`, and what it shows."""
        return [(each.views[0].start - start, each.digest) for each in self.media]

    def tokens(self, choice: int | None = None) -> list[int]:
        """The prompt, then what the choice has emitted, as a new list. A room carries those of the first open one."""
        return self.prompt + self.choices[self.open_choices[0] if choice is None else choice]

    def record(self, event: "Tokens | PromptLogprobs") -> None:
        if isinstance(event, PromptLogprobs):
            self.scored_from = None
            return
        self.choices[event.choice] += event.tokens
        if event.finish:
            self.end(event.choice)

    def end(self, choice: int) -> None:
        if choice not in self.ended:
            self.ended.append(choice)


class Admitted(Struct, tag=True):
    """The job has its pages. It comes once, before any token."""

    cached_tokens: int  # found in this worker's own prefix cache


class LogprobEntry(Struct, array_like=True):
    """Log-probabilities as the model gave them, before any bias, penalty or temperature. Each is finite."""

    logprob: float
    alternatives: list[tuple[int, float]]  # the likeliest tokens at this position, best first


class Tokens(Struct, tag=True, omit_defaults=True, gc=False):  # One is made for each token, and none is in a cycle.
    """New tokens of one choice. With `finish` they are its last, and on "stop" the very last is an end token."""

    tokens: list[int]
    finish: Literal["stop", "length"] | None = None
    choice: int = 0
    scores: list[LogprobEntry] | None = None  # one for each token, if the job asks for them
    hidden: list[bytes] | None = None  # likewise: the normed state that it was drawn from, in little-endian float32
    jumped: int = 0  # how many of the tokens the grammar forced. They are the first.


class PromptLogprobs(Struct, tag="PromptScores"):  # The tag is stored in the shared queue.
    """One LogprobEntry for each of the prompt's tokens from `scored_from` on. It comes once, before any Tokens."""

    scores: list[LogprobEntry]


class KVTransferred(Struct, tag=True, omit_defaults=True):
    """The job's room was committed: every page has landed on the decode worker."""

    transport: str
    bytes: int
    overlapped_bytes: int  # landed before the last layer was computed
    exposed_seconds: float = 0.0  # from the last layer to the commit
    scores: list[LogprobEntry] | None = (
        None  # of the prompt. Only between the two workers: decode makes them PromptLogprobs.
    )
    path: TransferPath | None = None
    write_seconds: float = 0.0  # its share of the time that WRITEs were in flight


class PrefilledLocally(Struct, tag=True):
    """So little of the prompt was uncached that decode reads it itself, and will not join the room."""


class StageTimings(Struct, tag=True):
    """More of the job's stages, packed. It comes only if the Dispatch asks for it, and may follow the Close."""

    stages: bytes


class Failed(Struct, tag=True):
    """A RequestError on its way between processes. Nothing but StageTimings follows it."""

    code: ErrorCode
    message: str
    param: str | None = None
    lasting: bool = False  # these two workers will never pair

    @classmethod
    def of(cls, error: RequestError) -> "Failed":
        return cls(error.code, error.message, error.param)

    def error(self) -> RequestError:
        return RequestError(self.code, self.message, self.param)


Output = Admitted | PromptLogprobs | Tokens  # what the API hears of
Event = Output | KVTransferred | PrefilledLocally | StageTimings | Failed
