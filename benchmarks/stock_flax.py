"""A full float32 training step of a ResNet that is built from stock Flax layers."""

import jax
import optax
from flax import nnx
from random_models import CLASS_COUNT

from flaxtune.models.families.resnet import DEPTHS


def make_conv_norm(rngs, in_features, out_features, kernel_size, stride=1):
    kernel_shape = kernel_size, kernel_size
    conv = nnx.Conv(
        in_features, out_features, kernel_shape, stride, padding=kernel_size // 2, use_bias=False, rngs=rngs
    )
    return nnx.Sequential(conv, nnx.BatchNorm(out_features, momentum=0.9, rngs=rngs))


class StockResNet(nnx.Module):
    def __init__(self, depth):
        rngs = nnx.Rngs(0)
        block_counts, is_bottleneck = DEPTHS[depth]
        self.stem = make_conv_norm(rngs, 3, 64, 7, 2)
        self.branches = nnx.List()
        self.shortcuts = nnx.List()
        in_features = 64
        for stage, block_count in enumerate(block_counts):
            width = 64 << stage
            out_features = 4 * width if is_bottleneck else width
            for index in range(block_count):
                stride = 2 if stage and not index else 1
                if is_bottleneck:
                    shapes = [(in_features, width, 1), (width, width, 3, stride), (width, out_features, 1)]
                else:
                    shapes = [(in_features, width, 3, stride), (width, width, 3)]
                layers = [layer for shape in shapes for layer in (make_conv_norm(rngs, *shape), nnx.relu)]
                self.branches.append(nnx.Sequential(*layers[:-1]))
                if in_features == out_features:
                    self.shortcuts.append(nnx.identity)
                else:
                    self.shortcuts.append(make_conv_norm(rngs, in_features, out_features, 1, stride))
                in_features = out_features
        self.head = nnx.Linear(in_features, CLASS_COUNT, rngs=rngs)

    def __call__(self, x):
        x = nnx.max_pool(nnx.relu(self.stem(x)), (3, 3), (2, 2), ((1, 1), (1, 1)))
        for branch, shortcut in zip(self.branches, self.shortcuts, strict=True):
            x = nnx.relu(branch(x) + shortcut(x))
        return self.head(x.mean((1, 2)))


def make_stock_workload(depth, images, labels):
    """Return a function that runs one step and returns the batch size."""
    graphdef, params, stats = nnx.split(StockResNet(depth), nnx.Param, ...)
    optimizer = optax.adamw(1e-4)

    def compute_loss(params, stats, x):
        model = nnx.merge(graphdef, params, stats, copy=True)
        loss = optax.softmax_cross_entropy_with_integer_labels(model(x), labels).mean()
        return loss, nnx.state(model, nnx.BatchStat)

    def train_step(params, stats, optimizer_state, x):
        grads, stats = jax.grad(compute_loss, has_aux=True)(params, stats, x / 255)
        updates, optimizer_state = optimizer.update(grads, optimizer_state, params)
        return optax.apply_updates(params, updates), stats, optimizer_state

    compiled_step = jax.jit(train_step, donate_argnums=(0, 1, 2))
    state = params, stats, optimizer.init(params)

    def run_step():
        nonlocal state
        state = jax.block_until_ready(compiled_step(*state, images))
        return len(images)

    return run_step
