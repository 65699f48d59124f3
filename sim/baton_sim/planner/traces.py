"""Reads request traces, as they are published and as spreadsheets save them. A trace has lengths and times, no text.

Mooncake's format is that of Moonshot AI's traces (kvcache-ai/Mooncake, Apache-2.0). Azure's is that of Microsoft's LLM
inference trace of 2023 (Azure/AzurePublicDataset, CC-BY-4.0).
"""

import csv
import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from baton.utils.errors import BatonError
from baton.utils.parsing import read_text
from baton_sim.planner.timestamps import TimestampCell, as_seconds

Format = Literal["azure", "mooncake"]

MAX_TRACE_BYTES = 64 << 20
MAX_TOKENS = 10**8  # of a prompt or an answer
BLOCK_TOKENS = 512  # of one Mooncake hash id
_HEADER_LINES = 20  # a title may stand above the header
_COLUMNS = ("timestamp", "seconds"), ("contexttokens", "inputlength"), ("generatedtokens", "outputlength")
_LENGTH = re.compile(r"([0-9]{1,9}|[1-9][0-9]{0,2}(?:[,'\u2019\s][0-9]{3}){1,2})(?:[.,]00?)?")

_Length = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]


class TraceRequest(NamedTuple):
    seconds: float
    tokens_in: int
    tokens_out: int
    blocks: tuple[int, ...] = ()  # equal ids mean an equal prefix


class _MooncakeLine(msgspec.Struct):
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=10**13)]  # in milliseconds
    input_length: _Length
    output_length: _Length
    hash_ids: tuple[int, ...] = ()


def read_trace(path: Path) -> tuple[Format, list[TraceRequest]]:
    """Return the trace's format, and its requests in order of arrival, with the first at time 0."""
    text = read_text(path, MAX_TRACE_BYTES)
    kind: Format = "mooncake" if text.lstrip().startswith(("{", "[")) else "azure"
    try:
        requests = sorted((_mooncake if kind == "mooncake" else _table)(text.split("\n")))
    except ValueError as error:
        raise BatonError(f"{path}: {error}") from None
    if not requests or requests[0].seconds == requests[-1].seconds:
        raise BatonError(f"{path}: a trace needs requests at two or more different times")
    first = requests[0].seconds
    return kind, [each._replace(seconds=round(each.seconds - first, 6)) for each in requests]


def spread(requests: list[TraceRequest]) -> list[TraceRequest]:
    """Mooncake's clock ticks every 3 s. Spread each tick's requests evenly up to the next tick."""
    ticks = [(when, list(same)) for when, same in groupby(requests, lambda each: each.seconds)]
    ends = [when for when, _ in ticks[1:]] + [2 * ticks[-1][0] - ticks[-2][0]]
    gaps = sorted(end - when for (when, _), end in zip(ticks, ends, strict=True))
    tick = 1.1 * gaps[len(gaps) // 2]  # a longer gap is a pause, and a burst before it stays a burst
    return [
        each._replace(seconds=when + min(end - when, tick) * index / len(same))
        for (when, same), end in zip(ticks, ends, strict=True)
        for index, each in enumerate(same)
    ]


def _mooncake(lines: list[str]) -> Iterator[TraceRequest]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                fields = msgspec.json.decode(line, type=dict[str, Any])
                named = {name.lower(): value for name, value in fields.items()}
                row = msgspec.convert(named, _MooncakeLine, strict=False)
            except (msgspec.DecodeError, RecursionError) as error:
                raise ValueError(f"line {number}: expected one Mooncake request a line: {error}") from None
            yield TraceRequest(row.timestamp / 1000, row.input_length, row.output_length, row.hash_ids)


def _table(lines: list[str]) -> Iterator[TraceRequest]:
    above, separator, header = _find_header(lines)
    columns = [next(at for at, name in enumerate(header) if name in names) for names in _COLUMNS]
    reader = csv.reader(lines[above + 1 :], delimiter=separator, skipinitialspace=True)
    times, lengths = [], []
    try:
        for row in reader:
            if not "".join(row).strip():
                continue
            if len(row) <= max(columns) or "".join(row[len(header) :]).strip():
                raise ValueError(f"expected {len(header)} values, but found {len(row)}")
            when, tokens_in, tokens_out = (row[at].strip() for at in columns)
            times.append(TimestampCell(above + 1 + reader.line_num, when))
            lengths.append((_length(tokens_in), _length(tokens_out)))
    except (ValueError, csv.Error) as error:
        raise ValueError(f"line {above + 1 + reader.line_num}: {error}") from None
    unit = 1.0 if "seconds" in header else 0.001 if "inputlength" in header else None
    for seconds, both in zip(as_seconds(times, unit), lengths, strict=True):
        yield TraceRequest(seconds, *both)


def _find_header(lines: list[str]) -> tuple[int, str, list[str]]:
    """Return the header's line index, its separator, and its column names in lower-case letters."""
    for above, line in enumerate(lines[:_HEADER_LINES]):
        separator = max(",;\t|", key=line.count)
        header = [re.sub("[^a-z]", "", name.lower()) for name in next(csv.reader([line[:9999]], delimiter=separator))]
        while header and not header[-1]:
            header.pop()
        counts = [sum(name in names for name in header) for names in _COLUMNS]
        if "hashids" in header and "{" not in line:
            raise ValueError(f"line {above + 1}: hash_ids are read only from JSON lines")
        if all(counts):
            if max(counts) > 1:
                raise ValueError(f"line {above + 1}: the header names the time or a length twice")
            return above, separator, header
    raise ValueError(
        "expected Mooncake's JSON lines, or the header TIMESTAMP,ContextTokens,GeneratedTokens "
        f"within the first {_HEADER_LINES} lines, but line 1 is {lines[0]!r:.100}"
    )


def _length(text: str) -> int:
    if not (found := _LENGTH.fullmatch(text)) or (tokens := int(re.sub("[^0-9]", "", found[1]))) > MAX_TOKENS:
        raise ValueError(f"{text!r:.50} is not a number of tokens, in plain digits and at most {MAX_TOKENS}")
    return tokens
