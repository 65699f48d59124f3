"""The fused sampler: two launches for any batch, and a third if it has penalties. It never sorts.

`_summarize` has many programs for each row. It applies the mask, the bias and the penalties, and for each tile of
tokens it stores the largest logit, the probability mass and the winner of the Gumbel-max draw.

`_choose` has one program for each row. From those summaries it finds the tiles that can matter, and reads only those:

- Top-k. The k-th largest of the tiles' maxima is a lower bound on the k-th largest logit, and only about k tiles exceed
  it. A bisection over those finds the floor. Such a row gets noise only in the tiles that reach its floor.
- Top-p needs no floor. A token is kept if the mass of the larger logits is below p. So it draws a token and tests that.
  If the token fails, so does every logit up to it, and it draws again among the larger ones with the same noise. That
  takes 1 + ln(1 / p) draws on average, and ends with the token that filtering first would give.

Every sum has a fixed order, so a row's token does not depend on the run or the batch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import sampling
from baton.kernels.sampling import Column, SamplerInputs

_TILE = tl.constexpr(128)  # tokens
_SUMMARIZED_TILES, _SUMMARIZE_WARPS = 8, 4  # for each program
_SCANNED_TILES, _CHOOSE_WARPS = 32, 16  # at once
_SUMMARIZE_REGISTERS = 48  # for each thread. Left alone, the compiler takes so many that few programs fit.

_INF, _LOWEST = tl.constexpr(float("inf")), tl.constexpr(sampling.LOWEST)
_COLUMNS = tl.constexpr(int(sampling.COLUMNS))
_TEMPERATURE, _TOP_P = tl.constexpr(Column.TEMPERATURE.value), tl.constexpr(Column.TOP_P.value)
_LOG_MIN_P, _REPETITION = tl.constexpr(Column.LOG_MIN_P.value), tl.constexpr(Column.REPETITION.value)
_PRESENCE, _FREQUENCY = tl.constexpr(Column.PRESENCE.value), tl.constexpr(Column.FREQUENCY.value)
_TOP_K, _KEY = tl.constexpr(Column.TOP_K.value), tl.constexpr(Column.KEY.value)
_COUNTS_SLOT, _BIAS_SLOT = tl.constexpr(Column.COUNTS_SLOT.value), tl.constexpr(Column.BIAS_SLOT.value)
_POSITION, _SEGMENT = tl.constexpr(Column.POSITION.value), tl.constexpr(Column.SEGMENT.value)
_FIRST_DRAFT, _DRAFTS_BEFORE = tl.constexpr(Column.FIRST_DRAFT.value), tl.constexpr(Column.DRAFTS_BEFORE.value)
_MASK, _FORCED = tl.constexpr(Column.MASK.value), tl.constexpr(Column.FORCED.value)

# A row's scratch memory has these planes of one float32 for each tile, and then its adjusted logits.
_MAXIMA = tl.constexpr(0)
_MASSES = tl.constexpr(1)  # the sum of exp(score), where score = (logit - the tile's maximum) / temperature
_DRAWS = tl.constexpr(2)  # the best of score + noise
_WINNERS = tl.constexpr(3)  # its token, as int32
_LISTED = tl.constexpr(4)  # the numbers of the tiles that a scan reads, as int32
_PLANES = tl.constexpr(5)


def fused_sample(logits: Tensor, step: SamplerInputs) -> Tensor:
    """A `SamplerKernel`. It takes a float32 copy of the logits as scratch memory."""
    count, vocab = logits.shape
    programs = -(-vocab // (_SUMMARIZED_TILES * _TILE.value))
    tiles = programs * _SUMMARIZED_TILES
    scratch = logits.new_empty((count, tiles * (_PLANES.value + _TILE.value)), dtype=torch.float32)
    tokens = logits.new_empty(count, dtype=torch.int64)
    rejected, shifted = (step.rows, 0) if step.rejected is None else (step.rejected, 1)
    _summarize[(count, programs)](
        logits.contiguous(),
        step.rows,
        step.inputs,
        rejected,
        step.masks,
        step.biases,
        step.counts,
        scratch,
        shifted,
        vocab,
        tiles,
        _SUMMARIZED_TILES,
        num_warps=_SUMMARIZE_WARPS,
        maxnreg=_SUMMARIZE_REGISTERS,
        enable_fp_fusion=False,  # so that penalties round as on a CPU, and give the same ties
    )
    padded = 1 << (tiles - 1).bit_length()
    _choose[(count,)](
        step.rows,
        rejected,
        scratch,
        tokens,
        shifted,
        tiles,
        padded,
        min(padded, _SCANNED_TILES),
        num_warps=_CHOOSE_WARPS,
    )
    if step.uses(Column.COUNTS_SLOT):
        _count_accepted[(count,)](step.rows, step.inputs, tokens, step.counts, vocab, num_warps=1)
    return tokens


@triton.jit(do_not_specialize=["inputs", "rejected", "shifted"], do_not_specialize_on_alignment=["inputs", "rejected"])
def _summarize(
    logits: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    rejected: tl.tensor,
    masks: tl.tensor,
    biases: tl.tensor,
    counts: tl.tensor,
    scratch: tl.tensor,
    shifted: tl.tensor,
    VOCAB: tl.constexpr,
    TILES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    number = tl.program_id(0).to(tl.int64)
    row, own = rows + number * _COLUMNS, scratch + number * (TILES * (_PLANES + _TILE))
    tiles = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tokens = tiles[:, None] * _TILE + tl.arange(0, _TILE)[None, :]
    inside = tokens < VOCAB
    x = tl.load(logits + number * VOCAB + tokens, inside, 0.0).to(tl.float32)
    mask, bias_slot, counts_slot = tl.load(row + _MASK), tl.load(row + _BIAS_SLOT), tl.load(row + _COUNTS_SLOT)
    temperature, top_k = _float(row + _TEMPERATURE), tl.load(row + _TOP_K)
    if mask >= 0:
        places = tiles[:, None] * (_TILE // 8) + tl.arange(0, _TILE // 8)[None, :]
        packed = tl.load(masks + mask.to(tl.int64) * ((VOCAB + 7) // 8) + places, 8 * places < VOCAB, 0).to(tl.int32)
        allowed = (packed[:, :, None] >> tl.arange(0, 8)[None, None, :]) & 1
        x = tl.where(tl.reshape(allowed, (BLOCK, _TILE)) == 1, x, -_INF)
    if bias_slot >= 0:
        x += tl.load(biases + bias_slot.to(tl.int64) * VOCAB + tokens, inside, 0.0)
    if counts_slot >= 0:
        x = _penalised(x, tl.load(counts + counts_slot.to(tl.int64) * VOCAB + tokens, inside, 0), tokens, row, inputs)
    # As on a CPU, NaN wins a greedy row and loses in any other.
    x = tl.where(x == x, tl.minimum(tl.maximum(x, _LOWEST), -_LOWEST), tl.where(temperature > 0, _LOWEST, _INF))
    x = tl.where(inside, x, -_INF)
    maxima = tl.max(x, 1)
    tl.store(own + _MAXIMA * TILES + tiles, maxima)
    if temperature == 0:
        tl.store(own + _WINNERS * TILES + tiles, _as_float(_first(x == maxima[:, None], tokens, 1)))
    else:
        tl.store(own + _PLANES * TILES + tokens, x)
        if top_k == 0:
            scores = (x - tl.maximum(maxima, _LOWEST)[:, None]) * (1.0 / temperature)
            tl.store(own + _MASSES * TILES + tiles, tl.sum(tl.exp(scores), 1))
            first_key, second_key = _keys(row, rejected, shifted)
            draws = scores + _gumbel(first_key, second_key, tokens)
            best = tl.max(draws, 1)
            tl.store(own + _DRAWS * TILES + tiles, best)
            tl.store(own + _WINNERS * TILES + tiles, _as_float(_first(draws == best[:, None], tokens, 1)))


@triton.jit
def _penalised(x: tl.tensor, counts: tl.tensor, tokens: tl.tensor, row: tl.tensor, inputs: tl.tensor) -> tl.tensor:
    drafts = inputs + tl.load(row + _FIRST_DRAFT)
    for at in range(tl.load(row + _DRAFTS_BEFORE)):
        counts += tl.where(tokens == tl.load(drafts + at).to(tl.int32), 2, 0)
    repetition = _float(row + _REPETITION)
    if repetition != 1:
        x = tl.where(counts > 0, tl.where(x < 0, x * repetition, tl.div_rn(x, repetition)), x)
    return x - tl.where(counts > 1, _float(row + _PRESENCE), 0.0) - _float(row + _FREQUENCY) * (counts >> 1)


@triton.jit(do_not_specialize=["rejected", "shifted"], do_not_specialize_on_alignment=["rejected"])
def _choose(
    rows: tl.tensor,
    rejected: tl.tensor,
    scratch: tl.tensor,
    tokens: tl.tensor,
    shifted: tl.tensor,
    TILES: tl.constexpr,
    PADDED: tl.constexpr,
    SCANNED: tl.constexpr,
) -> None:
    number = tl.program_id(0).to(tl.int64)
    row, own = rows + number * _COLUMNS, scratch + number * (TILES * (_PLANES + _TILE))
    tiles = tl.arange(0, PADDED)
    maxima = tl.load(own + _MAXIMA * TILES + tiles, tiles < TILES, -_INF)
    token, temperature, largest = tl.load(row + _FORCED), _float(row + _TEMPERATURE), tl.max(maxima, 0)
    if token < 0:
        if temperature == 0:
            token = _as_int(tl.load(own + _WINNERS * TILES + _first(maxima == largest, tiles, 0)))
        else:
            first_key, second_key = _keys(row, rejected, shifted)
            token = _sample(row, own, maxima, largest, first_key, second_key, TILES, PADDED, SCANNED)
    tl.store(tokens + number, token.to(tl.int64))


@triton.jit
def _sample(
    row: tl.tensor,
    own: tl.tensor,
    maxima: tl.tensor,
    largest: tl.tensor,
    first_key: tl.tensor,
    second_key: tl.tensor,
    TILES: tl.constexpr,
    PADDED: tl.constexpr,
    SCANNED: tl.constexpr,
) -> tl.tensor:
    """A logit can be drawn if it is at least `floor`, and above `dropped`."""
    tiles, values = tl.arange(0, PADDED), own + _PLANES * TILES
    temperature, top_k, top_p = _float(row + _TEMPERATURE), tl.load(row + _TOP_K), _float(row + _TOP_P)
    scale, dropped, total = 1.0 / temperature, tl.full((), -_INF, tl.float32), tl.zeros((), tl.float32)
    floor = tl.maximum(largest + _float(row + _LOG_MIN_P) * temperature, _LOWEST)
    # A tile whose winner cannot be drawn is read again, unless even that winner would lose.
    draws, winners = tl.full((PADDED,), _INF, tl.float32), tl.zeros((PADDED,), tl.int32)
    winner_logits = tl.full((PADDED,), -_INF, tl.float32)
    if top_k > 0:
        kth = _kth_largest(own, maxima, largest, top_k, TILES, SCANNED)
        floor = tl.maximum(floor, kth)
        if top_p < 1:
            total = _mass(own, maxima, kth, dropped, largest, scale, TILES, SCANNED)
    else:
        offsets = (maxima - largest) * scale
        total = tl.sum(tl.load(own + _MASSES * TILES + tiles, tiles < TILES, 0.0) * tl.exp(offsets), 0)
        draws = tl.load(own + _DRAWS * TILES + tiles, tiles < TILES, 0.0) + offsets
        winners = _as_int(tl.load(own + _WINNERS * TILES + tiles, tiles < TILES, 0.0))
        winner_logits = tl.load(values + winners, tiles < TILES, -_INF)
    token = tl.full((), -1, tl.int32)
    while token < 0:
        kept = (winner_logits >= floor) & (winner_logits > dropped)
        best = tl.max(tl.where(kept, draws, -_INF), 0)
        token = _first(kept & (draws == best), winners, 0)
        listed = _list(own, ~kept & (draws >= best) & (maxima >= floor) & (maxima > dropped), TILES)
        for start in range(0, listed, SCANNED // 2):
            x, tokens = _read(own, start, listed, TILES, SCANNED // 2)
            allowed = (x >= floor) & (x > dropped)
            others = tl.where(allowed, (x - largest) * scale + _gumbel(first_key, second_key, tokens), -_INF)
            other = tl.max(tl.max(others, 1), 0)
            if other > best:
                best, token = other, tl.min(_first(others == other, tokens, 1), 0)
        logit = tl.load(values + token)
        if (top_p < 1) & (logit < largest):  # noqa: SIM102  The second test is a scan.
            if _mass(own, maxima, floor, logit, largest, scale, TILES, SCANNED) >= top_p * total:
                token, dropped = tl.full((), -1, tl.int32), logit
    return token


@triton.jit
def _kth_largest(
    own: tl.tensor,
    maxima: tl.tensor,
    largest: tl.tensor,
    k: tl.tensor,
    TILES: tl.constexpr,
    SCANNED: tl.constexpr,
) -> tl.tensor:
    """It is in [low, high]. Each step moves an end to a value that occurs, so the two ends meet."""
    low, high = tl.full((), _LOWEST, tl.float32), largest
    while low < high:
        larger = maxima > _middle(low, high)
        if tl.sum(larger.to(tl.int32)) >= k:
            low = tl.min(tl.where(larger, maxima, high))
        else:
            high = tl.max(tl.where(larger, low, tl.maximum(maxima, low)))
    listed, high = _list(own, maxima > low, TILES), largest
    while low < high:
        middle, counts = _middle(low, high), tl.zeros((SCANNED, _TILE), tl.int32)
        above, below = tl.full((SCANNED, _TILE), high, tl.float32), tl.full((SCANNED, _TILE), low, tl.float32)
        for start in range(0, listed, SCANNED):
            x, _ = _read(own, start, listed, TILES, SCANNED)
            counts += (x > middle).to(tl.int32)
            above = tl.where(x > middle, tl.minimum(above, x), above)
            below = tl.where(x > middle, below, tl.maximum(below, x))
        if tl.sum(counts) >= k:
            low = tl.min(above)
        else:
            high = tl.max(below)
    return low


@triton.jit
def _middle(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """In [low, high), however it rounds."""
    middle = 0.5 * low + 0.5 * high
    return tl.where((low < middle) & (middle < high), middle, low)


@triton.jit
def _mass(
    own: tl.tensor,
    maxima: tl.tensor,
    floor: tl.tensor,
    dropped: tl.tensor,
    largest: tl.tensor,
    scale: tl.tensor,
    TILES: tl.constexpr,
    SCANNED: tl.constexpr,
) -> tl.tensor:
    """The sum of exp(score) over the logits that are at least `floor`, and above `dropped`."""
    listed, mass = _list(own, (maxima >= floor) & (maxima > dropped), TILES), tl.zeros((SCANNED, _TILE), tl.float32)
    for start in range(0, listed, SCANNED):
        x, _ = _read(own, start, listed, TILES, SCANNED)
        mass += tl.where((x >= floor) & (x > dropped), tl.exp((x - largest) * scale), 0.0)
    return tl.sum(mass)


@triton.jit
def _list(own: tl.tensor, wanted: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    """Stores the numbers of the wanted tiles in order, for `_read`. Returns how many there are."""
    ones = wanted.to(tl.int32)
    tl.debug_barrier()  # Other threads may still be reading the last list.
    tl.store(own + _LISTED * TILES + tl.cumsum(ones, 0) - 1, _as_float(tl.arange(0, wanted.shape[0])), wanted)
    tl.debug_barrier()
    return tl.sum(ones, 0)


@triton.jit
def _read(
    own: tl.tensor, start: tl.tensor, listed: tl.tensor, TILES: tl.constexpr, COUNT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The logits and the tokens of COUNT listed tiles. Those past the list's end are -inf."""
    places = start + tl.arange(0, COUNT)
    tiles = _as_int(tl.load(own + _LISTED * TILES + places, places < listed, 0.0))
    tokens = tiles[:, None] * _TILE + tl.arange(0, _TILE)[None, :]
    return tl.load(own + _PLANES * TILES + tokens, (places < listed)[:, None], -_INF), tokens


