"""Laplace's approximation for two classes, with a logistic likelihood."""

import warnings

import numpy as np
from scipy import special
from sklearn.exceptions import ConvergenceWarning

from nnkernels.arrays import Array, namespace
from nnkernels.gp.posteriors import Fit, Prior

MAX_STEPS = 100


def fit_mode(prior: Prior, noise: float, signs: Array) -> tuple[Fit, float]:
    """The Gaussian at the posterior's mode, and its log evidence, for labels of +1 and -1.

    A Newton step is a regression on working targets, with noise 1 / curvature (Rasmussen and
    Williams, 2006, section 3.4). Steps that overshoot are halved.
    """
    xp = namespace(signs)

    def objective(latent: Array, alpha: Array) -> float:
        return -float((latent * alpha).sum() / 2 + xp.logaddexp(0, -signs * latent).sum())

    latent = alpha = xp.zeros(len(signs))
    value = objective(latent, alpha)
    for _ in range(MAX_STEPS):
        right, wrong = (xp.exp(-xp.logaddexp(0, side * signs * latent)) for side in (-1, 1))
        curvature = xp.maximum(right * wrong, 1e-15)
        working = latent + signs * wrong / curvature
        fit = prior.condition(noise + 1 / curvature, working[:, None])
        step, alpha_step = (fit.fitted + noise * fit.alpha)[:, 0] - latent, fit.alpha[:, 0] - alpha
        size = float(abs(step).max()) / (1 + float(abs(latent).max()))
        share = 1.0
        while share > 1e-9 and objective(latent + share * step, alpha + share * alpha_step) < (
            value - 1e-10 * abs(value)
        ):
            share /= 2
        latent, alpha = latent + share * step, alpha + share * alpha_step
        value = objective(latent, alpha)
        if size < 1e-8:
            break
    else:
        warnings.warn(
            f"Laplace's method was still moving by {size:.1e} after {MAX_STEPS} steps. The "
            'kernel\'s values may be too large: use kernel_scale="auto" or a smaller number.',
            ConvergenceWarning,
            stacklevel=2,
        )
    return fit, value - (fit.log_det + float(xp.log(curvature).sum())) / 2


def probability(mean: Array, variance: Array) -> Array:
    """E[logistic(f)] for Gaussian f, to 1e-9, by the trapezoid rule.

    It equals P(f > l) for a logistic variable l. We integrate over the narrower of the two.
    """
    deviation = np.sqrt(variance)
    narrow, total = deviation < 2, np.zeros_like(mean)
    for z in np.linspace(-7, 7, 57):
        weight = np.exp(-z * z / 2) / np.sqrt(2 * np.pi) / 4
        total[narrow] += weight * special.expit(mean[narrow] + z * deviation[narrow])
    for level in np.linspace(-24, 24, 97):
        weight = special.expit(level) * special.expit(-level) / 2
        total[~narrow] += weight * special.ndtr((mean[~narrow] - level) / deviation[~narrow])
    return total
