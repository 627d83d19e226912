"""Raw pointers and a vector of `LANES` floats for Numba.

Everything here is target-neutral LLVM IR, which LLVM lowers to whatever vector instructions the machine has.
"""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from prefixkv.attention._cpu.abi import LANES

F32, I32, I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
VECTOR, INTS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
FLOATS, LONGS = types.CPointer(types.float32), types.CPointer(types.int64)
LOG2E = math.log2(math.e)
CACHE_LINE = 64

_Decorator = Callable[[Callable[..., Any]], Any]
jit: _Decorator = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
# Inlined before it is compiled. Each level of calls would optimise everything beneath it again.
inlined: _Decorator = numba.njit(inline="always")


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(name="prefixkv.vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, VECTOR)


vector = _VectorType()


def primitive(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *values)` callable from Numba. A parameter of `None` is passed as its Numba type."""

    def define(emit: Callable[..., Any]) -> Any:
        def resolve(typing_context: Any, *given: Any) -> Any:
            def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
                value = emit(builder, *(g if p is None else v for p, g, v in zip(parameters, given, values)))
                return context.get_dummy_value() if value is None else value

            return result(*(g if p is None else p for p, g in zip(parameters, given))), generate

        # Numba reads the number of arguments from the function's signature.
        resolve.__signature__ = inspect.signature(emit)  # type: ignore[attr-defined]
        return intrinsic(resolve)

    return define


def constant(value: float, kind: Any = VECTOR) -> Any:
    return ir.Constant(kind, [value] * kind.count)


def shuffle(b: Any, x: Any, y: Any, lanes: list[int]) -> Any:
    return b.shuffle_vector(x, y, ir.Constant(ir.VectorType(I32, len(lanes)), lanes))


def emit_call(b: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return b.call(cgutils.get_or_insert_function(b.module, kind, name), values)


def emit_splat(b: Any, x: Any) -> Any:
    one = b.insert_element(ir.Constant(VECTOR, ir.Undefined), x, I32(0))
    return shuffle(b, one, one, [0] * LANES)


def emit_load(b: Any, pointer: Any, index: Any) -> Any:
    return b.load(b.bitcast(b.gep(pointer, [index]), VECTOR.as_pointer()), align=4)


def emit_store(b: Any, pointer: Any, index: Any, x: Any) -> None:
    b.store(x, b.bitcast(b.gep(pointer, [index]), x.type.as_pointer()), align=4)


def emit_item(b: Any, pointer: Any, index: Any, offset: int = 0) -> Any:
    return b.load(b.gep(pointer, [b.add(index, I64(offset))]))


def emit_variable(b: Any, value: Any) -> Any:
    variable = cgutils.alloca_once(b, value.type)
    b.store(value, variable)
    return variable


def emit_fma(b: Any, x: Any, y: Any, z: Any) -> Any:
    return emit_call(b, f"llvm.fmuladd.v{LANES}f32", VECTOR, x, y, z)


def emit_prefetch(b: Any, address: Any, level: int = 1) -> None:
    pointer = b.inttoptr(address, cgutils.voidptr_t)
    emit_call(b, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(4 - level), I32(1))


def emit_prefetch_range(b: Any, address: Any, size: Any) -> None:
    """Request `size` bytes for the second-level cache."""
    with cgutils.for_range_slice(b, I64(0), size, I64(CACHE_LINE)) as (offset, _):
        emit_prefetch(b, b.add(address, offset), level=2)


def _maximum(b: Any, x: Any, y: Any) -> Any:
    """Gives `y` if either is NaN."""
    return b.select(b.fcmp_ordered(">", x, y), x, y)


def _absolute(b: Any, x: Any) -> Any:
    return emit_call(b, f"llvm.fabs.v{LANES}f32", VECTOR, x)


def _exp2(b: Any, x: Any) -> Any:
    """`2 ** x` for `x <= 0`, to about 1e-7; exactly 0 from -127 down, so a masked key has no weight."""
    x = _maximum(b, constant(-127.0), x)
    # Adding 1.5 * 2**23 leaves the nearest integer in the low bits; the 127 is the exponent's bias.
    magic = constant(1.5 * 2**23 + 127)
    rounded = b.fadd(x, magic)
    fraction = b.fsub(x, b.fsub(rounded, magic))
    series = constant(math.log(2) ** 6 / math.factorial(6))
    for n in reversed(range(6)):
        series = emit_fma(b, series, fraction, constant(math.log(2) ** n / math.factorial(n)))
    return b.fmul(series, b.bitcast(b.shl(b.bitcast(rounded, INTS), constant(23, INTS)), VECTOR))


def _tanh(b: Any, x: Any) -> Any:
    size = _absolute(b, x)
    decay = _exp2(b, b.fmul(size, constant(-2 * LOG2E)))
    far = b.fdiv(b.fsub(constant(1.0), decay), b.fadd(constant(1.0), decay))
    # Near zero `1 - decay` cancels, and a large cap would magnify the error.
    square, near = b.fmul(x, x), constant(-17 / 315)
    for coefficient in (2 / 15, -1 / 3, 1.0):
        near = emit_fma(b, near, square, constant(coefficient))
    result = b.select(b.fcmp_ordered("<", size, constant(0.2)), b.fmul(near, size), far)
    return emit_call(b, f"llvm.copysign.v{LANES}f32", VECTOR, result, x)


def _across(b: Any, x: Any, combine: Callable[[Any, Any], Any]) -> Any:
    step = LANES // 2
    while step:
        x = combine(x, shuffle(b, x, x, [lane ^ step for lane in range(LANES)]))
        step //= 2
    return b.extract_element(x, I32(0))


def _define_operator(function: Any, instruction: str) -> None:
    type_callable(function)(lambda context: lambda x, y: vector if x == y == vector else None)
    lower_builtin(function, _VectorType, _VectorType)(lambda context, b, _, values: getattr(b, instruction)(*values))


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")

floats = primitive(FLOATS, types.int64)(lambda b, address: b.inttoptr(address, F32.as_pointer()))
longs = primitive(LONGS, types.int64)(lambda b, address: b.inttoptr(address, I64.as_pointer()))
address_of = primitive(types.int64, FLOATS)(lambda b, pointer: b.ptrtoint(pointer, I64))
skip = primitive(FLOATS, FLOATS, types.int64)(lambda b, pointer, count: b.gep(pointer, [count]))
load = primitive(vector, FLOATS, types.int64)(emit_load)
store = primitive(types.void, FLOATS, types.int64, vector)(emit_store)
prefetch = primitive(types.void, types.int64, types.int64)(emit_prefetch_range)
splat = primitive(vector, types.float32)(emit_splat)
lane_numbers = primitive(vector, types.float32)(
    lambda b, first: b.fadd(emit_splat(b, first), ir.Constant(VECTOR, [float(lane) for lane in range(LANES)]))
)
fma = primitive(vector, vector, vector, vector)(emit_fma)
maximum = primitive(vector, vector, vector)(_maximum)
absolute = primitive(vector, vector)(_absolute)
exp2 = primitive(vector, vector)(_exp2)
tanh = primitive(vector, vector)(_tanh)
largest = primitive(types.float32, vector)(lambda b, x: _across(b, x, lambda y, z: _maximum(b, y, z)))
total = primitive(types.float32, vector)(lambda b, x: _across(b, x, b.fadd))


@primitive(vector, vector, vector, vector, vector)
def mask(b: Any, scores: Any, keys: Any, first_key: Any, end_key: Any) -> Any:
    """`scores` where `first_key <= keys < end_key`, and minus infinity elsewhere."""
    seen = b.and_(b.fcmp_ordered(">=", keys, first_key), b.fcmp_ordered("<", keys, end_key))
    return b.select(seen, scores, constant(-math.inf))


@primitive(types.int64, types.int64, types.int64)
def take_ticket(b: Any, call: Any, counter: Any) -> Any:
    """Add one to the `counter`-th field of the record at `call` atomically, and return what it held."""
    return b.atomic_rmw("add", b.gep(b.inttoptr(call, I64.as_pointer()), [counter]), I64(1), "monotonic")


@primitive(types.void, types.int64, types.int64, types.int64)
def copy_bytes(b: Any, destination: Any, source: Any, size: Any) -> None:
    pointers = (b.inttoptr(address, cgutils.voidptr_t) for address in (destination, source))
    cgutils.raw_memmove(b, *pointers, size, 1)


@jit
def round_up(n: int, step: int) -> int:
    return (n + step - 1) // step * step
