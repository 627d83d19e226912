"""One type for each route of the engine: it equals `model.generate`, and would not if the route lost its load."""

import pytest
import torch
import transformers

from prefixkv import InvalidValueError
from prefixkv.hf import _attention, _cache_users, _media_rows, _recurrent
from prefixkv.hf._media import features, library
from prefixkv.pool import KVPool
from tests.hf.sweep import checks, table, verdicts
from tests.hf.sweep.checks import Wrong, check_media, check_text

VISION, AUDIO = transformers.AutoModelForImageTextToText, transformers.AutoModelForSeq2SeqLM


@pytest.fixture
def unchecked(monkeypatch):
    """The constructor would find most of these faults itself, and refuse the model."""

    def one_step(model, configs, shape, forward):
        pool = shape.new_pool(num_blocks=256, max_running=1)
        manager = pool.new_manager()
        with manager.open([200]) as sequence, manager.plan([sequence]) as step:
            forward(pool, step.layout)

    monkeypatch.setattr("prefixkv.hf._runner.check_agreement", one_step)


def drop_checkpoints(monkeypatch):
    prepare = KVPool.prepare

    def forgetful(pool, layout, **options):
        batch = prepare(pool, layout, **options)
        pool._memory.working_states[layout.states.loads[:, 0].tolist()] = 0
        return batch

    monkeypatch.setattr(KVPool, "prepare", forgetful)


def scan_from_nothing(monkeypatch):
    monkeypatch.setattr(_recurrent, "_find_way_to_resume", lambda *_: _recurrent._WAYS_TO_RESUME[0])


def drop_local_masks(monkeypatch):
    monkeypatch.setattr("prefixkv.hf._probe.read_mask", lambda *_: {})
    monkeypatch.setattr("prefixkv.hf._engine.context_length", lambda *_: 4096)


def drop_positions(monkeypatch):
    monkeypatch.setattr(_cache_users.RowOffsets, "get_seq_length", lambda *_: 0)
    monkeypatch.setattr("prefixkv.hf._probe.Probe._check_tokens_stay_apart", lambda *_: None)


def swap_heads(monkeypatch):
    attend = _attention.attend_to_latent
    monkeypatch.setattr(_attention, "attend_to_latent", lambda *given: attend(*given).flip(1))


@pytest.mark.parametrize(
    ("kind", "layers", "fault"),
    [
        ("qwen3_next", "recurrent", drop_checkpoints),
        ("lfm2", "recurrent", drop_checkpoints),  # Only a convolution.
        ("falcon_h1", "recurrent", drop_checkpoints),  # Attention and a mixer in one layer.
        ("mamba2", "recurrent", drop_checkpoints),  # No attention at all.
        ("jamba", "recurrent", scan_from_nothing),
        ("zamba", "recurrent", scan_from_nothing),  # It can only be stepped from outside.
        ("kimi_linear", "latent, recurrent", swap_heads),
        ("deepseek_v3", "latent", swap_heads),
        ("gemma3n_text", "window, shared KV", drop_local_masks),
        ("mimo_v2_flash", "window", drop_local_masks),  # Its layers differ in their heads.
        ("llama4_text", "chunk", drop_local_masks),
        ("llama4_text", "chunk", drop_positions),
    ],
)
def test_text(kind, layers, fault, monkeypatch, request):
    assert check_text(kind) == layers
    request.getfixturevalue("unchecked")
    fault(monkeypatch)
    with pytest.raises(Wrong, match="off by"):
        check_text(kind)


def drop_features(monkeypatch):
    cut = features.Features.__getitem__

    def blank(self, part):
        found = cut(self, part)
        return features.Features(
            found.of_all_rows | {"inputs_embeds": found.of_all_rows["inputs_embeds"] * 0}, found.of_media_rows
        )

    monkeypatch.setattr(features.Features, "__getitem__", blank)


def drop_deep_features(monkeypatch):
    cut = features.Features.__getitem__
    monkeypatch.setattr(features.Features, "__getitem__", lambda *given: features.Features(cut(*given).of_all_rows, {}))


def drop_digests(monkeypatch):
    monkeypatch.setattr("prefixkv.hf._media.processing.digest", lambda tile: bytes(32))


def drop_two_way_mask(monkeypatch):
    monkeypatch.setattr("prefixkv.hf._media.support.Support.is_atomic", lambda *_: False)


def drop_media_positions(monkeypatch):
    monkeypatch.setattr(_media_rows.MediaRows, "_add_positions", lambda *_: None)


def process_each_alone(monkeypatch):
    monkeypatch.setattr(library.Library, "_is_each_alone", lambda *_: True)


