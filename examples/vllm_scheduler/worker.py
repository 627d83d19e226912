"""A worker that knows only what `SchedulerOutput` tells it, and checks every read.

In place of K and V, a slot holds a hash of all that they depend on: group, adapter, and the tokens up to its own. With
MTP it covers the next token too.
"""

import random
from collections import Counter
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from connector import Loads
from offline import BLOCK_SIZE
from vllm.v1.outputs import DraftTokenIds, KVConnectorOutput, ModelRunnerOutput

JUNK = -1


def hashes(tokens, adapter):
    chain = accumulate(
        tokens, lambda before, token: hash((before, token)), initial=adapter.lora_int_id if adapter else 0
    )
    return np.array(list(chain)[1:])


def continuation(tokens, adapter, count):
    """The model: the next `count` tokens."""
    last, new = hashes(tokens, adapter).item(-1), []
    for _ in range(count):
        new.append(last % 997 + 1)
        last = hash((last, new[-1]))
    return new


def slots(table, positions):
    positions = np.asarray(positions, int)
    return np.array(table)[positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE


@dataclass
class Running:
    tokens: list
    adapter: object
    tables: list
    num_computed: int


class Worker:
    def __init__(self, config, num_blocks, windows, seed):
        self.shift, self.lookahead = config.num_hash_lookahead_tokens, config.num_lookahead_tokens
        self.max_length = config.model_config.max_model_len
        self.memory, self.windows = np.full(num_blocks * BLOCK_SIZE, JUNK), windows
        self.may_fail_in_step = windows == (None,) and not config.scheduler_config.async_scheduling
        self.random, self.running, self.loads = random.Random(seed), {}, []
        self.misread, self.counts, self.report = set(), Counter(), KVConnectorOutput(finished_recving=set())

    def execute(self, output):
        self.update_tables(output)
        metadata = output.kv_connector_metadata or Loads()
        self.land([load for load in metadata.loads if not load.is_async])
        report, self.report, reads, sampled = self.report, KVConnectorOutput(finished_recving=set()), [], []
        for name, count in output.num_scheduled_tokens.items():
            drafts = output.scheduled_spec_decode_tokens.get(name, [])
            written = range((request := self.running[name]).num_computed, request.num_computed + count)
            for own, saved in zip(request.tables, metadata.tables.get(name, ())):
                assert (slots(own, written) == slots(saved, written)).all(), "a connector would save other blocks"
            new_tokens, request_reads = self.forward(request, count, drafts)
            if report.invalid_block_ids.isdisjoint(request.tables[0]):
                reads += [(name, *read) for read in request_reads]
            else:  # The scheduler discards this step's output.
                del request.tokens[len(request.tokens) - len(new_tokens) :]
            sampled.append(new_tokens)
        self.misread |= {name for name, places, expected in reads if (self.memory[places] != expected).any()}
        self.counts["reads"] += sum(len(places) for _, places, _ in reads)
        names = list(output.num_scheduled_tokens)
        return ModelRunnerOutput(req_ids=names, sampled_token_ids=sampled, kv_connector_output=report)

    def update_tables(self, output):
        for name in output.finished_req_ids | (output.preempted_req_ids or set()):
            self.running.pop(name, None)
        for new in output.scheduled_new_reqs:
            tables = [list(ids) for ids in new.block_ids]
            self.running[new.req_id] = Running(
                new.prefill_token_ids[:], new.lora_request, tables, new.num_computed_tokens
            )
            self.counts["reused"] += new.num_computed_tokens
        cached = output.scheduled_cached_reqs
        for name, new_ids, num_computed in zip(cached.req_ids, cached.new_block_ids, cached.num_computed_tokens):
            request = self.running[name]
            # A scheduler that plans ahead counts drafts that the worker has rejected since.
            request.num_computed = min(request.num_computed, num_computed)
            for table, ids in zip(request.tables, new_ids or ()):
                table += ids

    def forward(self, request, count, drafts):
        """Write the step's KV. Returns the sampled tokens, and the slots that are read with what they must hold."""
        start, end, tokens = request.num_computed, request.num_computed + count, request.tokens
        new_tokens = []
        if end - len(drafts) == len(tokens):
            drafts = self.draft(request, len(drafts)) if -1 in drafts else drafts  # -1: they stayed on the device.
            right = continuation(tokens, request.adapter, len(drafts) + 1)
            num_accepted = next(at for at, pair in enumerate(zip([*drafts, None], right)) if pair[0] != pair[1])
            tokens += (new_tokens := right[: num_accepted + 1])
            self.counts["rejected"] += len(drafts) - num_accepted
        request.num_computed = kept = min(end, len(tokens) - 1)
        values, reads = hashes(tokens, request.adapter)[self.shift :], []
        for group, (table, window) in enumerate(zip(request.tables, self.windows)):
            written = slots(table, range(start, min(end + self.lookahead, self.max_length)))
            assert written.min() >= BLOCK_SIZE, "a write to the null block"
            self.memory[written] = JUNK
            self.memory[written[: kept - start]] = values[start:kept] ^ group
            first = max(0, start - window + 1) if window else 0
            reads.append((slots(table, range(first, kept)), values[first:kept] ^ group))
        return new_tokens, reads

    def draft(self, request, count):
        right = continuation(request.tokens, request.adapter, count)
        return [token if self.random.random() < 0.7 else 0 for token in right]

    def take_drafts(self, result, count):
        names = [name for name, tokens in zip(result.req_ids, result.sampled_token_ids) if tokens]
        return DraftTokenIds(names, [self.draft(self.running[name], count) for name in names])

    def start_loads(self, output):
        """An async load lands at any time, even before earlier steps have run, and whatever became of its request."""
        if output.kv_connector_metadata:
            self.loads += [load for load in output.kv_connector_metadata.loads if load.is_async]
        due = [load for load in self.loads if self.random.random() < 0.4]
        self.loads = [load for load in self.loads if load not in due]
        self.land(due)

    def land(self, loads):
        """One in four fails part way."""
        report = self.report
        for load in loads:
            positions = np.array(load.positions)
            fails = (load.is_async or self.may_fail_in_step) and self.random.random() < 0.25
            num_arrived = self.random.randrange(len(positions)) if fails else len(positions)
            values = hashes(load.tokens, load.adapter)[positions + self.shift]
            for group, table in enumerate(load.block_ids):
                places, data = (
                    slots(table, positions),
                    np.where(np.arange(len(values)) < num_arrived, values ^ group, JUNK),
                )
                self.memory[places[places >= BLOCK_SIZE]] = data[places >= BLOCK_SIZE]
            if fails and self.windows == (None,):
                report.invalid_block_ids |= set(
                    (slots(load.block_ids[0], positions[num_arrived:]) // BLOCK_SIZE).tolist()
                )
            elif fails:
                report.failed_recving.add(load.request_id)
            if load.is_async:
                report.finished_recving.add(load.request_id)
            self.counts.update(loads=1, failed=fails)
