"""The shape of a worker's KV cache, which the model declares and everything else treats as opaque pages.

A model's layers are divided into cache groups. The layers of a group keep the same positions, so a sequence has one
block table for each group. All groups take their pages from one pool: a page holds `page_size` tokens of every layer of
the one group that is using it.

Recurrent layers keep a state of fixed size in place of KV. States are in a second array of slots, after the pages.
"""

from collections import Counter
from functools import lru_cache
from typing import Literal, NamedTuple

from msgspec import Struct, structs

DType = Literal["bfloat16", "float16", "float32"]
ELEMENT_BYTES: dict[DType, int] = {"bfloat16": 2, "float16": 2, "float32": 4}
FP8_KV: Literal["float8_e4m3fn"] = "float8_e4m3fn"

KVScales = tuple[float, float]  # A layer's keys and values are divided by these, to fit FP8.
UNSCALED: KVScales = (1.0, 1.0)

MAX_GROUPS = 8  # unless a model has more different windows than this
_FULL_LAYER_WEIGHT = 4  # An unused layer wastes more in a full-attention group, whose pages grow with the context.
# A chat's next turn may drop this prompt's last tokens, such as an opening <think>.
_SNAPSHOT_MARGIN_TOKENS = 8


class StateSpec(Struct, frozen=True):
    """The states of a model's recurrent layers are one float32 array of [layers, slots, groups, size]."""

    layers: int
    groups: int  # of heads. Ranks divide these.
    size: int

    @property
    def layer_slot_bytes(self) -> int:
        return 4 * self.groups * self.size

    @property
    def slot_bytes(self) -> int:
        """The size of one state, over all layers."""
        return self.layers * self.layer_slot_bytes


class KVCacheGroup(NamedTuple):
    """Layers that share a block table. The n-th of them is stored in the pool's n-th layer."""

    layers: tuple[int, ...]
    window: int = 0  # A token attends to this many positions, its own included. 0 is full attention.


class KVCacheSpec(Struct, frozen=True, kw_only=True):
    """A pool is one array of [pool_layers, pages, planes, kv_heads, page_size, head_size]."""

    layers: int  # the model's attention layers
    kv_heads: int  # Ranks divide these. Where there are fewer than ranks, they are replicated.
    head_size: int
    page_size: int
    dtype: DType | Literal["float8_e4m3fn"]
    planes: int = 2  # keys and values; 1 for a latent, which serves as both
    windows: tuple[int, ...] = ()  # by layer, if any layer frees what has left its window
    model_dtype: DType | None = None  # set only with FP8, as are the scales
    scales: tuple[KVScales, ...] = ()  # by layer
    order: str = "HND"  # FlashInfer's name for heads, then tokens, then dimensions
    implementation: str = "native"  # Another implementation may compute other KV from the same weights.
    state: StateSpec | None = None  # if the model also has recurrent layers
    rank: int = 0
    world_size: int = 1

    @property
    def groups(self) -> tuple[KVCacheGroup, ...]:
        return group_layers(self.windows or (0,) * self.layers)

    @property
    def places(self) -> list[tuple[int, int]]:
        """For each of the model's layers, its group and its pool layer."""
        groups = enumerate(self.groups)
        places = {layer: (number, row) for number, group in groups for row, layer in enumerate(group.layers)}
        return [places[layer] for layer in range(self.layers)]

    @property
    def pool_layers(self) -> int:
        """The number of layers in the largest group."""
        return max(len(group.layers) for group in self.groups)

    @property
    def window_pages(self) -> tuple[int, ...]:
        """For each group, how many pages before its own a token may attend to. 0 is all of them."""
        return tuple(group.window and max(1, self.pages_for(group.window - 1)) for group in self.groups)

    @property
    def layer_page_bytes(self) -> int:
        """The size of one page in one layer."""
        element = 1 if self.dtype == "float8_e4m3fn" else ELEMENT_BYTES[self.dtype]
        return self.planes * self.kv_heads * self.page_size * self.head_size * element

    @property
    def page_bytes(self) -> int:
        """The size of one page over all of the pool's layers."""
        return self.pool_layers * self.layer_page_bytes

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def pool_pages(self, tokens: int) -> int:
        """The size of a pool that holds this many tokens in every layer."""
        return len(self.groups) * self.pages_for(tokens)

    def pool_tokens(self, pages: int) -> int:
        """How many tokens a pool of this size holds in every layer."""
        return pages // len(self.groups) * self.page_size

    def of_rank(self, rank: int) -> "KVCacheSpec":
        """The spec of one rank's pool, given the spec of the whole worker."""
        state = self.state and structs.replace(self.state, groups=self.state.groups // self.world_size)
        heads = len(heads_of(self.kv_heads, rank, self.world_size))
        return structs.replace(self, kv_heads=heads, state=state, rank=rank)


def state_snapshot_position(tokens: int, page_size: int) -> int:
    """The page boundary near a prompt's end at which its recurrent state is cached, and handed over to decode."""
    return max(0, tokens - 1 - _SNAPSHOT_MARGIN_TOKENS) // page_size * page_size


@lru_cache(maxsize=16)
def group_layers(windows: tuple[int, ...]) -> tuple[KVCacheGroup, ...]:
    """Divide layers into groups that have one window each, full attention first.

    A page has as many layers as the largest group, so a smaller group leaves part of each page unused. Each group costs
    a block table in every step. The group size is the one with the fewest groups plus unused layers.
    """
    counts = Counter(windows)

    def cost(size: int) -> tuple[bool, int, int]:
        groups = sum(-(-count // size) for count in counts.values())
        unused = sum(-count % size * (1 if window else _FULL_LAYER_WEIGHT) for window, count in counts.items())
        return groups > max(MAX_GROUPS, len(counts)), groups + unused, groups

    size = min(range(1, max(counts.values()) + 1), key=cost)
    kinds = {window: [layer for layer, own in enumerate(windows) if own == window] for window in sorted(counts)}
    return tuple(
        KVCacheGroup(tuple(layers[first : first + size]), window)
        for window, layers in kinds.items()
        for first in range(0, len(layers), size)
    )


def window_start(window: int, index: int) -> int:
    """The first page that the tokens of a sequence's page `index` may attend to. `window` is from `window_pages`."""
    return max(0, index - window) if window else 0


def heads_of(heads: int, rank: int, world_size: int) -> range:
    """The heads of one rank. Where there are fewer heads than ranks, neighbouring ranks each have a copy of one."""
    return range(first := heads * rank // world_size, first + max(1, heads // world_size))


def can_share(heads: int, world_size: int) -> bool:
    return world_size > 0 and (heads % world_size == 0 or world_size % heads == 0)
