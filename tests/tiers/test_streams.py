"""The order of copies on a GPU, with streams that are simulated: work runs only when something waits for it."""

import random
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from prefixkv.pool import call_before_steps
from prefixkv.tiers._device import Device
from prefixkv.tiers._lanes import Lane
from tests.tiers.rig import Rig, ids, make_pool
from tests.tiers.test_host import chats


class Stream:
    def __init__(self, gpu):
        self.gpu, self.work, self.num_done = gpu, [], 0

    def run_until(self, end):
        with self.gpu.lock:
            while self.num_done < end:
                self.num_done += 1
                self.work[self.num_done - 1]()

    def record_event(self):
        end = len(self.work)

        def synchronize():
            self.gpu.host_waits += threading.current_thread() is threading.main_thread()
            self.run_until(end)

        return SimpleNamespace(
            query=lambda: self.num_done >= end, synchronize=synchronize, reach=lambda: self.run_until(end)
        )

    def wait_event(self, event):
        self.work.append(event.reach)

    def synchronize(self):
        self.record_event().synchronize()


class GPU:
    """Stands for `torch.cuda`."""

    def __init__(self):
        self.lock, self.local, self.host_waits = threading.RLock(), threading.local(), 0
        self.model = Stream(self)

    def current_stream(self, device=None):
        return getattr(self.local, "stream", self.model)

    @contextmanager
    def stream(self, stream):
        outer, self.local.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self.local.stream = outer


@pytest.fixture
def gpu(monkeypatch):
    gpu, forward = GPU(), Rig.forward

    def new_lane(lane, device):
        lane._device, lane._cuda, lane._stream = device, gpu, Stream(gpu)

    def launched(copy):
        def launch(device, what):
            what = what if isinstance(what, int) or hasattr(what, "shape") else list(what)
            gpu.current_stream().work.append(lambda: copy(device, what))

        return launch

    def launch_forward(rig, prompt, step, at=0):
        layout = SimpleNamespace(positions=step.positions, query_start=step.query_start, seq_lens=step.seq_lens)
        tables = step.block_tables(0).copy()
        layout.states, layout.block_tables = step.states, lambda group: tables
        gpu.model.work.append(lambda: forward(rig, prompt, layout, at))

    monkeypatch.setattr(Lane, "__init__", new_lane)
    for name in ("read", "write", "set_aside", "read_set_aside"):
        monkeypatch.setattr(Device, name, launched(getattr(Device, name)))
    monkeypatch.setattr(Rig, "forward", launch_forward)
    return gpu


def run_traffic(gpu, host):
    rng, prompts = random.Random(0), list(chats(2, 240))
    for first in range(0, len(prompts), 4):
        host.serve_together(prompts[first : first + 4])
        if rng.random() < 0.5:
            gpu.model.synchronize()
    gpu.model.synchronize()
    host.tiers.close()
    stats = host.tiers.stats()
    assert not host.faults(), "wrong KV was read"  # On the dispatcher's thread.
    return stats


@pytest.mark.parametrize("has_store", [False, True])
def test_no_copy_overtakes_what_it_depends_on(gpu, tmp_path, has_store):
    stats = run_traffic(gpu, Rig(24, host_blocks=20, store=tmp_path if has_store else None))
    assert stats.host_loaded_blocks > 100 and bool(stats.store_loaded_blocks) == has_store


def test_a_spill_into_the_rows_of_a_load_waits_for_few_of_its_copies(gpu):
    host, prompt = Rig(50, host_blocks=40), ids(1, 161)
    host.serve(prompt), host.evict_all(), host.serve(ids(201, 237))  # Nine blocks are cached, and the tier is full.
    with host.manager.open(prompt) as loading, host.manager.open([5] * 8, max_cached=0) as other:
        for _ in ("lookup", "load"):
            host.manager.plan([loading]).commit(), host.tiers.pump()
        lane = host.tiers._worker._host._background._stream
        host.manager.plan([other]).abort(), gpu.model.synchronize()
        assert host.tiers.stats().host_saved_blocks == 41 and len(lane.work) - lane.num_done == 32
    host.tiers.close()


def test_a_step_on_another_stream_than_its_plan_waits_for_spills_too(gpu):
    host = Rig(8, host_blocks=6)
    host.serve(ids(1, 25)), host.serve(ids(41, 65))
    call_before_steps(host.pool, host.tiers._worker._host._spill_lane.hold_up_caller)  # As for a pool on a GPU.
    gpu.model.synchronize()
    with gpu.stream(Stream(gpu)):
        seq = host.manager.open(ids(81, 112), max_cached=0, store=False)
        step = host.manager.plan([seq])
    host.pool.prepare(step.layout), host.forward(ids(81, 112), step)
    gpu.model.synchronize(), step.commit(), seq.close()
    assert host.serve(ids(41, 65)) == 24
    gpu.model.synchronize(), host.tiers.close()


def test_the_simulation_catches_a_missing_wait(gpu, monkeypatch):
    monkeypatch.setattr(Lane, "before_caller_goes_on", Lane.after_caller)
    with pytest.raises(AssertionError, match="wrong KV"):
        run_traffic(gpu, Rig(24, host_blocks=20))


@pytest.mark.parametrize("has_store", [False, True])
def test_a_spill_blocks_no_thread_and_waits_for_no_other_copy(gpu, tmp_path, has_store):
    host = Rig(8, host_blocks=6, store=tmp_path if has_store else None)
    for prompt in (ids(1, 13), ids(21, 33), ids(41, 53), ids(41, 53), ids(61, 65)):
        host.serve(prompt)
    tier, before = host.tiers._worker._host, host.tiers.stats().host_saved_blocks
    tier._background._stream.work.append(lambda: pytest.fail("it waited for a copy that it does not depend on"))
    gpu.host_waits = 0
    with host.manager.open(ids(81, 112), max_cached=0, store=False) as seq, host.manager.plan([seq]) as step:
        host.forward(ids(81, 112), step)
    assert (gpu.host_waits, host.tiers.stats().host_saved_blocks > before) == (0, True)
    gpu.model.synchronize()
    tier._background._stream.work.pop()
    assert host.serve(ids(41, 53)) == 12
    gpu.model.synchronize(), host.tiers.close()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_cuda_streams(tmp_path):
    host = Rig(pool=make_pool(24, device="cuda"), host_blocks=20, store=tmp_path)
    for prompt in chats(2):
        host.serve(prompt)
    host.tiers.close()
    assert host.tiers.stats().host_loaded_blocks and not host.faults()
