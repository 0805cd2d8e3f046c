"""Run one case of accelerator.py and print a line of JSON: `python accelerator_checks.py CASE DIRECTORY`."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
from flax import nnx, traverse_util
from random_models import write_random_model, write_random_text_model

import flaxtune as ft
from flaxtune.execution.devices import copy_to_host
from flaxtune.models.weight_mapping import get_weight_variables
from flaxtune.ops.backend import get_compiler_options, get_compute_dtype, precise_jit, use_deterministic_ops
from flaxtune.training.train_step import TrainStep


class Case(NamedTuple):
    model: str
    task: str
    precision: str
    settings: dict


IMAGE_SIZE = 32
EXAMPLE_COUNT = 96
WORDS = ["red", "green", "blue", "and", "or", "not"]
BERT_GROUPS = ["embed", "blocks/0", "blocks/1", "head"]
KERNEL_HEAD_SETTINGS = {
    "schedule": [
        {"rates": dict.fromkeys(BERT_GROUPS, 1e-3), "epochs": 2},
        {"rates": {"head": 0}, "solve": True, "wide": True},
    ],
    "epochs": None,
    "accumulate": 2,
    "weight_average": 0.9,
}
CASES = {
    "resnet18": Case("resnet18", "classification", "f32", {}),
    "resnet18d": Case("resnet18d", "regression", "bf16", {"schedule": "full"}),
    "dinov2": Case("dinov2", "multilabel", "bf16", {"schedule": "lora"}),
    "convnext": Case("convnext_atto", "regression", "bf16", {}),
    "mobilenet": Case("mobilenetv3_small_050", "classification", "bf16", {}),
    "efficientnet": Case("efficientnet_b0", "multilabel", "f32", {"schedule": "surgical"}),
    "bert": Case("bert", "classification", "bf16", {}),
    "bert-wide": Case("bert", "classification", "f32", KERNEL_HEAD_SETTINGS),
}
# Tolerances are relative to the norm of the array that the CPU computes in float32.
OUTPUT_TOLERANCE = 1e-4
GRADIENT_TOLERANCES = {"f32": 1e-3, "bf16": 0.25}
# The quantile of the matrices' errors that must be within tolerance. Rounding to bfloat16 flips some ReLUs,
# which can change the gradient of a narrow layer substantially.
GRADIENT_ERROR_QUANTILES = {"f32": 1.0, "bf16": 0.9}


def generate_data(case):
    rng = np.random.default_rng(0)
    classes = np.arange(EXAMPLE_COUNT) % 3
    if case.model == "bert":
        inputs = [" ".join([WORDS[label], *rng.choice(WORDS[3:], rng.integers(8, 30))]) for label in classes]
    else:
        channel_offsets = 80 * np.eye(3, dtype=int)[classes, None, None]
        noise = rng.integers(160, size=(EXAMPLE_COUNT, IMAGE_SIZE, IMAGE_SIZE, 3))
        inputs = (noise + channel_offsets).astype(np.uint8)
    targets = {"classification": classes, "multilabel": np.eye(3)[classes], "regression": classes + 0.5}
    return inputs, targets[case.task]


def train_model(case, directory, run_name, kill_step=None):
    def on_step(record):
        if record["step"] == kill_step:
            os.kill(os.getpid(), signal.SIGKILL)

    settings = {"task": case.task, "precision": case.precision, "epochs": 2, "batch_size": 16} | case.settings
    return ft.fine_tune(
        generate_data(case),
        directory / "model",
        directory / run_name,
        on_step=on_step,
        quiet=True,
        **settings,
    )


def compute_gradients(case, directory, precision):
    """Return the gradient of each weight matrix of the initial model on one batch."""
    model, _ = ft.load_pretrained(directory / "model")
    ft.replace_head(model, 3)
    rng = np.random.default_rng(0)
    dtype = get_compute_dtype(precision)
    if case.model == "bert":
        mask = np.arange(16) < rng.integers(4, 16, (8, 1))
        batch = {"input_ids": rng.integers(len(WORDS), size=mask.shape), "attention_mask": mask.astype(dtype)}
    else:
        batch = rng.standard_normal((8, IMAGE_SIZE, IMAGE_SIZE, 3)).astype(dtype)
    graph, params, state = nnx.split(model, nnx.Param, ...)

    def compute_loss(params, state, batch):
        return (nnx.merge(graph, params, state)(batch) ** 2).mean()

    gradient_function = precise_jit(jax.grad(compute_loss), compiler_options=get_compiler_options())
    leaves = jax.tree.leaves(gradient_function(params, state, batch))
    return [leaf for leaf in copy_to_host(leaves) if leaf.ndim > 1]


def compute_outputs(case, run):
    """Return outputs and embeddings: with random weights, embeddings can be too small to affect outputs."""
    inputs, _ = generate_data(case)
    return run.outputs(inputs), run.embed(inputs)


def compute_relative_errors(arrays, reference_path):
    """Return the relative error of each array against the CPU's arrays in `reference_path`."""
    pairs = zip(arrays, np.load(reference_path).values(), strict=True)
    return [
        np.linalg.norm(np.float64(actual) - np.float64(expected)) / np.linalg.norm(np.float64(expected))
        for actual, expected in pairs
    ]


