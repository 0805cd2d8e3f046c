"""The image models and sizes that `minutes` chooses from, and a rough time estimate for each."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from flaxtune.data.settings import Size, get_height_width
from flaxtune.execution.operation_counts import OperationCounts, count_operations
from flaxtune.models.families.base import Family
from flaxtune.models.families.resnet import ResNetFamily
from flaxtune.models.families.vit import ViTFamily
from flaxtune.training.cost import CostEstimate, MachineThroughput

_TRACED_IMAGE_SIZE = 224
_TRACED_BATCH_SIZE = 8
FORWARD_PASSES_PER_EXAMPLE = 2.0  # over all splits, for a run with one epoch of gradient steps
COMPILED_OPERATIONS_FACTOR = 3  # a run compiles this many times the operations of one forward pass


class Candidate(NamedTuple):
    """A pretrained model at one image size."""

    model: str
    architecture: Family
    size: int


_RESNET = ("timm/resnet18.tv_in1k", ResNetFamily(18))
_VIT = ("timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k", ViTFamily(12, 192, 3, 768, 16))
_DINOV2 = ("facebook/dinov2-small", ViTFamily(12, 384, 6, 1536, 14, layer_scale=True))
# In order of increasing cost. docs/benchmarks.md has the measurements behind this list.
CANDIDATES = (
    Candidate(*_RESNET, 64),
    Candidate(*_VIT, 128),
    Candidate(*_DINOV2, 126),
    Candidate(*_DINOV2, 168),
    Candidate(*_DINOV2, 224),
)
IMAGE_SIZES = (64, 96, 128, 160, 224, 288, 384)  # for a model that the user names, up to its native size


def estimate_candidate_seconds(
    architecture: Family, size: Size, example_count: int, throughput: MachineThroughput
) -> float:
    """Estimate the duration of a one-epoch run, without loading any weights."""
    counts, parameter_count = _count_forward_pass(architecture.with_image_size(_TRACED_IMAGE_SIZE))
    height, width = get_height_width(size)
    counts *= FORWARD_PASSES_PER_EXAMPLE * example_count * height * width / _TRACED_IMAGE_SIZE**2
    counts += OperationCounts(operations=(COMPILED_OPERATIONS_FACTOR - 1) * counts.operations)
    return throughput.estimate_seconds(
        CostEstimate(counts, parameter_count * example_count / 64, 5 * parameter_count)
    )


@functools.cache
def _count_forward_pass(architecture: Family) -> tuple[OperationCounts, int]:
    """Return the operation counts for one image, and the number of parameters."""
    model: Any = architecture.build(1)
    images = jax.ShapeDtypeStruct((_TRACED_BATCH_SIZE, _TRACED_IMAGE_SIZE, _TRACED_IMAGE_SIZE, 3), np.float32)
    traced = jax.make_jaxpr(lambda model, images: model(images))(model, images)
    return count_operations(traced.jaxpr) * (1 / _TRACED_BATCH_SIZE), sum(
        leaf.size for leaf in jax.tree.leaves(model)
    )
