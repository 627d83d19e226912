"""The innermost loops of prefill. They are unrolled while their IR is built, so that every sum stays in a register.

Scores and outputs are both products `left[rows, depth] @ right[depth, CHUNK]`. The right side is a chunk of keys,
transposed, or a chunk of every value in a tile; it is packed once and stays in the first-level cache while all rows
pass over it. The left side and the result lie in *blocks* of `[STRIP, CHUNK]`. No sum crosses lanes or rows, so a
row's bits do not depend on the rows beside it.
"""

from __future__ import annotations

from typing import Any

from numba import types
from numba.core import cgutils

from prefixkv.attention._cpu.abi import CHUNK, LANES, STRIP, STRIP_STEP
from prefixkv.attention._cpu.formats import (
    BF16,
    BF16_PAIRS,
    as_operands,
    each_chunk,
    item_size,
    load_chunk,
    load_operands,
    multiply_add,
    operands_per_chunk,
    widen_pairs,
)
from prefixkv.attention._cpu.simd import (
    FLOATS,
    I64,
    LONGS,
    constant,
    emit_item,
    emit_load,
    emit_prefetch_range,
    emit_splat,
    emit_store,
    emit_variable,
    primitive,
    shuffle,
)

BLOCK = STRIP * CHUNK  # floats
_UNROLL = 4
# Rows to fetch from memory during a product: their addresses, how many there are, and the elements of each.
_PREFETCH = types.Tuple((LONGS, types.int64, types.int64))


def _transpose(b: Any, rows: list[Any]) -> list[Any]:
    """Each round swaps one bit of the row's number with the same bit of the lane's."""
    rows, bit = list(rows), 1
    while bit < LANES:
        lower = [LANES + (lane ^ bit) if lane & bit else lane for lane in range(LANES)]
        upper = [LANES + lane if lane & bit else lane ^ bit for lane in range(LANES)]
        for i in range(LANES):
            if not i & bit:
                x, y = rows[i], rows[i | bit]
                rows[i], rows[i | bit] = shuffle(b, x, y, lower), shuffle(b, x, y, upper)
        bit *= 2
    return rows


def _right_chunk(b: Any, tag: Any, right: Any, number: Any) -> Any:
    """The rows of a right side that one block of the left side multiplies."""
    return b.gep(right, [b.mul(number, I64(operands_per_chunk(tag) * LANES * CHUNK))])


@primitive(types.void, None, LONGS, types.int64, FLOATS)
def pack_keys(b: Any, tag: Any, keys: Any, dim: Any, right: Any) -> None:
    """Transpose the CHUNK keys at the addresses `keys`."""
    source = BF16_PAIRS if tag == BF16 else tag  # pairs take half the shuffles
    with (
        cgutils.for_range_slice(b, I64(0), I64(CHUNK), I64(LANES)) as (first, _),
        each_chunk(b, dim) as (number, start),
    ):
        target = b.gep(_right_chunk(b, tag, right, number), [first])
        for part in range(operands_per_chunk(source)):
            rows = [load_operands(b, source, emit_item(b, keys, first, key), start)[part] for key in range(LANES)]
            for i, column in enumerate(_transpose(b, rows)):
                for half, x in enumerate(widen_pairs(b, column) if tag == BF16 else [column], part):
                    emit_store(b, target, I64((half * LANES + i) * CHUNK), x)


@primitive(types.void, None, LONGS, types.int64, types.int64, FLOATS)
def pack_values(b: Any, tag: Any, values: Any, chunks: Any, start: Any, right: Any) -> None:
    """Copy the chunk from element `start` of `chunks * CHUNK` values. A pair is made of values LANES apart."""
    with cgutils.for_range(b, chunks) as outer, cgutils.for_range(b, I64(LANES)) as inner:
        key = b.add(b.mul(outer.index, I64(CHUNK)), inner.index)
        target = b.gep(_right_chunk(b, tag, right, outer.index), [b.mul(inner.index, I64(CHUNK))])
        two = [load_chunk(b, tag, emit_item(b, values, key, later), start) for later in (0, LANES)]
        for half in range(2):
            for i, x in enumerate(as_operands(b, tag, [chunk[half] for chunk in two])):
                emit_store(b, target, I64(i * LANES * CHUNK + half * LANES), x)


@primitive(types.int64, None, types.int64)
def right_offset(b: Any, tag: Any, chunks: Any) -> Any:
    """The floats that `chunks * CHUNK` packed values take."""
    return b.mul(chunks, I64(operands_per_chunk(tag) * LANES * CHUNK))


