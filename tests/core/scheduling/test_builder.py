import gc
import random

import numpy as np
import pytest

from prefixkv import InvalidTypeError, InvalidValueError, Media, Prompt, Recurrent, StateError
from tests.core.helpers import P, hit, ids, make, run, start, warm


def test_a_chunk_starts_after_the_hit_and_its_blocks_are_valid_at_once():
    manager = make()
    warm(manager, ids(1, 9))
    with manager.open(ids(1, 20)) as seq, manager.open(ids(31, 33)) as other:
        builder = manager.begin_step()
        assert manager.probe(seq).num_cached == 8
        assert builder.add(other, 3) and builder.add(seq, 5)
        blocks = seq.block_ids().tolist()
        with builder.finish() as step:
            assert (step.sequences, step.ready) == ([other, seq], [other])
            assert step.positions.tolist() == [0, 1, 2, 8, 9, 10, 11, 12]
            assert step.block_tables()[1].tolist() == blocks and len(blocks) == 4
        assert (manager.probe(seq).num_cached, manager.probe(seq).blocks_needed, seq.num_cached) == (13, 1, 8)


def test_probing_a_sequence_heeds_its_cap_and_its_later_tokens():
    manager = make()
    warm(manager, ids(1, 17))
    with manager.open(ids(1, 17), max_cached=9) as capped, manager.open(ids(1, 5)) as grown:
        grown.append(ids(6, 13))
        assert [manager.probe(seq).num_cached for seq in (capped, grown)] == [8, 12]


def test_it_neither_waits_for_a_twin_nor_skips_ahead():
    manager = make()
    with manager.open(ids(1, 17)) as first, manager.open(ids(1, 17)) as second:
        for counts, positions in (((17, 4), range(4)), ((0, 4), range(4, 8))):
            builder = manager.begin_step()
            assert all(builder.add(seq, n) for seq, n in zip((first, second), counts) if n)
            with builder.finish() as step:
                assert step.positions[-4:].tolist() == list(positions)


def test_a_refusal_changes_nothing_and_a_preemption_makes_room():
    manager = make(4)
    warm(manager, ids(41, 44))
    with start(manager, ids(1, 12)) as victim, manager.open(ids(21, 28)) as seq:
        builder, before = manager.begin_step(), manager.stats()
        assert not builder.add(seq, 8)
        assert (manager.stats(), seq.num_pending, len(seq.block_ids())) == (before, 8, 0)
        victim.preempt()
        assert builder.add(seq, 8)
        builder.finish().commit()
        assert seq.num_computed == 8


@pytest.mark.parametrize("leave", ["remove", "preempt", "close"])
def test_what_leaves_the_builder_is_neither_run_nor_published(leave):
    manager = make(max_running=1)
    with manager.open(ids(1, 9)) as seq, manager.open(ids(21, 25)) as other:
        builder = manager.begin_step()
        assert builder.add(seq, 9) and not builder.add(other, 5)  # There is one index.
        builder.remove(seq) if leave == "remove" else getattr(seq, leave)()
        assert manager.stats().held_blocks == 0 and builder.add(other, 5)
        with builder.finish() as step:
            assert (step.sequences, step.seq_indices.tolist()) == ([other], [0])
    assert (hit(manager, ids(1, 9)), hit(manager, ids(21, 25))) == (0, 4)


def test_the_ids_of_an_added_sequence_stay_though_a_commit_finds_them_to_be_duplicates():
    manager = make()
    with manager.open(ids(1, 9)) as first, manager.open(ids(1, 9)) as second:
        builder = manager.begin_step()
        assert builder.add(first, 8) and builder.add(second, 8)
        step, builder = builder.finish(), manager.begin_step()
        assert builder.add(second, 1)
        shown = second.block_ids().tolist()
        step.commit()
        with builder.finish() as step:
            assert step.block_tables()[0].tolist() == shown and manager.stats().held_blocks == 5


def test_removing_a_fork_puts_its_shared_tail_back():
    manager = make()
    with start(manager, ids(1, 6)) as parent, parent.fork() as child:
        parent.append(7), child.append(8)
        shared, builder = child.block_ids().tolist(), manager.begin_step()
        assert builder.add(child, 1) and builder.add(parent, 1)
        builder.remove(child)
        assert child.block_ids().tolist() == shared == parent.block_ids().tolist()
        assert builder.add(child, 1)
        with builder.finish() as step:
            assert step.copies.tolist() == [[shared[1], child.block_ids()[1]]]


def test_removing_a_sequence_keeps_its_recurrent_state():
    manager = make(recurrent=Recurrent(1), max_running=2)
    with start(manager, ids(1, 6)) as seq:
        seq.append(7)
        builder = manager.begin_step()
        assert builder.add(seq, 1)
        builder.remove(seq)
        assert builder.finish().sequences == []
        step = run(manager, seq)
        assert (step.positions.tolist(), len(step.states.zeros), len(step.states.loads)) == ([6], 0, 0)


