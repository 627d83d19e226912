"""A type's own processor, around a tokenizer of bytes, in the sizes of its tiny model."""

import base64
import inspect
import json
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.models.auto import (
    feature_extraction_auto,
    image_processing_auto,
    processing_auto,
    video_processing_auto,
)
from transformers.utils import is_torchvision_available

from tests.hf.sweep.frames import PlainVideoProcessor
from tests.hf.sweep.tiny import NUM_SPECIAL, VOCAB

_RELATIVES = {"glm_ocr": "glm46v", "glmga": "glm46v", "cosmos3_omni": "qwen3_vl", "fast_vlm": "llava"}
_RELATIVES |= {"qwen2_5_omni_thinker": "qwen2_5_omni", "qwen3_omni_moe_thinker": "qwen3_omni_moe"}
_PIXELS = {"patch_size": 14, "max_soft_tokens": 70, "max_image_size": {"longest_edge": 112}, "max_patches": 2}
_PIXELS |= {"encoder_patch_size": 14, "max_image_tokens": 64, "min_image_tokens": 16, "num_frames": 4}
_PIXELS |= {"tile_size": 112}
_PIXELS |= {"image_grid_pinpoints": [[112, 224], [224, 112]]}
_SECONDS = 2  # The length of the tiny audio encoders' input.
# What a pretrained processor has in its files. Each goes to those constructors that take it.
_ARGUMENTS = {"patch_size": 14, "image_seq_length": 16, "image_seq_len": 16, "num_image_tokens": 64}
_ARGUMENTS_BY_TYPE = {
    "(vip|video_)?llava(_next.*)?": {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1},
    "mistral3|lighton_ocr": {"spatial_merge_size": 2},
    "llama4": {"patch_size": 14, "pixel_shuffle_ratio": 0.5},
    "aya_vision": {"img_size": 112, "patch_size": 28},
    "deepseek_vl.*|janus|ovis2|idefics2": {"num_image_tokens": 64, "image_seq_length": 64, "image_seq_len": 64},
}


def image_processor(kind):
    names = _look_up(image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES, kind)
    name = names.get("torchvision") if is_torchvision_available() else None
    return _shrunk(getattr(transformers, name or names["pil"]))


def video_processor(kind):
    if not is_torchvision_available():
        return PlainVideoProcessor()
    name = _look_up(video_processing_auto.VIDEO_PROCESSOR_MAPPING_NAMES, kind)
    return _shrunk(getattr(transformers, name["torchvision"] if isinstance(name, dict) else name))


def whole_processor(kind):
    if kind == "voxtral":
        return _voxtral_processor()
    cls = getattr(transformers, _look_up(processing_auto.PROCESSOR_MAPPING_NAMES, kind))
    makers = {
        "image_processor": lambda: image_processor(kind),
        "video_processor": lambda: video_processor(kind),
        **dict.fromkeys(("feature_extractor", "audio_processor"), lambda: _feature_extractor(kind)),
        "tokenizer": lambda: _tokenizer_for(cls),
    }
    accepted, arguments = inspect.signature(cls.__init__).parameters, dict(_ARGUMENTS)
    for pattern, more in _ARGUMENTS_BY_TYPE.items():
        arguments |= more if re.fullmatch(pattern, kind) else {}
    parts = {name: make() for name, make in makers.items() if name in accepted}
    # The stand-in for a video processor is of no class that transformers knows.
    with mock.patch.object(cls, "check_argument_for_proper_class"):
        return cls(**parts, **{name: value for name, value in arguments.items() if name in accepted})


