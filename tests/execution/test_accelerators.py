"""The accelerator code paths, as far as CPU devices and JAX's lowering can exercise them."""

import re

import jax
import numpy as np
import pytest
from flax import nnx

import flaxtune as ft
from flaxtune.execution import device_cache, stage_runner
from flaxtune.execution.compiled import CompiledFunction
from flaxtune.heads.kernel_ridge import FeatureNormalizer, KernelHeadModel, QuadraticHead
from flaxtune.ops import attention, backend
from flaxtune.ops.conv import conv
from flaxtune.training.feature_cache import FeatureCache
from tests.helpers.tiny_models import WORDS, write_tiny_bert, write_tiny_vit
from tests.helpers.toy_runs import (
    PHASES,
    StagedToyModel,
    assert_close,
    make_image_arrays,
    make_toy_data,
    train_toy_model,
)

DETERMINISTIC_OPTIONS = {"xla_gpu_exclude_nondeterministic_ops": True}
FOUR_EPOCH_SCHEDULE = [PHASES[1] | {"epochs": 4}]


class CompilationCounter:
    """An `on_epoch` callback that counts the functions that JAX compiled during each epoch."""

    def __init__(self, caplog):
        self.counts = []
        self._caplog = caplog

    def __call__(self, record):
        self.counts.append(sum(message.startswith("Compiling") for message in self._caplog.messages))
        self._caplog.clear()


@pytest.fixture
def compilations(simulated_gpu, caplog):
    was_enabled = jax.config.jax_log_compiles
    jax.config.update("jax_log_compiles", True)  # the context manager would miss the prefetching thread
    yield CompilationCounter(caplog)
    jax.config.update("jax_log_compiles", was_enabled)


def lower_function(function, platform):
    return function.traced.lower(lowering_platforms=(platform,)).as_text()


def make_large_toy_data():
    return make_toy_data() | {"train": make_image_arrays(300)}


def make_variable_length_texts(count):
    rng = np.random.default_rng(count)
    return [" ".join(rng.choice(WORDS, rng.integers(3, 16))) for _ in range(count)], np.arange(count) % 3


@pytest.mark.slow
def test_the_accelerator_path_agrees_with_the_cpu_path(tmp_path, request, monkeypatch, small_resnet, photos):
    phases = [PHASES[0], {"rates": {"layer4": 1e-3, "head": 1e-3}, "epochs": 3}]
    settings = {"schedule": phases, "precision": "f32", "optimizer": "sgd", "batch_size": 12, "quiet": True}
    cpu_run = ft.fine_tune(photos, small_resnet, tmp_path / "cpu", **settings)
    device_cache_reads = []
    get_rows = device_cache.DeviceRowCache.get

    def record_read(self, indices):
        device_cache_reads.append(indices)
        return get_rows(self, indices)

    request.getfixturevalue("simulated_gpu")
    monkeypatch.setattr(device_cache.DeviceRowCache, "get", record_read)
    run = ft.fine_tune(photos, small_resnet, tmp_path / "accelerator", **settings)
    assert device_cache_reads
    expected_losses = [record["val_loss"] for record in cpu_run.history]
    assert_close([record["val_loss"] for record in run.history], expected_losses, 5e-3)


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_step_lowers_with_full_precision_nhwc_layout_and_deterministic_pooling(
    simulated_gpu, trace_step, photos, small_resnet, platform
):
    text = lower_function(trace_step(photos, small_resnet), platform)
    products = re.findall(r"stablehlo\.(?:convolution|dot_general).*", text)
    assert len(products) > 20
    assert all("HIGHEST" in line for line in products)
    assert "[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]" in text
    assert "select_and_scatter" not in text


def test_a_kernel_head_and_adapters_have_full_precision_outside_a_run(simulated_gpu, tmp_path):
    model, _ = ft.load_pretrained(write_tiny_vit(tmp_path))
    ft.add_lora(model, "**/qkv", rngs=nnx.Rngs(0))
    images = np.zeros((2, 32, 32, 3), np.float32)
    feature_count = jax.eval_shape(KernelHeadModel(model, lambda features: features), images).shape[1]
    normalizer = FeatureNormalizer.fit((np.ones((4, feature_count), np.float32),), 0.5)
    shapes = [(feature_count, 4), (4, 4, 3), (feature_count, 3), 3]
    head = QuadraticHead(normalizer, *(np.ones(shape, np.float32) for shape in shapes))
    text = jax.jit(KernelHeadModel(model, head)).trace(images).lower(lowering_platforms=("cuda",)).as_text()
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert len(products) > 10
    assert all("HIGHEST" in line for line in products)


