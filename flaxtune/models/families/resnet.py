"""ResNet v1.5, which has the stride on the 3x3 convolution, and ResNet-D."""

import dataclasses
import re
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from flaxtune.errors import InputError
from flaxtune.models.families.base import (
    Family,
    RenameRules,
    TensorNaming,
    check_config_values,
    check_dimensions,
    check_timm_arguments,
)
from flaxtune.models.layers import BatchNorm, Conv, Head
from flaxtune.models.stages import run_stages
from flaxtune.ops.layout import from_kernel_layout, get_spatial_axes, to_kernel_layout
from flaxtune.ops.pool import avg_pool_2x2, max_pool

DEFAULT_WIDTH = 64
# depth -> (the number of blocks in each layer, whether they are bottleneck blocks)
DEPTHS = {
    18: ((2, 2, 2, 2), False),
    26: ((2, 2, 2, 2), True),
    34: ((3, 4, 6, 3), False),
    50: ((3, 4, 6, 3), True),
    101: ((3, 4, 23, 3), True),
    152: ((3, 8, 36, 3), True),
    200: ((3, 24, 36, 3), True),
}


class ConvNorm(nnx.Module):
    """A convolution, then BatchNorm."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int, stride: int = 1) -> None:
        self.conv = Conv(in_channels, out_channels, kernel_size, stride)
        self.bn = BatchNorm(out_channels)

    def __call__(self, x: Array) -> Array:
        return self.bn(self.conv(x))


class Stem(ConvNorm):
    """The standard stem: one convolution, then max pooling."""

    def __call__(self, x: Array) -> Array:
        return _pool_stem_output(super().__call__(to_kernel_layout(x)))


class DeepStem(nnx.Module):
    """ResNet-D's stem: three 3x3 convolutions, then max pooling."""

    def __init__(self, width: int) -> None:
        hidden_width = width // 2
        units = [
            ConvNorm(3, hidden_width, 3, 2),
            ConvNorm(hidden_width, hidden_width, 3),
            ConvNorm(hidden_width, width, 3),
        ]
        self.units = nnx.List(units)

    def __call__(self, x: Array) -> Array:
        return _pool_stem_output(_apply_units(self.units, to_kernel_layout(x)))


def _pool_stem_output(x: Array) -> Array:
    # ReLU commutes with max pooling, and after it has fewer elements to process.
    return from_kernel_layout(jax.nn.relu(max_pool(x, size=3, stride=2, padding=1)))


def _apply_units(units: nnx.List, x: Array) -> Array:
    """Apply the `ConvNorm` modules `units` in order, with a ReLU between each two."""
    first_unit, *later_units = units
    x = first_unit(x)
    for unit in later_units:
        x = unit(jax.nn.relu(x))
    return x


def _get_out_channels(width: int, is_bottleneck: bool) -> int:
    return 4 * width if is_bottleneck else width


class PoolingShortcut(ConvNorm):
    """ResNet-D's downsampling shortcut: average pooling, then an unstrided convolution."""

    def __call__(self, x: Array) -> Array:
        return super().__call__(avg_pool_2x2(x))


class Block(nnx.Module):
    """A basic or bottleneck residual block, whose 3x3 convolutions have `width` channels."""

    def __init__(
        self, in_channels: int, width: int, stride: int, is_bottleneck: bool, is_resnet_d: bool = False
    ) -> None:
        out_channels = _get_out_channels(width, is_bottleneck)
        if is_bottleneck:
            units = [
                ConvNorm(in_channels, width, 1),
                ConvNorm(width, width, 3, stride),
                ConvNorm(width, out_channels, 1),
            ]
        else:
            units = [ConvNorm(in_channels, width, 3, stride), ConvNorm(width, width, 3)]
        self.units = nnx.List(units)
        if is_resnet_d and stride > 1:
            self.shortcut: ConvNorm | None = PoolingShortcut(in_channels, out_channels, 1)
        elif stride > 1 or in_channels != out_channels:
            self.shortcut = ConvNorm(in_channels, out_channels, 1, stride)
        else:
            self.shortcut = None

    def __call__(self, x: Array) -> Array:
        branch = _apply_units(self.units, x)
        return jax.nn.relu(branch + (self.shortcut(x) if self.shortcut else x))


