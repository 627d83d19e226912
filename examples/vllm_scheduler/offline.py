"""Lets vLLM build a real `Scheduler` with no GPU, no network and no weights. Import it before vLLM."""

import json
import os
import tempfile
from functools import partialmethod
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")

import vllm.platforms
from vllm.platforms.cpu import CpuPlatform


class NoWorker(CpuPlatform):
    @classmethod
    def check_and_update_config(cls, config):
        """The CPU's own would turn off what its kernels lack, such as async scheduling."""


vllm.platforms._current_platform = NoWorker()

import torch  # noqa: E402
from vllm import config as configs  # noqa: E402
from vllm.v1.core.sched.async_scheduler import AsyncScheduler  # noqa: E402
from vllm.v1.core.sched.scheduler import Scheduler  # noqa: E402
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager  # noqa: E402
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup  # noqa: E402
from vllm.v1.structured_output import StructuredOutputManager  # noqa: E402

BLOCK_SIZE = 16
PLAIN, WITH_MTP = "facebook/opt-125m", "Qwen/Qwen3-Next-80B-A3B-Instruct"
# A scheduler reads only a model's config, and transformers' defaults do for that. vLLM's tests use these names.
MODELS = {
    PLAIN: {"model_type": "opt", "architectures": ["OPTForCausalLM"]},
    WITH_MTP: {"model_type": "qwen3_next", "architectures": ["Qwen3NextForCausalLM"]},
    "Qwen/Qwen3-0.6B": {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]},
}
DIRECTORY = tempfile.TemporaryDirectory()
for name, config in MODELS.items():
    Path(DIRECTORY.name, name).mkdir(parents=True)
    Path(DIRECTORY.name, name, "config.json").write_text(json.dumps(config))


def _load_local(self, *arguments, _init, **options):
    if (model := options.get("model")) in MODELS:
        options["model"] = str(Path(DIRECTORY.name, model))
    _init(self, *arguments, **options | {"skip_tokenizer_init": True})


configs.ModelConfig.__init__ = partialmethod(_load_local, _init=configs.ModelConfig.__init__)


def make_scheduler(num_blocks, windows=(None,), drafter=None, connector=None, max_model_len=2048, **scheduling):
    """`drafter` is a method of speculation, `connector` a `KVTransferConfig`, and the rest is `SchedulerConfig`'s."""
    model = configs.ModelConfig(
        model=WITH_MTP if drafter == "mtp" else PLAIN, dtype="float16", max_model_len=max_model_len
    )
    targets = {"target_model_config": model, "target_parallel_config": configs.ParallelConfig()}
    method = targets if drafter == "mtp" else {"prompt_lookup_max": 3, "prompt_lookup_min": 1}
    scheduling = {"max_num_batched_tokens": 128, "max_num_seqs": 16, "async_scheduling": False} | scheduling
    config = configs.VllmConfig(
        model_config=model,
        scheduler_config=configs.SchedulerConfig(max_model_len=max_model_len, is_encoder_decoder=False, **scheduling),
        cache_config=configs.CacheConfig(block_size=BLOCK_SIZE, enable_prefix_caching=True),
        speculative_config=drafter and configs.SpeculativeConfig(method=drafter, num_speculative_tokens=3, **method),
        kv_transfer_config=connector,
    )
    config.cache_config.num_gpu_blocks = num_blocks
    spec = AttentionSpec(block_size=BLOCK_SIZE, num_kv_heads=1, head_size=1, dtype=torch.float16)
    layers = [
        SlidingWindowManager.layer_config(spec, sliding_window=size)
        if size
        else FullAttentionManager.layer_config(spec)
        for size in windows
    ]
    groups = [KVCacheGroup({f"layer {at}": spec}, layer.manager_config, BLOCK_SIZE) for at, layer in enumerate(layers)]
    return (AsyncScheduler if scheduling["async_scheduling"] else Scheduler)(
        vllm_config=config,
        kv_cache_config=KVCacheConfig(num_blocks, [], groups),
        block_size=BLOCK_SIZE,
        structured_output_manager=StructuredOutputManager(config),
    )
