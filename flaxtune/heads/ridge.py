"""Kernel ridge regression: exact and Nystrom solvers, and closed-form leave-group-out residuals."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

_JITTER = 1e-3  # added to the landmark kernel's diagonal, which duplicate landmarks would make singular


class LeaveOutResult(NamedTuple):
    """The result of `leave_group_out`.

    Attributes:
        coefficients: the dual coefficients of the fit to all examples, of shape [examples, outputs].
        residuals: each target minus the prediction of the fit without its group, of the same shape.
        variances: each example's leave-one-out predictive variance, of shape [examples].
    """

    coefficients: np.ndarray
    residuals: np.ndarray
    variances: np.ndarray


def solve_exact(kernel: np.ndarray, targets: np.ndarray, penalties: np.ndarray) -> np.ndarray:
    """Return the dual coefficients, of shape [examples, outputs].

    Args:
        kernel: the kernel matrix, of shape [examples, examples].
        targets: of shape [examples, outputs].
        penalties: the L2 penalty, as a scalar or for each example.
    """
    from scipy.linalg import cho_solve

    return cho_solve((_compute_cholesky(kernel, penalties), True), targets, check_finite=False)


def compute_inverse_factor(kernel: np.ndarray, penalties: np.ndarray) -> np.ndarray:
    """Return the lower triangular T for which T.T @ T is the inverse of `kernel + diag(penalties)`."""
    from scipy.linalg import get_lapack_funcs

    invert_triangular = get_lapack_funcs("trtri", (kernel,))
    return invert_triangular(_compute_cholesky(kernel, penalties), lower=True, overwrite_c=True)[0]


def leave_group_out(
    kernel: np.ndarray, targets: np.ndarray, penalties: np.ndarray, groups: np.ndarray
) -> LeaveOutResult:
    """Cross-validate with one fold per group, at the cost of two solves for any number of groups.

    `groups` has a group ID for each example. The other arguments are those of `solve_exact`.
    """
    inverse_factor = compute_inverse_factor(kernel, penalties)
    coefficients = inverse_factor.T @ (inverse_factor @ targets)
    variances = compute_predictive_variance(inverse_factor, penalties)
    residuals = coefficients * (variances + penalties)[:, None]
    group_ids, group_sizes = np.unique(groups, return_counts=True)
    for group_id in group_ids[group_sizes > 1]:
        members = np.flatnonzero(groups == group_id)
        columns = inverse_factor[:, members].astype(np.float64)
        residuals[members] = np.linalg.solve(columns.T @ columns, coefficients[members])
    return LeaveOutResult(coefficients, residuals, variances)


def compute_predictive_variance(inverse_factor: np.ndarray, penalties: np.ndarray) -> np.ndarray:
    """Return each example's leave-one-out predictive variance, given `compute_inverse_factor`."""
    return 1 / np.einsum("ij,ij->j", inverse_factor, inverse_factor) - penalties


def solve_nystrom(
    landmark_kernel: np.ndarray, blocks: Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]], penalty: float
) -> np.ndarray:
    """Return coefficients of shape [landmarks, outputs] that fit any number of examples in bounded memory.

    Args:
        landmark_kernel: the kernel matrix of the landmarks, of shape [landmarks, landmarks].
        blocks: for each block of examples, its kernel with the landmarks, its targets and its weights.
        penalty: the L2 penalty.
    """
    from scipy.linalg import get_blas_funcs

    inverse_factor = compute_inverse_factor(landmark_kernel, np.array(_JITTER, np.float32))
    multiply_triangular = get_blas_funcs("trmm", (inverse_factor,))  # half the FLOPs of a general product
    gram = np.zeros_like(landmark_kernel)
    moments = 0.0
    for kernel, targets, weights in blocks:
        scales = np.sqrt(weights)[:, None]
        # Whitening the features first keeps the normal equations solvable in float32.
        features = multiply_triangular(
            1.0, inverse_factor, (scales * kernel).T, lower=True, overwrite_b=True
        ).T
        gram += features.T @ features
        moments = moments + features.T @ (scales * targets)
    return inverse_factor.T @ solve_exact(gram, np.asarray(moments), np.array(penalty, np.float32))


def _compute_cholesky(kernel: np.ndarray, penalties: np.ndarray) -> np.ndarray:
    """Return the lower Cholesky factor of `kernel + diag(penalties)`."""
    from scipy.linalg import cholesky

    regularized = kernel.T.copy(order="F")
    regularized[np.diag_indices(len(kernel))] += penalties
    return cholesky(regularized, lower=True, overwrite_a=True, check_finite=False)
