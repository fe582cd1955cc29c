"""Tuning a kernel's parameters and the noise by the evidence, the targets' log density."""

import copy
import functools
import itertools
import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.optimize
from sklearn.exceptions import ConvergenceWarning

from nnkernels import progress
from nnkernels.arrays import Array
from nnkernels.gp.posteriors import Prior
from nnkernels.kernels.base import Kernel

MAX_STEPS = 200
STEP = 1e-6  # Of the finite differences, in the parameters' logarithms.
SHRINK = 1e-6  # No kernel parameter falls below this share of its value as the climb starts.
NOISES = (1e-6, 1e-4, 1e-2, 1e-1, 1.0)  # Starting points, as shares of the targets' size.
LEAPS = (1e-6, 1e-3, 1e-2, 0.1, 10, 1e2, 1e3, 1e6)  # Factors tried on each parameter first.


def maximise(
    kernel: Kernel,
    noise: float,
    size: float | None,
    build: Callable[[Kernel], Prior],
    evidence: Callable[[Prior, float], float],
) -> tuple[Kernel, float]:
    """The kernel and noise at a local maximum of the evidence, by L-BFGS on their logarithms.

    Kernel parameters that are 0 stay 0. `size` is the targets' mean square, or None to keep the
    noise as it is.
    """
    params = kernel.get_params()
    first = {name: np.asarray(params[name], float) for name in kernel.tunable_params()}
    first = {name: value for name, value in first.items() if value.all()}
    # Finite differences need the digits of float64.
    precise = {name: "float64" for name in params if name.rpartition("__")[2] == "precision"}

    def kernel_at(logs: Any, **extra: Any) -> Kernel:
        parts = np.split(np.exp(logs), np.cumsum([value.size for value in first.values()]))
        values = (
            part.reshape(v.shape).tolist() for part, v in zip(parts, first.values(), strict=False)
        )
        return copy.deepcopy(kernel).set_params(**dict(zip(first, values, strict=True)), **extra)

    prior_at = functools.lru_cache(1)(lambda logs: build(kernel_at(logs, **precise)))

    tried: list[tuple[float, tuple[float, ...]]] = []

    def loss(point: Array) -> float:  # The noise comes first, so its difference reuses the prior.
        update(1)
        with progress.redirect(lambda pairs: None):
            value = -evidence(prior_at(tuple(point[1:])), math.exp(point[0]) if size else noise)
        tried.append((value, tuple(point)))
        return value

    def guarded(point: Array) -> float:
        try:
            with np.errstate(over="raise"):
                return loss(point)
        except (ArithmeticError, np.linalg.LinAlgError):  # A trial step went too far.
            return wall

    with progress.bar(None, " evaluations") as update:
        logs = np.log([v for value in first.values() for v in value.flat])
        owners = np.array([name for name, value in first.items() for _ in value.flat])
        floor = math.log(1e-10 * (size or 1))
        # The evidence is flat in a tiny noise, so a start there would never leave.
        noises = [max(noise, 1e-10 * size), *(size * share for share in NOISES)] if size else [1.0]
        best = min((loss(np.array(p)), p) for p in ((math.log(v), *logs) for v in noises))
        wall = best[0] + abs(best[0]) + 1
        # So it is in a scale that is wrong by orders of magnitude, as for data in other units.
        for _ in range(4 * len(first)):
            for name, leap, v in itertools.product(first, LEAPS, noises):
                guarded(np.append(math.log(v), best[1][1:] + math.log(leap) * (owners == name)))
            if min(tried)[0] > best[0] - 1:
                break
            best = min(tried)
        bounds = [(floor, None), *((v + math.log(SHRINK), None) for v in best[1][1:])]
        options = {"eps": STEP, "maxiter": MAX_STEPS, "ftol": 1e-9, "maxls": 12}
        result = scipy.optimize.minimize(
            guarded, best[1], method="L-BFGS-B", bounds=bounds, options=options
        )
    if result.status == 1:
        warnings.warn(
            f"Tuning was still improving after {result.nit} steps. Fit again from kernel_ and "
            "noise_var_ to go on.",
            ConvergenceWarning,
            stacklevel=4,
        )
    log_noise, *found = min(tried)[1]
    return kernel_at(found), math.exp(log_noise) if size else noise
