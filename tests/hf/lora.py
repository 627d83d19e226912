"""Small models with random PEFT adapters."""

import peft
import torch

from tests.hf.helpers import tiny

TARGETS = ["k_proj", "v_proj", "down_proj"]


def lora(**changes):
    return peft.LoraConfig(**{"r": 4, "target_modules": TARGETS, **changes})


def shake(model, name, seed):
    torch.manual_seed(seed)
    for path, weight in model.named_parameters():
        if name in path.split("."):
            weight.data += torch.randn_like(weight) * 0.2


def adapted(make_config=lora, names="AB", seed=1):
    model = peft.get_peft_model(tiny(), make_config(), names[0])
    for name in names[1:]:
        model.add_adapter(name, make_config())
    for index, name in enumerate(names):
        shake(model, name, seed + index)
    return model.eval()
