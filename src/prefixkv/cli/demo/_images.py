"""Two images have the same placeholder tokens, and must not have the same KV."""

from __future__ import annotations

import argparse

from PIL import Image, ImageDraw

from prefixkv.cli.demo._stage import Stage, ask, generate
from prefixkv.errors import InvalidValueError
from prefixkv.hf import Request

_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_QUESTION = "What colour is the circle?"
_NEW_TOKENS = 10


def play(arguments: argparse.Namespace) -> bool:
    stage = Stage()
    model, processor = stage.load(arguments.model or _MODEL, images=True)
    if not hasattr(processor, "image_processor") or not processor.chat_template:
        raise InvalidValueError(f"the model {arguments.model!r} has no image processor or no chat template")
    if hasattr(processor.image_processor, "do_image_splitting"):
        processor.image_processor.do_image_splitting = False  # One tile instead of 17, for the sake of small CPUs.
    engine = stage.engine(model, processor)
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": _QUESTION}]}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    stage.say(f'"{_QUESTION}" about image A, image B, and A again. All three prompts have the same tokens.')

    expected, answers = {}, []
    for title, colour in (("Image A", "red"), ("Image B", "blue"), ("Image A again", "red")):
        image = _circle(colour)
        with stage.working(title):
            answers.append(answer := ask(engine, Request(messages, images=[image], max_new_tokens=_NEW_TOKENS)))
        if colour not in expected:
            with stage.working(f"{title}, through model.generate"):
                inputs = processor(text=text, images=[image], add_special_tokens=False, return_tensors="pt")
                expected[colour] = generate(model, _NEW_TOKENS, **inputs)
        stage.show(f"{title}: a {colour} circle", answer.text, f"{answer.speed}, {answer.reuse}")
        stage.compare(answer.token_ids, expected[colour], "model.generate")
    gain = answers[0].first_token / answers[2].first_token
    return stage.conclude(f"The repeat skipped the vision tower, and its first token came {gain:.1f}x as fast.")


def _circle(colour: str) -> Image.Image:
    image = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(image).ellipse((96, 96, 416, 416), fill=colour)
    return image
