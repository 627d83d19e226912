"""What must hold behind either router. A subclass has a `name`, and a fixture `router`."""

import random
from contextlib import ExitStack, closing
from unittest.mock import patch

import pytest

from prefixkv import Adapter, AllCleared, Chunked, Full, Media, Prompt, Recurrent, Window, digest
from tests.core.helpers import Stepped, ids, make, press, start
from tests.observe.rig import Replica, removed, stored
from tests.tiers.rig import Rig, make_pool

TOKENS = ids(1, 17)
V1, V2 = Adapter("sql", 1), Adapter("sql", 2)
CAT, DOG = digest("cat"), digest("dog")


def of(tokens=TOKENS, **options):
    return Prompt(tokens, **options)


def kinds(tokens=TOKENS):
    """The same tokens plain, with an adapter, with a salt, with an image, and with all three."""
    parts = [{}, {"adapter": V1}, {"salt": "tenant-a"}, {"media": [Media(2, 7, CAT)]}]
    return [of(tokens, **part) for part in (*parts, parts[1] | parts[2] | parts[3])]


STRANGERS = [of(adapter=Adapter("chat", 1)), of(salt="tenant-b"), of(media=[Media(2, 7, DOG)])]
HYBRID = {"recurrent": Recurrent(blocks=1), "max_running": 2}


