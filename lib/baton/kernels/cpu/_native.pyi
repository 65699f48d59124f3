"""The extension that csrc/module.cpp defines. Tensors are passed as addresses, with 0 for none."""

def levels() -> list[str]: ...
def find_kernels(level: str, dtype: str, /) -> Kernels: ...
def join_core_table(table: int, worker: int, ranks: int, /) -> None: ...
def allowed_threads() -> int: ...
def collect_blocks(on: bool, /) -> None: ...
def take_finished_blocks() -> list[WeightBlock]: ...
def route(
    logits: int,
    correction_bias: int,
    tokens: int,
    experts: int,
    top_k: int,
    sigmoid: bool,
    normalize: bool,
    scale: float,
    groups: int,
    top_groups: int,
    topk_weights: int,
    topk_ids: int,
    threads: int,
    /,
) -> None: ...
def add_gated(x: int, update: int, gate: int, rows: int, size: int, threads: int, /) -> None: ...

class WeightBlock:
    def digest(self) -> int: ...
    def copy_to(self, file: int, /) -> None: ...
    def replace_with(self, file: int, /) -> int: ...

class Kernels:
    def add_norm(
        self,
        residual: int,
        update: int,
        update_scale: float,
        weight: int,
        eps: float,
        rows: int,
        size: int,
        out: int,
        threads: int,
        /,
    ) -> None: ...
    def mul_sigmoid(self, x: int, gate: int, rows: int, size: int, threads: int, /) -> None: ...
    def recur(
        self,
        planned: States,
        sizes: tuple[int, ...],
        views: list[tuple[int, ...]],
        conv_weight: int,
        conv_bias: int,
        rate: int,
        dt_bias: int,
        skip: int,
        norm_weight: int,
        eps: float,
        dt_min: float,
        dt_max: float,
        states: int,
        out: int,
        threads: int,
        /,
    ) -> None: ...

class States:
    def replace(self, query_starts: list[int], sources: list[int], targets: list[int], /) -> None: ...

class Linear:
    def __init__(
        self,
        level: str,
        element: str,
        rows: int,
        inputs: int,
        weight: int,
        bias: int,
        scales: int,
        zeros: int,
        row_scales: int,
        group_size: int,
        scale_type: int,
        activation_kind: int,
        alpha: float,
        limit: float,
        batch_invariant: bool,
        threads: int,
        /,
    ) -> None: ...
    def apply(self, x: int, addend: int, rows: int, out: int, threads: int, /) -> None: ...
    @property
    def nbytes(self) -> int: ...
    def rows(self, indices: int, count: int, out: int, /) -> None: ...

class Experts:
    def __init__(self, first: int, ups: list[Linear], downs: list[Linear], /) -> None: ...
    def apply(
        self, x: int, topk_weights: int, topk_ids: int, tokens: int, top_k: int, out: int, threads: int, /
    ) -> None: ...

class LoRA:
    def __init__(self, inputs: int, part_outputs: list[int], slots: int, /) -> None: ...
    def clear(self, slot: int, /) -> None: ...
    def load(self, slot: int, part: int, down: Linear, up: Linear, /) -> None: ...
    def apply(self, x: int, slots: int, rows: int, out: int, threads: int, /) -> None: ...

class Attention:
    def __init__(
        self,
        kernels: Kernels,
        heads: int,
        kv_heads: int,
        head_size: int,
        page_size: int,
        planes: int,
        /,
        *indices: list[int],
    ) -> None: ...
    def store(
        self,
        qkv: int,
        pool: int,
        pool_pages: int,
        rotary: int,
        rotary_rows: int,
        rotary_size: int,
        query_norm: int,
        query_eps: float,
        key_norm: int,
        key_eps: float,
        key_scale: float,
        value_scale: float,
        threads: int,
        /,
    ) -> None: ...
    def attend(
        self,
        qkv: int,
        pool: int,
        pool_pages: int,
        window: int,
        soft_cap: float,
        sinks: int,
        key_scale: float,
        value_scale: float,
        out: int,
        threads: int,
        /,
    ) -> None: ...

class Graph:
    def record(self, on: bool, /) -> None: ...
    def play(self, attention: Attention, /) -> None: ...
