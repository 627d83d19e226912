"""Moves chunks between the dtypes in memory and the vectors that are multiplied.

A `tag` is a number whose type stands for the cache's dtype, which gives each dtype its own compiled code. Rows are
read in chunks. A last chunk that would run past its row is moved back to end with it. bf16 arrives as its even
elements and then its odd ones, since each half takes one instruction to widen.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target

from prefixkv.attention._cpu.abi import CHUNK, LANES
from prefixkv.attention._cpu.simd import (
    FLOATS,
    I64,
    INTS,
    VECTOR,
    constant,
    emit_call,
    emit_fma,
    emit_load,
    emit_splat,
    emit_store,
    primitive,
    shuffle,
    vector,
)

FP32, FP16, BF16, E4M3, E5M2 = types.float32, types.int16, types.uint16, types.int8, types.uint8
BF16_PAIRS = types.int32  # bf16 that is not widened: a dot instruction multiplies the two elements of each lane
_SHORTS = ir.VectorType(ir.IntType(16), LANES)
_TRIPLE, _, _FEATURES = cpu_target.target_context.codegen().magic_tuple()

# Intel's processors with AMX have the instruction too, but run it at half the speed of widening.
HAS_BF16_DOT: bool = LANES == 16 and "+avx512bf16" in _FEATURES and "+amx-tile" not in _FEATURES
# Without the instruction, LLVM would call a runtime function that Numba does not link.
_CONVERTS_HALVES = _TRIPLE.startswith(("aarch64", "arm64")) or "+f16c" in _FEATURES


def item_size(tag: Any) -> int:
    return 2 if tag == BF16_PAIRS else int(tag.bitwidth) // 8


def operands_per_chunk(tag: Any) -> int:
    return 1 if tag == BF16_PAIRS else 2


@contextmanager
def each_chunk(b: Any, dim: Any) -> Iterator[tuple[Any, Any]]:
    """Loop over a row's chunks, giving each one's number and its first element."""
    last = b.sub(dim, I64(CHUNK))
    with cgutils.for_range(b, b.udiv(b.add(dim, I64(CHUNK - 1)), I64(CHUNK))) as loop:
        start = b.mul(loop.index, I64(CHUNK))
        yield loop.index, b.select(b.icmp_signed("<", start, last), start, last)


def _read(b: Any, kind: Any, address: Any, index: int) -> Any:
    return b.load(b.gep(b.inttoptr(address, kind.as_pointer()), [I64(index)]), align=1)


def _widen_halves(b: Any, bits: Any) -> Any:
    if _CONVERTS_HALVES:
        return b.fpext(b.bitcast(bits, ir.VectorType(ir.HalfType(), LANES)), VECTOR)
    moved = b.and_(b.shl(b.sext(bits, INTS), constant(13, INTS)), constant(0x8FFFE000, INTS))
    exponent = constant(0x0F800000, INTS)
    special = b.bitcast(b.or_(moved, constant(0x7F800000, INTS)), VECTOR)
    finite = b.fmul(b.bitcast(moved, VECTOR), constant(2.0**112))
    return b.select(b.icmp_unsigned("==", b.and_(moved, exponent), exponent), special, finite)


def widen_pairs(b: Any, pairs: Any) -> list[Any]:
    """The lower and the upper bf16 of each lane."""
    bits = b.bitcast(pairs, INTS)
    return [b.bitcast(x, VECTOR) for x in (b.shl(bits, constant(16, INTS)), b.and_(bits, constant(-65536, INTS)))]


def as_operands(b: Any, tag: Any, chunk: list[Any], rounds: bool = False) -> list[Any]:
    """Two fp32 vectors as `multiply_add` takes them. Unless `rounds`, pairs are made of values that fit bf16."""
    if tag != BF16_PAIRS:
        return chunk
    lower, upper = (b.add(b.bitcast(x, INTS), constant(0x8000 * rounds, INTS)) for x in chunk)
    return [b.bitcast(b.or_(b.lshr(lower, constant(16, INTS)), b.and_(upper, constant(-65536, INTS))), VECTOR)]


def load_chunk(b: Any, tag: Any, row: Any, start: Any) -> list[Any]:
    """The chunk from element `start` of the row at address `row`, as two fp32 vectors."""
    address = b.add(row, b.mul(start, I64(item_size(tag))))
    if tag == FP32:
        return [_read(b, VECTOR, address, half) for half in range(2)]
    if tag in (BF16, BF16_PAIRS):
        return widen_pairs(b, _read(b, VECTOR, address, 0))
    if tag == FP16:
        return [_widen_halves(b, _read(b, _SHORTS, address, half)) for half in range(2)]
    shorts = [b.sext(_read(b, ir.VectorType(ir.IntType(8), LANES), address, half), _SHORTS) for half in range(2)]
    if tag == E5M2:
        return [_widen_halves(b, b.shl(x, constant(8, _SHORTS))) for x in shorts]
    # Placed in an fp16, e4m3 reads as 1/256 of its value. The caller puts that into the scales.
    return [_widen_halves(b, b.and_(b.shl(x, constant(7, _SHORTS)), constant(0xBFFF, _SHORTS))) for x in shorts]


def load_operands(b: Any, tag: Any, row: Any, start: Any) -> list[Any]:
    """The same chunk, as `multiply_add` takes it."""
    if tag == BF16_PAIRS:
        return [_read(b, VECTOR, b.add(row, b.mul(start, I64(2))), 0)]
    return load_chunk(b, tag, row, start)


def multiply_add(b: Any, tag: Any, x: Any, y: Any, total: Any) -> Any:
    if tag != BF16_PAIRS:
        return emit_fma(b, x, y, total)
    if HAS_BF16_DOT:
        return emit_call(b, "llvm.x86.avx512bf16.dpbf16ps.512", VECTOR, total, b.bitcast(x, INTS), b.bitcast(y, INTS))
    # What the instruction does, so that every processor can test the code around it.
    (x_lower, x_upper), (y_lower, y_upper) = widen_pairs(b, x), widen_pairs(b, y)
    return emit_fma(b, x_lower, y_lower, emit_fma(b, x_upper, y_upper, total))


def _arrival_order(tag: Any) -> list[int]:
    """Which element of a chunk each lane of `load_chunk` holds."""
    return [*range(0, CHUNK, 2), *range(1, CHUNK, 2)] if tag in (BF16, BF16_PAIRS) else list(range(CHUNK))


def _reorder(b: Any, chunk: list[Any], order: list[int]) -> list[Any]:
    return [shuffle(b, chunk[0], chunk[1], order[first : first + LANES]) for first in (0, LANES)]


@primitive(types.void, None, types.int64, types.int64, types.int64, FLOATS, types.int64)
def pack_query(b: Any, tag: Any, row: Any, is_bf16: Any, dim: Any, packed: Any, stride_chunk: Any) -> None:
    """Copy a query in the form in which keys arrive. The elements that its last chunk repeats become 0."""
    order = _arrival_order(tag)
    with b.if_else(b.icmp_signed("!=", is_bf16, I64(0))) as branches:
        for branch, own_tag in zip(branches, (BF16, FP32)):
            with branch, each_chunk(b, dim) as (number, start):
                places = [_arrival_order(own_tag).index(element) for element in order]
                chunk = _reorder(b, load_chunk(b, own_tag, row, start), places)
                repeated = emit_splat(b, b.sitofp(b.sub(b.mul(number, I64(CHUNK)), start), VECTOR.element))
                for half, first in enumerate((0, LANES)):
                    elements = ir.Constant(VECTOR, list(map(float, order[first : first + LANES])))
                    chunk[half] = b.select(b.fcmp_ordered("<", elements, repeated), constant(0.0), chunk[half])
                for i, operand in enumerate(as_operands(b, tag, chunk)):
                    emit_store(b, packed, b.add(b.mul(number, stride_chunk), I64(i * LANES)), operand)


@primitive(types.void, None, FLOATS, types.int64, types.int64, FLOATS)
def unpack_sums(b: Any, tag: Any, packed: Any, stride_chunk: Any, dim: Any, row: Any) -> None:
    """Copy sums of values from the form in which values arrive to a plain row of fp32."""
    places = [_arrival_order(tag).index(element) for element in range(CHUNK)]
    with each_chunk(b, dim) as (number, start):
        chunk = [emit_load(b, packed, b.add(b.mul(number, stride_chunk), I64(first))) for first in (0, LANES)]
        for half, x in enumerate(_reorder(b, chunk, places)):
            emit_store(b, row, b.add(start, I64(half * LANES)), x)


@primitive(types.void, None, FLOATS, vector, vector)
def store_weights(b: Any, tag: Any, chunk: Any, first: Any, second: Any) -> None:
    """Store a chunk of softmax weights as `multiply_add` takes them."""
    for i, operand in enumerate(as_operands(b, tag, [first, second], rounds=True)):
        emit_store(b, chunk, I64(i * LANES), operand)


@primitive(types.void, types.int64, vector)
def store_bf16(b: Any, address: Any, x: Any) -> None:
    """Rounds to nearest, with ties to even."""
    bits = b.bitcast(x, INTS)
    odd = b.and_(b.lshr(bits, constant(16, INTS)), constant(1, INTS))
    rounded = b.lshr(b.add(b.add(bits, constant(0x7FFF, INTS)), odd), constant(16, INTS))
    kept = b.select(b.fcmp_unordered("uno", x, x), constant(0x7FC0, INTS), rounded)
    b.store(b.trunc(kept, _SHORTS), b.inttoptr(address, _SHORTS.as_pointer()), align=1)
