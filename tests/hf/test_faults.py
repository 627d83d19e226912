"""Bad input, failures and Ctrl-C leave the engine usable, with nothing leaked and nothing unwritten published."""

import signal
import sys

import pytest
import torch

from prefixkv import CapacityError, InvalidTypeError, InvalidValueError, PrefixKVError, StateError
from prefixkv.hf import Request
from tests.hf.helpers import assert_idle, byte_tokenizer, expected, python, run, run_all, small_engine, tokens


@pytest.mark.parametrize(
    "option",
    [
        {"max_new_tokens": 0},
        {"max_new_tokens": 2.0},
        {"max_new_tokens": True},
        {"temperature": -1},
        {"temperature": float("nan")},
        {"temperature": float("inf")},
        {"temperature": "1"},
        {"top_k": -1},
        {"top_p": 0},
        {"top_p": 1.5},
        {"min_p": 10**400},
        {"repetition_penalty": 0},
        {"seed": 1.5},
        {"n": 0},
        {"n": 10**9},
        {"stop": ""},
        {"stop": [1]},
        {"stop_token_ids": 2},
        {"stop_token_ids": [-1]},
        {"ignore_eos": "no"},
        {"continue_final_message": "no"},
        {"images": "cat.png"},
        {"adapter": 1},
        {"salt": 1},
        {"salt_start": 1},
        {"salt_start": -1, "salt": "a"},
        {"salt_start": 1.0, "salt": "a"},
        {"salt_start": True, "salt": "a"},
    ],
    ids=lambda option: str(option)[:30],
)
def test_a_bad_option_is_named(option):
    with pytest.raises(PrefixKVError, match=next(iter(option))):
        Request([1], **option)


@pytest.mark.parametrize(
    "option",
    [
        {"num_blocks": 0},
        {"block_size": "16"},
        {"memory_bytes": 2**20},
        {"max_step_tokens": 0},
        {"draft_tokens": -1},
        {"host_blocks": -1},
        {"prefix_cache": None},
        {"eviction": "best"},
        {"backend": "fast"},
        {"store": 5},
        {"store_bytes": 2**30},
        {"store_bytes": 1, "host_blocks": 4},
        {"queue_bytes": 1, "host_blocks": 4},
        {"timeout": 0, "host_blocks": 4},
        {"host_blocks": 4, "prefix_cache": False},
    ],
    ids=str,
)
def test_a_bad_engine_option_is_named(model, option):
    with pytest.raises(PrefixKVError, match=next(iter(option))):
        small_engine(model, **option)


@pytest.mark.parametrize("limit", ["store_bytes", "queue_bytes", None])
def test_the_stores_limits_apply(model, tmp_path, limit):
    size = small_engine(model).pool.bytes_per_block
    with small_engine(model, store=tmp_path, **{limit: 2 * size + 200} if limit else {}) as engine:
        run(engine, tokens(5 * engine.pool.block_size + 1), 1)
    assert len(list(tmp_path.rglob("*.kv"))) == (2 if limit else 5)


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (Request(""), InvalidValueError, "empty"),
        (Request([]), InvalidValueError, "empty"),
        (Request([1, 2], salt="a", salt_start=3), InvalidValueError, "salt_start, a position in the prompt"),
        (Request(None), InvalidTypeError, "tokens must be"),
        (Request(["one", "two"]), InvalidTypeError, "must be an int"),
        (Request([1, -1]), InvalidValueError, "position 1"),
        (Request([1, 272]), InvalidValueError, "vocabulary of 272"),
        (Request(torch.tensor([[1, 2]])), InvalidValueError, r"tokens\[0\]"),
        (Request("a\ud800"), InvalidValueError, "surrogate"),
        (Request([{"content": "Hello"}]), InvalidValueError, "message 0 needs a 'role'"),
        (Request([{"role": "user", "content": [{"type": "file"}]}]), InvalidValueError, "'text', 'image', 'video'"),
        (Request([{"role": "user", "content": [{"type": "audio"}]}]), InvalidValueError, "nothing to fill them"),
        (Request([{"role": "user", "content": [{"type": "text", "content": "Hi"}]}]), InvalidValueError, "no 'text'"),
        (Request([{"role": "user", "content": {"type": "text", "text": "Hi"}}]), InvalidTypeError, "text or a list"),
        (Request([{"role": "user", "content": None}]), InvalidTypeError, "text or a list"),
        (Request({"role": "user", "content": "Hi"}), InvalidTypeError, "one message"),
        (Request([1], adapter="sql"), InvalidValueError, "unknown adapter 'sql': the model has none"),
        (Request([1], images=["cat.png"]), InvalidValueError, "this is llama"),
        (Request([1] * 100), CapacityError, "blocks"),
        ("Hello", InvalidTypeError, "must be a Request"),
    ],
)
def test_one_bad_request_is_named_and_none_runs(model, tokenizer, bad, error, message):
    engine = small_engine(model, tokenizer, num_blocks=8)
    with pytest.raises(error, match=f"request 1.*{message}"):
        engine.generate([Request(tokens(9)), bad])
    assert_idle(engine)
    after = run(engine, tokens(9))
    assert (after.num_cached, after.token_ids) == (0, expected(model, tokens(9)))


