"""Serves requests through vLLM's scheduler and our manager, and fails if the worker reads anything wrong.

python examples/vllm_scheduler/check_reads.py
"""

import argparse
import logging
import random
import sys
from collections import Counter, deque
from unittest.mock import patch

from offline import make_scheduler

# isort: split
import manager
from vllm.config import KVTransferConfig
from vllm.lora.request import LoRARequest
from vllm.sampling_params import SamplingParams
from vllm.v1.request import Request, RequestStatus
from worker import Worker, continuation

NUM_REQUESTS, MAX_STEPS = 60, 20_000
HYBRID, ASYNC = {"windows": (None, 48), "num_blocks": 80}, {"async_scheduling": True}


def connector(is_async):
    options = {"kv_role": "kv_consumer", "kv_load_failure_policy": "recompute"}
    extra = {"kv_connector_module_path": "connector", "kv_connector_extra_config": {"is_async": is_async}}
    return {"connector": KVTransferConfig(kv_connector="Connector", **options, **extra)}


# Each has the options of `make_scheduler`. A step has 128 tokens, so most prompts run in chunks.
CASES = {
    "a large pool": {"num_blocks": 400},
    "preemption": {},
    "preemption by priority": {"policy": "priority"},
    "chunks of 32": {"long_prefill_token_threshold": 32},
    "a window": {"windows": (48,), "num_blocks": 28},
    "full and windowed": HYBRID,
    "async scheduling": ASYNC,
    "async, full and windowed": HYBRID | ASYNC,
    "drafts": {"drafter": "ngram"},
    "async drafts, full and windowed": {"drafter": "ngram_gpu"} | HYBRID | ASYNC,
    "MTP": {"drafter": "mtp"},
    "async MTP, full and windowed": {"drafter": "mtp"} | HYBRID | ASYNC,
    "loads inside the step": connector(is_async=False),
    "the same, full and windowed": connector(is_async=False) | HYBRID,
    "async loads": connector(is_async=True),
    "async loads and scheduling, a window": connector(is_async=True) | ASYNC | {"windows": (48,), "num_blocks": 28},
    "async loads, a window in a tight pool": connector(is_async=True) | {"windows": (48,), "num_blocks": 14},
    "MTP, a pool of one request": {"drafter": "mtp", "num_blocks": 21, "max_model_len": 320},
    "all at once": {"drafter": "mtp", "policy": "priority"} | connector(is_async=True) | HYBRID | ASYNC,
}
# Without these options of ours the worker must find wrong reads, or it proves nothing.
CONTROLS = {"a large pool": {"stable_ids": False}, "MTP": {"key_lookahead": 0}}


def draw_requests(rng):
    """New conversations on a few system prompts, next turns, and repeats, of which some differ at a block's edge."""

    def text(low, high):
        return [rng.randint(1, 997) for _ in range(rng.randint(low, high))]

    systems, past = [text(30, 130) for _ in range(4)], []
    for number in range(NUM_REQUESTS):
        kind = rng.choice(["new", "new", "new", "turn", "turn", "repeat", "edge"]) if past else "new"
        adapter = rng.choice([None, None, None, LoRARequest("sql", 1, "sql")])
        if kind == "new":
            tokens = rng.choice(systems) + text(1, 60)
        else:
            tokens, adapter, num_new = rng.choice(past[-6:])
        if kind == "turn":
            tokens = (tokens + continuation(tokens, adapter, num_new) + text(1, 30))[:300]
        if kind == "edge":
            tokens = tokens[: rng.randint(1, len(tokens) // 16) * 16] + text(1, 30)
        past.append((tokens, adapter, num_new := rng.randint(1, 50)))
        sampling = SamplingParams(max_tokens=num_new, ignore_eos=True)
        yield Request(
            str(number), tokens, sampling, None, arrival_time=number, lora_request=adapter, priority=rng.randint(0, 2)
        )


def serve(seed, num_blocks=44, windows=(None,), **options):
    scheduler, rng = make_scheduler(num_blocks, windows, **options), random.Random(seed)
    worker, requests = Worker(scheduler.vllm_config, num_blocks, windows, seed), list(draw_requests(rng))
    arriving, in_flight, is_async = deque(requests), deque(), options.get("async_scheduling", False)
    for _ in range(MAX_STEPS):
        if not (arriving or in_flight or worker.loads or scheduler.has_requests()):
            break
        while arriving and rng.random() < 0.4:
            scheduler.add_request(arriving.popleft())
        if scheduler.requests and rng.random() < 0.02:
            scheduler.finish_requests(rng.choice(list(scheduler.requests)), RequestStatus.FINISHED_ABORTED)
        output = scheduler.schedule()
        worker.start_loads(output)
        in_flight.append(output)
        while len(in_flight) > (is_async and bool(output.num_scheduled_tokens)):
            scheduler.update_from_output(in_flight[0], result := worker.execute(in_flight.popleft()))
        if scheduler.num_spec_tokens and not is_async:
            scheduler.update_draft_token_ids(worker.take_drafts(result, scheduler.num_spec_tokens))
    else:
        raise RuntimeError("the scheduler is stuck")
    for request in requests:
        tokens = list(request.output_token_ids)
        assert tokens == continuation(request.prompt_token_ids, request.lora_request, len(tokens)), "tokens were lost"
    scheduler.kv_cache_manager.builder.abort()
    (ours := scheduler.kv_cache_manager.manager).check()
    assert ours.stats().held_blocks == ours.stats().open_sequences == 0, "a block or a sequence has leaked"
    return worker.counts + Counter(wrong=len(worker.misread), preempted=sum(each.num_preemptions for each in requests))


def report(name, options, seeds):
    counts = sum((serve(seed, **options) for seed in range(seeds)), Counter())
    details = ", ".join(f"{count:,} {what}" for what, count in counts.items() if what != "wrong")
    print(f"{name:38} {counts['wrong']:3} of {seeds * NUM_REQUESTS} requests misread  ({details})", flush=True)
    return counts["wrong"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=5)
    seeds = parser.parse_args().seeds
    logging.disable(logging.ERROR)  # vLLM reports each load that fails.
    manager.install()
    verdicts = [not report(name, options, seeds) for name, options in CASES.items()]
    for name, changes in CONTROLS.items():

        def broken(*arguments, _make=manager.BlockManager, _changes=changes, **options):
            return _make(*arguments, **options | _changes)

        with patch.object(manager, "BlockManager", broken):
            verdicts.append(report(f"control: {changes}", CASES[name], seeds) > 0)
    sys.exit(0 if all(verdicts) else "FAILED")


if __name__ == "__main__":
    main()
