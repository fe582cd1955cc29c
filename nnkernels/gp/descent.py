"""What an infinitely wide network predicts while gradient descent trains it on squared loss."""

import copy
import math
import warnings
from typing import Any, Self

import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.utils.validation import validate_data

from nnkernels import checks, inputs, progress
from nnkernels.arrays import Array, device_namespace, move, namespace, require_memory
from nnkernels.engine.blocks import PrecisionWarning
from nnkernels.gp.estimator import BLOCK_ENTRIES, Estimator
from nnkernels.gp.training import read, rounding
from nnkernels.kernels.network import NTK
from nnkernels.networks.models import mlp


class GradientDescent(MultiOutputMixin, RegressorMixin, Estimator):
    """The mean and spread of a trained network's predictions, over its random initial weights.

    The loss is the sum of (f(x) - y)^2 / 2 over outputs, averaged over the n training inputs X.
    With the NTK T, the NNGP kernel K and A = T(x, X) T(X, X)^-1 (I - exp(-time T(X, X) / n)), the
    predictions are Gaussian (Lee et al., 2019):

    mean = A y, covariance = K(x, x) - A K(X, x) - K(x, X) A^T + A K(X, X) A^T.

    One fit serves all times. It takes an eigendecomposition, and keeps two n x n matrices.

    Args:
        kernel: the network's `NTK`; by default that of `models.mlp()`.
        time: how long to train: the learning rate times the number of steps.
        learning_rate: takes steps of this size, time / learning_rate of them to the nearest whole
            number. By default they are infinitely small.

    Attributes:
        max_learning_rate_: the rate above which training diverges.
    """

    def __init__(
        self,
        kernel: NTK | None = None,
        *,
        time: float = math.inf,
        learning_rate: float | None = None,
    ) -> None:
        self.kernel, self.time, self.learning_rate = kernel, time, learning_rate

    def fit(self, X: Any, y: Any) -> Self:
        """Takes targets `y` of shape (n,) or (n, outputs)."""
        if not isinstance(self.kernel, NTK | None):
            raise TypeError(f"kernel must be nk.NTK(network), not {self.kernel!r:.80}.")
        if y is None:
            raise ValueError("GradientDescent requires y to be passed, but the target y is None.")
        kernel = copy.deepcopy(self.kernel or NTK(mlp()))
        xp, x, y = device_namespace(kernel.device), read(X, least=1), inputs.real_array(y, "y")
        if y.ndim not in (1, 2) or len(y) != len(x) or not y.size:
            raise ValueError(
                f"y has shape {y.shape}, but must be ({len(x)},) or ({len(x)}, outputs)."
            )
        _times([self.time])
        require_memory((6, len(x), len(x)), xp, "Train on fewer inputs.")
        nngp, ntk = kernel.both(move(x, xp))
        values, vectors = xp.linalg.eigh(ntk)
        # An eigenvalue within rounding of zero is a direction that training cannot move.
        floor = rounding(kernel) * (ntk.diagonal() @ vectors**2)
        floor = xp.maximum(floor, len(x) * np.finfo(float).eps * values[-1])
        kept, targets = values > floor, vectors.T @ move(y, xp).astype(float)
        lost = float(xp.linalg.norm(targets[~kept])) > 1e-3 * float(xp.linalg.norm(targets))
        horizon = 1e-2 * len(x) / (float(floor[~kept].max()) or 1.0) if lost else math.inf
        limit = 2 * len(x) / float(values[-1]) if float(values[-1]) > 0 else math.inf
        values, vectors = values[kept], vectors[:, kept]
        self._rate(limit)

        validate_data(self, X if hasattr(X, "columns") else x, skip_check_array=True)
        self.kernel_, self.basis_, self.max_learning_rate_ = kernel, move(x, np).copy(), limit
        self._values, self._vectors = move(values, np), move(vectors, np)
        self._prior = move(vectors.T @ nngp @ vectors, np)
        self._targets, self._horizon = move(targets[kept], np), horizon
        return self

    def _rate(self, limit: float) -> float | None:
        if self.learning_rate is None:
            return None
        if (rate := checks.real("learning_rate", self.learning_rate, positive=True)) >= limit:
            raise ValueError(
                f"Training diverges at learning_rate={rate:g}. Keep it below {limit:.4g}."
            )
        return rate

    def _gains(self, time: float) -> Array:
        """The share of each eigenvector that is learnt by `time`, over its eigenvalue."""
        speed, rate = self._values / len(self.basis_), self._rate(self.max_learning_rate_)
        if rate is None or time == math.inf:
            return -np.expm1(-speed * time) / self._values
        return (1 - (1 - rate * speed) ** float(round(time / rate))) / self._values

    def predict(
        self, X: Any, return_std: bool = False, return_cov: bool = False, *, time: Any = None
    ) -> Any:
        """The mean prediction, shaped as `y` was; with it the deviations or the covariance.

        The outputs are independent and share the deviations (n,) and the covariance (n, n).
        `time` overrides the model's. A list of times adds a first axis to each result.
        """
        if return_std and return_cov:
            raise ValueError("Ask for return_std or return_cov, not both.")
        x, time = self._inputs(X), self.time if time is None else time
        kernel, times, n = self.kernel_, _times(time), len(self.basis_)
        if max(times) > self._horizon:
            warnings.warn(
                "The NTK matrix is singular to rounding, and part of y lies in directions that are "
                "left untrained. Repeated or very close inputs do this. Use a time below "
                f'{self._horizon:.0e}, or give the kernel precision="float64".',
                PrecisionWarning,
                stacklevel=2,
            )
        xp = device_namespace(kernel.device)
        if return_cov:
            require_memory((len(times) + 3, len(x), len(x)), xp, "Use return_std, or fewer inputs.")
        basis, vectors, targets = (move(v, xp) for v in (self.basis_, self._vectors, self._targets))

        def block(rows: slice) -> tuple[Array, Array]:
            part = move(x[rows], xp)
            nngp, ntk = kernel.both(part, basis)
            ntk, means, spreads = ntk @ vectors, [], []
            if return_std or return_cov:
                nngp, inner = nngp @ vectors, move(self._prior, xp)
                prior = kernel.nngp(part) if return_cov else kernel.nngp.diag(part)
            for t in times:
                weights = ntk * xp.asarray(self._gains(t))
                means.append(weights @ targets)
                if return_cov:
                    change = (weights @ inner - 2 * nngp) @ weights.T
                    spreads.append(prior + (change + change.T) / 2)
                    xp.fill_diagonal(spreads[-1], spreads[-1].diagonal().clip(0))
                elif return_std:
                    change = ((weights @ inner - 2 * nngp) * weights).sum(1)
                    spreads.append(xp.sqrt((prior + change).clip(0)))
            return xp.stack(means), xp.stack(spreads or means)

        step = len(x) if return_cov else BLOCK_ENTRIES // max(n, self.basis_[0].size)
        mean, spread = (
            move(xp.concatenate(parts, axis=1), namespace(x))[slice(None) if np.ndim(time) else 0]
            for parts in zip(*progress.by_rows(block, len(x), n, step), strict=True)
        )
        return (mean, spread) if return_std or return_cov else mean


def _times(time: Any) -> list[float]:
    times = list(time) if np.ndim(time) and len(time) else [np.asarray(time).tolist()]
    return [t if np.isscalar(t) and t == math.inf else checks.real("time", t) for t in times]  # type: ignore[misc]