@pytest.mark.slow
@pytest.mark.parametrize("deterministic", [True, False])
def test_a_custom_metric_has_full_precision_and_the_determinism_of_its_run(
    simulated_gpu, tmp_path, monkeypatch, deterministic
):
    precisions = set()
    compiler_options = []
    jit = jax.jit

    def compute_output_sum(outputs, labels):
        precisions.add(jax.config.jax_default_matmul_precision)
        return outputs @ np.ones(3, np.float32)

    def record_compiler_options(function, **options):
        if getattr(function, "__name__", "") == ft.Task.compute_example_metrics.__name__:
            compiler_options.append(options["compiler_options"])
        return jit(function, **options)

    monkeypatch.setattr(jax, "jit", record_compiler_options)
    metrics = {"output_sum": compute_output_sum}
    train_toy_model(tmp_path, schedule=PHASES[:1], metrics=metrics, deterministic=deterministic)
    assert "highest" in precisions
    assert compiler_options == [DETERMINISTIC_OPTIONS if deterministic else {}]


@pytest.fixture
def compiler_options(simulated_gpu, monkeypatch):
    """The `compiler_options` of each call of `jax.jit`."""
    recorded_options = []
    jit = jax.jit

    def record_options(*args, **kwargs):
        recorded_options.append(kwargs.get("compiler_options"))
        return jit(*args, **kwargs)

    monkeypatch.setattr(jax, "jit", record_options)
    return recorded_options


@pytest.mark.slow
def test_the_step_of_a_custom_module_has_full_precision_and_is_deterministic(compiler_options, trace_step):
    assert "HIGHEST" in lower_function(trace_step(make_toy_data(), StagedToyModel(), image_size=4), "cuda")
    assert compiler_options[-1] == DETERMINISTIC_OPTIONS


@pytest.mark.slow
def test_disabling_determinism_allows_nondeterministic_operations(
    compiler_options, trace_step, photos, small_resnet
):
    assert "select_and_scatter" in lower_function(
        trace_step(photos, small_resnet, deterministic=False), "cuda"
    )
    assert compiler_options[-1] == {}


@pytest.mark.slow
@pytest.mark.parametrize(("capacity", "expected_batch_size"), [(0.1, 1), (4, 4), (1000, 32)])
def test_device_memory_limits_the_batch_size_of_a_stage(
    simulated_gpu, build_full_run, photos, tmp_path, monkeypatch, capacity, expected_batch_size
):
    attention_bytes_per_example = 2 * 257 * 257 * 4  # two heads, and a float for each pair of tokens
    monkeypatch.setattr(
        stage_runner, "get_device_memory", lambda: 32 * attention_bytes_per_example * capacity
    )
    runner = build_full_run(photos, write_tiny_vit(tmp_path), image_size=128).runner
    assert runner.get_stage(2).batch_size // jax.device_count() == expected_batch_size


@pytest.mark.slow
def test_nothing_compiles_after_the_first_epoch(compilations, tmp_path, caplog):
    model = StagedToyModel()
    caplog.clear()  # building the model is not part of the run
    train_toy_model(tmp_path, model, schedule=[PHASES[0], PHASES[1] | {"epochs": 3}], on_epoch=compilations)
    assert sum(compilations.counts[:2]) == sum(compilations.counts) < 30


@pytest.mark.slow
def test_a_partly_cached_chunk_compiles_nothing_new(compilations, tmp_path):
    settings = {"schedule": [PHASES[0], *FOUR_EPOCH_SCHEDULE], "augment": {"flip": True}}
    train_toy_model(tmp_path, data=make_large_toy_data(), on_epoch=compilations, **settings)
    assert 0 < sum(compilations.counts[:2]) < 70
    assert compilations.counts[2:] == [0, 0, 0]


@pytest.mark.slow
def test_an_uncached_view_compiles_nothing_new(compilations, tmp_path):
    settings = {"schedule": FOUR_EPOCH_SCHEDULE, "augment": {"flip": True, "views": 3}}
    train_toy_model(tmp_path, data=make_large_toy_data(), on_epoch=compilations, **settings)
    assert compilations.counts[1:] == [0, 0, 0]


@pytest.mark.slow
def test_a_full_host_cache_compiles_nothing_new(compilations, tmp_path, monkeypatch):
    monkeypatch.setattr(device_cache, "get_free_cache_bytes", lambda: 0)
    budget = {"memory_gb": (324 * 48 + 150 * 100) / 1e9, "disk_gb": 0}  # the images and half of the features
    settings = {"schedule": FOUR_EPOCH_SCHEDULE, "budget": budget}
    train_toy_model(tmp_path, data=make_large_toy_data(), on_epoch=compilations, **settings)
    assert compilations.counts[1:] == [0, 0, 0]


