"""BERT, RoBERTa and DistilBERT, which differ only in their embeddings and in their tensor names."""

import dataclasses
import re
from typing import Any, Self

import jax.numpy as jnp
from flax import nnx
from jax import Array

from flaxtune.models.families.base import (
    RenameRules,
    TensorNaming,
    Tensors,
    check_config_values,
    check_dimensions,
)
from flaxtune.models.families.text import SentencePooling, TextFamily, Tokens, TokenStage
from flaxtune.models.layers import Dense, Head, LayerNorm, create_zeros_param, gelu
from flaxtune.models.stages import run_stages
from flaxtune.ops.attention import attention


class Embeddings(TokenStage):
    """The normalized sum of the word, position and token type embeddings."""

    def __init__(self, architecture: "BertFamily") -> None:
        width = architecture.width
        type_count = architecture.token_type_count
        self.words = create_zeros_param(architecture.vocabulary_size, width)
        self.positions = create_zeros_param(architecture.position_count, width)
        self.types = create_zeros_param(type_count, width) if type_count else None
        self.norm = LayerNorm(width, architecture.eps)
        self.first_position = architecture.first_position

    def __call__(self, batch: dict[str, Array]) -> Tokens:
        token_ids = batch["input_ids"]
        mask = batch["attention_mask"]
        position_ids = self.first_position + jnp.arange(token_ids.shape[1])
        x = jnp.take(self.words[...], token_ids, 0, mode="clip")
        x += jnp.take(self.positions[...], position_ids, 0, mode="clip")
        if self.types is not None:
            x += self.types[...][0]
        dtype = mask.dtype if jnp.issubdtype(mask.dtype, jnp.floating) else jnp.float32
        return Tokens(self.norm(x).astype(dtype), mask > 0)


class Block(TokenStage):
    """A post-norm transformer block."""

    def __init__(self, architecture: "BertFamily") -> None:
        width = architecture.width
        self.qkv = Dense(width, 3 * width)
        self.proj = Dense(width, width)
        self.norm1 = LayerNorm(width, architecture.eps)
        self.fc1 = Dense(width, architecture.mlp_width)
        self.fc2 = Dense(architecture.mlp_width, width)
        self.norm2 = LayerNorm(width, architecture.eps)
        self.heads = architecture.head_count

    def __call__(self, tokens: Tokens) -> Tokens:
        x, mask = tokens
        x = self.norm1(x + self.proj(attention(self.qkv(x), self.heads, mask)))
        x = self.norm2(x + self.fc2(gelu(self.fc1(x))))
        return Tokens(x, mask)


class Bert(nnx.Module):
    """A BERT encoder with pooling and a head. Its weights are placeholders until a checkpoint is loaded."""

    def __init__(self, architecture: "BertFamily", output_count: int = 0) -> None:
        self.embed = Embeddings(architecture)
        self.blocks = nnx.List([Block(architecture) for _ in range(architecture.depth)])
        self.pool = SentencePooling(architecture)
        self.head = Head(architecture.feature_count, output_count)
        self.stages = ("embed", *(f"blocks/{index}" for index in range(architecture.depth)), "pool", "head")

    def __call__(self, batch: Any) -> Array:
        """Return the logits of a dict of `input_ids` and `attention_mask`, both (batch, tokens).

        A floating-point mask sets the dtype in which the blocks compute.
        """
        return run_stages(self, self.stages, batch)


_EMBEDDING_RULES: RenameRules = {
    r"^embed\.words": "embeddings.word_embeddings.weight",
    r"^embed\.positions": "embeddings.position_embeddings.weight",
    r"^embed\.types": "embeddings.token_type_embeddings.weight",
    r"^embed\.norm": "embeddings.LayerNorm",
}
_BERT_RULES: RenameRules = _EMBEDDING_RULES | {
    r"^blocks": "encoder.layer",
    r"\.qkv": ".attention.self.{0}",
    r"\.proj\b": ".attention.output.dense",
    r"\.norm1": ".attention.output.LayerNorm",
    r"\.fc1": ".intermediate.dense",
    r"\.fc2": ".output.dense",
    r"\.norm2": ".output.LayerNorm",
}
_DISTILBERT_RULES: RenameRules = _EMBEDDING_RULES | {
    r"^blocks": "transformer.layer",
    r"\.qkv": ".attention.{0[0]}_lin",
    r"\.proj\b": ".attention.out_lin",
    r"\.norm1": ".sa_layer_norm",
    r"\.fc(\d)": r".ffn.lin\1",
    r"\.norm2": ".output_layer_norm",
}
# Matches the encoder's tensor names, but not task heads, and buffers such as `embeddings.position_ids`.
_ENCODER_TENSOR_NAME = re.compile(r"(embeddings|encoder|transformer)\..*(?<!_ids)")
# The config.json key of each dimension field of `BertFamily`.
_BERT_CONFIG_KEYS = {
    "depth": "num_hidden_layers",
    "width": "hidden_size",
    "head_count": "num_attention_heads",
    "mlp_width": "intermediate_size",
    "vocabulary_size": "vocab_size",
    "position_count": "max_position_embeddings",
}
_DISTILBERT_CONFIG_KEYS = _BERT_CONFIG_KEYS | {
    "depth": "n_layers",
    "width": "dim",
    "head_count": "n_heads",
    "mlp_width": "hidden_dim",
}