class RouterCases:
    @pytest.fixture
    def replica(self, router):
        def new(manager=None, join=True, model=None, **options):
            made = Replica(router, {"router": self.name} | options, manager or make(), model)
            stack.enter_context(closing(made))
            if join:
                made.join()
                made.settle(), made.settle()  # The first can end before the publisher has noticed the subscriber.
            return made

        with ExitStack() as stack:
            yield new

    @pytest.mark.parametrize("served", range(5))
    def test_each_kind_of_prompt_is_found_and_no_other(self, replica, served):
        one, prompts = replica(), kinds()
        with one.manager.open(prompts[served]) as sequence:
            while sequence.num_pending:  # Each event but the first goes on from another.
                one.manager.plan([sequence], max_tokens=5).commit()
                one.publisher.publish()
        assert one.agrees(*prompts, *STRANGERS) == [16 * (at == served) for at in range(8)]

    def test_through_eviction_invalidation_and_clear(self, replica):
        one = replica(make(15))
        one.serve(*kinds())
        assert one.agrees(*kinds()) == [0, 8, 16, 16, 16]
        one.manager.invalidate(salt="tenant-a")
        assert one.agrees(*kinds()) == [0, 8, 0, 16, 0]
        one.manager.clear()
        assert one.agrees(*kinds()) == [0] * 5

    def test_through_random_traffic_on_two_replicas(self, replica):
        rng, first = random.Random(0), replica(make(24))
        replicas, hits = [first, replica(make(24, model="other weights"), model=first.model)], set()
        texts = [[a] * 4 + [b] * 8 + [c] * 5 for a in (1, 2) for b in (1, 2) for c in (1, 2)]
        prompts = [prompt for text in texts for prompt in kinds(text)]
        for _ in range(8):
            for one in replicas:
                one.serve(*rng.choices(prompts, k=6))
            for one in replicas:
                hits.update(one.agrees(*prompts))
        assert hits == {0, 4, 8, 12, 16}

    @pytest.mark.parametrize("invalidate", [False, True])
    def test_a_reloaded_adapter(self, replica, invalidate):
        one, other = replica(make(12)), ids(31, 47)
        one.serve(of(other, adapter=V1), of(adapter=V1))
        assert one.agrees(of(adapter=V1), of(other, adapter=V1)) == [16, 16]
        if invalidate:
            one.manager.invalidate(adapter="sql")
        one.serve(of(TOKENS[:9], adapter=V2))
        assert one.agrees(of(adapter=V2), of(other, adapter=V2)) == [8, 0]
        one.publisher._sender.wants_snapshot = True
        assert one.agrees(of(adapter=V2), of(other, adapter=V2)) == [8, 0]
        press(one.manager, 10)
        assert one.manager.probe(of(adapter=V1)).num_cached == 0
        assert one.agrees(of(adapter=V2), of()) == [8, 0]

    def test_a_late_request_of_the_old_version_does_not_hide_the_new(self, replica):
        one, other = replica(), ids(31, 47)
        one.serve(of(adapter=V1))
        one.manager.invalidate(adapter="sql")
        one.serve(of(adapter=V2), of(other, adapter=V1))
        assert one.agrees(of(adapter=V2)) == [16]
        one.publisher._sender.wants_snapshot = True
        assert one.agrees(of(adapter=V2), of(other, adapter=V2)) == [16, 0]

    @pytest.mark.parametrize("invalidate", [False, True])
    def test_a_rollback(self, replica, invalidate):
        one, other = replica(make(10)), ids(31, 47)
        one.serve(of(adapter=V1), of(other, adapter=V2))
        if invalidate:
            one.manager.invalidate(adapter="sql")
        one.serve(of(adapter=V1))
        press(one.manager, 6)
        one.publisher.publish()
        one.publisher._sender.wants_snapshot = True
        assert one.agrees(of(adapter=V1), of(other, adapter=V1)) == [16, 0]

    def test_an_old_version_is_shown_again_where_it_is_used(self, replica):
        one, other = replica(), ids(31, 47)
        one.serve(of(TOKENS[:9], adapter=V1), of(other, adapter=V1), of(TOKENS[:5], adapter=V2), of(adapter=V1))
        one.expect([of(adapter=V1), of(other, adapter=V1)], [(16, 16), (0, 0)])

    @pytest.mark.parametrize("replay", [{}, {"replay_bytes": 0}, {"replay_endpoint": None}], ids=str)
    def test_a_late_join(self, replica, replay):
        one = replica(make(15), join=False, **replay)
        one.serve(*kinds())
        one.until(lambda: len(one.publisher._sender.batches), 0)
        one.join()
        assert one.agrees(*kinds(), *STRANGERS) == [0, 8, 16, 16, 16, 0, 0, 0]

    @pytest.mark.parametrize("replay", [{}, {"replay_bytes": 0}, {"replay_endpoint": None}], ids=str)
    def test_a_restart_of_the_engine(self, replica, replay):
        one, before, after = replica(**replay), kinds(), kinds(ids(31, 47))
        one.serve(*before)
        assert one.agrees(*before) == [16] * 5
        one.restart(make())
        assert one.agrees(*before) == [0] * 5
        one.serve(*after)
        assert one.agrees(*before, *after) == [0] * 5 + [16] * 5

    def test_a_lost_batch_is_replayed(self, replica):
        one = replica()
        sender, number = one.publisher._sender, one.publisher._sender._next
        with patch.object(type(sender._pub), "send_multipart"):
            one.serve(of(TOKENS[:9], salt="a"))
            one.until(lambda: sender._next > number, True)
        one.serve(of(salt="a"))
        assert one.agrees(of(salt="a"), of()) == [16, 0]
        assert sender._last_reset < number, "a snapshot mended it"

    @pytest.mark.parametrize("clear_salts", [False, True])
    def test_no_salt_passes_for_another_or_for_none(self, replica, clear_salts):
        one, spelled = replica(clear_salts=clear_salts), "prefixkv-digest-" + digest(b"a").hex()
        salts = ["a", b"a", spelled, "", b"", " ", "a ", "\ud800", "?", CAT.hex(), "dynamo-cache-salt:a", None]
        prompts = [of(salt=salt) for salt in salts]
        for number, prompt in enumerate(prompts, 1):
            one.serve(prompt)
            assert one.agrees(*prompts) == [16] * number + [0] * (len(prompts) - number)

    def test_without_clear_salts_only_the_digest_finds_the_blocks(self, replica):
        one = replica(clear_salts=False)
        one.serve(prompt := of(salt="tenant-a"))
        assert one.agrees(prompt, of()) == [16, 0]
        assert one.overlap(prompt, clear_salts=True) == (0, 0)

    def test_no_adapter_passes_for_another_or_for_none(self, replica):
        one = replica(make(80))
        names = [7, 2**70, "", "\ud800", "?", CAT.hex(), "a", "dynamo-cache-salt:a"]
        prompts = [*(of(adapter=Adapter(name, 1), salt=salt) for name in names for salt in ("a", None)), of(salt="a")]
        for number, prompt in enumerate(prompts[:-1], 1):
            one.serve(prompt)
            assert one.agrees(*prompts, of()) == [16] * number + [0] * (len(prompts) + 1 - number)

    def test_any_digest_of_an_image_counts(self, replica):
        one, digests = replica(), [CAT, b"\x01", "cat.png", "\ud800", "1234567890abcdef" + "0" * 48, DOG.hex()]
        prompts = [of(media=[Media(6, 5, each)]) for each in digests]
        for number, prompt in enumerate(prompts, 1):
            one.serve(prompt)
            assert one.agrees(*prompts, of()) == [16] * number + [4] * (len(prompts) + 1 - number)

    @pytest.mark.parametrize(
        ("options", "old", "new"),
        [
            ({}, of(media=[Media(1, 2, CAT)]), of(media=[Media(2, 2, CAT)])),
            ({}, *(of(media=[Media(1, 1, a), Media(2, 1, b)]) for a, b in [(CAT, DOG), (DOG, CAT)])),
            ({}, of(adapter=Adapter(7, 1)), of(adapter=Adapter("7", 1))),
            ({}, of(salt="a"), of(salt="a", salt_start=6)),
            ({"key_lookahead": 1}, of([*TOKENS[:4], *ids(50, 62)]), of()),
        ],
        ids=["span", "order of images", "type of name", "start", "next token"],
    )
    def test_evicting_a_block_does_not_hide_one_that_looks_the_same(self, replica, options, old, new):
        one = replica(make(9, **options))
        one.serve(old, new)
        press(one.manager, 5)
        assert one.manager.probe(old).num_cached == 0
        assert one.agrees(new) == [16]
        press(one.manager, 9)
        assert one.agrees(old, new) == [0, 0]

    def test_an_adapter_or_a_salt_that_starts_later(self, replica):
        one, late = replica(), Adapter("sql", 1, start=9)
        prompts = [of(salt="a", salt_start=6), of(adapter=late), of(adapter=late, salt="b", salt_start=4)]
        one.serve(prompts[0], prompts[2])
        assert one.agrees(prompts[0], prompts[2], of(), of(salt="c")) == [16, 16, 4, 0]
        one.serve(prompts[1])
        assert one.agrees(*prompts, of()) == [16, 16, 16, 8]
        one.manager.invalidate(salt="a")
        assert one.manager.probe(prompts[0]).num_cached == 4  # The public start, which no router knows to be public.
        one.expect([*prompts, of()], [(0, 0), (16, 16), (16, 16), (8, 8)])

    @pytest.mark.parametrize(
        "options",
        [
            {"groups": [Window(4)]},
            {"groups": [Chunked(8)]},
            {"groups": [Stepped(4)]},
            {"groups": [Window(4), Full(), Full()]},
            {"groups": [Full()], **HYBRID},
            {"groups": [], **HYBRID},
        ],
        ids=lambda options: str(options["groups"]),
    )
    @pytest.mark.parametrize("late", [False, True])
    def test_every_kind_of_model_is_seen(self, replica, options, late):
        one = replica(make(24, **options), join=not late)
        with start(one.manager, of(), resume_at=[16]):
            if not one.manager.recurrent:  # Evict what the windows have left behind.
                press(one.manager, 24 - one.manager.stats().held_blocks)
        if late:
            one.join()
        assert one.agrees(of(), of(salt="a")) == [16, 0]
        for number in range(30):
            start(one.manager, [100 + number] * 17, resume_at=[16]).close()
        assert one.agrees(of(), [129] * 17) == [0, 16]

    @pytest.mark.parametrize("options", [{"groups": [Window(4)]}, {"groups": [Full()], **HYBRID}], ids=str)
    def test_it_cannot_know_where_a_branch_can_resume(self, replica, options):
        one, branch = replica(make(24, **options)), [*TOKENS[:8], 99]
        with start(one.manager, of(), resume_at=[16]):
            if not one.manager.recurrent:
                press(one.manager, 24 - one.manager.stats().held_blocks)
        assert one.manager.probe(branch).num_cached == 0
        one.expect([of(), branch], [(16, 16), (8, 8)])

    @pytest.mark.parametrize("prompt", kinds(), ids=repr)
    @pytest.mark.parametrize("one_batch", [False, True])
    def test_the_end_of_a_prompt_moves_to_the_host_children_first_and_back(self, replica, prompt, one_batch):
        one, asked = replica(), [prompt, *STRANGERS]

        def after(events, overlap):
            for batch in [events] if one_batch else [[event] for event in events]:
                one.send(*batch)
            one.expect(asked, [overlap, *[(0, 0)] * len(STRANGERS)])

        after([stored(prompt, 0, 4, "pool")], (16, 16))
        after([removed(prompt, 1, 4, "pool"), stored(prompt, 3, 4, "host"), stored(prompt, 2, 3, "host")], (4, 4))
        after([stored(prompt, 1, 2, "host")], (4, 16))
        after([removed(prompt, 0, 1, "pool"), stored(prompt, 0, 1, "host")], (0, 16))
        after([stored(prompt, 0, 3, "pool")], (12, 16))
        after([removed(prompt, 0, 2, "host")], (12, 16))
        after([removed(prompt, 1, 3, "pool")], (4, 4))
        after([stored(prompt, 1, 2, "pool")], (8, 16))
        after([removed(prompt, 3, 4, "host")], (8, 12))
        after([AllCleared(), stored(prompt, 0, 2, "pool")], (8, 8))
        after([AllCleared(), stored(prompt, 0, 1, "pool"), stored(prompt, 1, 4, "host")], (4, 16))

    @pytest.mark.parametrize("late", [False, True])
    @pytest.mark.parametrize("windows", [None, [4, None]], ids=str)
    def test_a_real_host_tier(self, replica, windows, late):
        host = Rig(pool=make_pool(16 if windows else 8, layer_windows=windows), host_blocks=20 if windows else 8)
        one, prompts, rng = replica(host.manager, join=not late), [*kinds(), *STRANGERS], random.Random(0)
        seen = set()
        for turn in range(12):
            for prompt in rng.choices(kinds(), k=2):
                host.serve(prompt)
            if turn == 8:
                host.manager.invalidate(salt="tenant-a")
            one.publisher.publish()
            if late and turn == 4:
                one.join()
            if turn >= 4 or not late:
                probes = [host.manager.probe(prompt, host=True) for prompt in prompts]
                hits = [(probe.num_cached, probe.num_cached + probe.num_loadable) for probe in probes]
                if windows:  # A router also counts columns at which no hit can end.
                    one.settle()
                    assert all(one.overlap(prompt).with_host >= hit for prompt, (_, hit) in zip(prompts, hits))
                    one.expect(STRANGERS, [(0, 0)] * len(STRANGERS))
                else:
                    one.expect(prompts, hits)
                seen.update(hits)
        assert {(0, 0), (0, 16), (16, 16)} <= seen
        host.tiers.close()
        one.expect(prompts, [(one.overlap(prompt)[0],) * 2 for prompt in prompts])

    def test_a_pool_in_host_memory_shares_its_medium_with_the_host_tier(self, replica):
        one = replica(medium="CPU")
        one.send(stored(of(), 0, 4, "pool"), stored(of(), 2, 3, "host"), removed(of(), 2, 4, "pool"))
        one.expect([of()], [(0, 12)])

    def test_an_old_version_that_moves_to_the_host_stays_hidden(self, replica):
        one, old, new = replica(), of(adapter=V1), of(adapter=V2)
        one.send(stored(old, 0, 4, "pool"))
        one.send(stored(new, 0, 2, "pool"))
        one.send(removed(old, 0, 4, "pool"))
        one.send(stored(old, 0, 4, "host"))
        one.expect([new], [(8, 8)])
        one.send(removed(new, 0, 2, "pool"), stored(new, 0, 2, "host"), removed(old, 0, 4, "host"))
        one.expect([new], [(0, 8)])

    def test_a_salt_that_starts_later_in_the_host(self, replica):
        one, prompt = replica(), of(salt="a", salt_start=8)
        one.send(stored(prompt, 2, 4, "host"), stored(prompt, 1, 2, "host"), stored(prompt, 0, 1, "pool"))
        one.expect([prompt, of(), of(salt="b")], [(0, 16), (4, 8), (0, 0)])