@pytest.mark.slow
@pytest.mark.parametrize(("first_group", "cache_bytes"), [("blocks/1", 1e9), ("blocks/1", 0), ("embed", 0)])
def test_variable_length_texts_train_as_on_a_cpu_and_compile_once(
    compilations, tmp_path, monkeypatch, first_group, cache_bytes
):
    model = write_tiny_bert(tmp_path / "bert")
    data = {"train": make_variable_length_texts(150), "val": make_variable_length_texts(12)}
    schedule = [{"rates": {first_group: 0.01, "head": 0.01}, "epochs": 3}]
    settings = {"schedule": schedule, "optimizer": "sgd", "batch_size": 40, "precision": "f32", "quiet": True}

    def compute_losses(name, on_epoch=None):
        run = ft.fine_tune(data, model, tmp_path / name, on_epoch=on_epoch, **settings)
        return [[record["train_loss"], record["val_loss"]] for record in run.history]

    # So few texts would otherwise all be padded to one length.
    monkeypatch.setattr(stage_runner.StageRunner, "choose_lengths", lambda self, lengths, _: lengths)
    monkeypatch.setattr(device_cache, "get_free_cache_bytes", lambda: cache_bytes)
    gpu_losses = compute_losses("gpu", on_epoch=compilations)
    assert compilations.counts[0] > 0
    assert compilations.counts[1:] == [0, 0]
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    monkeypatch.setattr(device_cache, "get_free_cache_bytes", lambda: 0)
    jax.clear_caches()
    assert_close(gpu_losses, compute_losses("cpu"))


@pytest.mark.slow
def test_cached_features_stay_on_the_device(simulated_gpu, tmp_path, monkeypatch):
    leaf_types = set()
    get_features = FeatureCache.get_features

    def record_leaf_types(self, *args):
        output = get_features(self, *args)
        leaf_types.update(type(leaf) for leaf in jax.tree.leaves(output))
        return output

    monkeypatch.setattr(FeatureCache, "get_features", record_leaf_types)
    train_toy_model(
        tmp_path, data=make_large_toy_data(), schedule=FOUR_EPOCH_SCHEDULE, augment={"flip": True}
    )
    assert leaf_types
    assert all(issubclass(leaf_type, jax.Array) for leaf_type in leaf_types)


def test_only_calls_at_powers_of_two_block_for_timing(simulated_gpu, monkeypatch):
    blocked_values = []
    inputs = np.ones(3, np.float32)
    monkeypatch.setattr(jax, "block_until_ready", lambda tree: blocked_values.append(tree) or tree)
    function = CompiledFunction(lambda x: 2 * x, (inputs,))
    for _ in range(100):
        function(inputs)
    assert len(blocked_values) == 2 * 7
    assert function.seconds_per_call > 0


def test_each_gradient_of_a_strided_convolution_costs_one_forward_pass(simulated_gpu):
    grad_fn = jax.value_and_grad(lambda x, kernel: conv(x, kernel, 2, 1).sum(), (0, 1))
    args = (np.ones((2, 8, 8, 5), np.float32), np.ones((3, 3, 5, 7), np.float32))
    forward_flops = 2 * (2 * 4 * 4 * 7) * (3 * 3 * 5)
    assert CompiledFunction(grad_fn, args).counts.flops == 3 * forward_flops


@pytest.mark.slow
@pytest.mark.parametrize("accumulate", [1, 4])
def test_the_flops_of_a_step_do_not_depend_on_the_microbatch_count(trace_step, accumulate):
    step = trace_step(make_toy_data(), StagedToyModel(), image_size=4, batch_size=16, accumulate=accumulate)
    forward_flops = 2 * 16 * (48 * 12 + 12 * 8 + 8 * 3)
    assert step.counts.flops == 3 * forward_flops - 2 * 16 * 48 * 12  # the images need no gradient


@pytest.mark.slow
@pytest.mark.parametrize("deterministic", [True, False])
def test_fused_attention_pads_an_odd_length_and_has_the_reference_gradient(deterministic, monkeypatch):
    qkv = jax.random.normal(jax.random.key(0), (2, 5, 48), "bfloat16")
    portable_attention = jax.nn.dot_product_attention

    def simulate_cudnn(query, key, value, implementation, **options):
        assert implementation == "cudnn"
        assert query.shape[1] % 2 == 0
        return portable_attention(query, key, value, **options)

    def compute_value_and_gradient():
        return jax.value_and_grad(lambda x: attention.attention(x, 2).astype("float32").var())(qkv)

    expected_results = compute_value_and_gradient()
    monkeypatch.setattr(jax.nn, "dot_product_attention", simulate_cudnn)
    monkeypatch.setattr(attention, "has_fused_attention", lambda: True)
    with backend.use_deterministic_ops(deterministic):
        for actual, expected in zip(compute_value_and_gradient(), expected_results, strict=True):
            np.testing.assert_allclose(
                *np.float32([actual, expected]), atol=0.03 * float(abs(expected).max())
            )
