"""How KV lies in memory."""

from typing import Literal

from msgspec import Struct, structs

DType = Literal["bfloat16", "float16", "float32"]
ELEMENT_BYTES: dict[DType, int] = {"bfloat16": 2, "float16": 2, "float32": 4}
FP8_KV: Literal["float8_e4m3fn"] = "float8_e4m3fn"

KVScales = tuple[float, float]  # by which a layer's keys and values are divided, to fit FP8
UNSCALED: KVScales = (1.0, 1.0)


class KVLayout(Struct, frozen=True, kw_only=True):
    """A pool is one array of [layers, pages, 2 (keys, values), kv_heads, page_size, head_size]."""

    layers: int
    kv_heads: int
    head_size: int
    page_size: int
    dtype: DType | Literal["float8_e4m3fn"]
    model_dtype: DType | None = None  # only with FP8, as are the scales
    scales: tuple[KVScales, ...] = ()  # by layer
    order: str = "HND"  # FlashInfer's name for heads, then tokens, then dimensions
    rank: int = 0
    world_size: int = 1

    @property
    def layer_page_bytes(self) -> int:
        """The size of one page in one layer."""
        return (
            2
            * self.kv_heads
            * self.page_size
            * self.head_size
            * (1 if self.dtype == "float8_e4m3fn" else ELEMENT_BYTES[self.dtype])
        )

    @property
    def page_bytes(self) -> int:
        """The size of one page over all layers."""
        return self.layers * self.layer_page_bytes

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def of_rank(self, rank: int) -> "KVLayout":
        """The pool of one rank, if this is the layout of all of a worker's KV."""
        return structs.replace(self, kv_heads=len(heads_of(self.kv_heads, rank, self.world_size)), rank=rank)


def heads_of(heads: int, rank: int, world_size: int) -> range:
    """Where there are fewer heads than ranks, neighbouring ranks each have a copy of one."""
    return range(first := heads * rank // world_size, first + max(1, heads // world_size))


def can_share(heads: int, world_size: int) -> bool:
    return world_size > 0 and (heads % world_size == 0 or world_size % heads == 0)