class _Prefetcher:
    """Spreads the requests for some rows evenly over a loop, so that they arrive during its arithmetic."""

    def __init__(self, b: Any, tag: Any, prefetch: Any, iterations: Any) -> None:
        self._b, self._iterations = b, iterations
        rows, self._count, dim = cgutils.unpack_tuple(b, prefetch)
        self._bytes = b.mul(dim, I64(item_size(tag)))
        self._next, self._credit = emit_variable(b, rows), emit_variable(b, I64(0))

    def advance(self) -> None:
        b = self._b
        b.store(b.add(b.load(self._credit), self._count), self._credit)
        test, body, end = (b.append_basic_block(name) for name in ("is_due", "prefetch", "done"))
        b.branch(test)
        b.position_at_end(test)
        b.cbranch(b.icmp_signed(">=", b.load(self._credit), self._iterations), body, end)
        b.position_at_end(body)
        emit_prefetch_range(b, b.load(b.load(self._next)), self._bytes)
        b.store(b.gep(b.load(self._next), [I64(1)]), self._next)
        b.store(b.sub(b.load(self._credit), self._iterations), self._credit)
        b.branch(test)
        b.position_at_end(end)


def _multiply(b: Any, tag: Any, start: list[Any], left: Any, right: Any, chunks: Any, prefetch: Any) -> list[Any]:
    """`start + left @ right` over `chunks` blocks of `left`. `start` and the result have two vectors for each row."""
    sums, depth = [emit_variable(b, x) for x in start], operands_per_chunk(tag) * LANES
    prefetcher = _Prefetcher(b, tag, prefetch, b.mul(chunks, I64(depth // _UNROLL)))
    with cgutils.for_range(b, chunks) as chunk, cgutils.for_range_slice(b, I64(0), I64(depth), I64(_UNROLL)) as (n, _):
        prefetcher.advance()
        block = b.gep(left, [b.mul(chunk.index, I64(BLOCK))])
        rows = b.gep(_right_chunk(b, tag, right, chunk.index), [b.mul(n, I64(CHUNK))])
        for step in range(_UNROLL):
            halves = [emit_load(b, rows, I64(step * CHUNK + first)) for first in (0, LANES)]
            for row in range(len(sums) // 2):
                factor = emit_splat(b, emit_item(b, block, n, row * CHUNK + step))
                for variable, half in zip(sums[2 * row :], halves):
                    b.store(multiply_add(b, tag, half, factor, b.load(variable)), variable)
    return [b.load(variable) for variable in sums]


def _for_each_height(b: Any, rows: Any, emit: Any) -> None:
    """Emit the code for each height of strip, and run the lowest that has `rows`."""
    steps = b.udiv(b.add(rows, I64(STRIP_STEP - 1)), I64(STRIP_STEP))
    for height in range(STRIP_STEP, STRIP + 1, STRIP_STEP):
        with b.if_then(b.icmp_signed(">=" if height == STRIP else "==", steps, I64(height // STRIP_STEP))):
            emit(height)


@primitive(types.void, None, types.int64, FLOATS, FLOATS, types.int64, types.float32, FLOATS, _PREFETCH)
def score_block(b: Any, tag: Any, rows: Any, q: Any, keys: Any, chunks: Any, scale: Any, out: Any, ahead: Any) -> None:
    """`out = q @ keys * scale`."""

    def emit(height: int) -> None:
        for i, x in enumerate(_multiply(b, tag, [constant(0.0)] * (2 * height), q, keys, chunks, ahead)):
            emit_store(b, out, I64(i * LANES), b.fmul(x, emit_splat(b, scale)))

    _for_each_height(b, rows, emit)


@primitive(types.void, None, types.int64, FLOATS, FLOATS, types.int64, FLOATS, FLOATS, _PREFETCH)
def sum_block(b: Any, tag: Any, rows: Any, p: Any, values: Any, chunks: Any, decay: Any, out: Any, ahead: Any) -> None:
    """`out = out * decay[:, None] + p @ values`."""

    def emit(height: int) -> None:
        factors = [emit_splat(b, emit_item(b, decay, I64(row))) for row in range(height)]
        start = [b.fmul(emit_load(b, out, I64(i * LANES)), factors[i // 2]) for i in range(2 * height)]
        for i, x in enumerate(_multiply(b, tag, start, p, values, chunks, ahead)):
            emit_store(b, out, I64(i * LANES), x)

    _for_each_height(b, rows, emit)
