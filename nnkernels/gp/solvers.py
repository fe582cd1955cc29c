"""Cholesky factors in float64, on NumPy or CuPy, with jitter only where it is needed."""

import importlib
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.linalg

from nnkernels.arrays import Array, namespace

JITTERS = [10.0**power for power in range(-10, -1)]  # As shares of the mean diagonal.


class JitterWarning(UserWarning):
    """A kernel matrix was singular to rounding, and a little was added to its diagonal."""


def cholesky(matrix: Array, noise: Array = 0.0, rounding: float = 0.0) -> tuple[Array, float]:
    """The lower L with L L^T = matrix + diag(noise) + jitter I, and that jitter.

    `rounding` is the relative error of the entries, if above float64's. Overwrites `matrix`.
    """
    xp = namespace(matrix)
    matrix = xp.ascontiguousarray(matrix)

    def attempt(diagonal: Array, floor: Array) -> Array | None:
        xp.fill_diagonal(matrix, diagonal)
        factor = _factor_on_host(matrix) if xp is np else _factor_on_device(matrix)
        if factor is not None and bool((factor.diagonal() ** 2 > floor).all()):
            return _clear_upper(factor)
        for row in range(len(matrix)) if xp is np else ():  # LAPACK left one triangle alone.
            matrix[row, row + 1 :] = matrix[row + 1 :, row]
        return None

    return with_jitter(attempt, matrix.diagonal().copy(), noise, rounding)


def with_jitter(
    attempt: Callable[[Array, Array], Any], diagonal: Array, noise: Array, rounding: float
) -> tuple[Any, float]:
    """The first factor that `attempt(diagonal, floor of squared pivots)` finds, and its jitter."""
    xp, n = namespace(diagonal), len(diagonal)
    size = float((diagonal / n).sum()) or 1.0
    rounding = max(rounding, 10 * n * float(np.finfo(float).eps))
    for jitter in [0.0, *(size * share for share in JITTERS if share > rounding)]:
        # Rounding can let a singular matrix through, with pivots that are mere noise. Those of a
        # positive semidefinite matrix plus noise and jitter are never below the two.
        floor = xp.maximum((noise + jitter) / 2, rounding * diagonal)
        if (factor := attempt(diagonal + noise + jitter, floor)) is not None:
            return factor, jitter
    raise np.linalg.LinAlgError(
        f"The {n} x {n} kernel matrix is not positive definite, even with {JITTERS[-1]:.0%} of its "
        'mean diagonal added. Use precision="float64", or raise noise_var.'
    )


def _factor_on_host(matrix: Array) -> Array | None:
    factor, info = scipy.linalg.lapack.dpotrf(matrix.T, lower=True, clean=False, overwrite_a=True)
    return None if info else factor


def _factor_on_device(matrix: Array) -> Array | None:
    try:
        with importlib.import_module("cupyx").errstate(linalg="raise"):
            return namespace(matrix).linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        return None


def _clear_upper(factor: Array) -> Array:
    for column in range(len(factor)) if namespace(factor) is np else ():
        factor[:column, column] = 0
    return factor


def warn_of_jitter(jitter: float) -> None:
    if jitter:
        warnings.warn(
            f"The kernel matrix is singular to rounding, so a jitter of {jitter:.3g} was added to "
            "its diagonal (see jitter_). Repeated inputs or a low-rank kernel do this. To avoid "
            'it, raise noise_var, or give a network\'s kernel precision="float64".',
            JitterWarning,
            stacklevel=4,
        )


def solve_lower(factor: Array, right: Array, transposed: bool = False) -> Array:
    """L^-1 right, or L^-T right."""
    on_host = namespace(factor) is np
    linalg: Any = scipy.linalg if on_host else importlib.import_module("cupyx.scipy.linalg")
    return linalg.solve_triangular(
        factor, right, trans=int(transposed), lower=True, check_finite=False
    )


def solve(factor: Array, right: Array) -> Array:
    """(L L^T)^-1 right."""
    return solve_lower(factor, solve_lower(factor, right), transposed=True)


def inverse_diagonal(factor: Array) -> Array:
    """The diagonal of (L L^T)^-1."""
    xp = namespace(factor)
    if xp is np:
        inverse = scipy.linalg.lapack.dtrtri(factor, lower=True)[0]
    else:
        inverse = solve_lower(factor, xp.eye(len(factor)))
    inverse *= inverse
    return inverse.sum(0)
