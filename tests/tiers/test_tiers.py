"""What every tier must do."""

import fcntl
import gc
import multiprocessing
import pickle
import random
import threading
import weakref

import pytest
import torch

from prefixkv import Adapter, BlockManager, InvalidTypeError, InvalidValueError, Media, Prompt, StateError
from prefixkv.tiers import Tiers, TierWorker
from tests.core.helpers import Stepped
from tests.tiers.rig import PATIENCE, Rig, files, fill, ids, logged, make_pool, until

PROMPT = ids(1, 13)


def test_evicted_blocks_come_back(rig, tier):
    host = rig(**tier)
    assert host.serve(PROMPT) == 0
    assert host.tiers.flush()
    assert (host.hit(PROMPT), host.hit([*ids(1, 6), *ids(50, 60)]), host.hit(ids(2, 14))) == (12, 4, 0)
    stats = host.tiers.stats()
    assert stats.host_loaded_blocks + stats.store_loaded_blocks == host.manager.stats().loaded_blocks == 4
    assert (stats.host_saved_blocks + stats.store_saved_blocks, host.faults()) == (3, {})


def test_a_load_continues_a_hit_in_the_pool(rig, store):
    fill(store, ids(1, 21))
    host = rig(store=store)
    assert (host.serve(ids(1, 9)), host.serve(ids(1, 21))) == (8, 20)
    assert host.manager.stats().loaded_blocks == 5


def test_a_prefix_of_many_batches(rig, store):
    wide = {"num_blocks": 24, "num_kv_heads": 32, "head_dim": 256}
    fill(store, ids(1, 81), pool=make_pool(**wide))
    assert rig(pool=make_pool(**wide), store=store).serve(ids(1, 81)) == 80


def described(**changes):
    return Prompt(PROMPT, **{"adapter": Adapter("a", 1), "salt": "s", "media": [Media(1, 2, b"A")]} | changes)


def test_keys_cover_all_that_kv_depends_on(rig, store):
    fill(store, described())
    host = rig(store=store)
    changes = [{"adapter": other} for other in (Adapter("a", 2), Adapter("b", 1), None)]
    changes += [{"salt": "t"}, {"salt": None}, {"media": [Media(1, 2, b"B")]}, {"media": [Media(2, 2, b"A")]}]
    assert [host.hit(described(**change)) for change in changes] == [0] * len(changes)
    # Each of these pools has blocks of the same size, so only the key keeps them apart.
    pools = [{"k_scale": 2.0}, {"page_layout": "NHD"}, {"dtype": torch.bfloat16, "head_dim": 16}]
    strangers = [{"model": "other"}, {"shard": (0, 2)}, *({"pool": make_pool(**pool)} for pool in pools)]
    assert [rig(store=store, **other).hit(described()) for other in strangers] == [0] * len(strangers)
    assert host.hit(described()) == rig(20, store=store).hit(described()) == 12


def test_a_window_group_loads_only_its_last_window(rig, tier):
    host = rig(pool=make_pool(16, layer_windows=[None, 4]), **tier)
    host.serve(ids(1, 21), max_tokens=6)
    assert host.hit(ids(1, 21)) == 20
    assert host.manager.stats().loaded_blocks == 5 + 1
    assert host.hit(ids(1, 10)) == 8


def test_attention_over_restored_fp8_blocks_equals_that_over_the_originals(rig, tier):
    host = rig(pool=make_pool(kv_dtype=torch.float8_e4m3fn, k_scale=0.5, v_scale=2.0), **tier)
    qkv = torch.randn(2, 3, 13, 1, 8, generator=torch.Generator().manual_seed(0))

    def last_row():
        with host.manager.open(PROMPT) as seq:
            while seq.num_pending:
                with host.manager.plan([seq]) as step:
                    if step.sequences:
                        batch = host.pool.prepare(step.layout)
                        out = [batch.attend(layer, *qkv[layer][:, batch.positions])[-1] for layer in range(2)]
                host.tiers.pump(wait=True)
        assert host.tiers.flush()
        return seq.num_cached, torch.stack(out)

    cold = last_row()
    host.evict_all()
    warm = last_row()
    assert (cold[0], warm[0]) == (0, 12)
    torch.testing.assert_close(warm[1], cold[1])


