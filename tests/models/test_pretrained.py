"""Loading weights files, replacing the head, and the default parameter groups."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

from flaxtune.errors import InputError
from flaxtune.models.families.vit import ViTFamily
from flaxtune.models.layers import Dense
from flaxtune.models.pretrained import depth_labels, load_pretrained, replace_head
from flaxtune.models.weight_mapping import get_weight_variables
from tests.helpers.tiny_models import write_tiny_resnet, write_tiny_vit


class ModelWithoutStages(nnx.Module):
    def __init__(self):
        self.backbone = nnx.List([Dense(2, 2), Dense(2, 2)])
        self.dropout = nnx.Dropout(0.5)
        self.width = 2
        self.gain = nnx.Param(np.ones(2))
        self.classifier = Dense(2, 3)


def update_tensors(directory, changes):
    """Merge `changes` into the weights file in `directory`. A value of None deletes the tensor."""
    path = directory / "model.safetensors"
    tensors = load_file(path) | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, path)


def get_default_groups(model):
    return depth_labels(model).groups(nnx.state(model, nnx.Param))


@pytest.fixture
def headless_vit(tmp_path):
    update_tensors(write_tiny_vit(tmp_path), {"head.weight": None, "head.bias": None})
    return load_pretrained(tmp_path)[0]


@pytest.mark.parametrize("write_model", [write_tiny_resnet, write_tiny_vit])
@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_half_precision_weights_load_as_float32_numpy_arrays(tmp_path, write_model, dtype):
    original_variables = get_weight_variables(load_pretrained(write_model(tmp_path))[0])
    tensors = load_file(tmp_path / "model.safetensors")
    update_tensors(tmp_path, {name: tensor.astype(dtype) for name, tensor in tensors.items()})
    for path, variable in get_weight_variables(load_pretrained(tmp_path)[0]).items():
        actual = variable.get_value()
        expected = original_variables[path].get_value().astype(dtype).astype(np.float32)
        assert (type(actual), actual.dtype) == (np.ndarray, np.float32)
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"norm.weight": None}, "1 missing: norm.weight"),
        ({"head.bias": None}, r"head\.weight is \(5, 16\)"),
        ({"reg_token": np.zeros(3, np.float32)}, "1 unexpected: reg_token"),
        ({"norm.bias": np.zeros(1, np.float32)}, r"norm\.bias is \(1,\), not \(16,\)"),
        ({"norm.bias": np.zeros(16, np.int8)}, r"norm\.bias is int8"),
        ({"pos_embed": np.zeros((1, 21, 16), np.float32)}, r"pos_embed is \(1, 21, 16\)"),
    ],
)
def test_mismatched_tensors_are_rejected_by_name(tmp_path, changes, message):
    update_tensors(write_tiny_vit(tmp_path), changes)
    with pytest.raises(InputError, match=message):
        load_pretrained(tmp_path)


@pytest.mark.parametrize("end_offset", [0, 100, -1])
def test_truncated_weights_file_is_rejected_by_name(tmp_path, end_offset):
    path = write_tiny_vit(tmp_path) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:end_offset])
    with pytest.raises(InputError, match=r"model\.safetensors.*is truncated or corrupt"):
        load_pretrained(tmp_path)


def test_pickled_weights_are_rejected(tmp_path):
    (write_tiny_vit(tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"pytorch_model\.bin.*never read"):
        load_pretrained(tmp_path)


def test_checkpoint_without_a_head_loads_with_zero_outputs(headless_vit):
    assert headless_vit.head.out_features == 0


def test_replace_head_is_determined_by_the_seed(headless_vit):
    kernels = []
    for seed in (1, 1, 2):
        replace_head(headless_vit, 3, seed=seed)
        kernels.append(headless_vit.head.kernel[...].tolist())
    assert kernels[0] == kernels[1] != kernels[2]


def test_replace_head_sets_the_output_count_and_dropout(headless_vit):
    replace_head(headless_vit, 3, dropout=0.25)
    assert (headless_vit.head.kernel.shape, headless_vit.head.dropout.rate) == ((16, 3), 0.25)


def test_replace_head_rejects_a_model_without_a_head():
    with pytest.raises(InputError, match="ModelWithoutStages has no `head`"):
        replace_head(ModelWithoutStages(), 3)


def test_default_groups_are_the_stages_with_parameters(tmp_path):
    resnet, _ = load_pretrained(write_tiny_resnet(tmp_path))
    assert get_default_groups(resnet) == ("stem", "layer1", "layer2", "layer3", "layer4", "head")
    vit = ViTFamily(depth=11, width=4, head_count=1, mlp_width=4, patch_size=2, image_size=2).build(2)
    assert get_default_groups(vit) == ("embed", *(f"blocks/{index}" for index in range(11)), "norm", "head")


def test_default_groups_without_stages_are_the_children_in_definition_order():
    assert get_default_groups(ModelWithoutStages()) == ("backbone", "gain", "classifier")
