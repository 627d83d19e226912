import pytest

from prefixkv import Adapter, Media, Prompt
from tests.core.helpers import hit, ids, make, run, warm

PROMPTS = {
    "plain": Prompt(ids(1, 13)),
    "adapter": Prompt(ids(1, 13), adapter=Adapter("a", 1)),
    "newer adapter": Prompt(ids(1, 13), adapter=Adapter("a", 2), salt="t"),
    "salt": Prompt(ids(1, 13), salt="a"),
    "image": Prompt(ids(21, 33), media=[Media(5, 2, b"a")]),
}


@pytest.mark.parametrize(
    ("what", "expected"),
    [
        ({"adapter": "a"}, [12, 0, 0, 12, 12]),
        ({"salt": "a"}, [12, 12, 12, 0, 12]),
        ({"media": b"a"}, [12, 12, 12, 12, 4]),
        ({"salt": "t", "media": b"a"}, [12, 12, 0, 12, 4]),
        ({"adapter": "unknown"}, [12] * 5),
    ],
)
def test_invalidate_drops_what_depends_on_it_and_no_more(what, expected):
    manager = make()
    for prompt in PROMPTS.values():
        warm(manager, prompt)
        manager.retain(prompt)
    manager.invalidate(**what)
    assert [hit(manager, prompt) for prompt in PROMPTS.values()] == expected
    assert manager.stats().invalidated_blocks == 15 - sum(expected) // 4


def test_weights_change_under_load():
    manager = make()
    with manager.open(ids(1, 9)) as live, manager.open(ids(21, 29)) as queued:
        run(manager, live, max_tokens=4)
        with manager.plan([live], max_tokens=2), live.fork() as child:
            manager.clear()
            run(manager)
        assert run(manager, live, queued).ready == [live, queued] and child.closed
    assert (hit(manager, ids(1, 9)), hit(manager, ids(21, 29))) == (0, 8)
    assert manager.stats().free_blocks == 62


def test_new_weights_get_new_hashes():
    manager = make(model="old")
    manager.clear(model="new")
    assert manager.block_hashes(ids(1, 4)) == make(model="new").block_hashes(ids(1, 4))


@pytest.mark.parametrize("eviction", ["lru", "adaptive"])
@pytest.mark.parametrize("text", [2, 6])
def test_media_can_be_invalidated_in_the_block_where_a_lease_ends(text, eviction):
    manager = make(4, partial_hits=True, eviction=eviction)
    with_image = Prompt(ids(1, 9), media=[Media(text, 2, b"a")])
    warm(manager, with_image)
    manager.retain(ids(1, text))
    manager.invalidate(media=b"a")
    assert hit(manager, with_image) == text // 4 * 4
    warm(manager, ids(1, text))
    for first in (20, 40, 60):
        warm(manager, ids(first, first + 7))
    assert hit(manager, ids(1, text + 1)) == text
