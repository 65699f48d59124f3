"""The record of a run, as plain data. Times are in seconds of one monotonic clock."""

from typing import Any, Literal

from msgspec import Struct

from baton.config.spec import Role

Action = Literal["kill", "short freeze", "long freeze", "freeze and kill", "terminate"]
SURVIVED: tuple[Action, ...] = ("short freeze", "long freeze")  # the others end their worker
Part = Literal["worker", "engine", "frontend"]
Body = dict[str, Any]


class Choice(Struct):
    text: str = ""
    finish: str | None = None
    tokens: list[str] = []  # this and `logprobs` only where they were asked for
    logprobs: list[float] = []


class Answer(Struct):
    choices: list[Choice]
    usage: tuple[int, int] = (0, 0)  # prompt and completion tokens


class Case(Struct):
    body: Body
    reference: Answer


class Admission(Struct):
    """A worker gave pages to one attempt at a request."""

    at: float
    attempt: int
    incarnation: int
    cached_tokens: int
    handed_over: float | None = None


class Stream(Struct):
    """One request, as its client saw it and as the logs tell it."""

    case: int
    sent: float
    answer: Answer
    chunks: list[float] = []  # one for each token
    ended: float | None = None
    error: str | None = None
    admissions: list[Admission] = []
    resumptions: list[str] = []  # their causes, apart from moves
    moved_bytes: int = 0  # over NIXL, in its last handover
    near_tie: bool = False  # It differs from the reference only where two sampling scores nearly tie.


class Sample(Struct, array_like=True):
    age: float  # since the process was ready
    resident_bytes: int
    descriptors: int


class ProcessRecord(Struct):
    """One incarnation of a worker, with both of its processes, or the router."""

    name: str
    role: Role | Literal["router"]
    samples: list[Sample] = []
    crash: str | None = None  # how it went wrong, if it did so by itself


class FaultRecord(Struct):
    """A fault that was injected."""

    at: float
    action: Action
    part: Part
    incarnation: int
    seconds: float  # of a freeze
    alone: bool  # the other worker of its role was down already, or followed within moments
    recompute_seconds: list[float] = []  # for each stream that this took from a decode worker by killing it


class IdleSnapshot(Struct):
    """A check for leaks while the pool has no traffic."""

    at: float
    seconds: float  # until the pool was clean, or the wait was given up
    leaks: list[str]
    awaited_quarantine: bool = False


class Run(Struct):
    model: str
    machine: str
    seed: int
    clients: int
    seconds: float = 0.0  # under load
    cases: list[Case] = []
    streams: list[Stream] = []
    incarnations: list[ProcessRecord] = []
    faults: list[FaultRecord] = []
    idle_checks: list[IdleSnapshot] = []
    resumptions: dict[str, int] = {}  # baton_resumptions_total, by cause
    lent_requests: int = 0
    moves: dict[str, int] = {}  # baton_moves_total, by outcome
    bursts: list[Stream] = []  # the prompts that call prefill workers back from their streams
