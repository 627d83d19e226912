"""Where hybrid models keep resume points, and which go first. The same rules serve windows and recurrent state."""

import pytest

from prefixkv import BlockManager, InvalidTypeError, InvalidValueError, Recurrent
from tests.core.helpers import hit, ids, press, run, start, warm
from tests.core.hybrid_host import CHECKPOINT, Host, text

MODELS = {
    "window": {"windows": (None, 64), "recurrent": None},
    "state": {},
    "window and state": {"windows": (None, 64)},
    "state alone": {"windows": ()},
}
POLICIES = pytest.mark.parametrize("eviction", ["lru", "adaptive"])
MARKER = text(90, 5)  # What a template adds to the last turn only.


@pytest.fixture(params=MODELS)
def model(request):
    return MODELS[request.param]


@POLICIES
def test_a_short_chat_in_a_full_pool_resumes_before_its_thinking_marker(eviction):
    manager = BlockManager(64, 4, windows=(None, 8), eviction=eviction)
    for number in range(40):
        warm(manager, [1000 + number] * 8)
    with start(manager, [*ids(1, 32), 90, 91]) as seq:
        for token in ids(201, 216):
            seq.append(token)
            run(manager, seq)
    warm(manager, [2000] * 8)
    assert hit(manager, [0, *ids(2, 32), *ids(301, 308)]) == 0
    assert warm(manager, [*ids(1, 32), *ids(301, 308)]) == 32


@POLICIES
def test_the_second_user_of_a_system_prompt_hits_it_in_a_full_pool(eviction):
    manager = BlockManager(10_000, 16, windows=(None,) + (128,) * 5, eviction=eviction)
    for number in range(120):
        with manager.open(text(100 + number, 1024)) as seq:
            manager.plan([seq]).commit()
    assert [warm(manager, text(1, 1024) + text(user, 200)) for user in (2, 3, 4)] == [0, 1024, 1024]


@POLICIES
def test_a_long_chat_in_a_full_pool_hits_though_the_template_drops_the_reasoning(model, eviction):
    host, chat = Host(4000, eviction=eviction, **model), text(1, 9000) + text(2, 7000)
    host.fill(length=640)
    for turn in range(3):
        cached = host.serve(chat + MARKER, reply=text(10 + turn, 40))
        assert cached >= len(chat) - 300 - 32 if turn else cached == 0
        for other in range(5):
            host.serve(text(100 + 10 * turn + other, 640))
        chat += text(20 + turn, 300)
    assert host.hit([0, *chat[1:]]) == 0


@pytest.mark.parametrize("length", [320, 335, 336])
def test_a_next_turn_may_change_the_last_16_tokens(model, length):
    host = Host(300, **model)
    host.fill()
    host.serve(text(1, length))
    host.serve(text(2, 1600))  # What was only guessed is gone.
    assert host.hit(text(1, length - 16) + text(3, 50)) == (length - 16) // 16 * 16


@pytest.mark.parametrize("length", [30, 250, 390, 700])
def test_a_next_turn_that_repeats_the_reply_computes_at_most_256_tokens_of_it(model, length):
    host, prompt, reply = Host(300, **model), text(1, 100), text(2, length)
    host.fill()
    host.serve(prompt, reply)
    host.serve(text(3, 320))
    assert len(prompt + reply) >= host.hit(prompt + reply + text(4, 20)) >= max(80, len(prompt + reply) - 256)


