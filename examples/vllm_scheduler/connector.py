"""The scheduler's half of a KV connector, whose other side has a part of every second prompt."""

import random
from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata, SupportsHMA


@dataclass
class Load:
    request_id: str
    tokens: list
    adapter: object
    positions: range
    block_ids: tuple
    is_async: bool


@dataclass
class Loads(KVConnectorMetadata):
    loads: list = field(default_factory=list)
    tables: dict = field(default_factory=dict)  # By request, the blocks from which it would save the step's KV.


class Connector(KVConnectorBase_V1, SupportsHMA):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.is_async = self._kv_transfer_config.kv_connector_extra_config["is_async"]
        self.random, self.offers, self.metadata = random.Random(0), {}, Loads()

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        last = request.num_tokens - 1
        end = self.random.choice([0, 0, last, self.random.randint(0, last)])
        self.offers[request.request_id] = positions = range(num_computed_tokens, end)
        return len(positions), self.is_async and bool(positions)

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if num_external_tokens:
            content = request.all_token_ids[:], request.lora_request, self.offers.pop(request.request_id)
            self.metadata.loads.append(Load(request.request_id, *content, blocks.get_block_ids(), self.is_async))

    def build_connector_meta(self, scheduler_output):
        metadata, self.metadata = self.metadata, Loads()
        state = scheduler_output.kv_connector_block_state
        metadata.tables = {name: state.resolve_block_ids(name) for name in state.req_ids}
        return metadata

    def request_finished_all_groups(self, request, block_ids):
        return False, None

    def on_the_worker(self, *arguments, **options):
        raise RuntimeError("worker.py carries the loads out")

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = on_the_worker
