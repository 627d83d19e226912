"""The kernels' arguments, grouped by name.

What is fixed for a pool is a `Constant`, and compiled in. Any other number is read at run time, so nothing that a
request or a layer can change compiles a kernel; see `variants`. Flags are 0 or 1, and a tensor whose flag is 0 is a
stand-in of its usual dtype. A tensor in a field called `data` starts on a 16-byte boundary.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton.language as tl
from torch import Tensor

Constant = Any  # a `tl.constexpr`

# The dtype in which products are taken.
FP32, FP16, BF16 = (tl.constexpr(n) for n in range(3))


class Head(NamedTuple):
    """K's or V's part of a cache. Triton's blocks are powers of two, so a head is cut into pieces: 576 is 512 + 64."""

    stride_block: Constant
    stride_token: Constant
    stride_head: Constant
    dim: Constant
    align: Constant  # divides `dim`, and the strides of `Rows`
    widths: tuple[Constant, ...]  # piece i starts at `i * widths[0]`


class Form(NamedTuple):
    """What the caches that one variant serves have in common."""

    k: Head
    v: Head
    kv_heads: Constant
    block_size: Constant
    format: Constant  # see `fp8`
    is_latent: Constant  # then V's pieces are the first of K's


class Tile(NamedTuple):
    rows: Constant
    keys: Constant
    is_prefix: Constant  # whether the rows are those of sequences that share the keys
    products: Constant


class Rows(NamedTuple):
    """`[tokens, heads, dim]`. Strides are in units of `Head.align`, so the compiler knows that rows are aligned."""

    data: Tensor
    stride_token: int
    stride_head: int


class Slots(NamedTuple):
    of_tokens: Tensor
    tokens: int
    num_blocks: int


class Step(NamedTuple):
    block_tables: Tensor
    query_start: Tensor
    seq_lens: Tensor
    shared: Tensor  # `SharedPrefixes.table`
    has_shared: int
    width: int
    tokens: int
    sequences: int
    group: int  # query heads per KV head


class Mask(NamedTuple):
    window: int  # these two are longer than any sequence if absent
    chunk: int
    visible_until: Tensor
    has_visible_until: int


class Pass(NamedTuple):
    """One launch of `attend`, for the sequences with `fewest_queries` to `most_queries`."""

    fewest_queries: int
    most_queries: int
    programs_wanted: int  # for each KV head, to fill the chip
    smallest_split: int  # keys
    first_partial: int


class Scoring(NamedTuple):
    """Scores are kept in units of log 2."""

    scale: float
    softcap: float
    v_scale: float
    sinks: Tensor
    has_sinks: int
    slopes: Tensor
    has_slopes: int


class Results(NamedTuple):
    out: Rows
    lse: Tensor
    has_lse: int


class Partials(NamedTuple):
    """One token's results for some of its keys, which `merge` combines. All lie in one fp32 buffer.

    `data` starts with the outputs, `[n, heads, v_dim]`. Their log-sum-exps, `[n, heads]`, are at `lse_at`. At
    `places_at` is int32 `[tokens, 4]`: the first and the number of a token's own partials, then of its prefix's.
    """

    data: Tensor
    is_used: int
    lse_at: int
    places_at: int