@pytest.mark.parametrize("name, left", [({"salt": "s"}, 0), ({"adapter": "a"}, 0), ({"media": b"A"}, 4)])
def test_invalidate_deletes_what_depends_on_the_name(rig, tier, name, left):
    host, target = rig(**tier), described(media=[Media(5, 2, b"A")])
    host.serve(target), host.serve(PROMPT), host.tiers.flush()
    assert host.hit(target) == 12
    host.manager.invalidate(**name)
    assert host.tiers.flush()
    assert host.tiers.stats().deleted_blocks == 3 - left // 4
    for each in [host, *([rig(**tier)] if "store" in tier else [])]:
        assert (each.hit(target), each.hit(PROMPT)) == (left, 12)


def test_what_is_saved_after_a_drop_replaces_what_was_there(rig, tier):
    host = rig(**tier)
    for host.version in range(5):
        assert (host.serve(PROMPT), host.hit(PROMPT)) == (0, 12)
        host.manager.clear()


def test_a_paused_store_is_neither_read_nor_written(rig, store):
    fill(store, PROMPT)
    host, other = rig(store=store, host_blocks=64), ids(21, 33)
    host.tiers.pause_store()
    assert (host.hit(PROMPT), host.serve(other), host.hit(other)) == (0, 0, 12)
    assert host.tiers.flush()
    assert rig(store=store).hit(other) == 0
    host.tiers.resume_store()
    assert host.hit(PROMPT) == 12


def test_invalidate_reaches_a_paused_store_under_its_former_model(rig, store):
    fill(store, described(), PROMPT)
    host = rig(store=store)
    host.tiers.pause_store()
    host.manager.clear(model="only in this process")
    host.manager.invalidate(salt="s")
    assert host.tiers.flush()
    other = rig(store=store)
    assert (other.hit(described()), other.hit(PROMPT)) == (0, 12)


def test_new_weights_leave_the_store_to_other_processes(rig, store):
    fill(store, PROMPT, model="bystander")
    host = rig(store=store, host_blocks=64)
    host.serve(PROMPT)
    host.manager.clear(model="new")
    assert host.tiers.flush()
    assert (host.tiers.stats().host_used_blocks, host.hit(PROMPT), rig(store=store).hit(PROMPT)) == (0, 0, 12)
    with pytest.raises(InvalidValueError, match="cannot be empty"):
        host.manager.clear(model="")
    host.manager.clear(model="m"), host.manager.clear(), host.tiers.flush()
    assert (rig(store=store).hit(PROMPT), rig(store=store, model="bystander").hit(PROMPT)) == (0, 12)


def test_a_sequence_closed_during_its_load(rig, store, caplog):
    fill(store, PROMPT)
    host = rig(store=store)
    for number in (1, 2):
        host.evict_all()
        seq = host.manager.open(PROMPT)
        for _ in ("lookup", "load"):
            host.tiers.pump(wait=True)
            with host.manager.plan([seq]) as step:
                assert step.waiting == [seq]
        seq.close()
        assert host.manager.stats().held_blocks == 3
        host.tiers.flush()
        assert (host.manager.stats().held_blocks, host.serve(PROMPT)) == (0, 12)
        assert (host.hit(PROMPT), host.faults(), len(logged(caplog))) == (12, {"abandoned": number}, 1)


def interrupt(*arguments):
    raise KeyboardInterrupt


def test_an_interrupt_during_a_spill_loses_no_transfer(rig, tmp_path, monkeypatch):
    fill(tmp_path, PROMPT)
    host = rig(4, store=tmp_path, host_blocks=1)
    host.serve(ids(21, 36))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("prefixkv.tiers._device.Device.read", interrupt)
        host.serve(PROMPT)
    assert host.tiers.flush()
    assert host.manager.stats().held_blocks == 0
    assert host.serve(PROMPT) == 12


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_spill_that_an_interrupt_held_up_is_copied_before_a_later_step(rig, monkeypatch):
    host = rig(4, host_blocks=3)
    host.serve(ids(41, 53)), host.serve(PROMPT)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Tiers, "_hand_over", interrupt)
        patch.setattr(host.tiers._transfers._spiller, "notify", host.tiers._hand_over)
        host.serve(ids(21, 36), max_cached=0)
    gc.collect()
    host.serve(ids(21, 36), max_cached=0, store=False)  # It evicts nothing, and overwrites what was evicted.
    assert host.serve(PROMPT) == 12


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("call", ["flush", "close", "pump", "pause_store", "invalidate", "clear", "serve"])
def test_a_forked_process_is_refused(rig, tier, call):
    host = rig(**tier)
    host.serve(tenant := Prompt(PROMPT, salt="s"))
    calls = {
        "invalidate": lambda: host.manager.invalidate(salt="s"),
        "clear": host.manager.clear,
        "serve": lambda: host.serve(ids(21, 33)),
    }

    def in_child():
        with pytest.raises(StateError, match="fork"):
            (calls.get(call) or getattr(host.tiers, call))()
        assert host.manager.probe(tenant).num_cached == 12

    child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
    child.start(), child.join(PATIENCE)
    assert (child.exitcode, host.hit(tenant)) == (0, 12)