def token_ids(kind, processor):
    """The config's special tokens, as the processor has them."""
    config, found = transformers.CONFIG_MAPPING[kind](), {}
    for field in config.to_dict():
        if match := re.fullmatch(r"(.*_token)_(id|index)", field):
            tokens = (getattr(owner, match[1], None) for owner in (processor.tokenizer, processor))
            if (token := next(filter(None, tokens), None)) is not None:
                found[field] = processor.tokenizer.convert_tokens_to_ids(str(token))
    for name in ("img_patch_token", "img_context_token"):  # Where it has one, `image_token` only marks the place.
        if hasattr(processor, name):
            found |= dict.fromkeys(
                found.keys() & {"image_token_id", "image_token_index"},
                processor.tokenizer.convert_tokens_to_ids(getattr(processor, name)),
            )
    return {field: token for field, token in found.items() if token is not None}


def _look_up(names, kind):
    return names.get(kind) or names[_RELATIVES.get(kind, kind.removesuffix("_moe"))]


def _shrunk(cls):
    options = {name: value for name, value in _PIXELS.items() if getattr(cls, name, None) is not None}
    for name in ("size", "crop_size"):
        size = dict(getattr(cls(), name, None) or {})
        if size and max(size.values()) < 3000:  # Larger ones bound the number of pixels, not a side.
            options[name] = dict.fromkeys(size, 112)
    return cls(**options)


def _feature_extractor(kind):
    name = feature_extraction_auto.FEATURE_EXTRACTOR_MAPPING_NAMES.get(kind, "WhisperFeatureExtractor")
    return getattr(transformers, name)(**({"feature_size": 128, "chunk_length": _SECONDS} if "Whisper" in name else {}))


def _tokenizer_for(processor_class):
    """It has every special token that the processor's source spells out, or reads from its tokenizer."""
    source = inspect.getsource(sys.modules[processor_class.__module__])
    spelled = re.findall(r"""["'](<[^<>\s"'{}]+>|\[[A-Z_]+\])["']""", source)
    required = set(re.findall(r"tokenizer\.(\w+_token)(?:_id)?\b", source))
    optional = set(re.findall(r"""hasattr\(tokenizer, "(\w+_token)""", source))
    required |= set(re.findall(r"""getattr\(tokenizer, "(\w+_token)", None""", source))
    named = {name: f"<{name}>" for name in sorted(required - optional - {"bos_token", "eos_token", "pad_token"})}
    special = list(dict.fromkeys(["<pad>", "<bos>", "<eos>", *named.values(), *spelled]))
    unused = [f"<unused{index}>" for index in range(NUM_SPECIAL - len(special))]
    vocabulary = [*special[:3], *unused, *special[3:], *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(special)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", bos_token="<bos>", eos_token="<eos>", extra_special_tokens=named
    )


def _voxtral_processor():
    """Its tokenizer is mistral-common's, which reads a file of Mistral's own format."""
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    special = [token["token_str"].value for token in Tekkenizer.DEPRECATED_SPECIAL_TOKENS]
    special += [f"<SPECIAL_{rank}>" for rank in range(len(special), 24)] + ["[AUDIO]", "[BEGIN_AUDIO]", "[TRANSCRIBE]"]
    spectrogram = {"num_mel_bins": 128, "hop_length": 160, "window_size": 400}
    tekken = {
        "config": {"pattern": r"[\s\S]", "num_vocab_tokens": 256, "version": "v7"}
        | {"default_vocab_size": VOCAB, "default_num_special_tokens": NUM_SPECIAL},
        "vocab": [
            {"rank": i, "token_bytes": base64.b64encode(bytes([i])).decode(), "token_str": None} for i in range(256)
        ],
        "special_tokens": [{"rank": rank, "token_str": text, "is_control": True} for rank, text in enumerate(special)],
        "audio": {
            "sampling_rate": 16000,
            "frame_rate": 12.5,
            "audio_encoding_config": spectrogram,
            "chunk_length_s": _SECONDS,
        },
    }
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "tekken.json")).write_text(json.dumps(tekken))
        processor = transformers.VoxtralProcessor(
            _feature_extractor("voxtral"), transformers.MistralCommonBackend(path)
        )
    processor.audio_kwargs = processor.audio_kwargs | {
        "pad_to_multiple_of": 16000 * _SECONDS,
        "max_source_positions": 100 * _SECONDS,
    }
    return processor
