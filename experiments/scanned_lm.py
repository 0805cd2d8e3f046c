"""A scanned bfloat16 language model with tied embeddings on four devices: LoRA, then gradual unfreezing.

The weights are random and the text is synthetic.
An Orbax manager writes the checkpoints. To stop and resume:

    python experiments/scanned_lm.py runs/lm --stop 50
    python experiments/scanned_lm.py runs/lm
"""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import flaxtune as ft

State = dict[str, Any]

VOCABULARY_SIZE = 32
WIDTH = 32
DEPTH = 4
SEQUENCE_LENGTH = 16
BATCH_SIZE = 16
BFLOAT16 = {"dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16}
LINEAR_OPTIONS = BFLOAT16 | {"use_bias": False}
ADAMW = functools.partial(optax.adamw, weight_decay=0.01, mask=ft.decay_mask)
LABEL_FN = ft.by_path(
    {"adapters": nnx.LoRAParam, "embed": "embed", "blocks": ft.stacked("blocks"), "norm": "norm"}
)
HEAD_GROUPS = ["embed", "norm"]  # The embedding is also the output layer.


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.norm1 = nnx.RMSNorm(WIDTH, rngs=rngs, **BFLOAT16)
        self.attention = nnx.MultiHeadAttention(
            4, WIDTH, decode=False, keep_rngs=False, rngs=rngs, **LINEAR_OPTIONS
        )
        self.norm2 = nnx.RMSNorm(WIDTH, rngs=rngs, **BFLOAT16)
        self.up = nnx.Linear(WIDTH, 2 * WIDTH, rngs=rngs, **LINEAR_OPTIONS)
        self.down = nnx.Linear(2 * WIDTH, WIDTH, rngs=rngs, **LINEAR_OPTIONS)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + self.attention(self.norm1(x), mask=np.tri(SEQUENCE_LENGTH, dtype=bool)[None, None])
        return x + self.down(nnx.gelu(self.up(self.norm2(x))))


class LanguageModel(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(VOCABULARY_SIZE, WIDTH, rngs=rngs, **BFLOAT16)
        self.blocks = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(rngs(), DEPTH))
        self.norm = nnx.RMSNorm(WIDTH, rngs=rngs, **BFLOAT16)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        apply_blocks = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        x = apply_blocks(self.embed(tokens) * WIDTH**0.5, self.blocks)
        return self.embed.attend(self.norm(x)).astype(jnp.float32)


@nnx.jit
def create_model() -> LanguageModel:
    model = LanguageModel(nnx.Rngs(0))
    ft.add_lora(model, ["**/attention/value", "blocks/up"], rank=4, rngs=nnx.Rngs(1))
    return model


def create_schedule(groups: tuple[str, ...]) -> ft.Schedule:
    """Train the adapters; then the head; then also 2 blocks; then all 4, with layer-wise learning rates."""
    base_groups = [group for group in groups if group != "adapters"]
    lora_schedule = ft.presets.lora(groups, head=[], epochs=1, lr=1e-2)
    unfreezing_schedule = ft.presets.gradual_unfreeze(
        base_groups, head=HEAD_GROUPS, epochs=3, per_phase=2, lr=3e-3
    )
    return ft.Schedule([*lora_schedule.phases, *unfreezing_schedule.phases])


def make_batch(step: int) -> np.ndarray:
    """Return sequences whose token IDs increase by 3."""
    first_tokens = np.random.default_rng(step).integers(VOCABULARY_SIZE, size=(BATCH_SIZE, 1))
    return (first_tokens + 3 * np.arange(SEQUENCE_LENGTH + 1)) % VOCABULARY_SIZE


def shard_tree(tree: Any) -> Any:
    """Return `tree` with the last axis of each matrix sharded over all devices."""
    mesh = Mesh(np.array(jax.devices()), ("model",))

    def shard_leaf(leaf: jax.Array) -> jax.Array:
        is_divisible = leaf.ndim > 1 and leaf.shape[-1] % mesh.size == 0
        spec = PartitionSpec(*[None] * (leaf.ndim - 1), "model") if is_divisible else PartitionSpec()
        return jax.device_put(leaf, NamedSharding(mesh, spec))

    return jax.tree.map(shard_leaf, tree)


def start_phase(tx: Any, state: State) -> State:
    """Return `state` with this phase's optimizer state. Groups that stay trainable keep their moments."""
    carry_state = jax.jit(lambda old_state, params: ft.carry_state(old_state, tx.init(params)))
    return state | {"optimizer": shard_tree(carry_state(state["optimizer"], state["params"]))}


def make_train_step(graphdef: Any, phase: ft.Phase, tx: Any, example_state: State) -> Callable[..., Any]:
    def loss_fn(params: nnx.State, tokens: jax.Array) -> jax.Array:
        logits = nnx.merge(graphdef, params, copy=True)(tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    grad_fn = ft.value_and_grad(loss_fn, LABEL_FN, phase.rates)
    shardings = jax.tree.map(lambda leaf: leaf.sharding, example_state)

    @functools.partial(jax.jit, donate_argnums=0, out_shardings=(shardings, None))
    def train_step(state: State, tokens: jax.Array) -> tuple[State, jax.Array]:
        loss, grads = grad_fn(state["params"], tokens)
        updates, optimizer_state = tx.update(grads, state["optimizer"], state["params"])
        return {"params": optax.apply_updates(state["params"], updates), "optimizer": optimizer_state}, loss

    return train_step


def train_model(directory: Path, stop_step: int | None = None, steps_per_epoch: int = 40) -> LanguageModel:
    graphdef, params = nnx.split(create_model())
    state = {"params": shard_tree(params), "optimizer": None}
    schedule = create_schedule(LABEL_FN.groups(params))
    optimizers = [
        ft.optimizer(ADAMW, LABEL_FN, phase.rate_schedules(steps_per_epoch), 1.0) for phase in schedule.phases
    ]
    step_count = schedule.length(steps_per_epoch)
    stop_step = min(stop_step or step_count, step_count)

    with ocp.CheckpointManager(
        directory.resolve(), options=ocp.CheckpointManagerOptions(max_to_keep=2)
    ) as manager:
        step = manager.latest_step() or 0
        if step:
            state = start_phase(optimizers[schedule.phase_at(step - 1, steps_per_epoch)], state)
            state = manager.restore(step, args=ocp.args.StandardRestore(state))

        for phase, tx, start_step in zip(
            schedule.phases, optimizers, schedule.starts(steps_per_epoch), strict=True
        ):
            if step == start_step < stop_step:
                state = start_phase(tx, state)
            train_step = make_train_step(graphdef, phase, tx, state)
            while step < min(start_step + phase.length(steps_per_epoch), stop_step):
                state, loss = jax.block_until_ready(train_step(state, make_batch(step)))
                step += 1
                if step % steps_per_epoch == 0 or step == stop_step:
                    manager.save(step, args=ocp.args.StandardSave(state), force=True)
                    print(f"step {step}: loss {loss:.3f}, training {', '.join(phase.rates)}")
    return nnx.merge(graphdef, state["params"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--stop", type=int, help="stop after this step")
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 4)
    model = train_model(args.directory, args.stop)
    ft.merge_lora(model)
    tokens = make_batch(10**6)
    accuracy = jnp.mean(model(tokens[:, :-1]).argmax(-1) == tokens[:, 1:])
    print(f"With its adapters merged, the model predicts {accuracy:.0%} of the next tokens.")
