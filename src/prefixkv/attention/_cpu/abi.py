"""What Python and the Numba kernels agree on: tile sizes, and the record through which each call gets arguments."""

from __future__ import annotations

import numpy as np
import torch

LANES = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8  # floats in a vector
CHUNK = 2 * LANES  # elements of a key or value that are widened to fp32 at once

# One query token against many keys, with the head's dimension along the lanes.
SPLIT = 512  # the most keys in a task; fixed, so that a result depends on neither the batch nor the threads
TILE = 16  # keys per pass over the query heads
HEADS = 4  # query heads that share each load of a key or value
AHEAD = 16  # how many keys ahead to prefetch

# Many query rows against many keys, with the rows along the lanes.
PANEL = 2 * LANES  # rows
STRIP = 6  # PANEL x STRIP sums fill 12 of the 16 vector registers that the smallest target has
WIDE_TILE = 16 * STRIP  # keys

# A row of the task table: keys [LOW, HIGH) of SEQUENCE, for entries [FIRST, FIRST + COUNT) of the entry table.
SEQUENCE, LOW, HIGH, FIRST, COUNT, TASK_FIELDS = range(6)
# A row of the entry table. Each entry gets a partial result per head: the sums, then their maximum and weight.
ROW, POSITION, ENTRY_FIELDS = range(3)
# A row of the merge table: entries `order[BEGIN:END]` make up output row TARGET.
TARGET, BEGIN, END, MERGE_FIELDS = range(4)

# The first two fields of a record count the tasks and the workers that have been handed out.
NEXT_TASK, NEXT_WORKER = range(2)


def _record(integers: str, reals: str = "") -> np.dtype[np.void]:
    names = ["next_task", "next_worker", *integers.split()]
    return np.dtype([(name, np.int64) for name in names] + [(name, np.float64) for name in reals.split()])


# Tensors are addresses, and all strides are in bytes.
_CACHE = "k v k_block k_token k_head v_block v_token v_head "
WRITE = _record(_CACHE + "new_k new_v new_k_token new_k_head new_v_token new_v_head "
                "slots tokens kv_heads block_size k_bytes v_bytes")  # fmt: skip
ATTEND = _record(
    _CACHE + "q q_token q_head out out_token out_head lse sinks slopes "
    "tasks num_tasks entries merges num_merges order tables width block_size window "
    "kv_heads group dim v_dim k_order v_order scratch_bytes scratch partials",
    "scale softcap v_scale",
)
