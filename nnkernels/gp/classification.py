"""Gaussian-process classification, by least squares or by Laplace's approximation."""

import contextlib
from math import inf
from typing import Any, Self

import numpy as np
from scipy import optimize, special
from sklearn.base import ClassifierMixin
from sklearn.utils.validation import column_or_1d

from nnkernels import checks
from nnkernels.arrays import Array, move, namespace, require_memory
from nnkernels.gp import laplace
from nnkernels.gp.estimator import GaussianProcess
from nnkernels.gp.posteriors import Prior
from nnkernels.gp.training import Training
from nnkernels.kernels.base import Kernel

METHODS = ("least_squares", "laplace")


class GPClassifier(ClassifierMixin, GaussianProcess):
    """A classifier for any labels that can be compared for equality.

    "least_squares" regresses on +1 for the true class and -1 for the others, in one solve. Its
    probabilities are a softmax of the scores, at the temperature that best predicts the training
    labels from their leave-one-out scores; the two large solvers score up to 2,000 of the inputs.

    "laplace" uses a logistic likelihood, and one class against the rest if there are over two. It
    takes several solves and keeps an n x n factor, per class. Its evidence is the classes' mean.

    Args:
        kernel: any kernel; by default `RBF()`. Solves run on its device, in float64.
        method: "least_squares" or "laplace".
        noise_var: the variance of the noise on the targets, or on Laplace's latent function.
        kernel_scale: multiplies the kernel; "auto" makes its mean on the training diagonal 1.
        optimize: tunes the kernel's parameters, and for least squares the noise, by the evidence.
        n_inducing: approximates the kernel through this many random training inputs (Nystrom).
        random_state: chooses those inputs.
        solver, store, client: as for `GPRegressor`. "laplace" needs the "cholesky" solver.

    Attributes:
        classes_: the labels, in the order of the columns of `predict_proba`.
        kernel_, noise_var_, kernel_scale_, jitter_, basis_, solver_: as for `GPRegressor`.
    """

    def __init__(
        self,
        kernel: Kernel | None = None,
        *,
        method: str = "least_squares",
        noise_var: float = 0.0,
        kernel_scale: float | str = "auto",
        optimize: bool = False,
        n_inducing: int | None = None,
        random_state: Any = 0,
        solver: str = "auto",
        store: Any = None,
        client: Any = None,
    ) -> None:
        self.kernel, self.method, self.noise_var = kernel, method, noise_var
        self.kernel_scale, self.optimize = kernel_scale, optimize
        self.n_inducing, self.random_state = n_inducing, random_state
        self.solver, self.store, self.client = solver, store, client

    def fit(self, X: Any, y: Any) -> Self:
        """Conditions on one label per input."""
        checks.choice("method", self.method, METHODS)
        job = Training(self, X, y, 'method="laplace"' if self.method == "laplace" else None)
        classes, codes = _encode(y)
        # Two classes need one column: the other is its negative.
        columns = np.arange(len(classes))[-1 if len(classes) == 2 else 0 :]
        signs = job.xp.asarray(np.where(codes[:, None] == columns, 1.0, -1.0))
        if self.method == "laplace":
            self._fit_laplace(X, job, signs)
        else:
            self._fit_least_squares(X, job, signs, codes)
        self.classes_, self.noise_var_ = classes, job.noise
        return self

    def _fit_least_squares(self, X: Any, job: Training, signs: Array, codes: Array) -> None:
        if self.optimize:
            job.tune(1.0, lambda prior, noise: prior.condition(noise, signs).evidence(signs))
        prior = job.final_prior()
        fit = prior.condition(job.noise, signs, last=True)
        rows, scores = prior.held_out(fit, job.noise, signs)
        self._keep(X, job, [fit.posterior.to(np, variances=False)], fit.evidence(signs), fit.jitter)
        self._temperature: float | None = _calibrate(_per_class(scores), codes[rows])

    def _fit_laplace(self, X: Any, job: Training, signs: Array) -> None:
        columns = [signs[:, i] for i in range(signs.shape[1])]
        cure = 'Use method="least_squares", or set n_inducing.'
        require_memory((len(columns) + 2, len(job.basis), len(job.basis)), job.xp, cure)

        def evidence(prior: Prior, noise: float) -> float:
            return float(np.mean([laplace.fit_mode(prior, noise, v)[1] for v in columns]))

        if self.optimize:
            job.tune(None, evidence)
        prior = job.final_prior()
        fits, values = zip(*(laplace.fit_mode(prior, job.noise, v) for v in columns), strict=True)
        jitter = max(fit.jitter for fit in fits)
        self._keep(X, job, [fit.posterior for fit in fits], float(np.mean(values)), jitter)
        self._temperature = None

    def decision_function(self, X: Any) -> Array:
        """Each class's score, (n, classes); for two classes, the second one's, (n,).

        It is the posterior mean of the target, or for "laplace" the log odds.
        """
        x = self._inputs(X)
        scores = move(self._scores(x), namespace(x))
        return scores[:, 0] if len(self.classes_) == 2 else scores

    def predict(self, X: Any) -> Array:
        """The most probable label of each input, as a NumPy array."""
        best = _per_class(self._scores(self._inputs(X))).argmax(1)
        return self.classes_[best]

    def predict_proba(self, X: Any) -> Array:
        """The probability of each class, (n, classes)."""
        x = self._inputs(X)
        scores = _per_class(self._scores(x))
        logs = scores / self._temperature if self._temperature else special.log_expit(scores)
        return move(special.softmax(logs, axis=1), namespace(x))

    def latent_mean_and_variance(self, X: Any) -> tuple[Array, Array]:
        """For "laplace", the latent function's posterior, each shaped as `decision_function`."""
        x = self._inputs(X)
        if self._temperature:
            raise ValueError('Only a model fitted with method="laplace" has a latent function.')
        mean, variance = (move(v, namespace(x)) for v in self._moments(x, "variance"))
        return (mean[:, 0], variance[:, 0]) if len(self.classes_) == 2 else (mean, variance)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of labels predicted correctly."""
        labels = _labels(y)
        if len(labels) != len(X):
            raise ValueError(f"X has {len(X)} inputs but y has {len(labels)} labels.")
        predicted = self.predict(X)
        if len(labels) and isinstance(labels[0], str) != isinstance(predicted[0], str):
            raise ValueError(
                f"y holds labels like {labels[0]!r}, but the model's are like {predicted[0]!r}. "
                "Convert one kind to the other."
            )
        return float(np.average(predicted == labels, weights=sample_weight))

    def _scores(self, x: Array) -> Array:
        if self._temperature:
            return move(self._moments(x)[0], np)
        mean, variance = (move(v, np) for v in self._moments(x, "variance"))
        # The smaller of the two probabilities is the one known to many digits.
        smaller = laplace.probability(-abs(mean), variance + self.noise_var_).clip(1e-300, 0.5)
        return -np.sign(mean) * special.logit(smaller)


def _per_class(scores: Array) -> Array:
    return np.hstack([-scores, scores]) if scores.shape[1] == 1 else scores


def _labels(y: Any) -> Array:
    if isinstance(y, list | tuple) and len({isinstance(label, str) for label in y}) > 1:
        y = np.array(y, object)  # NumPy would turn the other labels, and NaN, into text.
    return column_or_1d(move(y, np), warn=True)


def _encode(y: Any) -> tuple[Array, Array]:
    """The distinct labels, sorted if they can be, and each input's index among them."""
    labels = _labels(y)
    for i, label in enumerate(labels):
        equal = label == label  # NaN, NaT and pandas' NA do not equal themselves.
        if label is None or not (equal is True or equal is np.True_) or label in (inf, -inf):
            raise ValueError(f"y[{i}] is {label}: a missing label (NaN or inf). Drop that input.")
    if labels.dtype.kind == "f" and (labels % 1).any():
        raise ValueError(
            "Unknown label type: y holds continuous values. Use GPRegressor, or if they are "
            "classes, convert them with y.astype(str)."
        )
    distinct = list(dict.fromkeys(labels))
    with contextlib.suppress(TypeError):
        distinct = sorted(distinct)
    if len(distinct) < 2:
        raise ValueError(f"y has only one class, {distinct[0]}. A classifier needs at least two.")
    index = {label: i for i, label in enumerate(distinct)}
    codes = np.array([index[label] for label in labels])
    return labels[np.unique(codes, return_index=True)[1]], codes


def _calibrate(scores: Array, codes: Array) -> float:
    """The temperature at which softmax(scores) gives the labels the least log loss.

    As in Platt's method the labels are softened by 1 / (n + 2), so that a training set with no
    mistake does not claim certainty.
    """
    doubt = 1 / (len(codes) + 2)
    scores = scores - scores.mean(1, keepdims=True)
    unit, right = float(np.median(scores.max(1))) or 1.0, scores[np.arange(len(codes)), codes]
    others = -right / (scores.shape[1] - 1)
    target = (1 - doubt) * right + doubt * others

    def loss(log_temperature: float) -> float:
        temperature = unit * np.exp(log_temperature)
        return float(
            np.mean(special.logsumexp(scores / temperature, axis=1) - target / temperature)
        )

    return unit * float(np.exp(optimize.minimize_scalar(loss, bounds=(-7, 7), method="bounded").x))
