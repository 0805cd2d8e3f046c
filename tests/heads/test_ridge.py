"""The kernel ridge solvers, against scikit-learn."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from sklearn.kernel_approximation import Nystroem
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge

from flaxtune.heads import ridge
from flaxtune.heads.kernel_ridge import compute_exponential_kernel
from tests.helpers.toy_runs import assert_close


def sample_unit_vectors(count, seed=0):
    vectors = np.random.default_rng(seed).standard_normal((count, 6))
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


@given(st.lists(st.integers(0, 7), min_size=12, max_size=12).filter(lambda groups: len(set(groups)) > 1))
def test_leave_group_out_equals_refitting_without_each_group(groups):
    x = sample_unit_vectors(12)
    y = sample_unit_vectors(12, seed=1)[:, :2]
    groups = np.array(groups)
    weights = np.linspace(0.5, 2, 12)
    result = ridge.leave_group_out(compute_exponential_kernel(x @ x.T), y, 0.1 / weights, groups)
    for group in set(groups):
        is_held_out = groups == group
        reference = KernelRidge(alpha=0.1, kernel="rbf", gamma=0.5)
        reference.fit(x[~is_held_out], y[~is_held_out], weights[~is_held_out])
        assert_close(result.residuals[is_held_out], y[is_held_out] - reference.predict(x[is_held_out]))


def test_solve_nystrom_equals_ridge_on_nystrom_features():
    x = sample_unit_vectors(60)
    y = sample_unit_vectors(60, seed=1)[:, :2]
    features = Nystroem(gamma=0.5, n_components=8).fit(x[:8]).transform(x)
    expected = Ridge(0.1, fit_intercept=False).fit(features, y).predict(features)
    kernel = compute_exponential_kernel(x @ x[:8].T)
    blocks = [(kernel[rows], y[rows], np.ones(30)) for rows in (slice(30), slice(30, 60))]
    assert_close(kernel @ ridge.solve_nystrom(kernel[:8], blocks, 0.1), expected, 5e-3)