def test_a_long_reply_keeps_one_checkpoint_under_pressure():
    host = Host(150)
    host.serve(text(1, 100), reply=text(2, 2000))
    assert host.stats().saved_checkpoints > 10
    assert host.stats().checkpoints <= (150 - 2100 // 16) // CHECKPOINT
    assert host.hit(text(1, 90) + text(3, 20)) == 80


@POLICIES
def test_a_branch_is_kept_once_it_is_seen_or_where_the_host_says(model, eviction):
    def hits(**options):
        host, cached = Host(600, eviction=eviction, **model), []
        host.fill()
        for question in (2, 3, 4):
            cached.append(host.serve(text(1, 1000) + text(question, 700), **options))
            for other in (10, 20):  # What was only guessed is gone after these.
                host.serve(text(other + question, 800))
        return cached

    first, second, third = hits()
    assert (first, third) == (0, 992) and second < 992
    assert hits(resume_at=[1000]) == [0, 992, 992]


@pytest.mark.parametrize(
    ("resume_at", "error"),
    [(5, InvalidTypeError), ([2.5], InvalidTypeError), ([-1], InvalidValueError), ([4, 41], InvalidValueError)],
)
def test_a_bad_position_is_refused(resume_at, error):
    host = Host()
    with pytest.raises(error, match="resume_at"):
        host.open(text(1, 40), resume_at=resume_at)
    assert host.stats().open_sequences == 0


def test_with_full_attention_resume_at_changes_nothing():
    host = Host(recurrent=None)
    with host.open(text(1, 100), resume_at=[0, 40, 100]) as seq:
        assert seq.next_resume_point is None and host.step(seq).ready == [seq]
    assert host.hit([*text(1, 70), 0]) == 64


@POLICIES
@pytest.mark.parametrize(("num_between", "cached"), [(0, 1280), (8, 0)])
def test_with_windows_the_second_question_on_a_recent_document_hits_all_of_it(eviction, num_between, cached):
    """The guesses of a tenth of this pool reach back 1,600 tokens."""
    host = Host(1000, eviction=eviction, **MODELS["window"])
    host.fill()
    host.serve(text(1, 1280) + text(2, 200))
    for number in range(num_between):
        host.serve(text(10 + number, 320))
    assert host.hit(text(1, 1280) + text(3, 200)) == cached
    assert host.hit(text(1, 1280) + text(2, 200) + [0]) == 1472, "its own next turn hits either way"


def test_guesses_take_a_tenth_of_a_full_pool_and_chats_keep_the_rest():
    host = Host(2000, **MODELS["window"])
    chats = [text(number, 800) for number in range(1, 101)]
    for chat in chats:
        host.serve(chat)
    num_kept = sum(host.manager.probe([*chat, 0]).num_cached == 800 for chat in chats)
    blocks_each = 50 + 4 + 1  # Its full group, and the window from 16 tokens before its end.
    assert 1800 // blocks_each - 1 <= num_kept <= 1800 // blocks_each + 1


@pytest.mark.parametrize("shared", [1500, 3000, 3800])
def test_with_state_and_spare_memory_the_second_question_gets_most_of_the_document(shared):
    host = Host()
    host.serve(text(1, shared) + text(2, 4000 - shared))
    assert shared / 3 < host.serve(text(1, shared) + text(3, 300)) <= shared
    assert host.serve(text(1, shared) + text(4, 300)) == shared // 16 * 16


def test_guessed_checkpoints_push_no_chat_out():
    host = Host(10 * (100 + CHECKPOINT) + 1)
    chats = [text(number, 1600) for number in range(1, 11)]
    for chat in chats:
        host.serve(chat)
    assert host.stats().saved_checkpoints > 20
    assert [host.hit(chat[:-1]) for chat in chats] == [1584] * 10


@POLICIES
def test_a_checkpoint_that_saves_little_goes_before_an_older_one_that_saves_much(eviction):
    host = Host(1000, eviction=eviction, recurrent=Recurrent(32))
    for number in range(20):
        host.serve(text(100 + number, 1600))
    host.serve(long := text(1, 1600))
    host.serve(short := text(2, 40))
    assert host.manager.probe(short).num_cached == 16
    for number in range(4):
        host.serve(text(200 + number, 1600))
    assert [host.manager.probe(prompt).num_cached for prompt in (long, short)] == [1584, 0]


def test_kv_that_no_point_makes_reachable_goes_before_an_older_chat():
    host = Host(60)
    host.serve(older := text(1, 100))
    host.serve(newer := text(2, 100), reply=text(3, 160))  # It ends before the reply's first checkpoint.
    host.hit(text(4, 16 * (host.stats().free_blocks + 10)))
    assert [host.manager.probe(prompt).num_cached for prompt in (older, newer)] == [80, 80]
    assert host.stats().cached_blocks == 2 * (5 + CHECKPOINT)


@POLICIES
def test_the_turns_of_an_agent_do_not_pile_up_their_points(model, eviction):
    host, history = Host(700, eviction=eviction, **model), text(1, 500)
    host.serve(idle := text(2, 1600))
    for turn in range(100):  # Their points alone would take more than half of the pool.
        assert host.serve(history) >= (len(history) - 64 - 32 if turn else 0)
        history += text(10 + turn, 64)
    assert host.hit([*idle, 0]) >= 1584


def test_it_learns_that_a_host_rewrites_more_than_a_template_does(model):
    host, cached = Host(400, **model), []
    host.fill()
    for chat in range(1, 41):
        history = text(chat, 1500)
        for turn in range(2):
            cached.append(host.serve(history + text(100 + 2 * chat + turn, 200)))  # Context, for this turn only.
            for other in (300, 400, 500):
                host.serve(text(other + 2 * chat + turn, 400))
            history += text(200 + chat, 100)
    assert cached[1] == 0 and min(cached[-19::2]) >= 1500 - 32


@POLICIES
def test_a_lease_keeps_the_point_at_its_end(model, eviction):
    def hit_after_pressure(is_leased):
        host = Host(300, eviction=eviction, **model)
        if is_leased:
            host.manager.retain(text(1, 640))
        host.serve(text(1, 640) + text(2, 320))
        host.fill()
        host.fill(first=2000)
        return host.hit(text(1, 640) + text(3, 20))

    assert (hit_after_pressure(False), hit_after_pressure(True)) == (0, 640)


@pytest.mark.parametrize("priority", [1, 3])
def test_each_of_two_leases_whose_common_start_was_evicted_gets_its_point(priority):
    manager = BlockManager(64, 4, recurrent=Recurrent(1), max_running=2)
    head, leased = ids(1, 4), ids(1, 24)
    manager.retain(leased, priority=priority), manager.retain(head + ids(201, 220), priority=2)
    warm(manager, [*head, 9])
    press(manager, 64)
    assert warm(manager, leased + ids(301, 340)) == 0
    assert hit(manager, leased + ids(401, 440)) == 24


def serve_other_chats(host, count, first=200):
    for number in range(first, first + count):
        host.serve(text(number, 100), [1, 2])
        host.serve(text(number, 200), [1, 2])


@POLICIES
@pytest.mark.parametrize("upset", ["preempt", "abort", "truncate"])
def test_a_sequence_that_resumes_in_its_reply_keeps_its_prompts_point(model, eviction, upset):
    host, prompt = Host(600, eviction=eviction, **model), text(1, 800)
    host.fill()
    with host.start(prompt + MARKER) as seq:
        for token in text(2, 260):
            seq.append(token)
            host.step(seq)
        seq.append(1)
        if upset == "abort":
            host.manager.plan([seq]).abort()
        else:
            seq.preempt() if upset == "preempt" else seq.truncate(len(seq) - 5)
        host.compute(seq)
    serve_other_chats(host, 8)
    assert host.hit(prompt + text(3, 50)) >= 784


@pytest.mark.parametrize(("reply", "is_kept"), [([], True), ([1, 2], False)])
def test_a_prompt_that_got_no_reply_is_a_warm_up_and_keeps_its_point_after_a_question(reply, is_kept):
    host, document = Host(600), text(1, 805)
    host.fill()
    host.serve(document, reply)
    host.serve(document + text(2, 100))
    serve_other_chats(host, 8)
    assert host.hit(document + text(3, 100)) == 784 * is_kept


def test_a_point_that_the_host_asks_for_is_worth_all_before_it_though_the_prompts_point_is_near():
    host, document = Host(2000, recurrent=Recurrent(32)), text(1, 1605)
    host.fill(1600)
    host.serve(document, [1, 2], resume_at=[1605])
    for number in range(200, 206):
        host.serve(text(number, 1600))
    assert host.hit(document + text(3, 100)) == 1600


@pytest.mark.parametrize(("is_leased", "cached"), [(True, 784), (False, 0)])
def test_a_lease_on_a_chat_keeps_the_point_before_its_reply_too(is_leased, cached):
    host, prompt, reply = Host(200), text(1, 800), text(2, 260)
    host.serve(prompt + MARKER, reply)
    if is_leased:
        host.manager.retain(prompt + MARKER + reply)
    for round_ in range(12):
        host.fill(first=1000 + 100 * round_)
    assert host.hit(prompt + text(3, 50)) == cached


def test_hits_that_evict_nothing_leave_no_growing_list_of_passed_blocks():
    manager = BlockManager(1000, 16, windows=(None, 128))
    for _ in range(500):
        warm(manager, text(1, 400))
        warm(manager, text(1, 460))
    assert 0 < len(manager._parts.holders.points.passed.unchecked) < 200
