"""The innermost loops. They are unrolled while their IR is built, so that every sum stays in a register.

A `tag` is a number whose type stands for the cache's dtype, which gives each dtype its own compiled code. Rows are
read in chunks of two vectors. A last chunk that would run past the row is moved back to end with it; see
`schedule.packing` for the order in which elements then arrive.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target

from prefixkv.attention._cpu.abi import AHEAD, CHUNK, HEADS, LANES, PANEL, SPLIT, STRIP, TILE
from prefixkv.attention._cpu.simd import (
    FLOATS,
    I64,
    INTS,
    LONGS,
    VECTOR,
    constant,
    emit_fma,
    emit_load,
    emit_prefetch,
    emit_splat,
    emit_store,
    primitive,
    shuffle,
)

FP32, FP16, BF16, E4M3, E5M2 = types.float32, types.int16, types.uint16, types.int8, types.uint8
_CACHE_LINE = 64
_SHORTS = ir.VectorType(ir.IntType(16), LANES)


def _converts_halves() -> bool:
    """Without the instruction, LLVM would call a runtime function that Numba does not link."""
    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    return triple.startswith(("aarch64", "arm64")) or "+f16c" in features


def _widen_halves(b: Any, bits: Any) -> Any:
    if _converts_halves():
        return b.fpext(b.bitcast(bits, ir.VectorType(ir.HalfType(), LANES)), VECTOR)
    moved = b.and_(b.shl(b.sext(bits, INTS), constant(13, INTS)), constant(0x8FFFE000, INTS))
    exponent = constant(0x0F800000, INTS)
    special = b.bitcast(b.or_(moved, constant(0x7F800000, INTS)), VECTOR)
    finite = b.fmul(b.bitcast(moved, VECTOR), constant(2.0**112))
    return b.select(b.icmp_unsigned("==", b.and_(moved, exponent), exponent), special, finite)


def _load_chunk(b: Any, tag: Any, address: Any) -> list[Any]:
    """The chunk at `address` as two fp32 vectors."""

    def read(kind: Any, part: int) -> Any:
        return b.load(b.gep(b.inttoptr(address, kind.as_pointer()), [I64(part)]), align=1)

    if tag == FP32:
        return [read(VECTOR, part) for part in range(2)]
    if tag == BF16:  # even elements, then odd ones: one instruction each
        pairs = read(INTS, 0)
        return [b.bitcast(x, VECTOR) for x in (b.shl(pairs, constant(16, INTS)), b.and_(pairs, constant(-65536, INTS)))]
    if tag == FP16:
        return [_widen_halves(b, read(_SHORTS, part)) for part in range(2)]
    shorts = [b.sext(read(ir.VectorType(ir.IntType(8), LANES), part), _SHORTS) for part in range(2)]
    if tag == E5M2:
        return [_widen_halves(b, b.shl(x, constant(8, _SHORTS))) for x in shorts]
    # Placed in an fp16, e4m3 reads as 1/256 of its value. The caller puts that into the scales.
    return [_widen_halves(b, b.and_(b.shl(x, constant(7, _SHORTS)), constant(0xBFFF, _SHORTS))) for x in shorts]


@contextmanager
def _chunks(b: Any, tag: Any, dim: Any) -> Iterator[tuple[Any, Any]]:
    """Loop over a row's chunks, giving each one's place in the packed row and its byte offset in the cache."""
    last = b.sub(dim, I64(CHUNK))
    with cgutils.for_range_slice(b, I64(0), dim, I64(CHUNK)) as (at, _):
        yield at, b.mul(b.select(b.icmp_signed("<", at, last), at, last), I64(tag.bitwidth // 8))


def _for_each_count(b: Any, heads: Any, emit: Callable[[int], None]) -> None:
    for count in range(1, HEADS + 1):
        with b.if_then(b.icmp_signed(">=" if count == HEADS else "==", heads, I64(count))):
            emit(count)


def _variable(b: Any, value: Any) -> Any:
    variable = cgutils.alloca_once(b, value.type)
    b.store(value, variable)
    return variable


def _add_product(b: Any, variable: Any, x: Any, y: Any) -> None:
    b.store(emit_fma(b, x, y, b.load(variable)), variable)


def _item(b: Any, pointer: Any, index: Any, offset: int = 0) -> Any:
    return b.load(b.gep(pointer, [b.add(index, I64(offset))]))


def _four_totals(b: Any, vectors: list[Any]) -> Any:
    """The sum of each of four vectors' lanes. The shuffles stay within 128 bits, where they are cheapest."""

    def fold(x: Any, y: Any) -> Any:
        even = [first + lane for first in range(0, LANES, 4) for lane in (0, 2, LANES, LANES + 2)]
        return b.fadd(shuffle(b, x, y, even), shuffle(b, x, y, [lane + 1 for lane in even]))

    sums = fold(fold(*vectors[:2]), fold(*vectors[2:]))
    while (half := sums.type.count // 2) >= 4:
        sums = b.fadd(*(shuffle(b, sums, sums, list(range(first, first + half))) for first in (0, half)))
    return sums


@primitive(types.void, None, types.int64, LONGS, types.int64, FLOATS, FLOATS)
def score_tile(b: Any, tag: Any, heads: Any, rows: Any, dim: Any, q: Any, scores: Any) -> None:
    """`scores[h * SPLIT + t] = q[h] . rows[t]` for TILE keys and up to HEADS heads; `q` is `[n, HEADS, CHUNK]`."""

    def emit(count: int) -> None:
        keys = 2 if count > 2 else 4
        with cgutils.for_range_slice(b, I64(0), I64(TILE), I64(keys)) as (first, _):
            now = [_item(b, rows, first, key) for key in range(keys)]
            later = [_item(b, rows, first, AHEAD + key) for key in range(keys)]
            sums = [_variable(b, constant(0.0)) for _ in range(count * keys)]
            with _chunks(b, tag, dim) as (at, offset):
                packed = b.gep(q, [b.mul(at, I64(HEADS))])
                for address, line in product(later, range(0, CHUNK * tag.bitwidth // 8, _CACHE_LINE)):
                    emit_prefetch(b, b.add(address, b.add(offset, I64(line))))
                chunks = [_load_chunk(b, tag, b.add(address, offset)) for address in now]
                for part in range(2):
                    for head in range(count):
                        query = emit_load(b, packed, I64(head * CHUNK + part * LANES))
                        for key in range(keys):
                            _add_product(b, sums[head * keys + key], query, chunks[key][part])
            for start in range(0, len(sums), 4):
                four = [b.load(variable) for variable in sums[start : start + 4]]
                totals = _four_totals(b, (four * 2)[:4])
                for lane in range(0, len(four), keys):
                    run = shuffle(b, totals, totals, list(range(lane, lane + keys)))
                    emit_store(b, scores, b.add(first, I64((start + lane) // keys * SPLIT)), run)

    _for_each_count(b, heads, emit)


@primitive(types.void, None, types.int64, LONGS, types.int64, FLOATS, FLOATS)
def weigh_tile(b: Any, tag: Any, heads: Any, rows: Any, dim: Any, weights: Any, sums: Any) -> None:
    """`sums[h] += weights[h * SPLIT + t] * rows[t]` over TILE values; `sums` is `[n, HEADS, CHUNK]`."""

    size = tag.bitwidth // 8
    row_bytes = b.mul(b.and_(b.add(dim, I64(CHUNK - 1)), I64(-CHUNK)), I64(size))

    def prefetch(row: Any, offset: Any) -> None:
        """Request two more chunks of the next tile, row by row. Memory is much slower in the order we read it."""
        i, at = b.load(row), b.load(offset)
        for line in range(0, 2 * CHUNK * size, _CACHE_LINE):
            emit_prefetch(b, b.add(_item(b, rows, i), b.add(at, I64(line))))
        at = b.add(at, I64(2 * CHUNK * size))
        wrapped = b.icmp_signed(">=", at, row_bytes)
        b.store(b.add(i, b.zext(wrapped, I64)), row)
        b.store(b.select(wrapped, b.sub(at, row_bytes), at), offset)

    def emit(count: int) -> None:
        cursor = _variable(b, I64(AHEAD)), _variable(b, I64(0))
        with _chunks(b, tag, dim) as (at, offset):
            packed = b.gep(sums, [b.mul(at, I64(HEADS))])
            running = [_variable(b, emit_load(b, packed, I64(i * LANES))) for i in range(2 * count)]
            with cgutils.for_range_slice(b, I64(0), I64(TILE), I64(4)) as (first, _):
                for key in range(4):
                    if key % 2 == 0:
                        prefetch(*cursor)
                    chunk = _load_chunk(b, tag, b.add(_item(b, rows, first, key), offset))
                    for head in range(count):
                        weight = emit_splat(b, _item(b, weights, first, head * SPLIT + key))
                        for part in range(2):
                            _add_product(b, running[2 * head + part], weight, chunk[part])
            for i, variable in enumerate(running):
                emit_store(b, packed, I64(i * LANES), b.load(variable))

    _for_each_count(b, heads, emit)


@primitive(types.void, None, types.int64, types.int64)
def prefetch_row(b: Any, tag: Any, row: Any, dim: Any) -> None:
    with cgutils.for_range_slice(b, I64(0), b.mul(dim, I64(tag.bitwidth // 8)), I64(_CACHE_LINE)) as (offset, _):
        emit_prefetch(b, b.add(row, offset), level=2)


@primitive(types.void, None, types.int64, types.int64, FLOATS)
def widen_row(b: Any, tag: Any, row: Any, dim: Any, packed: Any) -> None:
    """Copy a row to `packed` as fp32."""
    with _chunks(b, tag, dim) as (at, offset):
        for part, x in enumerate(_load_chunk(b, tag, b.add(row, offset))):
            emit_store(b, packed, b.add(at, I64(part * LANES)), x)


def _multiply(b: Any, start: list[Any], left: Any, steps: tuple[Any, Any], right: Any, depth: Any, out: Any) -> None:
    """`out[i] = start[i] + sum(left[i * steps[0] + n * steps[1]] * right[n])`; rows of `right`, `out` are panels."""
    sums = [_variable(b, value) for value in start]
    lines = [b.gep(left, [b.mul(steps[0], I64(i))]) for i in range(STRIP)]
    with cgutils.for_range_slice(b, I64(0), depth, I64(2)) as (first, _):
        for n in (first, b.add(first, I64(1))):
            panel = [emit_load(b, right, b.add(b.mul(n, I64(PANEL)), I64(part * LANES))) for part in range(2)]
            for i, line in enumerate(lines):
                factor = emit_splat(b, _item(b, line, b.mul(n, steps[1])))
                for part in range(2):
                    _add_product(b, sums[2 * i + part], factor, panel[part])
    for i, variable in enumerate(sums):
        emit_store(b, out, I64(i * LANES), b.load(variable))


@primitive(types.void, FLOATS, types.int64, FLOATS, FLOATS)
def score_strip(b: Any, keys: Any, dim: Any, q: Any, scores: Any) -> None:
    """`scores[STRIP, PANEL] = keys[STRIP, dim] @ q[dim, PANEL]`, for an even `dim`."""
    _multiply(b, [constant(0.0)] * (2 * STRIP), keys, (dim, I64(1)), q, dim, scores)


@primitive(types.void, FLOATS, types.int64, types.int64, FLOATS, FLOATS, FLOATS)
def weigh_strip(b: Any, values: Any, stride: Any, count: Any, weights: Any, decay: Any, sums: Any) -> None:
    """`sums[STRIP, PANEL] = sums * decay[PANEL] + values[count, :STRIP].T @ weights[count, PANEL]`; `count` is even."""
    start = [
        b.fmul(emit_load(b, sums, I64(i * LANES)), emit_load(b, decay, I64(i % 2 * LANES))) for i in range(2 * STRIP)
    ]
    _multiply(b, start, values, (I64(1), stride), weights, count, sums)
