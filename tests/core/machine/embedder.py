"""The actions of a host with its own scheduler, drafter and transfers. They are a part of `World`."""

from dataclasses import dataclass

import numpy as np
import pytest

from prefixkv import StateError
from tests.core.machine.oracle import first_read
from tests.core.machine.shadow import JUNK

WHILE_BUILDING = {
    "add": 14, "remove": 2, "preempt": 1, "close": 1, "open": 2, "commit": 1, "sample": 1, "resolve": 1, "append": 1,
    "truncate": 1, "fork": 1, "receive": 1, "deliver": 1, "transfer": 1, "abort": 0.3, "invalidate": 0.2,
}  # fmt: skip


@dataclass
class Transfer:
    """KV that another engine is to send. It learns the blocks once, and may write them until it reports."""

    num_tokens: int
    num_keyed: int  # The positions for which the sender could know all that they depend on.
    first: int = 0
    tables: list = None
    prints: object = None


class Embedder:
    # The builder

    def build(self, rng):
        if len(self.steps) == 3:
            return
        self.builder = self.manager.begin_step(lookahead := self.draw_lookahead(rng))
        self.added, self.ids_at_add = {}, {}
        with pytest.raises(StateError, match="builder is open"):
            self.manager.plan([])
        for action in rng.choices(list(WHILE_BUILDING), list(WHILE_BUILDING.values()), k=rng.randint(0, 12)):
            if self.builder:
                self.add(rng, lookahead) if action == "add" else getattr(self, action)(rng)
                self.note_removals()
                self.check()
        if not (builder := self.builder):
            return
        step = builder.finish() if rng.randint(0, 9) else builder.abort()
        if self.spills:
            self.carry_out_spills()
        if step is not None:
            added, self.added = self.added, {}
            assert step.sequences == list(added)
            assert step.positions.tolist() == [at for chunk, _ in added.values() for at in chunk]
            for at, seq in enumerate(added):
                for group, shown in enumerate(self.ids_at_add[seq]):
                    first = first_read(self.groups[group], step.positions[step.query_start[at]]) // self.size
                    columns = slice(first, -(-(step.seq_lens[at] + step.layout.lookahead) // self.size))
                    assert step.block_tables(group)[at, columns].tolist() == shown[columns], "an id changed since add"
            self.check_states(step, dict.fromkeys(added), dict.fromkeys(added, (False,)))
            self.check_rows(step)
            self.start_step(step, {seq: num_shown for seq, (_, num_shown) in added.items()})
        self.end_builder()

    def end_builder(self):
        for seq in list(self.added):
            self.forget_added(seq)
        self.builder, self.ids_at_add = None, {}

    def forget_added(self, seq):
        num_shown = self.added.pop(seq)[1]
        if self.appended:
            self.appended.allow_change(seq, num_shown)

    def note_removals(self):
        """Only a sequence that is closed, preempted or has to compute something again leaves by itself."""
        for seq in [seq for seq in self.added if seq._state not in self.manager._lifecycle.holders.added]:
            assert seq.closed or seq.num_pending == len(seq) or self.recurrent or self.key_lookahead
            self.forget_added(seq)

    def add(self, rng, lookahead):
        seq, truth = self.pick(rng)
        if not truth or not seq.num_pending or seq in self.added:
            return
        was_admitted = seq._state.is_admitted
        if self.transfers and rng.randint(0, 1) and self.builder.waits_for_tiers(seq):
            return
        self.survey_cache()
        start, before = self.manager.probe(seq).num_cached, self.snapshot(seq)
        assert was_admitted or start >= self.must_hit(truth, truth.hit_limit()), "a cached prefix was missed"
        self.allow_copies([seq])
        if seq._state.num_to_receive and not was_admitted:
            if self.builder.add(seq, 0):
                assert seq.receiving.start == start
                self.note_receivers()
            else:
                assert self.snapshot(seq) == before, "a refused add changed something"
            return
        end = rng.choice([len(seq), len(seq), rng.randint(start + 1, len(seq))])
        if seq.receiving is not None:
            assert not self.builder.add(seq, end - start)
        elif any(first < end < last for first, last in seq._state.unsplittable_ranges()):
            with pytest.raises(ValueError, match="inside the atomic span or drafts"):
                self.builder.add(seq, end - start)
        elif self.builder.add(seq, end - start):
            if not was_admitted:
                truth.restart(self.epochs)
                truth.fingerprints(start)
            self.victims.discard(seq)
            assert seq.num_pending == len(seq) - end
            self.added[seq] = range(start, end), self.appended.show(seq) if self.appended else 0
            self.ids_at_add[seq] = self.snapshot(seq)[-1]
            if rng.randint(0, 9) == 9:
                self.builder.remove(seq)
                self.forget_added(seq)
                assert self.snapshot(seq)[1:] == before[1:], "a removal left something behind"
            self.survey_cache()
            return
        else:
            most = (-(-(end + lookahead) // self.size) + 1) * len(self.groups) + self.device.checkpoint_blocks
            must_wait = self.max_running or seq._state.awaits_ids or self.key_lookahead
            assert must_wait or before[1] + most > self.manager.num_blocks, "a sequence was refused that fits"
        assert self.snapshot(seq) == before, "a refused add changed something"

    def snapshot(self, seq):
        stats, tables = self.manager.stats(), [seq.block_ids(group).tolist() for group in range(len(self.groups))]
        return stats, stats.held_blocks, seq.num_pending, seq.num_computed, tables

    def remove(self, rng):
        if self.added:
            self.builder.remove(seq := rng.choice(list(self.added)))
            self.forget_added(seq)

    def draw_lookahead(self, rng):
        return rng.choice([self.lookahead] * 4 + [rng.randint(0, self.lookahead)]) if self.lookahead else 0

    def is_refused(self, seq, call, *arguments):
        """Whether `seq` cannot be truncated or forked now."""
        if is_busy := seq in self.added or seq._state.num_to_receive:
            with pytest.raises(StateError, match=r"open builder|awaits a transfer"):
                call(*arguments)
        return is_busy

    # The calls for all that are ready

    def accept(self, rng):
        if not self.steps or (entry := rng.choice(self.steps)).sampled:
            return
        step, later = entry.step, self.steps[self.steps.index(entry) + 1 :]
        ready = [seq for seq in step.ready if seq in self.live]
        planned = dict(zip(step.sequences, step.seq_lens.tolist()))
        if any(len(seq) > planned[seq] or any(seq._state in e.step._open_step for e in later) for seq in ready):
            with pytest.raises(StateError, match="truncate and resolve"):
                step.accept([0] * len(ready), [0] * len(ready))
            return
        counts, lengths = [], []
        for seq in ready:
            first = next(at for at in range(len(seq), 0, -1) if at - 1 not in self.live[seq].drafts)
            if self.key_lookahead:  # Drafts that were to be computed again are drafts still.
                first = min(first, len(seq) - seq._state.count_drafts_before(len(seq)))
                self.live[seq].drafts |= set(range(first, len(seq)))
            counts.append(rng.randint(0, len(seq) - first))
            lengths.append(first + counts[-1])
            if lengths[-1] < len(seq):
                self.before_truncation(seq, lengths[-1])
        tokens = [rng.randint(0, 2) for _ in ready]
        drafts = [[rng.randint(0, 2) for _ in range(rng.randint(0, 3))] for _ in ready]
        step.accept(counts, tokens, drafts)
        entry.sampled = True
        for seq, length, token, following in zip(ready, lengths, tokens, drafts):
            self.forget_from(seq, length)
            entry.lengths_before_sampling[seq] = length
            self.note_append(seq, [token])
            self.note_append(seq, following, draft=True)

    def resolve_step(self, rng):
        if self.steps and not (entry := rng.choice(self.steps)).resolved:
            truths = [self.live[seq] for seq in entry.step.ready if seq in self.live]
            if all(truth.unknown for truth in truths):
                entry.step.resolve([truth.tokens[truth.unknown.pop(0)] for truth in truths])
                entry.resolved = True
            else:
                with pytest.raises(ValueError, match="no unknown token"):
                    entry.step.resolve([0] * len(truths))

    # KV from another engine

    def receive(self, rng):
        seq, truth = self.pick(rng)
        if not truth or not self.receives:
            return
        known = min([len(seq), *truth.unknown])
        count = rng.choice([known, max(1, known - 1), rng.randint(1, known)])
        try:
            seq.receive(count)
        except StateError:
            assert self.recurrent or seq in self.incoming or seq._state.is_admitted or self.steps
        else:
            self.incoming[seq] = Transfer(count, known - self.key_lookahead)

    def note_receivers(self):
        for seq, transfer in self.incoming.items():
            if transfer.tables is None and seq.receiving is not None:
                (truth := self.live[seq]).restart(self.epochs)
                self.victims.discard(seq)
                transfer.first, transfer.prints = seq.receiving.start, truth.fingerprints(seq.receiving.stop)
                transfer.tables = [seq.block_ids(group) for group in range(len(self.groups))]
                assert transfer.first % self.size == 0
                for kind, table in zip(self.groups, transfer.tables):
                    assert (table[first_read(kind, max(transfer.first, transfer.num_tokens)) // self.size :] >= 0).all()
                if self.appended:
                    self.appended.show(seq)
                if self.spills:
                    self.carry_out_spills()

    def deliver(self, rng):
        """End a transfer that was whole, came short or failed. What did not arrive holds anything."""
        if not self.incoming:
            return
        transfer = self.incoming.pop(seq := rng.choice(list(self.incoming)))
        count = rng.choice([transfer.num_tokens, rng.randint(0, transfer.num_tokens)]) if transfer.tables else 0
        for group, table in enumerate(transfer.tables or ()):
            own = [block for block in table[transfer.first // self.size :].tolist() if block >= 0]
            assert all(map(self.manager._tree.allocator.may_write, own)), "a block was not kept until the transfer ends"
            values = np.full(len(table) * self.size, JUNK)
            values[:count] = transfer.prints[:count] ^ group
            for column in range(transfer.first // self.size, len(table)):
                if table[column] >= 0:
                    self.device.pool[table[column]] = values[column * self.size :][: self.size]
        is_waiting = seq in self.live and seq._state.is_receiving
        num_preemptions = self.manager.stats().preemptions
        seq.received(count)
        if is_waiting and self.appended and not seq._state.is_admitted:
            assert self.groups_are_local() and self.manager.stats().preemptions == num_preemptions + 1
        if is_waiting:
            truth = self.live[seq]
            truth.most_computed = max(truth.most_computed, seq.num_computed)
            is_usable = count == transfer.num_tokens or all(kind == "full" for kind, _ in self.groups)
            if is_usable and count <= truth.hit_limit() and not truth.atomic_spans() and count <= transfer.num_keyed:
                assert seq.num_computed == max(count, transfer.first), "KV that arrived was lost"
                end = seq.num_computed * (truth.store and self.caches)
                assert self.survey_cache().has_all_read(truth.fingerprints(end), end, end), "it was not published"
