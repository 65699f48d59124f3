"""What gpu-check measures, as it is stored in the report's JSON. The figures are computed from these."""

from msgspec import Struct


class Machine(Struct, tag=True):
    versions: dict[str, str]  # of the hardware and the software, and the options that change the figures
    bytes_per_second: float
    flops_per_second: float


class RunDurations(Struct, tag=True):
    """The duration of the last run, in seconds."""

    parts: list[str]
    flashinfer: float  # compiling its modules
    triton: float  # compiling its kernels, by running two layers of each model
    total: float


class Tests(Struct, tag=True):
    passed: int
    skipped: int
    failed: list[str]
    seconds: float


class Startup(Struct, tag=True):
    """A model's start-up times, in seconds."""

    model: str
    weight_bytes: int
    kernels: float  # compiling and checking the back end
    weights: float  # reading them, and checking each kind of layer's kernel
    graphs: float  # allocating the pool, and compiling and capturing the graphs
    slow_paths: list[str] = []


class Kernel(Struct):
    name: str
    calls: float  # in a step
    seconds: float  # after the kernels before it have ended


class Profile(Struct):
    """The profile of one step, as a mean over several."""

    kernels: list[Kernel]  # the slowest first
    launches: float  # by the host. A graph is one.
    idle_share: float


class Step(Struct, tag=True):
    model: str
    workload: str
    description: str
    seconds: float
    first_seconds: float  # of the warm-up steps together, which compile what start-up has not
    weight_bytes: float = 0  # that the step must read
    kv_bytes: float = 0  # with recurrent states, which it also writes
    flops: float = 0
    experts_touched: float | None = None  # in a layer
    prompt_tokens: int = 0
    profile: Profile | None = None


class Transfer(Struct, tag=True):
    """In bytes a second."""

    baton: float
    bare: float


class Problem(Struct, tag=True):
    subject: str  # the key of the record that is missing or incomplete
    message: str
    failed: bool = True  # False if it only did not fit the card


Record = Machine | RunDurations | Tests | Startup | Step | Transfer | Problem
Records = dict[str, Record]  # by `key`


def step_key(model: str, workload: str) -> str:
    return f"{model} {workload}"


def key(record: Record) -> str:
    match record:
        case Startup():
            return record.model
        case Step():
            return step_key(record.model, record.workload)
        case RunDurations():
            return "run"
        case Problem():
            return f"problem with {record.subject}"
    return type(record).__name__.lower()
