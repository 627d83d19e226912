"""vLLM's v1 `KVCacheManager`, called as its scheduler calls it. It builds no slots or dense tables."""

import torch
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup, ManagerConfig
from vllm.v1.request import Request

from benchmarks.drivers import POOL_TOKENS


class Vllm:
    def __init__(self, block_size=16, algorithm="xxhash"):
        function = get_hash_fn_by_name(algorithm)
        kv_cache_utils.init_none_hash(function)
        self.hasher = kv_cache_utils.get_request_block_hasher(block_size, function)
        self.sampling = SamplingParams()
        self.served = 0
        layers = {"layer": AttentionSpec(block_size=block_size, num_kv_heads=1, head_size=1, dtype=torch.float16)}
        group = KVCacheGroup(layers, ManagerConfig(FullAttentionManager, FullAttentionManager.Params()), block_size)
        null_block = 1
        config = KVCacheConfig(POOL_TOKENS // block_size + null_block, [], [group])
        self.manager = KVCacheManager(config, 2**20, block_size, block_size)

    def native(self, tokens):
        return tokens.copy()

    def admit(self, tokens):
        self.served += 1
        request = Request(str(self.served), tokens, self.sampling, None, block_hasher=self.hasher)
        found, cached, *_ = self.manager.get_computed_blocks(request)
        self.manager.allocate_slots(request, request.num_tokens - cached, cached, found).get_block_ids()
        request.num_computed_tokens = request.num_tokens
        return request, cached

    def serve(self, tokens):
        request, cached = self.admit(tokens)
        self.manager.free(request)
        return cached

    def begin(self, prompts):
        self.batch = [self.admit(tokens)[0] for tokens in prompts]

    def decode(self, tokens):
        allocate = self.manager.allocate_slots
        self.manager.new_step_starts()
        for request, token in zip(self.batch, tokens):
            request.append_output_token_ids(token)
            allocate(request, 1).get_block_ids(allow_none=True)
            request.num_computed_tokens += 1

    def churn(self, at, prompt, tokens):
        self.manager.free(self.batch.pop(at))
        self.decode(tokens)
        self.batch.append(self.admit(prompt)[0])

    def speculate(self, counts, tokens, drafts):
        allocate = self.manager.allocate_slots
        self.manager.new_step_starts()
        for request, count, token, following in zip(self.batch, counts, tokens, drafts):
            allocate(request, 1 + len(request.spec_token_ids)).get_block_ids(allow_none=True)
            request.num_computed_tokens = request.num_tokens + count
            request.append_output_token_ids([*request.spec_token_ids[:count], token])
            request.spec_token_ids = following

    def end(self):
        for request in self.batch:
            self.manager.free(request)