@pytest.mark.parametrize(
    ("kind", "modality", "fault"),
    [
        ("llava", "image", drop_features),
        ("lighton_ocr", "image", drop_digests),  # A run of placeholders for each row of patches.
        ("gemma3", "image", drop_two_way_mask),
        ("gemma4", "image", drop_two_way_mask),  # In its window layers only.
        ("qwen2_vl", "image", drop_media_positions),
        ("qwen3_vl", "image", drop_deep_features),
        ("qwen3_5", "image", drop_checkpoints),
        ("qwen3_vl", "video", drop_features),
        ("qwen2_audio", "audio", drop_features),
        ("voxtral", "audio", drop_digests),
    ],
)
def test_media_with_the_whole_processor(kind, modality, fault, monkeypatch, request):
    auto = AUDIO if modality == "audio" else VISION
    assert check_media(kind, auto, modality) == "text"
    request.getfixturevalue("unchecked")
    fault(monkeypatch)
    with pytest.raises(Wrong, match="off by"):
        check_media(kind, auto, modality)


@pytest.mark.parametrize("kind", ["mistral3", "internvl", "glm4v", "gemma3"])
def test_images_with_token_ids_and_a_bare_image_processor(kind, monkeypatch):
    monkeypatch.setattr(checks.processors, "whole_processor", None)
    assert check_media(kind, VISION, "image") == "ids"


def test_images_that_a_chat_processes_together(monkeypatch):
    case = checks.Case("llava_onevision", VISION, "image")
    case.processor.chat_template = "{% for p in messages[0].content %}{{ p.text or '<image>' }}{% endfor %}"
    parts = [{"type": "image", "image": checks.sample("image", seed)} for seed in (2, 3)]

    def check(*content):
        chat = [{"role": "user", "content": [*content, {"type": "text", "text": "Compare."}]}]
        inputs = dict(case.processor.apply_chat_template(chat, tokenize=True, return_dict=True, return_tensors="pt"))
        ids, [result] = inputs.pop("input_ids")[0].tolist(), engine.generate([checks.ask(chat)])
        [from_ids] = engine.generate([checks.ask(ids, images=[part["image"] for part in content])])
        for each in (result, from_ids):
            checks.compare("", each, checks.reference(case.model, ids, **inputs))
        return len(ids)

    engine = checks.Engine(case.model, case.processor)
    assert check(parts[0]) > check(*parts) == check(*parts[::-1])  # Only a lone image is split into tiles.
    process_each_alone(monkeypatch)
    with pytest.raises(InvalidValueError, match="need runs of"):
        check(*parts)


@pytest.mark.parametrize(("kind", "reason"), [("ovis2", "beyond its placeholders' rows"), ("paligemma", "masks")])
def test_images_that_no_route_carries_are_refused(kind, reason):
    with pytest.raises(checks.Refused, match=reason):
        check_media(kind, VISION, "image")


def test_positions_that_need_more_than_the_grids_are_refused(monkeypatch):
    case = checks.Case("qwen3_vl", VISION, "image")
    request, cls = case.prepare([2])[0], type(case.model)
    own = cls._prepare_position_ids_for_generation

    def by_pixels(self, ids, given):
        return own(self, ids, given) + ("pixel_values" in given) * given["mm_token_type_ids"]

    def renamed(self, ids, given):
        return torch.arange(ids.shape[1])[None]

    for method, reason in ((by_pixels, "more of the processor's output"), (renamed, "in a new way")):
        engine = checks.Engine(case.model, case.processor)
        monkeypatch.setattr(cls, "_prepare_position_ids_for_generation", method)
        with pytest.raises(InvalidValueError, match=reason):
            engine.generate([request])
        monkeypatch.undo()


def test_the_sweep_tells_its_outcomes_apart_and_writes_the_table(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    monkeypatch.setattr(transformers.logging, "set_verbosity", lambda level: None)
    every = {check[0]: check for check in verdicts.list_checks() if check[1] == "text"}
    found = [verdicts.run_check(False, every[kind]) for kind in ("mistral", "bloom", "musicgen")]
    assert [verdict.outcome for verdict in found] == ["equal", "refused", "untested"]
    (path := tmp_path / "models.md").write_text(f"Kept.\n{table.MARKER}Old.")
    table.write_table(path, found)
    text = path.read_text()
    assert text.startswith("Kept.") and "Old." not in text and "| Text | 1 | 1 | 1 |" in text
    assert "| Refused: its attention does not go through transformers' AttentionInterface | `bloom` |" in text
    monkeypatch.setattr(checks.Engine, "generate", None)
    assert verdicts.run_check(False, every["mistral"]).outcome == "CRASHED"
