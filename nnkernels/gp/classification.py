"""Classification as Gaussian-process regression on +1/-1 targets."""

import copy
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d

from nnkernels import checks, inputs
from nnkernels.arrays import Array, device_namespace, move, namespace
from nnkernels.gp import solvers
from nnkernels.kernels import Kernel

BLOCK_ENTRIES = 2**23  # Test kernel entries held at once.


class GPClassifier(ClassifierMixin, BaseEstimator):
    """Regresses on +1 for the true class and -1 for the others, and predicts the largest score.

    Args:
        kernel: any kernel. The solve runs on its device, in float64.
        noise_var: the targets' noise variance.
        kernel_scale: multiplies the kernel; "auto" makes its mean on the training diagonal 1.
    """

    def __init__(
        self, kernel: Kernel, *, noise_var: float = 0.0, kernel_scale: float | str = "auto"
    ) -> None:
        self.kernel, self.noise_var, self.kernel_scale = kernel, noise_var, kernel_scale

    def fit(self, X: Any, y: Any) -> Self:
        """Solves for the weights of the training inputs."""
        x, y = inputs.real_array(X, "X"), column_or_1d(move(y, np), warn=True)
        check_classification_targets(y)
        if len(x) != len(y) or not len(x):
            raise ValueError(f"X has {len(x)} inputs and y {len(y)} labels. Give one label each.")
        noise = checks.real("noise_var", self.noise_var)
        xp = device_namespace(getattr(self.kernel, "device", "auto"))
        matrix = self.kernel(move(x, xp))
        if self.kernel_scale == "auto":
            scale = 1 / (float((matrix.diagonal() / len(x)).sum()) or 1.0)
        else:
            scale = checks.real("kernel_scale", self.kernel_scale, positive=True)
        matrix *= scale
        xp.fill_diagonal(matrix, matrix.diagonal() + noise)
        factor, self.jitter_ = solvers.cholesky(matrix)
        solvers.warn_of_jitter(self.jitter_)
        self.classes_ = np.unique(y)
        targets = xp.asarray(np.where(y[:, None] == self.classes_, 1.0, -1.0))
        self.kernel_, self.kernel_scale_ = copy.deepcopy(self.kernel), scale
        self.X_train_, self.weights_ = move(x, xp).copy(), solvers.solve(factor, targets)
        return self

    def decision_function(self, X: Any) -> Array:
        """The posterior mean of each class's target."""
        check_is_fitted(self)
        x, xp = inputs.real_array(X, "X"), namespace(self.weights_)
        scores, block = xp.empty((len(x), len(self.classes_))), BLOCK_ENTRIES // len(self.weights_)
        for i in range(0, len(x), block):
            cross = self.kernel_(move(x[i : i + block], xp), self.X_train_)
            scores[i : i + block] = cross @ self.weights_ * self.kernel_scale_
        return move(scores, namespace(x))

    def predict(self, X: Any) -> Array:
        """The class with the largest score."""
        best = move(self.decision_function(X), np).argmax(1)
        return self.classes_[best]
