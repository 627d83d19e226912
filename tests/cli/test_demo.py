"""Every scene, on small random models saved to a folder."""

import re

import pytest

from prefixkv.cli import main
from prefixkv.pool import Batch
from tests.hf.helpers import byte_tokenizer, tiny
from tests.hf.vlm import Idefics


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    tiny(max_position_embeddings=512).save_pretrained(path)
    byte_tokenizer().save_pretrained(path)
    return str(path)


@pytest.fixture
def demo(capsys):
    def play(*arguments, code=0):
        returned = main(["demo", *map(str, arguments)])
        output = capsys.readouterr()
        assert returned == code, output
        return output.err.splitlines()[-1] if code == 2 else " ".join(output.out.split())

    return play


def hits(output):
    return [int(count.replace(",", "")) for count in re.findall(r"reused ([\d,]+) of", output)]


def test_the_document_is_cut_to_the_context_and_reused(demo, folder):
    output = demo("--model", folder)
    first, *others = hits(output)
    assert first == 0 and len(others) == 3 and min(others) > 300
    assert "the model's context holds no more" in output
    assert output.count("cache off: first token in") == output.count("output agrees") == 4


def test_a_file_and_questions_with_a_model_that_has_no_chat_template(demo, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = None
    tokenizer.save_pretrained(tmp_path)
    tiny().save_pretrained(tmp_path)
    (tmp_path / "notes.txt").write_text("Café [/bold] au lait. " * 4, "cp1252")
    output = demo("--model", tmp_path, "--file", tmp_path / "notes.txt", "--question", "[/red]?", "--question", "Why?")
    assert hits(output) == [0, 96]
    assert "read as Windows-1252" in output and "1. [/red]?" in output and "are used" not in output


def test_a_cache_that_changes_an_answer_fails_the_demo(demo, folder, monkeypatch):
    attend = Batch.attend

    def wrong_after_a_hit(batch, *arguments, **options):
        is_hit = len(batch.positions) > 1 and batch.positions[0] > 0
        return attend(batch, *arguments, **options) * (-1 if is_hit else 1)

    monkeypatch.setattr(Batch, "attend", wrong_after_a_hit)
    assert demo("--model", folder, code=1).count("output DIFFERS") == 3


def test_repeat(demo, folder):
    counts = hits(demo("repeat", "--model", folder))
    assert [bool(count) for count in counts] == [False, True, True, False, True, True, True]


def test_load(demo, folder):
    output = demo("load", "--model", folder)
    summary = re.search(r"(\d+) at most, (\d+) preemptions, and a hit rate of (\d+)%", output)
    largest_batch, preemptions, hit_rate = map(int, summary.groups())
    assert 1 < largest_batch < 12 and preemptions > 0 and hit_rate > 70
    assert output.count("output agrees with model.generate") == 12


def test_adapters(demo, folder):
    output = demo("adapters", "--model", folder)
    assert [bool(count) for count in hits(output)] == [False, False, False, True, True, False, True]
    assert output.count("output agrees with PEFT") == 7


def test_a_models_generation_settings_are_not_blamed_on_the_cache(demo, tmp_path):
    model = tiny("mistral", sliding_window=6, max_position_embeddings=512)
    model.generation_config.no_repeat_ngram_size = 1
    model.save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    assert demo("windows", "--model", tmp_path).count("output agrees with model.generate") == 2


def test_windows(demo):
    output = demo("windows")
    assert hits(output) == [0, 2000, 0, 2000]
    assert re.findall(r"(\d+)% of what full", output) == ["7", "7", "23", "23"]


def test_hybrid(demo):
    output = demo("hybrid")
    assert hits(output) == [0, 1984, 2016] and output.count("output agrees with model.generate") == 3


def test_images(demo, tmp_path):
    vlm = Idefics()
    vlm.model.save_pretrained(tmp_path)
    vlm.processor.save_pretrained(tmp_path)
    output = demo("images", "--model", tmp_path)
    assert hits(output) == [0, 0, 48] and output.count("output agrees with model.generate") == 3


def test_bad_choices_are_one_line(demo, folder, tmp_path):
    assert "neither a folder" in demo("--model", tmp_path / "absent", code=2)
    assert "cannot load the model" in demo("--model", tmp_path, code=2)
    assert "cannot load the model" in demo("images", "--model", folder, code=2)
    assert "no sliding windows" in demo("windows", "--model", folder, code=2)
    assert "no recurrent layers" in demo("hybrid", "--model", folder, code=2)
    assert "takes no --file" in demo("windows", "--file", "notes.txt", code=2)
    assert "is empty" in demo("--question", " ", code=2)
    assert "no room" in demo("--model", folder, "--question", "Why? " * 200, code=2)
    tiny().save_pretrained(tmp_path)
    assert "tokenizer" in demo("--model", tmp_path, code=2)