@triton.jit(do_not_specialize=["inputs"], do_not_specialize_on_alignment=["inputs"])
def _count_accepted(
    rows: tl.tensor, inputs: tl.tensor, tokens: tl.tensor, counts: tl.tensor, VOCAB: tl.constexpr
) -> None:
    """The program of a segment's first row counts for all its rows, since they may have the same token."""
    number = tl.program_id(0)
    slot, drafts = tl.load(rows + number * _COLUMNS + _COUNTS_SLOT), tl.load(rows + number * _COLUMNS + _FIRST_DRAFT)
    accepted = (slot >= 0) & (tl.load(rows + number * _COLUMNS + _DRAFTS_BEFORE) == 0)
    while accepted:
        token = tl.load(tokens + number)
        cell = counts + slot.to(tl.int64) * VOCAB + token
        tl.store(cell, tl.load(cell) + 2)
        number += 1
        at = tl.load(rows + number * _COLUMNS + _DRAFTS_BEFORE, number < tl.num_programs(0), 0)
        accepted = tl.load(inputs + drafts + at - 1, at > 0, -1) == token


@triton.jit
def _keys(row: tl.tensor, rejected: tl.tensor, shifted: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The key of the row's true position."""
    position = tl.load(row + _POSITION) - tl.load(rejected + tl.load(row + _SEGMENT), shifted != 0, 0)
    first, second = _unsigned(tl.load(row + _KEY)), _unsigned(tl.load(row + _KEY + 1))
    return _hashed(first, second, position), _hashed(second, first, position)


@triton.jit
def _hashed(first_key: tl.tensor, second_key: tl.tensor, counters: tl.tensor) -> tl.tensor:
    return _scramble(_scramble(_unsigned(counters) ^ first_key) + second_key)


@triton.jit
def _scramble(bits: tl.tensor) -> tl.tensor:
    bits *= 0x85EBCA6B
    bits ^= bits >> 13
    bits *= 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def _gumbel(first_key: tl.tensor, second_key: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    bits = _hashed(first_key, second_key, tokens) & 0x7FFFFFFF
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # Triton has no log1p. Where 1 - uniform would round away too much, this takes the series of -log(1 - uniform).
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform * (1 / 4 + uniform * (1 / 5)))))
    return -tl.log(tl.where(uniform < 1 / 16, series, -tl.log(1 - uniform)))


@triton.jit
def _first(found: tl.tensor, numbers: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return tl.min(tl.where(found, numbers, 2**31 - 1), AXIS)


@triton.jit
def _float(word: tl.tensor) -> tl.tensor:
    return _as_float(tl.load(word))


@triton.jit
def _as_float(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float32, bitcast=True)


@triton.jit
def _as_int(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def _unsigned(x: tl.tensor) -> tl.tensor:
    return x.to(tl.uint32, bitcast=True)
