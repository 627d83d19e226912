"""One step of vLLM's unmodified scheduler, with its own manager and with ours. It needs the peers' environment.

    python -m benchmarks.vllm_scheduler

A step is `schedule()` and `update_from_output()`, with 256 running requests of about 1,000 tokens.
"""

import itertools
import logging
import random
import statistics
import sys
import time
from pathlib import Path
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).parents[1] / "examples" / "vllm_scheduler"))

from offline import BLOCK_SIZE, make_scheduler

# isort: split
from manager import Manager
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

RUNNING, ROUNDS, STEPS = 256, 20, 16
CASES = {
    "decode": {},
    "decode, async scheduling": {"async_scheduling": True},
    "churn: one request leaves and one joins": {"churns": True},
    "3 drafts each": {"drafter": "ngram"},
}


class Server:
    def __init__(self, manager_class, churns=False, **options):
        with patch("vllm.v1.core.sched.scheduler.KVCacheManager", manager_class):
            self.scheduler = make_scheduler(2**15, max_num_seqs=RUNNING, max_num_batched_tokens=2**19, **options)
        kv_cache_utils.init_none_hash(function := get_hash_fn_by_name("xxhash"))  # Its fastest. Both pay for it.
        self.hasher = kv_cache_utils.get_request_block_hasher(BLOCK_SIZE, function)
        self.random, self.names, self.churns, self.in_flight = random.Random(0), itertools.count(), churns, []
        self.depth = options.get("async_scheduling", False)
        for _ in range(RUNNING):
            self.submit()
        self.time_steps()

    def submit(self):
        tokens = self.random.choices(range(50_000), k=self.random.randint(900, 1000))
        sampling = SamplingParams(max_tokens=2048, ignore_eos=True)
        self.scheduler.add_request(Request(str(next(self.names)), tokens, sampling, None, block_hasher=self.hasher))

    def time_steps(self):
        """Return the mean seconds of a step."""
        scheduler, seconds = self.scheduler, 0
        for _ in range(STEPS):
            if self.churns and scheduler.running:
                scheduler.running[0].max_tokens = 1
                self.submit()
            start = time.perf_counter()
            output = scheduler.schedule()
            seconds += time.perf_counter() - start
            names, drafts = list(output.num_scheduled_tokens), output.scheduled_spec_decode_tokens
            assert len(names) == RUNNING
            sampled = [[7] * self.random.randint(1, 1 + len(drafts.get(name, ()))) for name in names]
            self.in_flight.append((output, ModelRunnerOutput(req_ids=names, sampled_token_ids=sampled)))
            if len(self.in_flight) > self.depth:
                start = time.perf_counter()
                scheduler.update_from_output(*self.in_flight.pop(0))
                seconds += time.perf_counter() - start
            if scheduler.num_spec_tokens:
                scheduler.update_draft_token_ids(DraftTokenIds(names, [[7, 7, 7] for _ in names]))
        return seconds / STEPS


def without_allocation():
    """Return a server whose manager does nothing once all run. That is the least that a step can take."""
    server = Server(Manager)
    manager = server.scheduler.kv_cache_manager
    manager.allocate_slots = lambda *arguments, **options: manager.empty_kv_cache_blocks
    manager.take_kv_cache_block_copies = lambda: ([], [])
    return server


def main():
    logging.disable(logging.WARNING)
    print("| Step | vLLM's manager | prefixkv | Ratio |\n|---|---|---|---|")
    for name, options in CASES.items():
        servers = [Server(manager_class, **options) for manager_class in (KVCacheManager, Manager)]
        rounds = [[server.time_steps() for server in servers] for _ in range(ROUNDS)]
        theirs, ours = (statistics.median(times) * 1e3 for times in zip(*rounds))
        print(f"| {name} | {theirs:.2f} ms | {ours:.2f} ms | {statistics.median(a / b for a, b in rounds):.2f} |")
        servers[1].scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED)
        servers[1].scheduler.kv_cache_manager.builder.abort()
    idle = without_allocation()
    print(f"Decode with no allocation: {statistics.median(idle.time_steps() for _ in range(ROUNDS)) * 1e3:.2f} ms")


if __name__ == "__main__":
    main()
