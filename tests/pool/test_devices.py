"""What only a GPU would otherwise show: torch's default device, pinned memory and the tiers' side stream."""

import contextlib
import mmap
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from prefixkv import BlockManager
from prefixkv.attention import paged_attention
from prefixkv.errors import InvalidValueError
from prefixkv.pool import view_blocks
from prefixkv.tiers._device import Device
from prefixkv.tiers._lanes import Lane
from tests.attention.cases import Case, assert_close
from tests.pool.host import KV_HEADS, make_pool


def elsewhere():
    """Stands for `torch.set_default_device("cuda")`: a tensor made without a device is not on the host."""
    return torch.device("meta")


def test_block_copies_ignore_the_default_device():
    pool, manager = make_pool(), BlockManager(64, 4)
    parent = manager.open([1, 2])
    with manager.plan([parent]) as step:
        pool.prepare(step.layout).attend(0, *torch.ones(3, 2, KV_HEADS, 32))
        step.append([3])
    with manager.plan([parent, parent.fork()]) as step, elsewhere():
        pool.prepare(step.layout)
        [(source, destination)] = step.layout.copies.tolist()
    assert pool.read_blocks([source]).any() and torch.equal(*pool.read_blocks([source, destination]))


def test_shared_prefixes_ignore_the_default_device():
    arguments, options, expected, _ = Case([(40, 1), (41, 1)], prefixes={1: (0, 2)}).build()
    with elsewhere():
        got = paged_attention(*arguments, **options)
    assert_close(got, expected)


def test_the_engine_ignores_the_default_device():
    pytest.importorskip("transformers")
    from tests.hf.helpers import run, small_engine, tiny, tokens

    def generate(model):
        return run(small_engine(model), tokens(22), repetition_penalty=1.5).token_ids

    model = tiny(eos_token_id=271)
    with elsewhere():
        got = generate(model)
    assert got == generate(model)


@pytest.mark.parametrize("kind", ["kimi_linear", "llama4_text"])
def test_so_do_its_states_latents_sampling_and_scoring(kind):
    pytest.importorskip("transformers")
    from prefixkv.hf import Request
    from tests.hf.helpers import small_engine, tokens
    from tests.hf.sweep.tiny import tiny_model

    def generate(model):
        engine, options = small_engine(model), {"temperature": 1, "top_k": 9, "top_p": 0.9, "seed": 0, "logprobs": 1}
        results = engine.generate([Request(tokens(22), max_new_tokens=3, n=2, prompt_logprobs=0, **options)])
        return results, engine.score(tokens(22), [tokens(3), tokens(5, 1)])

    model = tiny_model(kind)
    with elsewhere():
        got = generate(model)
    assert got == generate(model)


@pytest.fixture
def pinning(monkeypatch):
    """A `Device` that believes it is on a GPU, and a CUDA runtime that records what is pinned."""
    runtime = SimpleNamespace(pinned={}, error=0)

    def register(address, size, flags):
        if not runtime.error:
            runtime.pinned[address] = size
        return runtime.error

    runtime.cudaHostRegister, runtime.cudaHostUnregister = register, runtime.pinned.pop
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "device", lambda device: contextlib.nullcontext())
    device = Device(make_pool())
    device._is_cuda = True
    return device, runtime


def test_the_host_tier_pins_only_its_size_and_only_while_it_is_used(pinning):
    device, runtime = pinning
    rows = device.allocate(5)
    assert rows.shape == (5, device.block_bytes) and rows.ctypes.data % mmap.PAGESIZE == 0
    assert runtime.pinned == {rows.ctypes.data: rows.nbytes}
    row = rows[3]
    del rows
    assert runtime.pinned
    del row
    assert not runtime.pinned


def test_memory_that_cannot_be_pinned_is_reported_once(pinning, monkeypatch):
    def launch(*size, device):
        """torch reads CUDA's last error after each kernel, which clears it."""
        runtime.error = 0
        raise RuntimeError("CUDA error: out of memory")

    device, runtime = pinning
    runtime.error = 2
    monkeypatch.setattr(torch, "ones", launch)
    with pytest.raises(InvalidValueError, match="lower host_blocks"):
        device.allocate(5)
    assert not runtime.error, "the next unrelated call would report it"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("pinned", [True, False])
def test_tier_copies_wait_for_the_cuda_kernels_before_them(pinned):
    pool = make_pool(device="cuda")
    device, lane = Device(pool), Lane(pool.device)
    rows = device.allocate(2) if pinned else np.empty((2, device.block_bytes), np.uint8)
    assert torch.from_numpy(rows).is_pinned() == pinned
    data = torch.randint(1, 256, view_blocks(pool).shape, dtype=torch.uint8, device="cuda")
    torch.cuda._sleep(10**8)  # a copy that did not wait would read zeros
    view_blocks(pool).copy_(data)
    with lane.after_caller():
        device.read(zip([7, 2], rows))
    lane.synchronize()
    expected = pool.read_blocks([7, 2])
    assert torch.equal(torch.from_numpy(rows), expected)
    with lane.before_caller_goes_on():
        device.write(zip([0, 1], rows))
    assert torch.equal(pool.read_blocks([0, 1]), expected)
