"""What is sent when a router is named, and what is refused."""

import socket
from unittest.mock import patch

import msgspec
import pytest

from benchmarks.dynamo import Indexer
from prefixkv import Adapter, InvalidTypeError, InvalidValueError, Media, Prompt, digest
from prefixkv.observe import EventPublisher, RouterKeys, router_keys
from tests.core.helpers import ids, make, press, warm
from tests.observe.rig import ANY_PORT, removed, stored

OPTIONS = {None: {}, "dynamo": {}, "llm-d": {"pod": "10.0.0.1:8000", "served_model": "org/name"}}
CAT = digest("cat")
PROMPT = Prompt(ids(1, 13), adapter=Adapter("sql", 1), salt="the secret", media=[Media(2, 4, CAT)])


def publisher_for(router, manager=None, **options):
    options = {"replay_endpoint": ANY_PORT, "router": router} | OPTIONS[router] | options
    return EventPublisher(manager or make(), ANY_PORT, **options)


def sent(publisher):
    publisher.close()
    return [event for payload in publisher._sender._kept for event in msgspec.msgpack.decode(payload)[1]]


@pytest.mark.parametrize(
    ("router", "first", "second"),
    [
        (
            "dynamo",
            {"cache_salt": "the secret", "extra_keys": [[CAT.hex()[:16] + "0" * 48]] * 2},
            {"cache_salt": "the secret", "extra_keys": None},
        ),
        ("llm-d", {"extra_keys": [[CAT.hex(), "the secret"], [CAT.hex()]]}, {"extra_keys": None}),
    ],
)
def test_the_wire_format(router, first, second):
    manager = make(8, windows=(4, None))
    with publisher_for(router, manager, clear_salts=True) as publisher, manager.open(PROMPT) as sequence:
        for count in (8, 5):
            manager.plan([sequence], max_tokens=count).commit()
            publisher.publish()
        sequence.close(), press(manager, 8)
    cleared, head, tail, gone = sent(publisher)
    hashes = head["block_hashes"] + tail["block_hashes"]
    where = {"medium": "GPU", "group_idx": 0}
    same = where | {"type": "BlockStored", "block_size": 4, "lora_id": None, "lora_name": "sql"}
    same |= {"kv_cache_spec_kind": "full_attention"}
    assert cleared == {"type": "AllBlocksCleared"} and len(set(hashes)) == 3
    assert [each >> 62 for each in hashes] == [1] * 3
    assert head == same | first | {"block_hashes": hashes[:2], "parent_block_hash": None, "token_ids": ids(1, 8)}
    assert tail == same | second | {"block_hashes": hashes[2:], "parent_block_hash": hashes[1], "token_ids": ids(9, 12)}
    assert gone == where | {"type": "BlockRemoved", "block_hashes": hashes[::-1]}


@pytest.mark.parametrize("router", OPTIONS)
def test_the_medium_of_the_host_tier(router):
    with publisher_for(router) as publisher:
        publisher.publish()
        events = [stored(PROMPT, 0, 1, "pool"), stored(PROMPT, 1, 3, "host"), removed(PROMPT, 2, 3, "host")]
        publisher._sender.batches.append((0.0, events))
    assert [event["medium"] for event in sent(publisher)[1:]] == ["GPU", "CPU", "CPU"]


@pytest.mark.parametrize("router", ["dynamo", "llm-d"])
@pytest.mark.parametrize("clear_salts", [None, False, True])
def test_a_salt_is_sent_only_on_request_and_an_open_choice_is_warned_of_once(router, clear_salts, caplog):
    manager = make()
    with publisher_for(router, manager, clear_salts=clear_salts) as publisher:
        warm(manager, ids(1, 5)), publisher.publish()
        assert not caplog.records
        for prompt in (PROMPT, Prompt(ids(1, 5), salt="the secret")):
            warm(manager, prompt), publisher.publish()
    text = repr(sent(publisher))
    assert ("the secret" in text) == bool(clear_salts)
    assert router_keys(PROMPT, router, clear_salts=bool(clear_salts)).salt in text
    assert ["clear_salts=True" in record.message for record in caplog.records] == [True] * (clear_salts is None)
    assert [event.salt for event in manager.events().take()[1:]] == [None] * 3


def test_dynamos_numbers_rise_across_a_restart():
    with publisher_for("dynamo") as old:
        old.publish()
    with publisher_for("dynamo") as new:
        assert 2**63 > new._sender._next > old._sender._next


def test_the_keys_of_a_prompt():
    own_form = "1234567890abcdef" + "0" * 48
    prompt = Prompt(ids(1, 9), adapter=Adapter(7, 1), salt="a", media=[Media(0, 1, own_form), Media(1, 1, "cat.png")])
    hashed = digest("cat.png").hex()[:16] + "0" * 48
    assert router_keys(prompt, "dynamo", clear_salts=True) == RouterKeys("7", "a", (own_form, hashed))
    assert router_keys(prompt, "llm-d") == RouterKeys(
        "7", "prefixkv-digest-" + digest("a").hex(), (own_form, "cat.png")
    )
    assert router_keys(Prompt([1]), "llm-d") == RouterKeys(None, None, ())
    assert "the secret" not in repr(router_keys(PROMPT, "dynamo", clear_salts=True))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"router": "Dynamo"}, "'dynamo' or 'llm-d'"),
        ({"router": ["dynamo"]}, "'dynamo' or 'llm-d'"),
        ({"clear_salts": True}, "needs a router"),
        ({"router": "dynamo", "clear_salts": "no"}, "clear_salts"),
        ({"router": "dynamo", "pod": "a"}, 'router="llm-d"'),
        ({"served_model": "m"}, 'router="llm-d"'),
        ({"router": "llm-d", "served_model": "m"}, "pod must be"),
        ({"router": "llm-d", "pod": 1, "served_model": "m"}, "pod must be"),
        ({"router": "llm-d", "pod": "a", "served_model": "m@1"}, "served_model must be a name without '@'"),
        ({"router": "llm-d", "pod": "a", "served_model": "m", "topic": "kv@a@m"}, "leave topic out"),
    ],
)
def test_misuse(options, cause):
    manager = make()
    with pytest.raises((InvalidTypeError, InvalidValueError), match=cause):
        EventPublisher(manager, ANY_PORT, **options)
    EventPublisher(manager, ANY_PORT).close()


def test_misuse_of_router_keys():
    with pytest.raises(InvalidTypeError, match="prompt"):
        router_keys([1, 2], "dynamo")
    with pytest.raises(InvalidValueError, match="router"):
        router_keys(PROMPT, None)
    with pytest.raises(InvalidTypeError, match="clear_salts"):
        router_keys(PROMPT, "dynamo", clear_salts="no")


def test_the_indexer_is_not_started_beside_another_interface():
    interfaces = patch.object(socket, "if_nameindex", return_value=[(1, "lo"), (2, "eth0")])
    with interfaces, patch("subprocess.Popen") as start, pytest.raises(RuntimeError, match="eth0"):
        Indexer()
    start.assert_not_called()