class Layer(nnx.Module):
    """A stage of residual blocks, of which the first has the stride."""

    def __init__(
        self,
        in_channels: int,
        width: int,
        stride: int,
        block_count: int,
        is_bottleneck: bool,
        is_resnet_d: bool,
    ) -> None:
        out_channels = _get_out_channels(width, is_bottleneck)
        blocks = [Block(in_channels, width, stride, is_bottleneck, is_resnet_d)]
        blocks += [Block(out_channels, width, 1, is_bottleneck) for _ in range(block_count - 1)]
        self.blocks = nnx.List(blocks)

    def __call__(self, x: Array) -> Array:
        return self.with_summary(x)[0]

    def with_summary(self, x: Array) -> tuple[Array, Array]:
        """Return the output, and the concatenated average-pooled outputs of the middle and last blocks."""
        x = to_kernel_layout(x)
        pooled_outputs = []
        for block_number, block in enumerate(self.blocks, 1):
            x = block(x)
            if block_number in (len(self.blocks) // 2, len(self.blocks)):
                pooled_outputs.append(x.mean(get_spatial_axes(), jnp.float32))
        return from_kernel_layout(x), jnp.concatenate(pooled_outputs, axis=1)


class GlobalAveragePool(nnx.Module):
    """The float32 mean over height and width."""

    def __call__(self, x: Array) -> Array:
        return x.astype(jnp.float32).mean((1, 2))


class ResNet(nnx.Module):
    """A ResNet. Its weights are placeholders until a checkpoint is loaded."""

    stages = ("stem", "layer1", "layer2", "layer3", "layer4", "pool", "head")

    def __init__(self, architecture: "ResNetFamily", output_count: int = 1000) -> None:
        block_counts, is_bottleneck = DEPTHS[architecture.depth]
        channels = architecture.width
        self.stem = DeepStem(channels) if architecture.is_resnet_d else Stem(3, channels, 7, 2)
        for index, block_count in enumerate(block_counts):
            width = architecture.width * 2**index
            stride = 1 if index == 0 else 2
            layer = Layer(channels, width, stride, block_count, is_bottleneck, architecture.is_resnet_d)
            setattr(self, f"layer{index + 1}", layer)
            channels = _get_out_channels(width, is_bottleneck)
        self.pool = GlobalAveragePool()
        self.head = Head(channels, output_count)

    def __call__(self, images: Array) -> Array:
        """Return the logits of normalized (batch, height, width, 3) `images`."""
        return run_stages(self, self.stages, images)


_TIMM_RULES: RenameRules = {
    r"^stem\.(conv|bn)": r"\g<1>1",
    r"\.blocks": "",
    **{rf"units\.{index}\.(conv|bn)": rf"\g<1>{index + 1}" for index in range(3)},
    r"shortcut\.conv": "downsample.0",
    r"shortcut\.bn": "downsample.1",
    r"^head": "fc",
}
_TIMM_RESNET_D_RULES: RenameRules = {
    r"^stem\.units\.2\.bn": "bn1",
    **{rf"^stem\.units\.{index}\.conv": f"conv1.{3 * index}" for index in range(3)},
    **{rf"^stem\.units\.{index}\.bn": f"conv1.{3 * index + 1}" for index in range(2)},
    **_TIMM_RULES,
    r"shortcut\.conv": "downsample.1",
    r"shortcut\.bn": "downsample.2",
}
_TRANSFORMERS_RULES: RenameRules = {
    r"^stem": "embedder.embedder",
    r"\.units": ".layer",
    **{rf"^layer{index + 1}\.blocks": f"encoder.stages.{index}.layers" for index in range(4)},
    r"\.conv\.": ".convolution.",
    r"\.bn\.": ".normalization.",
    r"^head": "classifier.1",
}


@dataclasses.dataclass(frozen=True)
class ResNetFamily(Family):
    """A ResNet architecture.

    Attributes:
        depth: a key of `DEPTHS`.
        width: the output channels of the stem.
        is_resnet_d: whether it has ResNet-D's deep stem and pooling shortcuts.
    """

    name = "resnet"
    members = (*(f"resnet{depth}{suffix}" for depth in DEPTHS for suffix in ("", "d")), "resnet")

    depth: int
    width: int = DEFAULT_WIDTH
    is_resnet_d: bool = False

    def __post_init__(self) -> None:
        check_dimensions(self, self.depth, self.width, is_valid=self.depth in DEPTHS)

    @classmethod
    def from_timm(cls, config: dict[str, Any]) -> Self | None:
        match = re.fullmatch(r"resnet(?P<depth>\d+)(?P<suffix>d?)", config["architecture"])
        if not match or int(match["depth"]) not in DEPTHS:
            return None
        check_timm_arguments(config, global_pool="avg", supported=("width",))
        width = (config.get("model_args") or {}).get("width", DEFAULT_WIDTH)
        return cls(int(match["depth"]), width, is_resnet_d=bool(match["suffix"]))

    @classmethod
    def from_transformers(cls, config: dict[str, Any]) -> Self | None:
        if config["model_type"] != "resnet":
            return None
        check_config_values(config, num_channels=3, hidden_act="relu")
        is_bottleneck = config["layer_type"] == "bottleneck"
        width = config["embedding_size"]
        block_layout = (tuple(config["depths"]), is_bottleneck)
        depth = next((depth for depth in DEPTHS if DEPTHS[depth] == block_layout), None)
        if depth is None:
            raise InputError(
                f"it has layer_type={config['layer_type']!r} and depths={config['depths']}, "
                "which match no supported ResNet."
            )
        check_config_values(
            config,
            hidden_sizes=[_get_out_channels(width * 2**index, is_bottleneck) for index in range(4)],
            downsample_in_first_stage=False,
            downsample_in_bottleneck=False,
        )
        return cls(depth, width)

    def to_timm(self, model: nnx.Module) -> tuple[dict[str, Any], dict[str, Any]]:
        config = {
            "architecture": f"resnet{self.depth}{'d' if self.is_resnet_d else ''}",
            "global_pool": "avg",
            "model_args": {} if self.width == DEFAULT_WIDTH else {"width": self.width},
        }
        first_conv = "conv1.0" if self.is_resnet_d else "conv1"
        return config, {"fixed_input_size": False, "first_conv": first_conv, "classifier": "fc"}

    def build(self, output_count: int) -> ResNet:
        return ResNet(self, output_count)

    def get_tensor_rules(self, naming: TensorNaming) -> RenameRules:
        if naming == "transformers":
            return _TRANSFORMERS_RULES
        return _TIMM_RESNET_D_RULES if self.is_resnet_d else _TIMM_RULES
