"""A small random vision model, with its processor."""

import torch
import transformers
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from tests.hf.helpers import SIZES, byte_tokenizer, expected, small_engine

IMAGE = 257


def count_calls(module):
    calls = []
    module.register_forward_hook(lambda *_: calls.append(1))
    return calls


class Idefics:
    """Tiles of 32 pixels and 16 tokens."""

    def __init__(self, kind="idefics3", split=False):
        vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.AutoConfig.for_model(
            kind,
            text_config={**SIZES, "model_type": "llama"},
            vision_config={**vision, "image_size": 32, "patch_size": 4},
            image_token_id=IMAGE,
            pad_token_id=None,
        )
        torch.manual_seed(0)
        self.model = transformers.AutoModelForImageTextToText.from_config(config).eval()
        images = Idefics3ImageProcessorPil(
            size={"longest_edge": 64}, max_image_size={"longest_edge": 32}, do_image_splitting=split
        )
        tokenizer = byte_tokenizer()
        self.processor = transformers.Idefics3Processor(images, tokenizer, 16, chat_template=tokenizer.chat_template)
        self.tower = count_calls(self.model.model.vision_model)

    def engine(self, **options):
        return small_engine(self.model, self.processor, **options)

    def expected(self, text, images):
        inputs = dict(self.processor(text=text, images=images or None, return_tensors="pt"))
        del inputs["attention_mask"]
        return expected(self.model, inputs.pop("input_ids")[0].tolist(), **inputs)
