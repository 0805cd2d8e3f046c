"""Small NNX modules without declared stages."""

import jax.numpy as jnp
from flax import nnx

WIDTH = 4


def make_linear(out_features=WIDTH):
    return nnx.Linear(WIDTH, out_features, rngs=nnx.Rngs(0))


class Chain(nnx.Module):
    """Applies its children in keyword order. A child that is a list is applied layer by layer."""

    def __init__(self, **children):
        self.order = tuple(children)
        for name, child in children.items():
            setattr(self, name, nnx.List(child) if isinstance(child, list) else child)

    def __call__(self, x):
        for name in self.order:
            child = getattr(self, name)
            for layer in child if isinstance(child, nnx.List) else [child]:
                x = layer(x)
        return x


def make_block():
    mlp = nnx.Sequential(make_linear(), nnx.relu, make_linear())
    return Chain(norm=nnx.LayerNorm(WIDTH, rngs=nnx.Rngs(0)), mlp=mlp)


def make_backbone(block_count=2):
    return Chain(stem=make_linear(), blocks=[make_block() for _ in range(block_count)], fc=make_linear(3))


class LanguageModel(nnx.Module):
    """A model with summed embeddings, scanned blocks, an unused pooler and a tied output layer."""

    def __init__(self, axis=0, reverse=False):
        self.token = nnx.Embed(9, WIDTH, rngs=nnx.Rngs(0))
        self.position = nnx.Embed(9, WIDTH, rngs=nnx.Rngs(0))
        self.segment = nnx.Embed(2, WIDTH, rngs=nnx.Rngs(0))
        self.blocks = nnx.vmap(lambda _: make_block(), out_axes=axis)(jnp.arange(3))
        self.norm = nnx.RMSNorm(WIDTH, rngs=nnx.Rngs(0))
        self.pooler = make_linear()
        self.axis = axis
        self.reverse = reverse

    def __call__(self, tokens):
        x = self.token(tokens) + self.position(jnp.arange(5)) + self.segment(tokens % 2)
        layer = nnx.remat(lambda x, block: x + block(x))
        scan = nnx.scan(layer, in_axes=(nnx.Carry, self.axis), out_axes=nnx.Carry, reverse=self.reverse)
        x = self.norm(scan(x, self.blocks))
        self.pooler(x)  # computed and discarded
        return self.token.attend(x)
