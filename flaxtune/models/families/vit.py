"""The vision transformer (ViT), and DINOv2, which adds LayerScale to each residual branch."""

import dataclasses
import math
import re
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from flaxtune.data.settings import Size, format_size, get_height_width, parse_size
from flaxtune.errors import InputError
from flaxtune.models.families.base import (
    Family,
    RenameRules,
    TensorNaming,
    Tensors,
    check_config_values,
    check_dimensions,
    check_timm_arguments,
)
from flaxtune.models.layers import Dense, Head, LayerNorm, create_ones_param, create_zeros_param, gelu
from flaxtune.models.position_embeddings import resample_position_embeddings
from flaxtune.models.stages import run_stages
from flaxtune.ops.attention import attention
from flaxtune.ops.matmul import matmul


class PatchEmbedding(nnx.Module):
    """Maps images to tokens: the class token, any registers, then the complete patches in row-major order."""

    def __init__(self, architecture: "ViTFamily") -> None:
        patch_size = architecture.patch_size
        width = architecture.width
        register_count = architecture.register_count
        position_count = architecture.prefix_position_count + math.prod(architecture.grid)
        self.patch = patch_size
        self.grid = architecture.grid
        self.kernel = create_zeros_param(patch_size, patch_size, 3, width)
        self.bias = create_zeros_param(width)
        self.class_token = create_zeros_param(1, 1, width)
        self.registers = create_zeros_param(1, register_count, width) if register_count else None
        self.positions = create_zeros_param(1, position_count, width)

    def __call__(self, images: Array) -> Array:
        patches = self._extract_patches(images)
        width = self.bias.shape[0]
        patch_tokens = matmul(patches, self.kernel[...].reshape(-1, width)) + self.bias[...]
        positions = self.positions[...]
        if self.registers is None:
            prefix_tokens = self.class_token[...] + positions[:, :1]
            positions = positions[:, 1:]
        else:
            prefix_tokens = jnp.concatenate([self.class_token[...], self.registers[...]], 1)
        prefix_tokens = jnp.broadcast_to(prefix_tokens, (images.shape[0], *prefix_tokens.shape[1:]))
        return jnp.concatenate([prefix_tokens, patch_tokens + positions], 1).astype(images.dtype)

    def _extract_patches(self, images: Array) -> Array:
        """Return the flattened patches, (batch, rows * columns, patch_size * patch_size * 3)."""
        batch_size = images.shape[0]
        patch_size = self.patch
        rows, columns = self.grid
        if tuple(length // patch_size for length in images.shape[1:3]) != self.grid:
            raise InputError(
                f"This ViT was loaded for images of {rows * patch_size} x {columns * patch_size} pixels, but "
                f"the input has shape {images.shape}. Pass the input's size to load_pretrained as image_size."
            )
        cropped = images[:, : rows * patch_size, : columns * patch_size]
        patches = cropped.reshape(batch_size, rows, patch_size, columns, patch_size * 3)
        return patches.swapaxes(2, 3).reshape(batch_size, rows * columns, -1)


class Block(nnx.Module):
    """A pre-norm transformer block. `gain1` and `gain2` are the optional LayerScale parameters."""

    def __init__(self, architecture: "ViTFamily") -> None:
        width = architecture.width
        self.norm1 = LayerNorm(width, architecture.eps)
        self.norm2 = LayerNorm(width, architecture.eps)
        self.qkv = Dense(width, 3 * width)
        self.proj = Dense(width, width)
        self.heads = architecture.head_count
        self.fc1 = Dense(width, architecture.mlp_width)
        self.fc2 = Dense(architecture.mlp_width, width)
        self.gain1 = create_ones_param(width) if architecture.layer_scale else None
        self.gain2 = create_ones_param(width) if architecture.layer_scale else None

    def __call__(self, x: Array) -> Array:
        x = _add_residual_branch(x, self.proj(attention(self.qkv(self.norm1(x)), self.heads)), self.gain1)
        return _add_residual_branch(x, self.fc2(gelu(self.fc1(self.norm2(x)))), self.gain2)


def _add_residual_branch(x: Array, branch: Array, gain: nnx.Param | None) -> Array:
    return (x + (branch if gain is None else branch * gain[...])).astype(x.dtype)


class ClassTokenNorm(LayerNorm):
    """Selects the class token, and applies LayerNorm to it in float32."""

    def __call__(self, x: Array) -> Array:
        return super().__call__(x[:, 0].astype(jnp.float32))


class ViT(nnx.Module):
    """A ViT for one image size. Its weights are placeholders until a checkpoint is loaded."""

    def __init__(self, architecture: "ViTFamily", output_count: int = 1000) -> None:
        self.embed = PatchEmbedding(architecture)
        self.blocks = nnx.List([Block(architecture) for _ in range(architecture.depth)])
        self.norm = ClassTokenNorm(architecture.width, architecture.eps)
        self.head = Head(architecture.width, output_count)
        self.stages = ("embed", *(f"blocks/{index}" for index in range(architecture.depth)), "norm", "head")

    def __call__(self, images: Array) -> Array:
        """Return the logits of normalized (batch, height, width, 3) `images`."""
        return run_stages(self, self.stages, images)


class _Variant(NamedTuple):
    width: int
    depth: int
    head_count: int


_VARIANTS = {
    "tiny": _Variant(192, 12, 3),
    "small": _Variant(384, 12, 6),
    "base": _Variant(768, 12, 12),
    "large": _Variant(1024, 24, 16),
}
TIMM_LAYER_NORM_EPS = 1e-6  # no timm config can change it
_TIMM_REGISTER_COUNT = 4
_TIMM_ARCHITECTURE_NAME = re.compile(
    r"vit_(?P<variant>tiny|small|base|large)_patch(?P<patch_size>\d+)_(?P<suffix>224|384|dinov2|reg4_dinov2)"
)
_TIMM_RULES: RenameRules = {
    r"\.(qkv|proj)": r".attn.\1",
    r"^embed\.class_token": "cls_token",
    r"^embed\.positions": "pos_embed",
    r"^embed\.registers": "reg_token",
    r"^embed": "patch_embed.proj",
    r"\.(fc\d)": r".mlp.\1",
    r"\.gain(\d)": r".ls\1.gamma",
}
_CLASS_TOKEN_TENSOR = "embeddings.cls_token"
_POSITIONS_TENSOR = "embeddings.position_embeddings"
_TRANSFORMERS_COMMON_RULES: RenameRules = {
    r"\.qkv": ".attention.attention.{0}",
    r"\.proj": ".attention.output.dense",
    r"^embed\.class_token": _CLASS_TOKEN_TENSOR,
    r"^embed\.positions": _POSITIONS_TENSOR,
    r"^embed\.registers": "embeddings.register_tokens",
    r"^embed\.": "embeddings.patch_embeddings.projection.",
    r"^blocks": "encoder.layer",
    r"^norm": "layernorm",
    r"^head": "classifier",
}
_TRANSFORMERS_VIT_RULES: RenameRules = _TRANSFORMERS_COMMON_RULES | {
    r"\.norm1": ".layernorm_before",
    r"\.norm2": ".layernorm_after",
    r"\.fc1": ".intermediate.dense",
    r"\.fc2": ".output.dense",
}
_TRANSFORMERS_DINOV2_RULES: RenameRules = _TRANSFORMERS_COMMON_RULES | {
    r"\.(fc\d)": r".mlp.\1",
    r"\.gain(\d)": r".layer_scale\1.lambda1",
}


@dataclasses.dataclass(frozen=True)
class ViTFamily(Family):
    """A ViT or DINOv2 architecture.

    Attributes:
        depth: the number of blocks.
        width: the width of each token.
        head_count: the number of attention heads.
        mlp_width: the hidden width of each block's MLP.
        patch_size: the side of a patch, in pixels.
        image_size: 0 until `with_image_size` sets it.
        eps: the epsilon of each LayerNorm.
        layer_scale: whether residual branches have LayerScale, as in DINOv2.
        register_count: the number of register tokens.
        antialias: whether position embeddings are resampled with antialiasing.
    """

    name = "vit"
    members = (
        *(f"vit_{variant}_patch16_224" for variant in _VARIANTS),
        *(
            f"vit_{variant}_patch14_{suffix}"
            for variant in ("small", "base", "large")
            for suffix in ("dinov2", "reg4_dinov2")
        ),
        "vit",
        "dinov2",
        "dinov2_with_registers",
    )

    depth: int
    width: int
    head_count: int
    mlp_width: int
    patch_size: int
    image_size: Size = 0
    eps: float = TIMM_LAYER_NORM_EPS
    layer_scale: bool = False
    register_count: int = 0
    antialias: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "image_size", parse_size(self.image_size))
        dimensions = (self.depth, self.width, self.head_count, self.mlp_width, self.patch_size)
        heads_divide_width = self.head_count > 0 and self.width % self.head_count == 0
        check_dimensions(self, *dimensions, is_valid=heads_divide_width and self.eps > 0)

    @property
    def grid(self) -> tuple[int, int]:
        """The number of patch rows and columns."""
        height, width = get_height_width(self.image_size)
        return height // self.patch_size, width // self.patch_size

    @property
    def prefix_position_count(self) -> int:
        """The number of position embeddings before those of the patches.

        With registers there is none, because the class token already includes its position embedding.
        """
        return 0 if self.register_count else 1

    @classmethod
    def from_timm(cls, config: dict[str, Any]) -> Self | None:
        match = _TIMM_ARCHITECTURE_NAME.fullmatch(config["architecture"])
        if not match:
            return None
        variant = _VARIANTS[match["variant"]]
        defaults = {
            "embed_dim": variant.width,
            "depth": variant.depth,
            "num_heads": variant.head_count,
            "patch_size": int(match["patch_size"]),
            "mlp_ratio": 4,
            "init_values": "dinov2" in match["suffix"],
            "dynamic_img_size": False,
        }
        # `img_size` is applied later, by `with_image_size` and `adapt_tensor`.
        check_timm_arguments(config, global_pool="token", supported=(*defaults, "img_size"))
        arguments = defaults | (config.get("model_args") or {})
        register_count = _TIMM_REGISTER_COUNT if "reg4" in match["suffix"] else 0
        return cls(
            depth=arguments["depth"],
            width=arguments["embed_dim"],
            head_count=arguments["num_heads"],
            mlp_width=round(arguments["embed_dim"] * arguments["mlp_ratio"]),
            patch_size=arguments["patch_size"],
            layer_scale=bool(arguments["init_values"]),
            register_count=register_count,
            antialias=bool(register_count or arguments["dynamic_img_size"] or match["variant"] == "tiny"),
        )

    @classmethod
    def from_transformers(cls, config: dict[str, Any]) -> Self | None:
        model_type = config["model_type"]
        if model_type not in ("vit", "dinov2", "dinov2_with_registers"):
            return None
        check_config_values(config, num_channels=3, hidden_act="gelu", qkv_bias=True, use_swiglu_ffn=False)
        width = config["hidden_size"]
        is_dinov2 = model_type != "vit"
        register_count = config["num_register_tokens"] if model_type == "dinov2_with_registers" else 0
        return cls(
            depth=config["num_hidden_layers"],
            width=width,
            head_count=config["num_attention_heads"],
            mlp_width=int(width * config["mlp_ratio"]) if is_dinov2 else config["intermediate_size"],
            patch_size=config["patch_size"],
            eps=config["layer_norm_eps"],
            layer_scale=is_dinov2,
            register_count=register_count,
            antialias=bool(register_count),
        )

    def to_timm(self, model: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        if self.eps > TIMM_LAYER_NORM_EPS:  # a smaller eps is negligible relative to any token's variance
            raise InputError(
                f"This ViT's LayerNorm eps is {self.eps}, but timm always uses {TIMM_LAYER_NORM_EPS}. "
                f"Predict with flaxtune, or start from a model with eps <= {TIMM_LAYER_NORM_EPS}."
            )
        if model.embed.grid != self.grid:
            raise InputError(
                f"This ViT is not built for {format_size(self.image_size)} pixels. "
                "Pass the card that load_pretrained returned with it."
            )
        if self.register_count not in (0, _TIMM_REGISTER_COUNT):
            raise InputError(
                f"timm's DINOv2 has {_TIMM_REGISTER_COUNT} register tokens, but this model has "
                f"{self.register_count}. Export it with --format onnx."
            )
        config = {
            "architecture": self._get_timm_name(),
            "global_pool": "token",
            "model_args": {
                "img_size": self.image_size,
                "patch_size": self.patch_size,
                "embed_dim": self.width,
                "depth": self.depth,
                "num_heads": self.head_count,
                "mlp_ratio": self.mlp_width / self.width,
            },
        }
        return config, {"fixed_input_size": True, "first_conv": "patch_embed.proj", "classifier": "head"}

    def _get_timm_name(self) -> str:
        """Return the most similar timm architecture. The exported `model_args` override its dimensions."""
        variant_name = next((name for name in _VARIANTS if _VARIANTS[name].width == self.width), "base")
        if not self.layer_scale:
            return f"vit_{variant_name}_patch16_224"
        if variant_name == "tiny":  # timm has no tiny DINOv2
            variant_name = "small"
        return f"vit_{variant_name}_patch14_{'reg4_dinov2' if self.register_count else 'dinov2'}"

    def build(self, output_count: int) -> ViT:
        return ViT(self, output_count)

    def get_tensor_rules(self, naming: TensorNaming) -> RenameRules:
        if naming == "timm":
            return _TIMM_RULES
        return _TRANSFORMERS_DINOV2_RULES if self.layer_scale else _TRANSFORMERS_VIT_RULES

    def round_image_size(self, size: Size) -> Size:
        rows, columns = self.with_image_size(size).grid
        return parse_size((rows * self.patch_size, columns * self.patch_size))

    def with_image_size(self, size: Size) -> Self:
        if min(get_height_width(size)) < self.patch_size:
            raise InputError(
                f"The image size {format_size(size)} is less than one patch of this model. "
                f"Set image_size to a multiple of {self.patch_size}, such as {8 * self.patch_size}."
            )
        return dataclasses.replace(self, image_size=size)

    def select_tensors(self, tensors: Tensors, naming: TensorNaming) -> Tensors:
        if naming == "timm":
            return tensors
        unused_prefixes: tuple[str, ...] = ("embeddings.mask_token", "pooler.")
        if self.layer_scale:
            # DINOv2's classifier also reads the mean patch token, and `head` reads only the class token.
            unused_prefixes += ("classifier.",)
        selected = {name: tensor for name, tensor in tensors.items() if not name.startswith(unused_prefixes)}
        if self.register_count and {_CLASS_TOKEN_TENSOR, _POSITIONS_TENSOR} <= selected.keys():
            positions = selected[_POSITIONS_TENSOR]
            selected[_CLASS_TOKEN_TENSOR] = selected[_CLASS_TOKEN_TENSOR] + positions[:, :1]
            selected[_POSITIONS_TENSOR] = positions[:, 1:]
        return selected

    def adapt_tensor(self, path: str, tensor: np.ndarray, source: Self) -> np.ndarray:
        # A tensor of an invalid shape is returned unchanged, for the loader to report.
        if path != "embed.positions" or tensor.ndim != 3 or tensor.shape[::2] != (1, self.width):
            return tensor
        prefix_positions, patch_positions = np.split(tensor, [self.prefix_position_count], axis=1)
        patch_count = patch_positions.shape[1]
        source_grid = source.grid
        if math.prod(source_grid) != patch_count:
            # DINOv2's config has a smaller image size than its position embeddings were trained for.
            source_grid = (math.isqrt(patch_count), math.isqrt(patch_count))
        if source_grid == self.grid or patch_count == 0 or math.prod(source_grid) != patch_count:
            return tensor
        resampled = resample_position_embeddings(
            patch_positions.astype(np.float32), source_grid, self.grid, antialias=self.antialias
        )
        return np.concatenate([prefix_positions.astype(np.float32), resampled], axis=1)
