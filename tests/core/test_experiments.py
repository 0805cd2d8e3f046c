"""The example scripts in experiments/."""

import re
import runpy
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from tests.helpers.toy_runs import to_leaf_bytes

EXPERIMENTS_DIRECTORY = Path(__file__).parents[2] / "experiments"


def load_script(name):
    return runpy.run_path(str(EXPERIMENTS_DIRECTORY / f"{name}.py"))


@pytest.fixture(scope="module")
def masked_sine():
    return load_script("masked_sine")


@pytest.fixture(scope="module")
def sine_results(masked_sine):
    """The final parameters and the losses of each variant."""
    return masked_sine["train_variants"](2000)


@pytest.mark.slow
def test_every_masked_sine_variant_converges(sine_results):
    assert all(losses[-1] < 0.05 for _, losses in sine_results.values())


@pytest.mark.slow
def test_masked_sine_does_not_update_the_masked_kernel(masked_sine, sine_results):
    initial_kernel = to_leaf_bytes(masked_sine["init_params"]()["hidden"]["w"])
    assert to_leaf_bytes(sine_results["first kernel masked"][0]["hidden"]["w"]) == initial_kernel
    assert to_leaf_bytes(sine_results["all trainable"][0]["hidden"]["w"]) != initial_kernel


@pytest.mark.slow
def test_masked_sine_trains_only_the_head_below_the_loss_threshold(masked_sine, sine_results):
    params_at_threshold, _ = masked_sine["train_params"](
        masked_sine["init_params"](), 2000, until=lambda loss: loss < 0.1
    )
    final_params, _ = sine_results["head only below 0.1"]
    assert to_leaf_bytes(final_params["hidden"]) == to_leaf_bytes(params_at_threshold["hidden"])
    assert to_leaf_bytes(final_params["head"]) != to_leaf_bytes(params_at_threshold["head"])


@pytest.mark.slow
def test_masked_sine_prints_its_demo_and_writes_a_plot(masked_sine, tmp_path, capsys):
    masked_sine["main"](["--steps", "5", "--plot", str(tmp_path / "sine.png")])
    expected_output = "leaves: [1]\nplus 100: {'a': 101, 'b': #1.0}\nunmasked leaves: [1, 1.0]\n"
    assert capsys.readouterr().out.startswith(expected_output)
    assert (tmp_path / "sine.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("name", "min_loss_ratio", "max_loss_ratio"),
    [("too small", 0.9, 1), ("suitable", 0, 0.1), ("too large", 10, np.inf)],
)
def test_plain_update_matches_numpy_at_every_step(name, min_loss_ratio, max_loss_ratio):
    script = load_script("plain_update")
    actual = script["train_with_flaxtune"](script["LEARNING_RATES"][name], 10)
    expected = script["train_with_numpy"](script["LEARNING_RATES"][name], 10)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-8), actual, expected)
    assert (
        min_loss_ratio
        < script["compute_loss"](actual[-1]) / script["compute_loss"](actual[0])
        < max_loss_ratio
    )


def test_tanh_stack_reduces_the_loss(capsys):
    load_script("tanh_stack")["main"](epochs=100)
    losses = re.findall(r"loss (\S+) to (\S+)", capsys.readouterr().out)
    assert [float(final) < float(initial) / 5 for initial, final in losses] == [True] * 3


@pytest.mark.slow
def test_linen_loop_resumes_across_unfreezing(tmp_path):
    script = load_script("own_loop_linen")
    initial_state, step_count = script["create_state"](depth=1, steps_per_epoch=2)
    initial_block = to_leaf_bytes(initial_state.params["block0"])
    uninterrupted_state = script["train_model"](initial_state, tmp_path / "uninterrupted", step_count)
    for stop_step in (1, 2, 3, step_count):
        resumed_state = script["train_model"](initial_state, tmp_path / "resumed", stop_step)
        assert (to_leaf_bytes(resumed_state.params["block0"]) == initial_block) == (stop_step <= 2)
    assert to_leaf_bytes(resumed_state) == to_leaf_bytes(uninterrupted_state)


@pytest.mark.slow
def test_nnx_loop_resumes_across_unfreezing(tmp_path):
    train = load_script("own_loop_nnx")["train_model"]
    uninterrupted_state = train(tmp_path / "uninterrupted", steps_per_epoch=2)
    states = [train(tmp_path / "resumed", stop_step, steps_per_epoch=2) for stop_step in (1, 2, 3, None)]
    assert to_leaf_bytes(states[-1]) == to_leaf_bytes(uninterrupted_state)
    for collection in ("params", "stats"):
        final_stem = uninterrupted_state[collection]["stem"]
        assert to_leaf_bytes(states[0][collection]["stem"]) == to_leaf_bytes(final_stem)
        bodies = [to_leaf_bytes(state[collection]["body"]) for state in states]
        assert bodies[0] == bodies[1] != bodies[2]


@pytest.mark.slow
def test_scanned_language_model_resumes_during_gradual_unfreezing(tmp_path):
    script = load_script("scanned_lm")
    uninterrupted_model = script["train_model"](tmp_path, steps_per_epoch=1)
    shutil.rmtree(tmp_path / "4")
    stopped_model = script["train_model"](tmp_path, 3, steps_per_epoch=1)
    resumed_model = script["train_model"](tmp_path, 4, steps_per_epoch=1)
    assert to_leaf_bytes(resumed_model) == to_leaf_bytes(uninterrupted_model)
    kernel = stopped_model.blocks.up.kernel[...]
    assert kernel.dtype.name == "bfloat16"
    assert kernel.addressable_shards[0].data.shape == (4, 32, 16)
    is_updated = np.asarray(kernel) != np.asarray(script["create_model"]().blocks.up.kernel[...])
    assert is_updated.any(axis=(1, 2)).tolist() == [False, False, True, True]
    assert np.asarray(stopped_model.blocks.up.lora.lora_b[...]).any()
