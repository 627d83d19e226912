"""prefixkv behind the interface of vLLM 0.35's `KVCacheManager`. Call `install()` before a `Scheduler` is made.

vLLM's workers find their own slots, so all that a request needs from us is its next block. What it has yet to generate
there are drafts with unknown ids, which are never published. They are resolved once their KV is written.
"""

import vllm.v1.core.sched.scheduler
from reporting import Reporting
from vllm.v1.core import single_type_kv_cache_manager as kinds
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.metrics.stats import PrefixCacheStats

from prefixkv import Adapter, BlockManager, CapacityError, Chunked, Full, Media, Prompt, Window, digest

KINDS = {
    kinds.FullAttentionManager: lambda params: Full(),
    kinds.SlidingWindowManager: lambda params: Window(params.sliding_window),
    kinds.ChunkedLocalAttentionManager: lambda params: Chunked(params.attention_chunk_size),
}


def install():
    vllm.v1.core.sched.scheduler.KVCacheManager = Manager


def prompt_of(request):
    media = []
    for place, name in sorted(((f.mm_position, f.identifier) for f in request.mm_features), key=lambda f: f[0].offset):
        span = place.length and Media(place.offset, place.length, name)
        if span and media and span.start < (end := media[-1].start + media[-1].length):  # As a video's audio does.
            last, end = media.pop(), max(end, span.start + span.length)
            span = Media(last.start, end - last.start, digest(repr(last), repr(span)))
        media += [span] if span else []
    if request.prompt_embeds is not None:
        media = [Media(0, request.num_prompt_tokens, digest(request.prompt_embeds, repr(media)))]
    adapter = (lora := request.lora_request) and Adapter(lora.lora_name, lora.lora_path)
    return Prompt(request.all_token_ids[:], adapter=adapter, media=media, salt=request.cache_salt)


