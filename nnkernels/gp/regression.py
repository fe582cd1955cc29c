"""Gaussian-process regression."""

import math
import warnings
from typing import Any, Self

import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.metrics import r2_score

from nnkernels import checks, inputs
from nnkernels.arrays import Array, move, namespace
from nnkernels.gp.estimator import GaussianProcess
from nnkernels.gp.training import Training, read, scale_for
from nnkernels.kernels.base import Kernel


class GPRegressor(MultiOutputMixin, RegressorMixin, GaussianProcess):
    """A Gaussian process conditioned on noisy targets. Several outputs share the kernel.

    Deviations, covariances and draws are of the function itself; add `noise_var_` to a variance
    to get that of a new observation.

    With an `NTK` and no noise, the mean is that of the network trained to the end by gradient
    descent, but the variance is not. It takes the NTK as the prior, where the network starts from
    the NNGP, so if the last layer is `Dense` it is too large. `GradientDescent` has the network's.

    Args:
        kernel: any kernel; by default `RBF()`. Solves run on its device, in float64.
        noise_var: the noise variance, in the targets' units, with or without `normalize_y`.
        kernel_scale: multiplies the kernel; "auto" makes its mean on the training diagonal 1.
        normalize_y: models each output less its mean, divided by its deviation.
        optimize: tunes the noise and the kernel's parameters to maximise the evidence. With
            `normalize_y`, the noise is then one share of each output's variance.
        n_inducing: approximates the kernel through this many random training inputs (Nystrom).
        random_state: chooses those inputs.
        solver: "auto" takes the first of these that fits in memory: "cholesky", for at most 25,000
            inputs; "blocked_cholesky", on one triangle; "conjugate_gradients", which needs a
            store and gives means alone. The last two run on the host.
        store: a path at which `gram` keeps the training matrix, so that a fit can be resumed.
        client: a Dask client or a scheduler's address, to compute the kernel in fit and predict.

    Attributes:
        kernel_: the kernel used, after any tuning.
        noise_var_: the noise used; one per output if it was tuned with `normalize_y`.
        kernel_scale_: the number that multiplied the kernel.
        jitter_: what had to be added to the diagonal of the scaled kernel; usually 0.
        basis_: the training inputs, or the inducing ones.
        solver_: the solver used.
    """

    def __init__(
        self,
        kernel: Kernel | None = None,
        *,
        noise_var: float = 0.0,
        kernel_scale: float | str = 1.0,
        normalize_y: bool = False,
        optimize: bool = False,
        n_inducing: int | None = None,
        random_state: Any = 0,
        solver: str = "auto",
        store: Any = None,
        client: Any = None,
    ) -> None:
        self.kernel, self.noise_var, self.kernel_scale = kernel, noise_var, kernel_scale
        self.normalize_y, self.optimize = normalize_y, optimize
        self.n_inducing, self.random_state = n_inducing, random_state
        self.solver, self.store, self.client = solver, store, client

    def fit(self, X: Any, y: Any) -> Self:
        """Conditions on targets `y` of shape (n,) or (n, outputs)."""
        job, y = Training(self, X, y), move(inputs.real_array(y, "y"), np).astype(float)
        if y.ndim > 2 or not y.size:
            raise ValueError(f"y has shape {y.shape}, but must be (n,) or (n, outputs).")
        columns = y.reshape(len(y), -1)
        shift, unit = np.zeros(columns.shape[1]), np.ones(columns.shape[1])
        if self.normalize_y:
            shift, deviation = columns.mean(0), columns.std(0)
            unit = np.where(deviation > 1e-14 * abs(shift), deviation, 1)  # 1 for a constant.
        targets = job.xp.asarray((columns - shift) / unit)

        noise_var, noises = job.noise, job.noise / unit**2
        if self.optimize:
            job.noise = float(noises.mean())
            size = float((targets**2).mean()) or 1.0
            job.tune(size, lambda prior, noise: prior.condition(noise, targets).evidence(targets))
            noises[:] = job.noise
            noise_var = (
                (noises * unit**2).reshape(y.shape[1:])[()] if self.normalize_y else job.noise
            )

        # Outputs share one factorisation, unless normalising gave them different noises.
        if not (shared := len(set(noises)) == 1):
            job.require_factors(len(noises))
        prior = job.final_prior()
        groups = [targets] if shared else [targets[:, i : i + 1] for i in range(len(noises))]
        posteriors, evidence, jitter, left_out = [], -len(y) * np.log(unit).sum(), 0.0, []
        for group, noise in zip(groups, noises.tolist(), strict=False):
            fit = prior.condition(noise, group, last=shared)
            mean, variance = prior.leave_one_out(fit, noise, group)
            left_out.append([move(v, np) for v in (mean, variance[:, None] + 0 * mean)])
            posteriors.append(fit.posterior)
            evidence, jitter = evidence + fit.evidence(group), max(jitter, fit.jitter)

        self._keep(X, job, posteriors, float(evidence), jitter)
        self.noise_var_ = noise_var
        self._shift, self._unit = shift.reshape(y.shape[1:]), unit.reshape(y.shape[1:])
        self._left_out = np.concatenate(left_out, axis=2)
        return self

    def predict(self, X: Any, return_std: bool = False, return_cov: bool = False) -> Any:
        """The posterior mean, shaped as `y` was; with it the deviations or the covariance.

        The covariance is (n, n), or (n, n, outputs). Without it, memory does not grow with n.
        """
        if return_std and return_cov:
            raise ValueError("Ask for return_std or return_cov, not both.")
        x = self._inputs(X)
        spread = "covariance" if return_cov else "variance" if return_std else None
        if spread and self._posteriors[0].inner is not None and not np.any(self.noise_var_):
            warnings.warn(
                "With n_inducing and no noise, error bars can be far too narrow. "
                "Set noise_var, or optimize=True.",
                stacklevel=2,
            )
        mean, variance = (move(v, namespace(x)) for v in self._moments(x, spread))
        return self._in_target_units(mean, variance, spread)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The coefficient of determination, R^2, of the posterior mean."""
        return float(r2_score(move(y, np), move(self.predict(X), np), sample_weight=sample_weight))

    def leave_one_out(self, return_std: bool = False) -> Any:
        """What `predict` gives for each training input when that one is left out of the fit.

        It is computed in closed form. The tuned parameters, the kernel's scale, the normalisation
        and the inducing inputs stay those of the whole training set.
        """
        self._require_factor()
        mean, variance = self._left_out
        return self._in_target_units(mean, variance.clip(0), "variance" if return_std else None)

    def _in_target_units(self, mean: Array, variance: Array, spread: str | None) -> Any:
        shift, unit = (move(v, namespace(mean)) for v in (self._shift, self._unit))
        mean = mean.reshape((len(mean), *unit.shape)) * unit + shift
        if not spread:
            return mean
        variance = variance.reshape((*variance.shape[:-1], *unit.shape)) * unit**2
        return mean, variance if spread == "covariance" else variance**0.5

    def sample_y(self, X: Any, n_samples: int = 1, random_state: Any = 0) -> Array:
        """Posterior draws, (n, n_samples) or (n, outputs, n_samples). Before `fit`, prior draws."""
        if not hasattr(self, "kernel_"):
            return self.sample_prior(X, n_samples, random_state)
        mean, covariance = self.predict(X, return_cov=True)
        return _draw(mean, covariance, n_samples, random_state)

    def sample_prior(self, X: Any, n_samples: int = 1, random_state: Any = 0) -> Array:
        """Prior draws, shaped as `sample_y`'s. After `fit`, from the prior that the fit used."""
        if not hasattr(self, "kernel_"):
            covariance = self._kernel()(read(X))
            covariance *= scale_for(self.kernel_scale, covariance.diagonal())
            mean = namespace(covariance).zeros(len(covariance))
        else:
            prior = self.kernel_(self._inputs(X)) * self.kernel_scale_
            xp, outputs = namespace(prior), self._unit.size
            mean, covariance = self._in_target_units(
                xp.zeros((len(prior), outputs)), xp.stack([prior] * outputs, -1), "covariance"
            )
        return _draw(mean, covariance, n_samples, random_state)


def _draw(mean: Array, covariance: Array, count: int, random_state: Any) -> Array:
    xp, n, outputs = namespace(mean), len(mean), math.prod(mean.shape[1:])
    random, draws = np.random.default_rng(random_state), []
    for i in range(outputs):
        # A posterior covariance is singular at noiseless data, so it has no Cholesky factor.
        values, vectors = xp.linalg.eigh(covariance.reshape(n, n, outputs)[..., i])
        normal = xp.asarray(random.standard_normal((n, checks.whole("n_samples", count))))
        draws.append(vectors * xp.sqrt(xp.maximum(values, 0)) @ (vectors.T @ normal))
    return mean[..., None] + xp.stack(draws, axis=1).reshape((*mean.shape, count))
