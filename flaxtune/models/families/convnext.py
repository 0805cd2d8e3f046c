"""ConvNeXt."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from flax import nnx
from jax import Array

from flaxtune.data.settings import Size, format_size, get_height_width, parse_size
from flaxtune.errors import InputError
from flaxtune.models.families.base import (
    Family,
    RenameRules,
    TensorNaming,
    check_dimensions,
    check_timm_arguments,
)
from flaxtune.models.layers import Conv, Dense, DepthwiseConv, Head, LayerNorm, create_ones_param, gelu
from flaxtune.models.stages import run_stages
from flaxtune.ops.layout import from_kernel_layout, to_kernel_layout

LAYER_NORM_EPS = 1e-6
OUTPUT_STRIDE = 32  # the model ignores the pixels beyond a multiple of it


class Variant(NamedTuple):
    """One size of ConvNeXt.

    Attributes:
        width: the channels of the first layer. Each later layer doubles them.
        block_counts: the number of blocks in each layer.
        conv_mlp: whether checkpoints store each MLP as 1x1 convolutions.
    """

    width: int
    block_counts: tuple[int, ...]
    conv_mlp: bool


VARIANTS = {
    "atto": Variant(40, (2, 2, 6, 2), conv_mlp=True),
    "femto": Variant(48, (2, 2, 6, 2), conv_mlp=True),
    "pico": Variant(64, (2, 2, 6, 2), conv_mlp=True),
    "nano": Variant(80, (2, 2, 8, 2), conv_mlp=True),
    "tiny": Variant(96, (3, 3, 9, 3), conv_mlp=False),
    "small": Variant(96, (3, 3, 27, 3), conv_mlp=False),
    "base": Variant(128, (3, 3, 27, 3), conv_mlp=False),
    "large": Variant(192, (3, 3, 27, 3), conv_mlp=False),
    "xlarge": Variant(256, (3, 3, 27, 3), conv_mlp=False),
}


class Stem(nnx.Module):
    """A 4x4 patch embedding, then LayerNorm."""

    def __init__(self, width: int) -> None:
        self.conv = Conv(3, width, 4, 4, use_bias=True, padding=0)
        self.norm = LayerNorm(width, LAYER_NORM_EPS)

    def __call__(self, images: Array) -> Array:
        return from_kernel_layout(self.norm(self.conv(to_kernel_layout(images))))


class Downsample(nnx.Module):
    """LayerNorm, then a convolution that halves the resolution and doubles the channels to `width`."""

    def __init__(self, width: int) -> None:
        self.norm = LayerNorm(width // 2, LAYER_NORM_EPS)
        self.conv = Conv(width // 2, width, 2, 2, use_bias=True, padding=0)

    def __call__(self, x: Array) -> Array:
        return self.conv(self.norm(x))


class Block(nnx.Module):
    """A residual block: a 7x7 depthwise convolution, LayerNorm, an MLP and LayerScale."""

    def __init__(self, width: int, conv_mlp: bool) -> None:
        def create_linear_layer(in_features: int, out_features: int) -> Conv | Dense:
            if conv_mlp:
                return Conv(in_features, out_features, 1, use_bias=True)
            return Dense(in_features, out_features)

        self.conv_dw = DepthwiseConv(width, 7, use_bias=True)
        self.norm = LayerNorm(width, LAYER_NORM_EPS)
        self.fc1 = create_linear_layer(width, 4 * width)
        self.fc2 = create_linear_layer(4 * width, width)
        self.gamma = create_ones_param(width)

    def __call__(self, x: Array) -> Array:
        branch = self.fc2(gelu(self.fc1(self.norm(self.conv_dw(x)))))
        return (x + branch * self.gamma[...]).astype(x.dtype)


class Layer(nnx.Module):
    """A stage of blocks at one resolution, after optional downsampling."""

    def __init__(self, width: int, block_count: int, conv_mlp: bool, *, downsample: bool) -> None:
        self.downsample = Downsample(width) if downsample else None
        self.blocks = nnx.List([Block(width, conv_mlp) for _ in range(block_count)])

    def __call__(self, x: Array) -> Array:
        x = to_kernel_layout(x)
        if self.downsample:
            x = self.downsample(x)
        for block in self.blocks:
            x = block(x)
        return from_kernel_layout(x)


class PooledNorm(LayerNorm):
    """Global average pooling in float32, then LayerNorm."""

    def __call__(self, x: Array) -> Array:
        return super().__call__(x.mean((1, 2), jnp.float32))


class ConvNeXt(nnx.Module):
    """A ConvNeXt. Its weights are placeholders until a checkpoint is loaded."""

    stages = ("stem", "layer1", "layer2", "layer3", "layer4", "norm", "head")

    def __init__(self, variant: Variant, output_count: int = 1000) -> None:
        self.stem = Stem(variant.width)
        for index, block_count in enumerate(variant.block_counts):
            layer = Layer(variant.width * 2**index, block_count, variant.conv_mlp, downsample=index > 0)
            setattr(self, f"layer{index + 1}", layer)
        feature_count = 8 * variant.width
        self.norm = PooledNorm(feature_count, LAYER_NORM_EPS)
        self.head = Head(feature_count, output_count)

    def __call__(self, images: Array) -> Array:
        """Return the logits of normalized (batch, height, width, 3) `images`."""
        return run_stages(self, self.stages, images)


_TIMM_RULES: RenameRules = {
    r"^stem\.conv": "stem.0",
    r"^stem\.norm": "stem.1",
    r"downsample\.norm": "downsample.0",
    r"downsample\.conv": "downsample.1",
    **{rf"^layer{index + 1}": f"stages.{index}" for index in range(4)},
    r"\.(fc\d)": r".mlp.\1",
    r"^head": "head.fc",
    r"^norm": "head.norm",
}


@dataclasses.dataclass(frozen=True)
class ConvNeXtFamily(Family):
    """A ConvNeXt architecture.

    Attributes:
        variant: a key of `VARIANTS`.
    """

    name = "convnext"
    members = tuple(f"convnext_{variant}" for variant in VARIANTS)

    variant: str

    def __post_init__(self) -> None:
        check_dimensions(self, is_valid=self.variant in VARIANTS)

    @classmethod
    def from_timm(cls, config: dict[str, Any]) -> Self | None:
        if config["architecture"] not in cls.members:
            return None
        check_timm_arguments(config, global_pool="avg")
        return cls(config["architecture"].removeprefix("convnext_"))

    def to_timm(self, model: nnx.Module) -> tuple[dict[str, Any], dict[str, Any]]:
        config = {"architecture": f"convnext_{self.variant}", "global_pool": "avg"}
        return config, {"fixed_input_size": False, "first_conv": "stem.0", "classifier": "head.fc"}

    def build(self, output_count: int) -> ConvNeXt:
        return ConvNeXt(VARIANTS[self.variant], output_count)

    def get_tensor_rules(self, naming: TensorNaming) -> RenameRules:
        return _TIMM_RULES

    def round_image_size(self, size: Size) -> Size:
        if min(get_height_width(size)) < OUTPUT_STRIDE:
            raise InputError(
                f"image_size is {format_size(size)}, but a ConvNeXt needs at least {OUTPUT_STRIDE} pixels."
            )
        return parse_size([length - length % OUTPUT_STRIDE for length in get_height_width(size)])
