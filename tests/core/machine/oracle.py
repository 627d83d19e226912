"""Says what must hit, from the KV that is in cached blocks and from its own model of what each query reads.

It learns from the manager only which blocks are cached. What they hold is read from the shadow pool, and no code of the
manager's takes part in deciding what that allows.
"""

import numpy as np


def first_read(group, position):
    """The first position that a query reads. A group is the name of its kind, and a size."""
    kind, size = group
    if kind == "chunked":
        return position // size * size
    if kind == "stepped":
        return max(0, position - position % size - size)
    return max(0, position - size + 1) if kind == "window" else 0


def count_blocks_read(groups, block_size, start, end):
    """The blocks that the queries [start, end) read or write."""
    return sum(-(-end // block_size) - first_read(group, start) // block_size for group in groups)


def count_fewest_blocks(groups, block_size, truth):
    """The smallest pool in which a prompt can run, one token or one atomic span at a time."""
    chunks = [(position, position + 1) for position in range(len(truth.tokens))] + truth.atomic_spans()
    return max(count_blocks_read(groups, block_size, *chunk) for chunk in chunks)


class Cached:
    """The fingerprints in the cached blocks of one moment."""

    def __init__(self, manager, device):
        self.groups, self.size = groups, size = device.groups, device.block_size
        nodes, count = manager._parts.tree.nodes(), len(groups)
        self.lengths = np.array([min(size, n.num_tokens - at) for n in nodes for at in range(0, n.num_tokens, size)])
        ids = [block for node in nodes for block in node.table.ids]
        self.table = np.array(ids, np.intp).reshape(len(self.lengths), count)
        self.num_blocks, self.checkpoint_blocks = manager.num_blocks, device.checkpoint_blocks
        saved = [point.checkpoint for node in nodes for point in node.points if point.checkpoint]
        self.checkpoints = {device.read_checkpoint(list(blocks)) for blocks in saved}
        self.prints = device.pool[self.table] ^ np.arange(count)[:, None]  # [column, group, token]
        columns, numbers = ((self.table >= 0) & (self.lengths == size)[:, None]).nonzero()
        # The group and the last fingerprint of each full block.
        self.blocks = set(zip(numbers.tolist(), self.prints[columns, numbers, -1].tolist()))

    def has_tail(self, tail):
        """Whether a column begins with these tokens, and every column that shares any of them has all its blocks."""
        first, last = (((self.prints[:, :, at] == tail[at]) & (self.table >= 0)).any(1) for at in (0, len(tail) - 1))
        return (last & (self.lengths >= len(tail))).any() and (self.table[first] >= 0).all()

    def has_all_read(self, prints, query, end):
        """Whether the full blocks from the first that `query` reads up to position `end` are cached."""
        size = self.size
        return all(
            (number, prints[last]) in self.blocks
            for number, group in enumerate(self.groups)
            for last in range(first_read(group, query) // size * size + size - 1, end, size)
        )

    def can_restore(self, truth, prints, position, lookahead):
        """Whether a checkpoint and the KV before it are cached, and fit in the pool beside the first step's blocks."""
        end = max([position + 1, *(b for a, b in truth.atomic_spans() if a == position)])
        end = (len(truth.tokens) if truth.drafts else end) + lookahead
        fits = count_blocks_read(self.groups, self.size, position, end) + self.checkpoint_blocks <= self.num_blocks
        return fits and prints[position - 1] in self.checkpoints and self.has_all_read(prints, position, position)

    def longest_hit(self, truth, limit, partial=False, lookahead=0):
        """The least that a request must reuse of its first `limit` tokens."""
        size, prints, spans = self.size, truth.fingerprints(limit).tolist(), truth.atomic_spans()
        if self.checkpoint_blocks:
            ends = range(size, limit + 1, size)
            return max((end for end in ends if self.can_restore(truth, prints, end, lookahead)), default=0)
        # Some queries read no earlier block. The cache need still know a prefix only as far as it has a block of it.
        ends = range(size, limit + 1, size)
        known = max((e for e in ends for g in range(len(self.groups)) if (g, prints[e - 1]) in self.blocks), default=0)
        partial = partial and any(kind == "full" for kind, _ in self.groups)
        for length in range(min(limit, known + (size - 1 if partial else 0)), 0, -1):
            tail = prints[length - length % size : length]
            has_tail = not tail or (partial and length > known and self.has_tail(tail))
            if has_tail and self.has_all_read(prints, length, length) and not any(a < length < b for a, b in spans):
                return length
        return 0
