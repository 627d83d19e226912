"""The publisher against a model of llm-d's router."""

from contextlib import closing
from unittest.mock import patch

import pytest

from prefixkv import Adapter
from prefixkv.observe._llm_d import LlmD
from tests.core.helpers import ids, make
from tests.observe.llm_d_model import LlmDModel
from tests.observe.router_cases import RouterCases, kinds, of


@pytest.fixture
def router():
    with closing(LlmDModel()) as model:
        yield model


class TestLlmD(RouterCases):
    name = "llm-d"

    def test_two_models_do_not_share_hashes(self, replica):
        first, second = replica(), replica()
        for one in (first, second):
            one.serve(of(ids(1, 9))), one.settle()
        first.serve(of())
        assert first.agrees(of()) + second.agrees(of()) == [16, 8]

    def test_an_adapter_with_the_name_of_the_model_does_not_pass_for_it(self, replica):
        one = replica()
        one.serve(of(adapter=Adapter(one.model, 1)))
        assert one.agrees(of()) == [0]

    def test_a_restart_whose_snapshot_would_have_the_last_number_seen(self, replica, router):
        one = replica(join=False)
        for tokens in (ids(1, 17), ids(31, 47), ids(61, 77)):  # Each engine sends as many batches as the last.
            one.restart(make())
            one.serve(of(tokens))
            if not router.subscribers:
                one.join()
            one.until(lambda tokens=tokens: one.overlap(tokens), (16, 16))
        assert one.agrees(ids(1, 17), ids(31, 47)) == [0, 0]

    def test_a_gap_that_replay_cannot_fill_is_mended_when_it_asks_again(self, replica, router):
        one = replica(replay_bytes=0)
        subscriber = router.subscribers[one.number]
        subscriber._last -= 1  # As if it had missed a batch.
        one.serve(of())
        one.until(lambda: (one.overlap(of()), subscriber.is_cooling_down), ((0, 0), True))
        subscriber.is_cooling_down = False
        one.serve(of(ids(31, 47)))
        assert one.agrees(of(), ids(31, 47)) == [16, 16]

    def test_control_it_rejects_a_trimmed_replay(self, replica, router):
        with patch.object(LlmD, "takes_trimmed_replay", True):
            one = replica(join=False, replay_bytes=0)
            one.serve(of())
            one.until(lambda: one.publisher._sender._next, 2)
            one.join()
        assert router.subscribers[one.number].is_cooling_down

    def test_control_with_no_router_named_it_misses_adapters_and_salts(self, replica):
        one = replica(router=None, clear_salts=False, topic="kv@0@m", model="m", join=False)
        one.number = 0
        one.join(), one.serve(*kinds()), one.settle()
        assert [one.overlap(prompt, clear_salts=True).pool for prompt in kinds()] == [16, 0, 0, 16, 0]
