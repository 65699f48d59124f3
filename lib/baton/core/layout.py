"""How KV lies in memory."""

from typing import Literal

from msgspec import Struct

DType = Literal["bfloat16", "float16", "float32"]
ELEMENT_BYTES: dict[DType, int] = {"bfloat16": 2, "float16": 2, "float32": 4}


class KVLayout(Struct, frozen=True, kw_only=True):
    """A pool is one array of [layers, pages, 2 (keys, values), kv_heads, page_size, head_size]."""

    layers: int
    kv_heads: int
    head_size: int
    page_size: int
    dtype: DType
    order: str = "HND"  # FlashInfer's name for heads, then tokens, then dimensions
    rank: int = 0
    world_size: int = 1

    @property
    def layer_page_bytes(self) -> int:
        """The size of one page in one layer."""
        return 2 * self.kv_heads * self.page_size * self.head_size * ELEMENT_BYTES[self.dtype]

    @property
    def page_bytes(self) -> int:
        """The size of one page over all layers."""
        return self.layers * self.layer_page_bytes

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)
