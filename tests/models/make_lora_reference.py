"""Write lora_reference.json: peft's LoRA on a small network, after each of six AdamW steps.

This script needs peft, which the tests do not:

    python tests/models/make_lora_reference.py
"""

import json
from collections import OrderedDict
from pathlib import Path

import peft
import torch

SETTINGS = {"rank": 2, "alpha": 6, "learning_rate_a": 0.01, "learning_rate_b": 0.04, "weight_decay": 0.1}
LAYER_NAMES = ("up", "down")
STEP_COUNT = 6


def serialize_tensor(tensor):
    """Return a vector as a list, or a matrix as nested lists in Flax's (in_features, out_features) layout."""
    return tensor.detach().t().tolist()


def serialize_adapters(network):
    """Return the A and B matrices of each adapted layer."""
    return {
        name: {
            "lora_a": serialize_tensor(layer.lora_A.default.weight),
            "lora_b": serialize_tensor(layer.lora_B.default.weight),
        }
        for name, layer in network.named_children()
        if name in LAYER_NAMES
    }


def serialize_weights(network):
    """Return the kernel and bias of each linear layer."""
    layers = {name: getattr(network, name) for name in LAYER_NAMES}
    return {
        name: {"kernel": serialize_tensor(layer.weight), "bias": serialize_tensor(layer.bias)}
        for name, layer in layers.items()
    }


def main():
    torch.manual_seed(0)
    network = torch.nn.Sequential(
        OrderedDict(up=torch.nn.Linear(4, 5), tanh=torch.nn.Tanh(), down=torch.nn.Linear(5, 3))
    )
    x = torch.randn(6, 4)
    y = torch.randn(6, 3)
    reference = {"peft": peft.__version__, **SETTINGS, "x": x.tolist(), "y": y.tolist()}
    reference["weights"] = serialize_weights(network)
    config = peft.LoraConfig(
        r=SETTINGS["rank"], lora_alpha=SETTINGS["alpha"], target_modules=list(LAYER_NAMES)
    )
    model = peft.get_peft_model(network, config)
    learning_rates = {"lora_A": SETTINGS["learning_rate_a"], "lora_B": SETTINGS["learning_rate_b"]}
    parameter_groups = [
        {"params": [param for name, param in model.named_parameters() if factor in name], "lr": learning_rate}
        for factor, learning_rate in learning_rates.items()
    ]
    optimizer = torch.optim.AdamW(parameter_groups, weight_decay=SETTINGS["weight_decay"])
    reference |= {"start": serialize_adapters(network), "steps": []}
    for _ in range(STEP_COUNT):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        reference["steps"].append({"loss": loss.item(), "adapters": serialize_adapters(network)})
    reference["merged"] = serialize_weights(model.merge_and_unload())
    Path(__file__).with_name("lora_reference.json").write_text(json.dumps(reference) + "\n")


if __name__ == "__main__":
    main()