@dataclasses.dataclass(frozen=True)
class BertFamily(TextFamily):
    """A BERT, RoBERTa, XLM-RoBERTa or DistilBERT encoder.

    Attributes:
        model_type: one of `members`.
        depth: the number of blocks.
        width: the width of the hidden states.
        head_count: the number of attention heads.
        mlp_width: the hidden width of each block's MLP.
        vocabulary_size: the number of word embeddings.
        position_count: the number of position embeddings.
        token_type_count: the number of token type embeddings; 0 for DistilBERT.
        eps: the epsilon of each LayerNorm.
        padding_id: the ID of the padding token.
    """

    name = "bert"
    members = ("bert", "roberta", "xlm-roberta", "distilbert")

    model_type: str
    depth: int
    width: int
    head_count: int
    mlp_width: int
    vocabulary_size: int
    position_count: int
    token_type_count: int = 0
    eps: float = 1e-12
    padding_id: int = 0

    def __post_init__(self) -> None:
        dimensions = [getattr(self, field) for field in _BERT_CONFIG_KEYS]
        heads_divide_width = self.head_count > 0 and self.width % self.head_count == 0
        check_dimensions(self, *dimensions, is_valid=heads_divide_width)
        super().__post_init__()

    @property
    def first_position(self) -> int:
        """The position ID of the first token. RoBERTa starts after the ID of its padding token."""
        return self.padding_id + 1 if "roberta" in self.model_type else 0

    @property
    def hidden_size(self) -> int:
        return self.width

    @property
    def max_sequence_length(self) -> int:
        return self.position_count - self.first_position

    @property
    def pad_token_id(self) -> int:
        return self.padding_id

    @classmethod
    def from_transformers(cls, config: dict[str, Any]) -> Self | None:
        model_type = config["model_type"]
        if model_type not in cls.members:
            return None
        check_config_values(
            config, hidden_act="gelu", activation="gelu", position_embedding_type="absolute", is_decoder=False
        )
        enabled_options = {key: value for key, value in config.items() if value}
        check_config_values(enabled_options, add_cross_attention=False, is_causal=False)
        padding_id = config.get("pad_token_id")
        if padding_id is None:
            padding_id = 1 if "roberta" in model_type else 0
        is_distilbert = model_type == "distilbert"
        config_keys = _DISTILBERT_CONFIG_KEYS if is_distilbert else _BERT_CONFIG_KEYS
        return cls(
            model_type,
            **{field: config[key] for field, key in config_keys.items()},
            token_type_count=0 if is_distilbert else config.get("type_vocab_size", 2),
            eps=1e-12 if is_distilbert else config.get("layer_norm_eps", 1e-12),  # DistilBERT ignores the key
            padding_id=padding_id,
        )

    def to_transformers(self) -> dict[str, Any]:
        config = {"model_type": self.model_type, "pad_token_id": self.padding_id}
        if self.model_type == "distilbert":
            return config | {key: getattr(self, field) for field, key in _DISTILBERT_CONFIG_KEYS.items()}
        config |= {key: getattr(self, field) for field, key in _BERT_CONFIG_KEYS.items()}
        return config | {"type_vocab_size": self.token_type_count, "layer_norm_eps": self.eps}

    def build(self, output_count: int) -> Bert:
        return Bert(self, output_count)

    def get_tensor_rules(self, naming: TensorNaming) -> RenameRules:
        return _DISTILBERT_RULES if self.model_type == "distilbert" else _BERT_RULES

    def select_tensors(self, tensors: Tensors, naming: TensorNaming) -> Tensors:
        # The original BERT checkpoints name a LayerNorm's parameters gamma and beta.
        return {
            name.replace(".gamma", ".weight").replace(".beta", ".bias"): tensor
            for name, tensor in tensors.items()
            if _ENCODER_TENSOR_NAME.fullmatch(name)
        }
