"""The publisher against Dynamo's real indexer. `make routers` runs this file, and `make test` does not."""

import time

import pytest

from benchmarks.dynamo import Indexer
from tests.core.helpers import ids, make
from tests.observe.router_cases import RouterCases, kinds, of


@pytest.fixture(scope="module")
def router():
    with Indexer() as indexer:
        yield indexer


class TestDynamo(RouterCases):
    name = "dynamo"

    def test_a_request_is_found_by_its_own_salt_and_adapter(self, replica, router):
        one = replica()
        one.serve(of(salt="tenant-a", adapter=kinds()[1].adapter))
        one.settle()

        def scores(**keys):
            return router.post("/query", model_name=one.model, token_ids=ids(1, 17), **keys)["scores"]

        assert scores(cache_salt="tenant-a", lora_name="sql") == {str(one.number): {"0": 16}}
        assert scores(cache_salt="tenant-b", lora_name="sql") == scores(lora_name="sql") == {}

    def test_control_with_no_router_named_it_misses_a_salt(self, replica):
        one = replica(router=None, clear_salts=False)
        one.serve(plain := of(ids(31, 47)), salted := of(salt="tenant-a"))
        assert one.agrees(plain) == [16] == [one.manager.probe(salted).num_cached]
        assert one.overlap(salted) == one.overlap(salted, clear_salts=True) == (0, 0)

    def test_control_with_no_router_named_it_misses_a_restart(self, replica):
        one = replica(router=None, clear_salts=False)
        for _ in range(5):
            one.settle()
        one.serve(of())
        assert one.agrees(of()) == [16]
        one.restart(make())
        deadline = time.monotonic() + 30
        while one.publisher._sender._next < 2:  # The second batch is the snapshot for the subscriber that is back.
            assert time.monotonic() < deadline
            one.publisher.publish(), time.sleep(0.01)
        time.sleep(0.5)
        assert (one.overlap(of()).pool, one.manager.probe(of()).num_cached) == (16, 0)
