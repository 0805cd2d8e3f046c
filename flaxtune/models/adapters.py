"""Applying a run's LoRA config: adding the adapters, and assigning them a parameter group."""

import jax
from flax import nnx

from flaxtune.config.schema import LoraConfig
from flaxtune.core.labels import LabelFn
from flaxtune.core.members import groups_in, label_tree
from flaxtune.errors import InputError
from flaxtune.models.lora import add_adapter_labels, add_lora, find_linear_layers
from flaxtune.models.stages import get_linear_head


def add_adapters(model: nnx.Module, lora: LoraConfig | None, seed: int) -> None:
    """Add the adapters of `lora` to `model`, in place.

    Without `lora.layers`, every linear layer except the head gets one, unless `model` already has adapters.
    """
    if lora is None or (lora.layers is None and jax.tree.leaves(nnx.state(model, nnx.LoRAParam))):
        return
    head = get_linear_head(model)
    patterns = lora.layers or [name for name, layer in find_linear_layers(model).items() if layer is not head]
    if not patterns:
        raise InputError(
            "LoRA adapts linear layers, and this model has none but its head. Use a ViT or a BERT."
        )
    add_lora(model, patterns, lora.rank, alpha=lora.alpha, rngs=nnx.Rngs(seed))


def add_adapter_group(labels: LabelFn, model: nnx.Module) -> LabelFn:
    """Return `labels` with the group "adapters", unless a group of only adapters already exists."""
    leaf_labels = label_tree(labels, nnx.state(model, nnx.Param))
    adapter_paths = {path for path, _ in nnx.to_flat_state(nnx.state(model, nnx.LoRAParam))}
    base_labels = [label for path, label in nnx.to_flat_state(leaf_labels) if path not in adapter_paths]
    adapter_only_groups = set(groups_in(leaf_labels)) - set(groups_in(base_labels))
    return labels if adapter_only_groups else add_adapter_labels(labels)