def test_a_host_that_ends_chunks_at_resume_points_gets_hybrid_hits():
    manager = make(recurrent=Recurrent(1), max_running=2)
    with manager.open(ids(1, 60), resume_at=[20]) as seq:
        while seq.num_pending:
            builder = manager.begin_step()
            assert builder.add(seq, (seq.next_resume_point or len(seq)) - manager.probe(seq).num_cached)
            builder.finish().commit()
    assert hit(manager, [*ids(1, 22), 0]) == 20


@pytest.mark.parametrize("options", [{}, {"windows": (None, 6)}, {"partial_hits": True, "max_running": 6}])
def test_it_gives_the_arrays_that_plan_gives(options):
    rng, managers = random.Random(0), [make(400, **options) for _ in range(2)]
    sequences = [[], []]
    for _ in range(40):
        if len(sequences[0]) < 5:
            prompt = ids(1, rng.randint(1, 12)) + [rng.randint(100, 10**6) for _ in range(rng.randint(1, 9))]
            for manager, listed in zip(managers, sequences):
                listed.append(manager.open(prompt))
        planned, builder = managers[0].plan(sequences[0], lookahead=2), managers[1].begin_step(lookahead=2)
        for seq, count in zip(planned.sequences, np.diff(planned.query_start)):
            assert builder.add(sequences[1][sequences[0].index(seq)], count)
        steps = planned, builder.finish()
        for name in ("token_ids", "positions", "query_start", "seq_lens", "logit_rows"):
            assert np.array_equal(*(getattr(step, name) for step in steps))
        assert len(steps[0].copies) == len(steps[1].copies)
        tokens, ends = [rng.randint(100, 10**6) for _ in planned.ready], rng.random() < 0.3
        for step, listed in zip(steps, sequences):
            step.append(tokens), step.commit()
            if ends:
                listed.pop(0).close()
        assert managers[0].stats() == managers[1].stats()
    for seq in sequences[0] + sequences[1]:
        seq.close()


def test_it_loads_from_tiers_only_when_asked():
    manager = make()
    queue = manager.transfers()
    with manager.open(ids(1, 13)) as seq:
        for kind in ("lookup", "load"):
            builder = manager.begin_step()
            assert builder.waits_for_tiers(seq) and not builder.finish().sequences
            [transfer] = queue.take()
            assert transfer.kind == kind
            queue.finish(transfer.id, [True] * 3)
        builder = manager.begin_step()
        assert not builder.waits_for_tiers(seq) and builder.add(seq, 1)
        with builder.finish() as step:
            assert step.positions.tolist() == [12]


def test_bad_calls_name_their_cause_and_change_nothing():
    manager = make()
    image = Prompt([1, P, P, P, 2], media=[Media(1, 3, b"a", atomic=True)])
    with manager.open(image) as seq, manager.open([5]) as added, make().open([1]) as foreign:
        builder = manager.begin_step()
        assert builder.add(added, 1)
        before = manager.stats()
        for error, message, call in [
            (InvalidValueError, "has 5 tokens from position 0", lambda: builder.add(seq, 6)),
            (InvalidValueError, "n must be from 1", lambda: builder.add(seq, 0)),
            (InvalidTypeError, "n must be an int", lambda: builder.add(seq, True)),
            (InvalidValueError, r"inside the atomic span or drafts \[1, 4\)", lambda: builder.add(seq, 2)),
            (InvalidValueError, "added already", lambda: builder.add(added, 1)),
            (InvalidValueError, "another manager", lambda: builder.add(foreign, 1)),
            (InvalidValueError, "another manager", lambda: manager.probe(foreign)),
            (InvalidTypeError, "a sequence from open", lambda: builder.add([1, 2], 1)),
            (InvalidValueError, "not in this step", lambda: builder.remove(seq)),
            (StateError, "open builder", added.fork),
            (StateError, "open builder", lambda: added.truncate(1)),
            (StateError, "builder is open", manager.begin_step),
            (StateError, "builder is open", lambda: manager.plan([seq])),
        ]:
            with pytest.raises(error, match=message):
                call()
        assert manager.stats() == before
        builder.finish().commit()
        for call in (builder.finish, lambda: builder.add(seq, 1)):
            with pytest.raises(StateError, match="has finished"):
                call()


def test_aborting_an_earlier_step_aborts_the_builder():
    manager = make()
    with manager.open(ids(1, 12)) as seq:
        step, builder = manager.plan([seq], max_tokens=4), manager.begin_step()
        assert builder.add(seq, 4)
        step.abort()
        assert (seq.num_pending, manager.stats().held_blocks) == (12, 0)
        with pytest.raises(StateError, match="aborted"):
            builder.finish()


def test_a_dropped_builder_is_aborted_by_the_next_plan():
    manager = make()
    with manager.open(ids(1, 12)) as seq:
        with pytest.warns(ResourceWarning, match="builder was dropped"):
            manager.begin_step().add(seq, 4)
            gc.collect()
        assert run(manager, seq).positions.tolist() == list(range(12))
