"""The calls of vLLM's `KVCacheManager` that change nothing: counts, other views of an answer, and idle hooks."""

from vllm.v1.metrics.stats import PrefixCacheStats


class Reporting:
    coordinator = block_pool = property(lambda self: self)  # The scheduler reaches into these for a few calls.
    single_type_managers = property(lambda self: [self for _ in self.groups])
    usage = property(lambda self: self.manager.stats().held_blocks / self.manager.num_blocks)

    def get_num_free_blocks(self):
        return self.manager.num_blocks - self.manager.stats().held_blocks

    def get_num_blocks_to_allocate(self, request_id, num_tokens, **_):
        seq, size = self.sequences.get(request_id, ()), self.block_size
        num_beyond = max(0, -len(seq) // size - -num_tokens // size) * len(self.groups)
        return num_beyond + self.count_needed(seq) if seq else num_beyond

    def count_needed(self, seq):
        """A probe counts on chunks that shrink to fit a window, and the scheduler's do not."""
        probe, size = self.manager.probe(seq), self.block_size
        num_left = (-(-len(seq) // size) - max(len(seq.block_ids()), probe.num_cached // size)) * len(self.groups)
        num_needed = max(probe.blocks_needed, min(num_left, probe.blocks_needed + self.chunk_blocks))
        return min(num_needed, self.manager.num_blocks)

    def get_computed_blocks_for_connector(self, request, max_cache_hit_length=None):
        return *self.get_computed_blocks(request, max_cache_hit_length), False

    def get_num_cached_tokens(self, request):
        return self.get_computed_blocks(request)[1]

    def extend_cached_prefix(self, request, num_tokens):
        return max(num_tokens, self.get_computed_blocks(request)[1])

    def estimate_cached_tokens(self, request):
        return request.num_computed_tokens // self.block_size * self.block_size * self.enable_caching

    def get_block_ids(self, request_id):
        return self.get_blocks(request_id).get_block_ids()

    def get_block_ids_for_computed_tokens(self, request_id, num_computed_tokens):
        return tuple(ids[: -(-num_computed_tokens // self.block_size)] for ids in self.get_block_ids(request_id))

    def record_prefix_cache_stats(self, request, num_hits):
        if self.prefix_cache_stats is not None and self.enable_caching and request.prefix_cache_hit_limit != 0:
            self.prefix_cache_stats.record(request.num_tokens, num_hits, preempted=request.num_preemptions > 0)

    def make_prefix_cache_stats(self):
        stats, self.prefix_cache_stats = self.prefix_cache_stats, self.prefix_cache_stats and PrefixCacheStats()
        return stats

    def nothing(self, *_, **__):
        return {}

    # A commit releases passed blocks, there is no Mamba state, and no block has one of vLLM's hashes.
    new_step_starts = remove_skipped_blocks = take_new_block_ids = nothing
    take_boundary_state_offloads = finalize_partial_tail_offloads = get_cached_block = nothing
