"""The timed stages of one job on a worker. Clocks differ, so times are offsets from when the worker got the job."""

from typing import Final, Literal

from msgspec import Struct, msgpack

StageKind = Literal["queue", "load", "compute", "layer", "transfer", "handover", "decode", "retracted"]
StageMark = Literal["truncated", "prompt_done"]  # an instant, which is recorded even past the limit on stages
TRUNCATED: Final = "truncated"  # other stages have been left out
PROMPT_DONE: Final = "prompt_done"  # the prompt's last chunk has been computed


class Stage(Struct, array_like=True, omit_defaults=True, gc=False):
    kind: StageKind | StageMark
    start: float
    end: float
    layer: int | None = None
    layers: int | None = None
    tokens: int | None = None
    bytes: int | None = None
    tier: str | None = None


_stages = msgpack.Decoder(list[Stage])


def pack(stages: list[Stage]) -> bytes:
    """Serialize the stages. A router keeps them packed, since few are ever viewed."""
    return msgpack.encode(stages) if stages else b""


def unpack(packed: bytes) -> list[Stage]:
    return _stages.decode(packed) if packed else []