def test_what_needs_a_tokenizer_or_a_template_says_so(model):
    bare, tokenizer = small_engine(model), byte_tokenizer()
    messages = [{"role": "user", "content": "Hello"}]
    for request in (Request("Hello"), Request(messages), Request([1], stop="x")):
        with pytest.raises(InvalidValueError, match="a tokenizer"):
            bare.generate([request])
    with pytest.raises(InvalidTypeError, match=r"\[Request\(prompt\)\]"):
        bare.generate(Request([1]))
    engine = small_engine(model, tokenizer)
    for tokenizer.chat_template, message in ((None, "has none"), ("{{ raise_exception('no users') }}", "no users")):
        with pytest.raises(InvalidValueError, match=message):
            run(engine, messages)


def fail():
    raise torch.OutOfMemoryError


def interrupt():
    signal.raise_signal(signal.SIGINT)


@pytest.fixture(autouse=True)
def ctrl_c():
    """A process started in the background ignores SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


@pytest.mark.parametrize(("fault", "error"), [(fail, torch.OutOfMemoryError), (interrupt, KeyboardInterrupt)])
@pytest.mark.parametrize(("step", "hit"), [(0, 0), (1, 8), (2, 16), (4, 20)])
def test_a_fault_between_two_layers_publishes_only_earlier_steps(model, fault, error, step, hit):
    engine, steps = small_engine(model, max_step_tokens=8), iter(range(99))
    model.model.layers[1].register_forward_pre_hook(lambda *_: fault() if next(steps) == step else None)
    with pytest.raises(error):
        engine.generate([Request(tokens(21), n=2), Request(tokens(30, 1))])
    assert_idle(engine)
    after = run(engine, tokens(21))
    assert (after.num_cached, after.token_ids) == (hit, expected(model, tokens(21)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("streaming", [False, True])
def test_ctrl_c_at_lines_all_through_the_manager_and_the_engine(model, streaming):
    prompts = [tokens(9), tokens(8) + tokens(3, 1)]
    answers = [expected(model, prompt, 3) for prompt in prompts]
    engine = small_engine(model, num_blocks=4)
    requests = [Request(prompt, max_new_tokens=3, n=2) for prompt in prompts]

    def attempt(target):
        lines = 0

        def trace(frame, event, argument):
            nonlocal lines
            if not frame.f_globals.get("__name__", "").startswith(("prefixkv.core", "prefixkv.hf")):
                return None
            if frame.f_code.co_name == "__del__":  # Earlier attempts' tracebacks are collected at any time.
                return None
            if event == "line":  # Raising at a yield's "return" event would skip its `finally`, as no signal can.
                lines += 1
                if lines == target:
                    interrupt()
            return trace

        engine.manager.clear()
        before = sys.gettrace()
        sys.settrace(trace)
        try:
            list(engine.stream(requests)) if streaming else engine.generate(requests)
        finally:
            sys.settrace(before)
        return lines

    total = min(attempt(None), attempt(None))
    for target in range(1, total - 500, total // 40):
        with pytest.raises(KeyboardInterrupt):
            attempt(target)
        assert_idle(engine)
        assert run_all(engine, prompts, 3) == answers
        assert model.config._attn_implementation == "eager" and not torch.is_inference_mode_enabled()


def test_a_handler_that_does_not_raise_is_called_and_the_request_goes_on(model):
    engine, calls, answer = small_engine(model), [], expected(model, tokens(9), 3)
    before = signal.signal(signal.SIGINT, lambda *_: calls.append(1))
    with model.register_forward_pre_hook(lambda *_: interrupt()):
        result = run(engine, tokens(9), 3)
    signal.signal(signal.SIGINT, before)
    assert (result.token_ids, len(calls)) == (answer, 3)


def test_a_call_from_inside_a_step_is_an_error_and_not_a_deadlock(model):
    engine = small_engine(model)
    with model.register_forward_pre_hook(lambda *_: engine.close()), pytest.raises(StateError, match="inside"):
        run(engine, [1])
    assert_idle(engine)


def test_importing_without_the_extra_names_it():
    script = """
import sys
sys.modules["transformers"] = None
try:
    import prefixkv.hf
except ImportError as error:
    print(error, "torch" in sys.modules)
"""
    assert python(script).strip().endswith('run `pip install ".[hf]"` in a clone of prefixkv False')
