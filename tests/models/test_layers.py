import jax.numpy as jnp
import numpy as np
from scipy.stats import norm

from flaxtune.models.layers import BatchNorm, gelu


def test_batch_norm_updates_running_statistics_as_pytorch_does():
    x = np.random.default_rng(0).normal(3, 2, (6, 4)).astype(np.float32)
    layer = BatchNorm(4)
    layer.train()
    layer(x)
    np.testing.assert_allclose(layer.mean[...], 0.1 * x.mean(0), rtol=1e-5)
    np.testing.assert_allclose(layer.var[...], 0.9 + 0.1 * x.var(0, ddof=1), rtol=1e-5)


def test_gelu_is_exact_and_not_the_tanh_approximation():
    x = np.linspace(-4, 4, 81, dtype=np.float32)
    np.testing.assert_allclose(gelu(jnp.asarray(x)), x * norm.cdf(x), atol=2e-6)
