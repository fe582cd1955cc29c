"""Conditioning a Gaussian prior on noisy targets, exactly or through inducing points.

Here `noise` is one variance or one per training input, and `targets` is (n, outputs).
"""

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from nnkernels.arrays import Array, move, namespace
from nnkernels.gp import blocked, solvers


class Posterior(NamedTuple):
    """What prediction needs. With k the kernel between the basis inputs and a new one:

    mean = k^T weights, variance = prior - |basis^-1 k|^2 + noise |inner^-1 basis^-1 k|^2
    """

    weights: Array
    basis: Array = None  # A lower Cholesky factor, whole or in panels. None gives no variances.
    inner: Array | None = None  # Another, only with inducing points.
    noise: float = 0.0

    def to(self, xp: Any, variances: bool = True) -> "Posterior":
        """A copy on another device, without the factors unless `variances`."""
        factors = self[1:3] if variances else (None, None)  # Panels stay on the host.
        basis, inner = (f if isinstance(f, list | None) else move(f, xp) for f in factors)
        return Posterior(move(self.weights, xp), basis, inner, self.noise)

    def explained(self, cross: Array, full: bool = False) -> Array:
        """By how much the data lower the prior variances, or the covariance if `full`."""

        def square(root: Array) -> Array:
            return root.T @ root if full else (root * root).sum(0)

        if isinstance(self.basis, list):
            return square(blocked.solve_lower(self.basis, cross.T))
        root = solvers.solve_lower(self.basis, cross.T)
        if self.inner is None:
            return square(root)
        return square(root) - self.noise * square(solvers.solve_lower(self.inner, root))


class Fit(NamedTuple):
    """A posterior and what was learnt on the way. C is the targets' covariance, noise included."""

    posterior: Posterior
    fitted: Array  # The posterior mean at the training inputs.
    alpha: Array  # C^-1 targets.
    log_det: float  # Of C. It is -inf for inducing points without noise, and NaN if unknown.
    jitter: float

    def evidence(self, targets: Array) -> float:
        """The log density of the targets, summed over outputs."""
        if self.log_det == -math.inf:
            return -math.inf
        constant = self.log_det + len(targets) * math.log(2 * math.pi)
        return -(float((targets * self.alpha).sum()) + targets.shape[1] * constant) / 2

    def left_out(self, inverse: Array, noise: float, targets: Array) -> tuple[Array, Array]:
        """`Prior.leave_one_out`, from the diagonal of C^-1."""
        variance = 1 / inverse
        return targets - self.alpha * variance[:, None], variance - noise - self.jitter


class Prior(ABC):
    """A covariance of the training inputs, in a form that can be solved."""

    @abstractmethod
    def condition(self, noise: Array, targets: Array, last: bool = False) -> Fit:
        """If this is the `last` use of the prior, it may be overwritten to save memory."""

    @abstractmethod
    def leave_one_out(self, fit: Fit, noise: float, targets: Array) -> tuple[Array, Array]:
        """Each training input's posterior mean and variance, given all the others."""

    def held_out(self, fit: Fit, noise: float, targets: Array) -> tuple[Array, Array]:
        """Some training inputs' indices, and means at them that did not see their targets."""
        return np.arange(len(targets)), move(self.leave_one_out(fit, noise, targets)[0], np)


class Exact(Prior):
    """The prior given by the whole kernel matrix, whose relative error is about `rounding`."""

    def __init__(self, matrix: Array, rounding: float) -> None:
        self.matrix, self.rounding = matrix, rounding

    def condition(self, noise: Array, targets: Array, last: bool = False) -> Fit:
        xp, matrix = namespace(targets), self.matrix if last else self.matrix.copy()
        factor, jitter = solvers.cholesky(matrix, noise, self.rounding)
        alpha = solvers.solve(factor, targets)
        if last:
            fitted = targets - ((noise + jitter) * alpha.T).T
        else:  # This form keeps its digits under the huge noises of Laplace's method.
            fitted = self.matrix @ alpha + jitter * alpha
        log_det = 2 * float(xp.log(factor.diagonal()).sum())
        return Fit(Posterior(alpha, factor), fitted, alpha, log_det, jitter)

    def leave_one_out(self, fit: Fit, noise: float, targets: Array) -> tuple[Array, Array]:
        return fit.left_out(solvers.inverse_diagonal(fit.posterior.basis), noise, targets)


class Nystrom(Prior):
    """The prior K[:, z] K[z, z]^-1 K[z, :] of inducing inputs z, as m features per input.

    Predictions add back the prior variance that the features miss, so error bars still widen away
    from the data. This is the deterministic training conditional.
    """

    def __init__(self, inner: Array, cross: Array, diagonal: Array, rounding: float) -> None:
        self.basis, self.jitter = solvers.cholesky(inner, 0.0, rounding)
        self.features, self.diagonal = solvers.solve_lower(self.basis, cross.T), diagonal

    def condition(self, noise: Array, targets: Array, last: bool = False) -> Fit:
        xp, (m, n) = namespace(targets), self.features.shape
        if isinstance(noise, float):
            least, relative, weighted = noise, xp.ones(n), self.features
        else:
            least = float(noise.min())
            relative = noise / least
            weighted = self.features / relative
        inner, jitter = solvers.cholesky(weighted @ self.features.T, least)
        least += jitter
        coefficients = solvers.solve(inner, weighted @ targets)
        weights = solvers.solve_lower(self.basis, coefficients, transposed=True)
        fitted = self.features.T @ coefficients
        alpha = (targets - fitted) / (relative[:, None] * (least or math.inf))
        log_det = float(2 * xp.log(inner.diagonal()).sum() + xp.log(relative).sum())
        log_det += (n - m) * math.log(least) if least else -math.inf
        posterior = Posterior(weights, self.basis, inner, least)
        return Fit(posterior, fitted, alpha, log_det, max(jitter, self.jitter))

    def leave_one_out(self, fit: Fit, noise: float, targets: Array) -> tuple[Array, Array]:
        """The inducing inputs stay as they are."""
        xp, root = namespace(targets), solvers.solve_lower(fit.posterior.inner, self.features)
        leverage = xp.einsum("mn,mn->n", root, root)
        spare = xp.maximum(1 - leverage, 1e-12)
        missed = self.diagonal - xp.einsum("mn,mn->n", self.features, self.features)
        mean = targets - (targets - fit.fitted) / spare[:, None]
        return mean, missed + fit.posterior.noise * leverage / spare
