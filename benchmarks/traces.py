"""Reads production request traces, and shrinks them for a small model. A trace holds lengths and times, but no text.

Mooncake's format is that of Moonshot AI's traces (kvcache-ai/Mooncake, Apache-2.0). Azure's is that of Microsoft's LLM
inference trace of 2023 (Azure/AzurePublicDataset, CC-BY-4.0).
"""

import csv
import random
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import groupby
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import msgspec

from baton.core.errors import BatonError
from benchmarks.load import PROMPT_TOKEN_IDS
from benchmarks.results import read_text

Format = Literal["azure", "mooncake"]

BLOCK_TOKENS = 512  # of one Mooncake hash id
AZURE_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")

_Length = Annotated[int, msgspec.Meta(ge=0, le=10**8)]


class Request(NamedTuple):
    seconds: float
    tokens_in: int
    tokens_out: int
    blocks: tuple[int, ...] = ()  # equal ids mean an equal prefix


class _MooncakeLine(msgspec.Struct):
    timestamp: float
    input_length: _Length
    output_length: _Length
    hash_ids: tuple[int, ...]


def read_trace(path: Path) -> tuple[Format, list[Request]]:
    """In order of arrival."""
    text = read_text(path)
    kind: Format = "mooncake" if text.lstrip().startswith("{") else "azure"
    try:
        requests = list((_mooncake if kind == "mooncake" else _azure)(text.split("\n")))
    except (ValueError, csv.Error) as error:
        raise BatonError(f"{path}: {error}") from None
    if len({request.seconds for request in requests}) < 2:
        raise BatonError(f"{path}: a trace needs requests at two or more different times")
    return kind, sorted(requests, key=lambda request: request.seconds)


def _mooncake(lines: list[str]) -> Iterator[Request]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                row = msgspec.json.decode(line, type=_MooncakeLine)
            except msgspec.DecodeError as error:
                raise ValueError(f"line {number}: expected one Mooncake request a line: {error}") from None
            yield Request(row.timestamp / 1000, row.input_length, row.output_length, row.hash_ids)


def _azure(lines: list[str]) -> Iterator[Request]:
    reader = csv.reader(lines, delimiter=max(",;\t", key=lines[0].count), skipinitialspace=True)
    rows = ([cell.strip() for cell in row] for row in reader if "".join(row).strip())
    header = [name.lower() for name in next(rows, [])]
    if any(header.count(name.lower()) != 1 for name in AZURE_COLUMNS):
        raise ValueError(
            f"expected Mooncake's JSON lines, or Azure's header {','.join(AZURE_COLUMNS)} "
            f"on the first line, but found {','.join(header)!r:.100}"
        )
    for row in rows:
        try:
            if len(row) != len(header):
                raise ValueError(f"expected {len(header)} values, but found {len(row)}")
            when, tokens_in, tokens_out = (row[header.index(name.lower())] for name in AZURE_COLUMNS)
            yield Request(_seconds(when), _length(tokens_in), _length(tokens_out))
        except ValueError as error:
            raise ValueError(f"line {reader.line_num}: {error}") from None


def _seconds(text: str) -> float:
    try:
        when = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(f"{text!r:.50} is not a time such as 2023-11-16 18:15:46.68") from None
    return when.replace(tzinfo=when.tzinfo or UTC).timestamp()


def _length(text: str) -> int:
    if not re.fullmatch("[0-9]{1,8}", text):
        raise ValueError(f"{text!r:.50} is not a number of tokens in plain digits")
    return int(text)


def excerpt(requests: list[Request], count: int, shrink: int, max_prompt: int) -> list[Request]:
    """The first `count` requests with their lengths divided by `shrink`, at an average of one a second."""
    times = _spread([request.seconds for request in requests])[:count]
    unit = (times[-1] - times[0]) / (len(times) - 1)
    return [
        Request(
            (when - times[0]) / unit,
            min(max(1, request.tokens_in // shrink), max_prompt),
            max(1, request.tokens_out // shrink),
            request.blocks,
        )
        for when, request in zip(times, requests, strict=False)
    ]


def _spread(times: list[float]) -> list[float]:
    """Mooncake's clock ticks every 3 s. Requests of one tick are spread up to the next, or no rate would part them."""
    ticks = [(when, len(list(same))) for when, same in groupby(times)]
    ends = [when for when, _ in ticks[1:]] + [2 * ticks[-1][0] - ticks[-2][0]]
    return [
        when + (end - when) * index / count
        for (when, count), end in zip(ticks, ends, strict=True)
        for index in range(count)
    ]


def prompts(requests: list[Request], shrink: int) -> list[list[int]]:
    """Equal hash ids give equal tokens within one call, but no two calls share a prefix."""
    size = BLOCK_TOKENS // shrink
    ids = {block for request in requests for block in request.blocks}
    blocks = {block: random.choices(PROMPT_TOKEN_IDS, k=size) for block in ids}
    made = []
    for request in requests:
        known = [token for block in request.blocks for token in blocks[block]][: request.tokens_in]
        made.append(known + random.choices(PROMPT_TOKEN_IDS, k=request.tokens_in - len(known)))
    return made
