"""SGLang's radix caches over its paged allocator, which runs on the CPU here and on the GPU in production."""

import sys
from array import array
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock

import torch
import transformers.utils

from benchmarks.drivers import POOL_TOKENS


class FakeTorchvision(MetaPathFinder, Loader):
    """SGLang imports torchvision on the way to its cache, and a CPU build of torch cannot load it."""

    def find_spec(self, name, *_):
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] == "torchvision" else None

    def create_module(self, spec):
        return MagicMock(__name__=spec.name, __spec__=spec, __path__=[])

    def exec_module(self, module):
        """A mock has nothing to run."""


transformers.utils.is_torchvision_available()  # It remembers the true answer.
sys.meta_path.append(FakeTorchvision())

from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator  # noqa: E402
from sglang.srt.mem_cache.base_prefix_cache import EvictParams, InsertParams, MatchPrefixParams  # noqa: E402
from sglang.srt.mem_cache.cache_init_params import CacheInitParams  # noqa: E402
from sglang.srt.mem_cache.kv.plan import TreeSlot  # noqa: E402
from sglang.srt.mem_cache.radix_cache import RadixCache, RadixKey  # noqa: E402
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache  # noqa: E402


class Sglang:
    def __init__(self, block_size=16, rust=True):
        self.block_size, self.rust = block_size, rust
        self.pages = PagedTokenToKVPoolAllocator(POOL_TOKENS, block_size, torch.float16, "cpu", None, False)
        if rust:
            options = {"tree_slots": (TreeSlot(component="FULL", family="token"),), "tree_core_backend": "rust"}
            self.tree = UnifiedRadixCache(CacheInitParams(False, None, self.pages, block_size, **options))
        else:
            self.tree = RadixCache.create_simulated(mock_allocator=self.pages, page_size=block_size)

    def native(self, tokens):
        return array("q", tokens.astype("q").tobytes())

    def serve(self, tokens):
        tree, ids = self.tree, tokens if isinstance(tokens, array) else array("q", tokens)
        found = tree.match_prefix(MatchPrefixParams(key=RadixKey(ids[:-1])))
        node, cached = found.last_device_node, found.device_prefix_len
        lock = tree.inc_lock_ref(node)
        fresh = len(ids) - len(ids) % self.block_size - cached
        lacking = fresh - self.pages.available_size()
        if lacking > 0:
            tree.evict(EvictParams(num_tokens=lacking))
        slots = torch.cat([tree.path_device_indices(node), self.pages.alloc(fresh)])
        tree.insert(InsertParams(key=RadixKey(ids), value=slots, prev_prefix_len=cached))
        if self.rust:
            tree.dec_lock_ref(node, lock.to_dec_params())
        else:
            tree.dec_lock_ref(node)
        return cached
