"""A tiny random model of any type in transformers, made by shrinking that type's default config."""

import copy
import re

import torch
import transformers

NUM_SPECIAL, VOCAB = 128, 384  # The special tokens come first, and then one for each byte.
WINDOW = 12
_LAYERS, _MAX_PARAMETERS = 4, 80_000_000
_DEPTH = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "depth")
_PLACEHOLDERS = ("image_token_id", "video_token_id", "audio_token_id")

# The first pattern that matches the name of a positive int gives its size. `None` leaves it alone.
_SIZES = {
    r".*token_(id|index)|type_vocab_size|chunk_size_.*|.*_factor|attention_hidden_size|qk_head_dim": None,
    r"image_size": 112,
    r"patch_size": 14,
    r"max_source_positions": 100,
    r"indexer_kv_heads|n_group|topk_group|num_expert_group|first_k_dense_replace|num_dense_layers": 1,
    r".*vocab_size(_per_layer_input)?|ngram_vocab_size_base": VOCAB,
    r"max_position_embeddings|n_positions|n_ctx|max_seq_len": 4096,
    r".*window(_size|_len)?|local_attention|attention_chunk_size|floor_scale|rel_extent|log_scaling_n_floor": WINDOW,
    r"index_topk|index_kpool|indexer_budget|index_block_size|(mamba_)?chunk_size|.*d_state|.*state_size": 8,
    r"(\w+_)?rank|hc_lowrank|d_rel|qk_rope_head_dim|rotary_dim|(mamba_n|mamba_num|n_mamba)_heads": 8,
    r".*head_?dim|.*d_head|dim_head|kv_channels|hidden_size_per_layer_input": 16,
    r".*(key_value|kv|key)_heads|[no]_groups|.*experts_per_tok(en)?|moe_k|moe_topk|top_k_experts": 2,
    r".*heads|n_head|(num|n_routed|num_local|moe_num)_experts|zero_expert_num|encoder_layers": 4,
    r".*(intermediate|ffn|feed_forward).*(size|dim)(_mlp)?|dff|dim_ff|d_inner": 48,
    r".*hidden_size|d_model|n_embd|.*emb(ed|edding)?_(size|dim|proj_dim)|lru_width|projection_dim|.*output_dim": 64,
    r"num_nextn_predict_layers": 0,
}