def compute_gradient_error(case, directory, deterministic):
    with use_deterministic_ops(deterministic):
        gradients = compute_gradients(case, directory, case.precision)
    errors = compute_relative_errors(gradients, directory / "gradients.npz")
    return np.quantile(errors, GRADIENT_ERROR_QUANTILES[case.precision])


def get_weight_bytes(model):
    variables = get_weight_variables(model)
    return {path: np.asarray(variable[...]).tobytes() for path, variable in variables.items()}


def train_and_capture_weights(case, directory, run_name):
    """Return the run and the bytes of each weight on the device after its last step.

    A checkpoint omits frozen weights, so it could not reveal a change in them.
    """
    original_step = TrainStep.__call__
    weight_bytes = {}

    def step_and_capture(self, state, *arguments):
        totals = original_step(self, state, *arguments)
        for tree in copy_to_host(state.weights):
            for path, array in traverse_util.flatten_dict(tree).items():
                weight_bytes[".".join(map(str, path))] = array.tobytes()
        return totals

    with mock.patch.object(TrainStep, "__call__", step_and_capture):
        return train_model(case, directory, run_name), weight_bytes


def start_subprocess(case_name, directory, mode, **environment_overrides):
    command = [sys.executable, __file__, case_name, directory, mode]
    return subprocess.Popen(command, env=os.environ | environment_overrides)


def get_frozen_paths(run, paths):
    """Return those of `paths` that belong to a group which `run` never trained."""
    trained_groups = {group for record in run.history for group in record["rates"]}
    frozen_groups = [group["name"] for group in run.summary["groups"] if group["name"] not in trained_groups]
    prefixes = tuple(f"{name.replace('/', '.')}." for name in frozen_groups)
    return [path for path in paths if path.startswith(prefixes)]


def check_case(case_name, directory):
    case = CASES[case_name]
    if case.model == "bert":
        write_random_text_model(WORDS, directory / "model")
    else:
        write_random_model(case.model, IMAGE_SIZE, directory / "model", width=16)
    killed_process = start_subprocess(case_name, directory, "killed")
    uninterrupted, final_bytes = train_and_capture_weights(case, directory, "uninterrupted")
    cpu_process = start_subprocess(case_name, directory, "cpu", JAX_PLATFORMS="cpu")
    was_killed = killed_process.wait() == -signal.SIGKILL
    resumed = train_model(case, directory, "resumed")
    initial_bytes = get_weight_bytes(ft.load_pretrained(directory / "model")[0])
    frozen_paths = get_frozen_paths(uninterrupted, initial_bytes)
    cpu_process.wait()
    output_errors = compute_relative_errors(compute_outputs(case, uninterrupted), directory / "outputs.npz")
    output_error = float(np.max(output_errors))
    # Attention has a different gradient implementation in each mode.
    deterministic_modes = [True, False] if case.model == "dinov2" else [True]
    gradient_error = float(
        np.max([compute_gradient_error(case, directory, mode) for mode in deterministic_modes])
    )
    losses = [[record["val_loss"] for record in run.history] for run in (uninterrupted, resumed)]
    weights_match = get_weight_bytes(resumed.backbone) == get_weight_bytes(uninterrupted.backbone)
    checks = {
        "killed": was_killed,
        "exact resume": weights_match and losses[0] == losses[1],
        "frozen weights unchanged": all(initial_bytes[path] == final_bytes[path] for path in frozen_paths),
        "outputs agree with the CPU": output_error < OUTPUT_TOLERANCE,
        "gradients agree with the CPU": gradient_error < GRADIENT_TOLERANCES[case.precision],
    }
    measurements = {
        "output error": output_error,
        "gradient error": gradient_error,
        "frozen arrays": len(frozen_paths),
    }
    print(json.dumps({"passed": all(checks.values())} | checks | measurements))


def main(case_name, directory, mode=None):
    case = CASES[case_name]
    directory = Path(directory)
    if mode == "killed":
        train_model(case, directory, "resumed", kill_step=7)
    elif mode == "cpu":
        np.savez(directory / "outputs.npz", *compute_outputs(case, ft.load(directory / "uninterrupted")))
        np.savez(directory / "gradients.npz", *compute_gradients(case, directory, "f32"))
    else:
        check_case(case_name, directory)


if __name__ == "__main__":
    main(*sys.argv[1:])
