"""Prints a digest of all that the manager decides in each of some episodes, so that two builds can be compared."""

import hashlib
import json

from prefixkv import COMPILED
from tests.core.machine.long_run import run_episode

SEEDS = range(100, 160)


def decisions(seed):
    digest = hashlib.sha256()

    def watch(world):
        groups = range(len(world.manager.groups))
        seen = [world.manager.stats()]
        for seq in world.live:
            seen += [seq.num_computed, seq.num_pending, seq.index, *(seq.block_ids(g).tolist() for g in groups)]
        for layout in (entry.step.layout for entry in world.steps):
            arrays = [layout.token_ids, layout.positions, layout.query_start, layout.seq_lens, layout.logit_rows]
            seen += [(array.dtype, array.tolist()) for array in (*arrays, layout.copies, *map(layout.slots, groups))]
        digest.update(repr(seen).encode())

    run_episode(seed, watch=watch)
    return digest.hexdigest()


if __name__ == "__main__":
    print(json.dumps({"compiled": COMPILED, "decisions": list(map(decisions, SEEDS))}))