@pytest.mark.parametrize("drop", [lambda manager: manager.invalidate(salt="s"), lambda manager: manager.clear()])
def test_an_idle_host_deletes_without_a_pump(rig, tmp_path, drop):
    fill(tmp_path, described())
    host = rig(store=tmp_path)
    with open(tmp_path / "prefixkv/usage") as usage:
        fcntl.flock(usage, fcntl.LOCK_EX)  # Holds the deletion up.
        drop(host.manager)
        assert (host.tiers.stats().pending_drops, len(files(tmp_path))) == (1, 3)
    until(lambda: not host.tiers.stats().pending_drops)
    assert not files(tmp_path)


@pytest.mark.parametrize("windows", [None, [None, 6]])
def test_random_traffic_through_small_tiers_never_reads_wrong_kv(rig, tmp_path, windows):
    pool, rng = make_pool(14, layer_windows=windows), random.Random(0)
    host = rig(pool=pool, host_blocks=6, store=tmp_path, store_bytes=60 * pool.bytes_per_block)
    for _ in range(150):
        tokens = [rng.randint(0, 5)] * 9 + [rng.randint(0, 1)] * rng.randint(0, 18)
        host.serve(tokens, max_tokens=rng.choice([None, 5]))
        if rng.random() < 0.04:
            host.manager.clear()
            host.version += 1
    stats = host.tiers.stats()
    assert stats.host_loaded_blocks and stats.store_loaded_blocks and not host.faults()


def test_a_failed_copy_is_a_miss(rig, tier, monkeypatch):
    def fail(*arguments):
        raise RuntimeError("the device is on fire")

    host = rig(**tier)
    with monkeypatch.context() as patch:
        patch.setattr("prefixkv.tiers._device.Device.read", fail)
        host.serve(PROMPT)
        assert host.hit(PROMPT) == 0
    host.serve(PROMPT), host.tiers.flush()
    with monkeypatch.context() as patch:
        patch.setattr("prefixkv.tiers._device.Device.write", fail)
        assert host.hit(PROMPT) == 0
    assert (host.hit(PROMPT), set(host.faults())) == (12, {"copy"})


def test_copies_through_torch_equal_those_through_numpy(rig, tmp_path):
    """A pool on an accelerator takes this path."""
    fill(tmp_path, PROMPT)
    host = rig(store=tmp_path, host_blocks=16)
    host.tiers._worker._dispatcher._device._array = None
    assert (host.hit(PROMPT), host.serve(ids(21, 33)), host.hit(ids(21, 33)), host.faults()) == (12, 0, 12, {})


def test_a_worker_needs_only_pickled_transfers(tmp_path):
    manager, pool = BlockManager(8, 4, model="m"), make_pool()
    queue = manager.transfers()
    with manager.open(PROMPT, max_cached=0) as seq, manager.plan([seq]):
        pass
    [save] = pickle.loads(pickle.dumps(queue.take()))
    with TierWorker(make_pool(2), host_blocks=1) as small, pytest.raises(InvalidValueError, match="num_blocks=2"):
        small.submit(save)
    with TierWorker(pool, store=tmp_path) as worker:
        assert worker.poll(wait=True) == {}
        worker.submit(save)
        assert worker.poll(wait=True) == {save.id: [True] * 3}
        with pytest.raises(InvalidTypeError, match="Transfer"):
            worker.submit("save")
    assert worker.stats().store_saved_blocks == 3
    with pytest.raises(StateError, match="closed"):
        worker.submit(save)


def test_a_worker_shares_no_store_between_unnamed_models(tmp_path):
    manager = BlockManager(8, 4)
    queue = manager.transfers()
    for options in ({}, {"max_cached": 0}):
        with manager.open(PROMPT, **options) as seq, manager.plan([seq]):
            pass
    lookup, save = queue.take()
    with TierWorker(make_pool(), store=tmp_path) as stored, TierWorker(make_pool(), host_blocks=4) as private:
        for transfer in (save, lookup):
            with pytest.raises(InvalidValueError, match="model="):
                stored.submit(transfer)
            private.submit(transfer)
            assert (stored.poll(wait=True), private.poll(wait=True)) == ({}, {transfer.id: [True] * 3})
    assert not files(tmp_path)


