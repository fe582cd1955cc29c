"""What the regressor and the classifier share: inputs, the prior, and streamed prediction."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from nnkernels import checks, inputs, progress
from nnkernels.arrays import Array, device_namespace, move, namespace, require_memory
from nnkernels.gp import evidence, solvers
from nnkernels.gp.posteriors import Exact, Nystrom, Posterior, Prior
from nnkernels.kernels.base import Kernel
from nnkernels.kernels.classic import RBF

BLOCK_ENTRIES = 2**23  # Test kernel entries held at once.


class Training:
    """One fit's inputs, on the kernel's device, and the prior that a kernel puts on them."""

    def __init__(self, model: "GaussianProcess", X: Any, y: Any) -> None:
        if y is None:
            name = type(model).__name__
            raise ValueError(f"{name} requires y to be passed, but the target y is None.")
        self.kernel, self.kernel_scale = model._kernel(), model.kernel_scale
        self.noise = checks.real("noise_var", model.noise_var)
        if self.kernel_scale != "auto":
            checks.real('kernel_scale, unless "auto",', self.kernel_scale, positive=True)
        if not isinstance(model.optimize, bool | np.bool_):
            raise TypeError(f"optimize must be True or False, not {model.optimize!r}.")
        self.xp = device_namespace(getattr(self.kernel, "device", "auto"))
        self.x = self.basis = move(read(X, least=1), self.xp)
        n = len(self.x)
        if (count := len(y) if hasattr(y, "__len__") else np.asarray(y).size) != n:
            raise ValueError(f"X has {n} inputs but y has {count} values. Give one for each input.")
        m = n if model.n_inducing is None else min(n, checks.whole("n_inducing", model.n_inducing))
        if m < n:
            self.inducing = _distinct(move(self.x, np), m, model.random_state)
            self.basis = self.x[self.inducing]
        copies = 2 if m == n else 3
        cure = f"Train on fewer inputs, or set n_inducing{'' if m == n else ' lower'}."
        require_memory((copies + bool(model.optimize), n, m), self.xp, cure)

    def prior(self, kernel: Kernel) -> Prior:
        """The prior of the scaled kernel. Sets `scale`."""
        single = any(isinstance(v, str) and v == "float32" for v in kernel.get_params().values())
        rounding, exact = 5e-7 if single else 0.0, self.basis is self.x
        matrix = kernel(self.x) if exact else kernel(self.x, self.basis)
        diagonal = matrix.diagonal() if exact else kernel.diag(self.x)
        self.scale = scale_for(self.kernel_scale, diagonal)
        matrix *= self.scale
        if exact:
            return Exact(matrix, rounding)
        inner, diagonal = matrix[self.inducing], diagonal * self.scale
        if bool((inner.diagonal() < (1 - 1e-11) * diagonal[self.inducing]).any()):
            raise ValueError("Inducing points cannot carry a White kernel. Use noise_var instead.")
        return Nystrom(inner, matrix, diagonal, rounding)

    def tune(self, size: float | None, score: Callable[[Prior, float], float]) -> None:
        self.kernel, self.noise = evidence.maximise(
            self.kernel, self.noise, size, self.prior, score
        )


def scale_for(kernel_scale: Any, diagonal: Array) -> float:
    if kernel_scale != "auto":
        return float(kernel_scale)
    return 1 / (float((diagonal / len(diagonal)).sum()) or 1.0)


def _distinct(x: Array, count: int, random_state: Any) -> Array:
    """The indices of up to `count` random inputs. A repeat would add nothing but jitter."""
    chosen: dict[bytes, int] = {}
    modern = isinstance(random_state, np.random.Generator)
    for index in (random_state if modern else check_random_state(random_state)).permutation(len(x)):
        chosen.setdefault(x[index].tobytes(), index)
        if len(chosen) == count:
            break
    return np.sort(list(chosen.values()))


def read(X: Any, least: int = 0) -> Array:
    """X as a finite array. scikit-learn words the errors about its shape, as its tools expect."""
    x = inputs.real_array(X, "X")
    if namespace(x) is np and (least or x.shape != (0,)):
        check_array(x, allow_nd=True, ensure_all_finite=False, ensure_min_samples=least)
    elif len(x) < least:
        raise ValueError("X is empty. Give at least one input.")
    return x


class GaussianProcess(BaseEstimator):
    """Base class of the estimators. A fitted one holds NumPy arrays, whatever its device."""

    kernel: Kernel | None
    noise_var: float
    kernel_scale: float | str
    optimize: bool
    n_inducing: int | None
    random_state: Any

    def _kernel(self) -> Kernel:
        if self.kernel is not None and not isinstance(self.kernel, Kernel):
            raise TypeError(
                f"kernel must be one of nnkernels' kernels, not {self.kernel!r:.80}. "
                "For a network, write nk.NNGP(network)."
            )
        return RBF() if self.kernel is None else copy.deepcopy(self.kernel)

    def _keep(
        self, X: Any, job: Training, posteriors: list[Posterior], log_evidence: float, jitter: float
    ) -> None:
        """Ends a fit. Nothing is set before this, so a failed refit leaves the model whole."""
        solvers.warn_of_jitter(jitter)
        validate_data(self, X if hasattr(X, "columns") else job.x, skip_check_array=True)
        self.kernel_, self.kernel_scale_, self.jitter_ = job.kernel, job.scale, jitter
        self.basis_ = move(job.basis, np).copy()
        self._posteriors, self._evidence = [p.to(np) for p in posteriors], log_evidence

    def log_marginal_likelihood(self) -> float:
        """The evidence: the log density of the training targets under the fitted model."""
        check_is_fitted(self)
        if self._evidence == -np.inf:
            raise ValueError("With n_inducing, the evidence needs noise. Set noise_var, and refit.")
        return self._evidence

    def _inputs(self, X: Any) -> Array:
        check_is_fitted(self)
        if hasattr(X, "columns") and self.basis_.ndim == 2:
            validate_data(self, X, reset=False, skip_check_array=True)
            return read(X)
        x = read(X)
        if x.ndim == 2 == self.basis_.ndim:  # The kernel judges the shapes of images.
            validate_data(self, x, reset=False, skip_check_array=True)
        elif len(x) and x[0].size != self.basis_[0].size:
            raise ValueError(
                f"X has shape {x.shape}, but each training input had {self.basis_.shape[1:]}. "
                "Give a batch of such inputs; X[None] is a batch of one."
            )
        return x

    def _moments(self, x: Array, spread: str | None = None) -> tuple[Array, Array]:
        """The posterior mean (n, outputs), and each output's "variance" or "covariance" if asked.

        Both are on the kernel's device. Only a covariance needs all of x at once.
        """
        kernel, scale = self.kernel_, self.kernel_scale_
        xp, full = device_namespace(getattr(kernel, "device", "auto")), spread == "covariance"
        basis, posteriors = (
            move(self.basis_, xp),
            [p.to(xp, bool(spread)) for p in self._posteriors],
        )
        if full:
            outputs = sum(p.weights.shape[1] for p in posteriors)
            require_memory((outputs + 3, len(x), len(x)), xp, "Use return_std, or fewer inputs.")

        def block(rows: slice) -> tuple[Array, Array]:
            part = move(x[rows], xp)
            cross = kernel(part, basis)
            cross *= scale
            mean = xp.concatenate([cross @ p.weights for p in posteriors], axis=1)
            if not spread:
                return mean, mean[:, :0]
            prior, spreads = scale * (kernel(part) if full else kernel.diag(part)), []
            for p in posteriors:
                left = prior - p.explained(cross, full) if len(part) else prior
                if full:
                    left = (left + left.T) / 2
                    xp.fill_diagonal(left, xp.maximum(left.diagonal(), 0))
                spreads += [left if full else xp.maximum(left, 0)] * p.weights.shape[1]
            return mean, xp.stack(spreads, axis=-1)

        step = len(x) if full else BLOCK_ENTRIES // max(len(basis), basis[0].size)
        means, spreads = zip(*progress.by_rows(block, len(x), len(basis), step), strict=True)
        return xp.concatenate(means), xp.concatenate(spreads)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        return tags