_LINEAR, _FULL, _SLIDING = "linear_attention", "full_attention", "sliding_attention"
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
_VISION = {"hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}

# By pattern of model types: the kinds of layer that a default config lacks, and sizes that must agree with others.
_SETTINGS = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "cohere_compass_text": {"rope_parameters": {_FULL: {**_MROPE, "mrope_section": [3, 3, 2]}}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2|dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dory": {"layer_types": [_SLIDING, _FULL] * 2, "num_hidden_layers": 4}
    | {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "dots3_note_(vision|audio).*": {"adapter_in_dim": 64, "adapter_out_dim": 64, "adapter_input_size": 64},
    "ernie4_5_vl_moe_text": {
        "rope_parameters": {**_MROPE, "mrope_section": [3, 3, 2]},
        "moe_intermediate_size": [48, 48],
    },
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3": {"mm_tokens_per_image": 16},
    "gemma3n_text|gemma4(_unified)?_text": {"layer_types": [_SLIDING, _FULL] * 2, "num_kv_shared_layers": 2},
    "gemma4(_unified)?_text": {"global_head_dim": 32, "use_bidirectional_attention": "vision"},
    "gemma4": {
        "vision_config": {**_VISION, "patch_size": 14, "num_key_value_heads": 4, "head_dim": 16},
        "audio_config": {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4, "output_proj_dims": 64},
    },
    "gemma4_unified": {"vision_config": {"patch_size": 14, "mm_embed_dim": 64, "output_proj_dims": 64}},
    "gemma3n": {
        "vision_config": {"architecture": "test_resnet", "hidden_size": 96, "vocab_offset": VOCAB - 8, "vocab_size": 4},
        "vision_soft_tokens_per_image": 16,
    },
    "gemma3n_audio": {"vocab_offset": VOCAB - 4, "vocab_size": 4, "conf_num_hidden_layers": 1},
    "gemma4_unified_text": {"sliding_window": 72},  # Its images must fit the window.
    "glmasr_encoder": {"intermediate_size": 256},
    "granite4_vision": {
        "downsample_rate": "4/8",
        "deepstack_layer_map": [[-1, 0], [-2, 1]],
        "spatial_target_layers": [2],
    },
    "molmo._adapter": {"vision_feature_layer": [-1, -2]},
    "hunyuan_vl_text": {"rope_parameters": {**_MROPE, "mrope_section": [2, 2, 2, 2]}},
    "janus_vqgan": {"base_channels": 32, "channel_multiplier": [1], "num_res_blocks": 1},
    "llama4_vision_model": {"intermediate_size": 256, "projector_input_dim": 64, "projector_output_dim": 64},
    "qwen4_exp_text": {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 16}
    | {"indexer_budget": 8, "indexer_compress_ratio": 4},
    "qwen2_5_omni_thinker|qwen3_omni_moe_thinker": {"vision_start_token_id": 30},
    "ovis2": {"visual_indicator_token_ids": list(range(NUM_SPECIAL, NUM_SPECIAL + 5))},
    "vipllava": {"vision_feature_layer": [-2, 1]},
    "glm4v_moe_text": {"rope_parameters": {**_MROPE, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": [_LINEAR, _FULL] * 2},
    "internvl_vision": {"image_size": [112, 112], "patch_size": [14, 14]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_layers": [3], "kv_source_layers": [0, 1, 2, 3], "index_num_heads": 2},
    "lfm2(_moe)?": {"layer_types": ["conv", _FULL] * 2, "full_attn_idxs": None},
    "llama4_text": {"moe_layers": [1, 3]},
    "llava_(next|next_video|onevision)|granite4_vision": {"image_grid_pinpoints": [[112, 224], [224, 112]]},
    "longcat_flash": {"head_dim": 8, "num_hidden_layers": 4},
    "mamba2": {"num_heads": 8},
    "ministral|hunyuan_v1_.*|hunyuan_vl_text": {"head_dim": 16},
    "mistral4": {"qk_nope_head_dim": 8},
    "nemotron": {"num_key_value_heads": 2},
    "(qwen2(_5)?_vl|qwen3_vl(_moe)?|paddleocr_vl|glm4v|glm_ocr|cosmos3_.*|qwen.*_omni.*)_text": {
        "rope_parameters": _MROPE
    },
    "(qwen2_5_vl|qwen2_5_omni|exaone4_5|ovis2_5)_vision.*": {"window_size": 56, "fullatt_block_indexes": [1]},
    "qwen3_vl(_moe)?_vision": {"deepstack_visual_indexes": [0, 1]},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "voxtral_encoder": {"intermediate_size": 256},
    "xlstm": {"qk_dim_factor": 1.0, "num_blocks": 4},
    "xmod": {"default_language": "en_XX"},
    "zamba2?": {"num_key_value_heads": 4, "layers_block_type": [_LINEAR, "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_model(kind, auto=transformers.AutoModelForCausalLM, **changes):
    """In float32 and eval mode, with weights so large that a wrong key or state changes the output."""
    config_class = transformers.CONFIG_MAPPING[kind]
    settings = _shrunk(config_class()) | changes
    with torch.device("meta"):
        size = auto.from_config(config_class(**copy.deepcopy(settings))).num_parameters()
    if size > _MAX_PARAMETERS:
        raise MemoryError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = auto.from_config(config_class(**copy.deepcopy(settings)), dtype=torch.float32).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):  # A recurrent state should fade slowly.
                weight.uniform_(-4, -1)
            elif weight.ndim > 1:
                weight.normal_(0, 0.15)
            else:
                weight.add_(0.1 * torch.randn_like(weight))
        if (
            head := model.get_output_embeddings()
        ) is not None and head.weight is not model.get_input_embeddings().weight:
            head.weight[:NUM_SPECIAL] = 0  # It must not generate a placeholder.
    model.generation_config = transformers.GenerationConfig(pad_token_id=0)
    return model


def _shrunk(config):
    fields = config.to_dict()
    small, special = _fewer_layers(fields), iter(range(1, NUM_SPECIAL))
    for name, value in fields.items():
        if name in small or (value is None and name not in _PLACEHOLDERS):
            continue
        if name in config.sub_configs:
            part = getattr(config, name)
            small[name] = _shrunk(part) | ({"model_type": part.model_type} if part.model_type else {})
        elif name.endswith(("token_id", "token_index")):
            small[name] = 0 if name.startswith("pad") else next(special) + 16 * bool(config.sub_configs)
        elif name == "rope_parameters":
            small[name] = _shrunk_rope(value)
        elif type(value) is int and value > 0 and (size := _size_of(name)) is not None:
            small[name] = size
    if "kv_lora_rank" in fields:  # Latent attention derives these.
        small = {name: value for name, value in small.items() if name != "head_dim"} | {"num_key_value_heads": 4}
    small |= {name: value for name, value in (("is_decoder", True), ("tie_word_embeddings", False)) if name in fields}
    for pattern, settings in _SETTINGS.items():
        if re.fullmatch(pattern, config.model_type):
            small |= settings
    return small


def _size_of(name):
    return next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), None)


def _fewer_layers(fields):
    """The depth and the per-layer lists for a few layers, among them one of each kind."""
    depth = next((name for name in _DEPTH if isinstance(fields.get(name), int)), None)
    if depth is None:
        return {}
    lists = {name: x for name, x in fields.items() if isinstance(x, list) and len(x) == fields[depth] >= _LAYERS}
    first_of_kind = {}
    for layer in range(fields[depth]):
        first_of_kind.setdefault(repr([x[layer] for name, x in lists.items() if re.search("type|rope", name)]), layer)
    kept = list(dict.fromkeys([*first_of_kind.values(), *range(fields[depth])]))[: max(_LAYERS, len(first_of_kind))]
    return {depth: len(kept), **{name: [x[layer] for layer in sorted(kept)] for name, x in lists.items()}}


def _shrunk_rope(parameters):
    """Scaling that starts inside a short prompt, and sections that fit a small head."""
    smaller = {"original_max_position_embeddings": 16, "mrope_section": _MROPE["mrope_section"]}
    return {name: _shrunk_rope(x) if isinstance(x, dict) else smaller.get(name, x) for name, x in parameters.items()}