class Manager(Reporting):
    """A builder is always open, and the end of `schedule()` finishes it."""

    def __init__(self, kv_cache_config, max_model_len, hash_block_size, enable_caching, watermark, **options):
        groups, size = kv_cache_config.kv_cache_groups, hash_block_size
        if any(g.manager_cls not in KINDS or g.block_size != size or g.prefix_replay_tokens for g in groups):
            raise ValueError("prefixkv's vLLM manager takes full, windowed and chunked attention of one block size")
        if options["enable_kv_cache_events"] or kv_cache_config.needs_kv_cache_zeroing:
            raise ValueError("prefixkv's vLLM manager sends none of vLLM's KV events, and has no blocks zeroed")
        self.manager = BlockManager(
            kv_cache_config.num_blocks - 1,  # vLLM's block 0 is a hole, so its ids are ours plus 1.
            size,
            groups=[KINDS[group.manager_cls](group.manager_config.params) for group in groups],
            prefix_cache=enable_caching,
            stable_ids=True,
            key_lookahead=options["num_hash_lookahead_tokens"],
        )
        self.builder, self.lookahead, self.groups = self.manager.begin_step(), 0, range(len(groups))
        self.sequences, self.num_slots, self.loading, self.steps = {}, {}, {}, []
        self.num_local = sum(kind != Full() for kind in self.manager.groups)
        self.chunk_blocks = self.num_local * -(-options["max_in_flight_tokens"] // size)
        self.max_columns, self.watermark = -(-max_model_len // size), int(watermark * kv_cache_config.num_blocks)
        self.prefix_cache_stats = PrefixCacheStats() if options["collect_stats"] else None
        self.empty_kv_cache_blocks = KVCacheBlocks(((),) * len(groups))
        self.kv_cache_config, self.enable_caching = kv_cache_config, enable_caching
        self.block_size = self.hash_block_size = size

    def get_computed_blocks(self, request, max_cache_hit_length=None):
        limit = request.get_max_cache_hit_length(max_cache_hit_length)
        try:
            with self.manager.open(prompt_of(request), max_cached=limit) as seq:
                return self.empty_kv_cache_blocks, self.manager.probe(seq).num_cached, 0
        except CapacityError:
            return self.empty_kv_cache_blocks, 0, 0

    def allocate_slots(self, request, num_new_tokens, num_lookahead_tokens=0, **options):
        if (end := request.num_computed_tokens + num_new_tokens) <= self.num_slots.get(request.request_id, -1):
            return self.empty_kv_cache_blocks
        if num_lookahead_tokens > self.lookahead:  # The first request that runs tells us, so the builder is empty.
            self.builder.abort()
            self.builder, self.lookahead = self.manager.begin_step(num_lookahead_tokens), num_lookahead_tokens
        seq = self.sequences.get(request.request_id)
        return self.admit(request, end, **options) if seq is None else self.extend(request, seq, end)

    def admit(self, request, end, num_new_computed_tokens=0, num_external_computed_tokens=0, **options):
        start, receives = num_new_computed_tokens + num_external_computed_tokens, options.get("delay_cache_blocks")
        # A load inside the step counts as computed by it. But one that leaves out what windows have passed is received.
        receives_now = num_external_computed_tokens and not receives and self.num_local
        store = not (receives_now or request.resumable)  # A streaming request may gain media.
        try:
            seq = self.manager.open(prompt_of(request), max_cached=num_new_computed_tokens, store=store)
        except CapacityError:
            return None
        self.sequences[request.request_id] = seq
        if receives or receives_now:
            seq.receive(start)
        elif num_external_computed_tokens:
            self.loading[request] = start
        spare = options.get("reserved_blocks", 0) + self.watermark * options.get("has_scheduled_reqs", True)
        must_fit = spare or options.get("full_sequence_must_fit")
        fits = not must_fit or self.count_needed(seq) + spare <= self.get_num_free_blocks()
        if fits and (receives or receives_now) and (fits := self.builder.add(seq, 0)) and receives_now:
            seq.received(start)
        if fits and (receives or self.extend(request, seq, start + end)):
            return self.empty_kv_cache_blocks  # The scheduler asks for its whole table.
        return self.free(request)

    def extend(self, request, seq, end):
        """Give it slots up to `end` and, past its prompt, to the end of that block. Returns the new blocks."""
        self.resolve(request, seq)
        start, length, num_sent = self.manager.probe(seq).num_cached, len(seq), len(seq.block_ids())
        if end >= length - seq.num_unknown:
            end += -(end + self.lookahead) % self.block_size
        # vLLM wants no slot past the model's length, so its last tokens go into the look-ahead's.
        least = start + (request.request_id not in self.num_slots)
        last = max(least, min(end, self.max_columns * self.block_size - self.lookahead))
        seq.append_unknown(max(0, last - length), draft=True)
        if last > start and not self.builder.add(seq, last - start):
            return seq.truncate(length)
        self.num_slots[request.request_id] = end
        return self.get_blocks(request.request_id, num_sent) if num_sent else self.empty_kv_cache_blocks

    def resolve(self, request, seq):
        """Pass on the ids that its written KV depends on."""
        end = min(len(seq), request.num_computed_tokens + self.manager.key_lookahead)
        seq.resolve(request.all_token_ids[len(seq) - seq.num_unknown : end])

    def get_blocks(self, request_id, first=0):
        if (seq := self.sequences.get(request_id)) is None:
            return self.empty_kv_cache_blocks
        num_full = min(seq.num_computed, len(seq) - seq.num_unknown) // self.block_size  # Connectors fill the rest.
        tables = [enumerate(seq.block_ids(group)[first : self.max_columns].tolist(), first) for group in self.groups]
        rows = ([KVCacheBlock(b + 1, 1, b"" if at < num_full else None, is_null=b < 0) for at, b in t] for t in tables)
        return KVCacheBlocks(tuple(rows))

    def take_kv_cache_block_copies(self):
        """`schedule()` ends with this. There are no forks or partial hits, so nothing is copied."""
        self.steps.append(self.builder.finish())
        self.steps[-1].append_unknown()
        # Steps run in order, so this one can publish now. But a connector may use what a window's commit releases.
        self.commit(0 if self.num_local else 1)
        self.builder = self.manager.begin_step(self.lookahead)
        return [], []

    def commit(self, count):
        for step in self.steps[:count]:
            step.commit()
        del self.steps[:count]

    def cache_blocks(self, request, num_computed_tokens):
        if (seq := self.sequences.get(request.request_id)) is not None and seq.receiving is not None:
            seq.received(num_computed_tokens)
            request.num_computed_tokens = seq.num_computed  # Less, if a short transfer leaves a window incomplete.
            if not seq.num_computed:
                self.free(request)

    def take_events(self):
        """Each output ends with this. A load inside its step has failed if the scheduler has gone back before it."""
        self.commit(1)
        if any(request.num_computed_tokens < end for request, end in self.loading.items()):
            self.evict_blocks(())
        return []

    def evict_blocks(self, block_ids):
        self.loading.clear()
        self.manager.clear()

    def reset_prefix_cache(self):
        if is_idle := not self.usage:
            self.manager.clear()
        return is_idle

    def pop_blocks_for_free(self, request):
        self.loading.pop(request, None)
        self.num_slots.pop(request.request_id, None)
        if seq := self.sequences.pop(request.request_id, None):
            self.resolve(request, seq)
        return [seq] if seq else []

    def free_blocks(self, sequences):
        for seq in sequences:
            if seq.receiving is not None:  # The scheduler frees it only when the other side has stopped writing.
                seq.received(0)
            seq.close()

    def free(self, request):
        if request.num_in_flight_tokens:  # The scheduler wants the blocks now, so no connector is loading.
            self.commit(len(self.steps))
        self.free_blocks(self.pop_blocks_for_free(request))
