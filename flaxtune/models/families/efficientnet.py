"""EfficientNet and MobileNetV3, which are both built from inverted residual blocks."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.nn import hard_sigmoid, hard_silu, relu, sigmoid, silu

from flaxtune.models.families.base import (
    Family,
    RenameRules,
    TensorNaming,
    check_dimensions,
    check_timm_arguments,
)
from flaxtune.models.layers import BatchNorm, Conv, DepthwiseConv, Head
from flaxtune.models.stages import run_stages
from flaxtune.ops.layout import from_kernel_layout, get_spatial_axes, to_kernel_layout

Activation = Callable[[Array], Array]


class BlockSpec(NamedTuple):
    """A sequence of blocks with equal settings, before width and depth scaling.

    Attributes:
        repeats: the number of blocks.
        kernel_size: of the depthwise convolution.
        stride: of the first block. The others have stride 1.
        expansion_ratio: the hidden channels divided by the input channels.
        out_channels: of each block.
        activation: follows the expansion and the depthwise convolution.
        use_squeeze_excite: whether each block has a `SqueezeExcite`.
    """

    repeats: int
    kernel_size: int
    stride: int
    expansion_ratio: float
    out_channels: int
    activation: Activation = silu
    use_squeeze_excite: bool = True


EFFICIENTNET_LAYERS = (
    [BlockSpec(1, 3, 1, 1, 16)],
    [BlockSpec(2, 3, 2, 6, 24)],
    [BlockSpec(2, 5, 2, 6, 40)],
    [BlockSpec(3, 3, 2, 6, 80)],
    [BlockSpec(3, 5, 1, 6, 112)],
    [BlockSpec(4, 5, 2, 6, 192)],
    [BlockSpec(1, 3, 1, 6, 320)],
)
MOBILENET_LARGE_LAYERS = (
    [BlockSpec(1, 3, 1, 1, 16, relu, False)],
    [BlockSpec(1, 3, 2, 4, 24, relu, False), BlockSpec(1, 3, 1, 3, 24, relu, False)],
    [BlockSpec(3, 5, 2, 3, 40, relu)],
    [
        BlockSpec(1, 3, 2, 6, 80, hard_silu, False),
        BlockSpec(1, 3, 1, 2.5, 80, hard_silu, False),
        BlockSpec(2, 3, 1, 2.3, 80, hard_silu, False),
    ],
    [BlockSpec(2, 3, 1, 6, 112, hard_silu)],
    [BlockSpec(3, 5, 2, 6, 160, hard_silu)],
)
MOBILENET_SMALL_LAYERS = (
    [BlockSpec(1, 3, 2, 1, 16, relu)],
    [BlockSpec(1, 3, 2, 4.5, 24, relu, False), BlockSpec(1, 3, 1, 3.67, 24, relu, False)],
    [BlockSpec(1, 5, 2, 4, 40, hard_silu), BlockSpec(2, 5, 1, 6, 40, hard_silu)],
    [BlockSpec(2, 5, 1, 3, 48, hard_silu)],
    [BlockSpec(3, 5, 2, 6, 96, hard_silu)],
)


class Variant(NamedTuple):
    """One EfficientNet or MobileNetV3.

    Attributes:
        layers: the blocks of each layer.
        top_channels: the channels of the last feature map, before width scaling.
        hidden_features: the width of MobileNetV3's hidden layer after the pooling; 0 for EfficientNet.
        width_multiplier: scales the number of channels.
        depth_multiplier: scales the number of blocks.
    """

    layers: tuple[list[BlockSpec], ...]
    top_channels: int
    hidden_features: int = 0
    width_multiplier: float = 1.0
    depth_multiplier: float = 1.0

    @property
    def is_mobilenet(self) -> bool:
        return self.hidden_features > 0


VARIANTS = {
    "efficientnet_b0": Variant(EFFICIENTNET_LAYERS, 1280),
    "efficientnet_b1": Variant(EFFICIENTNET_LAYERS, 1280, depth_multiplier=1.1),
    "efficientnet_b2": Variant(EFFICIENTNET_LAYERS, 1280, width_multiplier=1.1, depth_multiplier=1.2),
    "efficientnet_b3": Variant(EFFICIENTNET_LAYERS, 1280, width_multiplier=1.2, depth_multiplier=1.4),
    "efficientnet_b4": Variant(EFFICIENTNET_LAYERS, 1280, width_multiplier=1.4, depth_multiplier=1.8),
    "efficientnet_b5": Variant(EFFICIENTNET_LAYERS, 1280, width_multiplier=1.6, depth_multiplier=2.2),
    "mobilenetv3_large_075": Variant(MOBILENET_LARGE_LAYERS, 960, 1280, width_multiplier=0.75),
    "mobilenetv3_large_100": Variant(MOBILENET_LARGE_LAYERS, 960, 1280),
    "mobilenetv3_small_050": Variant(MOBILENET_SMALL_LAYERS, 576, 1024, width_multiplier=0.5),
    "mobilenetv3_small_075": Variant(MOBILENET_SMALL_LAYERS, 576, 1024, width_multiplier=0.75),
    "mobilenetv3_small_100": Variant(MOBILENET_SMALL_LAYERS, 576, 1024),
}


def _round_channels(channels: float) -> int:
    """Return the nearest multiple of 8, or the next one if the nearest is over 10% below `channels`."""
    rounded = max(8, int(channels + 4) // 8 * 8)
    return rounded + 8 if rounded < 0.9 * channels else rounded


class ConvNormActivation(nnx.Module):
    """A convolution, BatchNorm and an optional activation."""

    def __init__(self, conv: Conv | DepthwiseConv, activation: Activation | None) -> None:
        self.conv = conv
        self.bn = BatchNorm(conv.kernel.shape[-1])
        self.activation = activation

    def __call__(self, x: Array) -> Array:
        x = self.bn(self.conv(x))
        return self.activation(x) if self.activation else x


class SqueezeExcite(nnx.Module):
    """Squeeze-and-excitation. With `hard`, it uses ReLU and hard sigmoid in place of SiLU and sigmoid."""

    def __init__(self, channels: int, reduced_channels: int, *, hard: bool) -> None:
        self.conv_reduce = Conv(channels, reduced_channels, 1, use_bias=True)
        self.conv_expand = Conv(reduced_channels, channels, 1, use_bias=True)
        self.hard = hard

    def __call__(self, x: Array) -> Array:
        activation = relu if self.hard else silu
        gate_activation = hard_sigmoid if self.hard else sigmoid
        pooled = x.mean(get_spatial_axes(), jnp.float32, keepdims=True)
        gate = gate_activation(self.conv_expand(activation(self.conv_reduce(pooled))))
        return x * gate.astype(x.dtype)


class InvertedResidual(nnx.Module):
    """An MBConv block: expansion, depthwise convolution, squeeze-and-excitation and projection."""

    def __init__(
        self, in_channels: int, out_channels: int, stride: int, spec: BlockSpec, *, is_mobilenet: bool
    ) -> None:
        hidden_channels = _round_channels(in_channels * spec.expansion_ratio)
        reduced_channels = _round_channels(hidden_channels / 4) if is_mobilenet else round(in_channels / 4)
        self.expand = (
            ConvNormActivation(Conv(in_channels, hidden_channels, 1), spec.activation)
            if spec.expansion_ratio > 1
            else None
        )
        self.filter = ConvNormActivation(
            DepthwiseConv(hidden_channels, spec.kernel_size, stride), spec.activation
        )
        self.se = (
            SqueezeExcite(hidden_channels, reduced_channels, hard=is_mobilenet)
            if spec.use_squeeze_excite
            else None
        )
        self.project = ConvNormActivation(Conv(hidden_channels, out_channels, 1), None)
        self.is_residual = stride == 1 and in_channels == out_channels

    def __call__(self, x: Array) -> Array:
        y = x
        for module in (self.expand, self.filter, self.se, self.project):
            if module is not None:
                y = module(y)
        return x + y if self.is_residual else y


class Layer(nnx.Module):
    """A stage that applies `blocks` in order."""

    def __init__(self, blocks: list[Any]) -> None:
        self.blocks = nnx.List(blocks)

    def __call__(self, x: Array) -> Array:
        x = to_kernel_layout(x)
        for block in self.blocks:
            x = block(x)
        return from_kernel_layout(x)


class Top(nnx.Module):
    """The stage before the head: a 1x1 convolution, global average pooling and an optional hidden layer."""

    def __init__(self, in_channels: int, channels: int, hidden_features: int, activation: Activation) -> None:
        self.widen = ConvNormActivation(Conv(in_channels, channels, 1), activation)
        self.hidden = Conv(channels, hidden_features, 1, use_bias=True) if hidden_features else None

    def __call__(self, x: Array) -> Array:
        x = self.widen(to_kernel_layout(x)).mean(get_spatial_axes(), jnp.float32, keepdims=True)
        if self.hidden:
            x = hard_silu(self.hidden(x))
        return from_kernel_layout(x)[:, 0, 0]


class EfficientNet(nnx.Module):
    """An EfficientNet or MobileNetV3. Its weights are placeholders until a checkpoint is loaded."""

    def __init__(self, variant: Variant, output_count: int = 1000) -> None:
        is_mobilenet = variant.is_mobilenet
        activation = hard_silu if is_mobilenet else silu
        channels = 16 if is_mobilenet else _round_channels(32 * variant.width_multiplier)
        self.stem = Layer([ConvNormActivation(Conv(3, channels, 3, 2), activation)])
        layer_names = [f"layer{index + 1}" for index in range(len(variant.layers))]
        for name, specs in zip(layer_names, variant.layers, strict=True):
            blocks = []
            for spec in specs:
                out_channels = _round_channels(spec.out_channels * variant.width_multiplier)
                for index in range(math.ceil(spec.repeats * variant.depth_multiplier)):
                    stride = spec.stride if index == 0 else 1
                    blocks.append(
                        InvertedResidual(channels, out_channels, stride, spec, is_mobilenet=is_mobilenet)
                    )
                    channels = out_channels
            setattr(self, name, Layer(blocks))
        top_channels = _round_channels(variant.top_channels * variant.width_multiplier)
        self.top = Top(channels, top_channels, variant.hidden_features, activation)
        self.head = Head(variant.hidden_features or top_channels, output_count)
        self.stages = ("stem", *layer_names, "top", "head")

    def __call__(self, images: Array) -> Array:
        """Return the logits of normalized (batch, height, width, 3) `images`."""
        return run_stages(self, self.stages, images)


_TIMM_RULES: RenameRules = {
    r"^stem\.blocks\.0\.conv": "conv_stem",
    r"^stem\.blocks\.0\.bn": "bn1",
    # The first layer's blocks have no expansion, so timm's numbering starts at the depthwise convolution.
    r"^(layer1\..*)filter\.bn": r"\1bn1",
    r"^(layer1\..*)project\.conv": r"\1conv_pw",
    r"^(layer1\..*)project\.bn": r"\1bn2",
    r"expand\.conv": "conv_pw",
    r"expand\.bn": "bn1",
    r"filter\.conv": "conv_dw",
    r"filter\.bn": "bn2",
    r"project\.conv": "conv_pwl",
    r"project\.bn": "bn3",
    **{rf"^layer{index + 1}\.blocks": f"blocks.{index}" for index in range(len(EFFICIENTNET_LAYERS))},
    r"^head": "classifier",
}


@dataclasses.dataclass(frozen=True)
class EfficientNetFamily(Family):
    """An EfficientNet or MobileNetV3 architecture.

    Attributes:
        variant: a key of `VARIANTS`, which is timm's name of the architecture.
    """

    name = "efficientnet"
    members = tuple(VARIANTS)

    variant: str

    def __post_init__(self) -> None:
        check_dimensions(self, is_valid=self.variant in VARIANTS)

    @classmethod
    def from_timm(cls, config: dict[str, Any]) -> Self | None:
        if config["architecture"] not in VARIANTS:
            return None
        check_timm_arguments(config, global_pool="avg")
        return cls(config["architecture"])

    def to_timm(self, model: nnx.Module) -> tuple[dict[str, Any], dict[str, Any]]:
        config = {"architecture": self.variant, "global_pool": "avg"}
        return config, {"fixed_input_size": False, "first_conv": "conv_stem", "classifier": "classifier"}

    def build(self, output_count: int) -> EfficientNet:
        return EfficientNet(VARIANTS[self.variant], output_count)

    def get_tensor_rules(self, naming: TensorNaming) -> RenameRules:
        variant = VARIANTS[self.variant]
        if not variant.is_mobilenet:
            return _TIMM_RULES | {r"^top\.widen\.conv": "conv_head", r"^top\.widen\.bn": "bn2"}
        last_block = f"blocks.{len(variant.layers)}.0"
        return _TIMM_RULES | {
            r"^top\.widen\.conv": f"{last_block}.conv",
            r"^top\.widen\.bn": f"{last_block}.bn1",
            r"^top\.hidden": "conv_head",
        }