def test_close_frees_the_host_tier(rig):
    host = rig(host_blocks=8)
    memory = weakref.ref(host.tiers._worker._host._rows)
    assert (host.serve(PROMPT), host.hit(PROMPT)) == (0, 12)
    host.tiers.close()
    assert (memory(), host.tiers.stats().host_loaded_blocks) == (None, 3)


@pytest.mark.parametrize("name", ["kv-cache", "./localhost:6379", "runs/12:30", "model@main"])
def test_a_relative_path_is_a_directory(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    fill(name, PROMPT)
    assert len(files(tmp_path / name)) == 3


def test_the_manager_goes_on_after_close(rig, store):
    before, host = set(threading.enumerate()), rig(store=store)
    with pytest.raises(StateError, match="already"):
        Tiers(host.manager, host.pool, host_blocks=4)
    host.serve(PROMPT)
    host.tiers.close(), host.tiers.close()
    assert set(threading.enumerate()) <= before
    assert (host.serve(PROMPT), host.hit(PROMPT)) == (12, 0)
    host.tiers = Tiers(host.manager, host.pool, store=store)
    assert host.hit(PROMPT) == 12


def test_tiers_that_are_never_closed_do_not_keep_the_pool(tmp_path):
    before, host = set(threading.enumerate()), Rig(store=tmp_path, host_blocks=4)
    host.serve(PROMPT)
    device = weakref.ref(host.tiers._worker._dispatcher._device)
    del host
    until(lambda: gc.collect() >= 0 and device() is None and set(threading.enumerate()) <= before)


@pytest.mark.parametrize(
    "options, error, cause",
    [
        ({"host_blocks": 0}, InvalidValueError, "no tier"),
        ({"host_blocks": -1}, InvalidValueError, "host_blocks"),
        ({"host_blocks": "8"}, InvalidTypeError, "host_blocks"),
        ({"store": 5}, InvalidTypeError, "path or a URL"),
        ({"store": ""}, InvalidValueError, "directory's path"),
        ({"store": "s3://bucket"}, InvalidValueError, "redis://"),
        ({"store": "redis:/localhost"}, InvalidValueError, "redis://"),
        ({"store": "localhost:6379"}, InvalidValueError, "redis://"),
        ({"store": ":secret@127.0.0.1:6379/0"}, InvalidValueError, "redis://"),
        ({"store": __file__}, InvalidValueError, "directory"),
        ({"store": __file__ + "/below"}, InvalidValueError, "directory"),
        ({"store_bytes": 100}, InvalidValueError, "store_bytes"),
        ({"queue_bytes": 100}, InvalidValueError, "queue_bytes"),
        ({"shard": 1}, InvalidTypeError, "world_size"),
        ({"shard": (2, 2)}, InvalidValueError, "rank"),
        ({"timeout": 0}, InvalidValueError, "timeout"),
        ({"timeout": float("nan")}, InvalidValueError, "timeout"),
        ({"timeout": None}, InvalidTypeError, "timeout"),
    ],
)
def test_a_bad_option_is_named_and_changes_nothing(options, error, cause):
    manager, pool = BlockManager(8, 4, model="m"), make_pool()
    with pytest.raises(error, match=cause):
        Tiers(manager, pool, **{"host_blocks": 4} | options)
    with manager.open(PROMPT) as seq, manager.plan([seq]) as step:
        assert step.ready == [seq]


@pytest.mark.parametrize(
    "options, error, cause",
    [
        ({"model": ""}, InvalidValueError, "model="),
        ({"block_size": 8}, InvalidValueError, "block_size=4"),
        ({"num_blocks": 9}, InvalidValueError, "num_blocks=8"),
        ({"windows": (8,)}, InvalidValueError, r"groups=\(Full\(\),\)"),
        ({"groups": [Stepped(8)]}, InvalidValueError, r"groups=\(Full\(\),\)"),
        ({"prefix_cache": False}, StateError, "prefix_cache"),
    ],
)
def test_a_manager_that_does_not_suit_is_refused(tmp_path, options, error, cause):
    manager = BlockManager(**{"num_blocks": 8, "block_size": 4, "model": "m"} | options)
    with pytest.raises(error, match=cause):
        Tiers(manager, make_pool(), store=tmp_path)
