"""fp8 in Triton. Caches are passed as bytes, because some chips cannot compile a kernel that names an fp8 type."""

import triton
import triton.language as tl

# How a cache stores its elements. The last two are the same bytes.
PLAIN, E5M2, E4M3, E4M3_IN_HARDWARE = (tl.constexpr(n) for n in range(4))


@triton.jit
def decode(x: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """What a cache's elements stand for. fp8 becomes fp16."""
    if FORMAT == E5M2:
        x = (x.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    elif FORMAT == E4M3:
        bits = (x.to(tl.int8, bitcast=True).to(tl.int16) << 7) & -0x4001
        x = bits.to(tl.float16, bitcast=True) * 256.0  # fp16's exponent bias is larger by 8
    elif FORMAT == E4M3_IN_HARDWARE:
        x = x.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    return x


@triton.jit
def encode(x: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """The byte nearest to each fp32 `x`, with ties to even and overflow clamped."""
    DROPPED: tl.constexpr = 21 if FORMAT == E5M2 else 20  # bits of the mantissa
    BIAS: tl.constexpr = 15 if FORMAT == E5M2 else 7
    size = tl.minimum(tl.abs(x), 57344.0 if FORMAT == E5M2 else 448.0)
    bits = size.to(tl.int32, bitcast=True)
    rounded = (bits + ((1 << (DROPPED - 1)) - 1) + ((bits >> DROPPED) & 1)) >> DROPPED
    normal = rounded - ((127 - BIAS) << (23 - DROPPED))
    # Adding a number whose last place is fp8's smallest step makes the hardware round a subnormal for us.
    POWER: tl.constexpr = DROPPED + 1 - BIAS
    subnormal = (size + (1 << POWER)).to(tl.int32, bitcast=True) - ((127 + POWER) << 23)
    code = tl.where(x != x, 0x7F, tl.where(bits < (128 - BIAS) << 23, subnormal, normal))
    return (code | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)
