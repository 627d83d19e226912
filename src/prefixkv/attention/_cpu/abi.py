"""What Python and the Numba kernels agree on: tile sizes, and the record through which each call gets arguments."""

from __future__ import annotations

import struct

import numpy as np
import torch

LANES = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8  # floats in a vector
CHUNK = 2 * LANES  # elements of a row that are handled at once

# Decode: the few query heads of one token against keys that are read in place.
SPLIT = 512  # the most keys in a task; fixed, so that a result depends on neither the batch nor the threads
DECODE_TILE = 16  # keys per pass over the query heads
HEADS = 4  # query heads that share each load of a key or value
AHEAD = 16  # how many keys ahead to prefetch

# Prefill: many query rows against packed keys, as matrix products.
PREFILL_TILE = 128  # keys per step of the online softmax; a chunk of that many values fills half of a 32 KiB cache
STRIP = 12 if LANES == 16 else 6  # rows whose sums fill three quarters of the vector registers
STRIP_STEP = STRIP // 3  # the last strip is rounded up to this many rows


def _record(**groups: str | np.dtype[np.void]) -> np.dtype[np.void]:
    """A record of named groups. A string lists int64 fields."""
    return np.dtype([(name, _integers(group) if isinstance(group, str) else group) for name, group in groups.items()])


def _integers(names: str) -> np.dtype[np.void]:
    return np.dtype([(name, np.int64) for name in names.split()])


def packer(record: np.dtype[np.void]) -> struct.Struct:
    """Packs the fields of all groups of `record`, in their order."""
    groups = (record[name] for name in record.names or ())
    return struct.Struct("".join(f"{group.itemsize // 8}{'d' if group[0] == np.float64 else 'q'}" for group in groups))


# Keys [first_key, end_key) of a sequence, for entries [first_entry, first_entry + num_entries).
TASK = _integers("sequence first_key end_key first_entry num_entries is_decode")
# A row of `q` with those of its task's keys that it sees. Its result goes to that partial, or with -1 to `out`.
ENTRY = _integers("row position first_key end_key partial")
# The partial results that make up a row of `out`.
MERGE = _integers("row first_partial num_partials")

# Every call starts by counting the tasks and the workers that have been handed out.
NEXT_TASK, NEXT_WORKER = range(2)
_TICKETS = "next_task next_worker"
# Tensors are addresses, 0 if absent, and strides are in bytes.
_PAGES = "address stride_block stride_token stride_head"
_ROWS = "address stride_token stride_head"

WRITE = _record(
    tickets=_TICKETS,
    k_cache=_PAGES,
    v_cache=_PAGES,
    k=_ROWS,
    v=_ROWS,
    step="slots tokens kv_heads block_size k_bytes v_bytes",
)
ATTEND = _record(
    tickets=_TICKETS,
    k=_PAGES,
    v=_PAGES,
    q=_ROWS,
    out=_ROWS,
    optional="lse sinks slopes",
    memory="scratch scratch_bytes partials",
    shape="is_bf16 kv_heads group dim v_dim is_latent",  # `is_bf16` is of `q` and `out`, which otherwise are fp32
    tables="address width block_size",
    schedule="tasks num_tasks entries merges num_merges",
    factors=np.dtype([(name, np.float64) for name in ("scale", "softcap", "v_scale")]),
)
