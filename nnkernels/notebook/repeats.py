"""A comparison made again on other images, to see how much of its result was luck."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from nnkernels.data.datasets import Dataset
from nnkernels.gp.classification import GPClassifier
from nnkernels.gp.observations import FitWarning
from nnkernels.kernels.base import Kernel
from nnkernels.kernels.classic import Linear
from nnkernels.kernels.network import NNGP
from nnkernels.notebook import thesis
from nnkernels.notebook.runs import Settings, resumable

Scores = dict[str, float]  # Each method's test accuracy, in percent.


def over_draws(
    run: Settings,
    name: str,
    compare: Callable[[Dataset, Dataset, int], Scores],
    parts: tuple[Dataset, Dataset],
    sizes: tuple[int, int],
) -> pd.DataFrame:
    """A row for each of `n_runs` random draws of training and test images, in numbers `sizes`.

    `compare` takes the two draws, and a seed for whatever else is random.
    """
    rows = []
    for number in range(run.n_runs):
        random = np.random.default_rng([run.seed, number])
        known, new = (thesis.draw(*part, random) for part in zip(parts, sizes, strict=True))
        work = partial(compare, known, new, int(random.integers(2**31)))
        rows.append(resumable(f"{name}-run-{number}", work))
    return pd.DataFrame(rows)


def accuracies(networks: Mapping[str, Any], known: Dataset, new: Dataset, device: str) -> Scores:
    """Of the sources' classifier, with each network's NNGP."""
    kernels: list[Kernel] = [NNGP(network, device=device) for network in networks.values()]
    return dict(zip(networks, thesis.accuracies(kernels, known, new), strict=True))


def ridge(known: Dataset, new: Dataset) -> Scores:
    """The plain baseline: ridge regression on the pixels, with a penalty that `known` chooses."""
    with warnings.catch_warnings(action="ignore", category=FitWarning):  # It may well be poor.
        return {"ridge": 100 * GPClassifier(Linear()).fit(*known).score(*new)}


def intervals(gaps: pd.DataFrame) -> pd.DataFrame:
    """For each column of gaps: their mean, its 95% interval, and how many are above zero.

    `sign` is 1 or -1 if the interval lies on that side of zero, and otherwise 0.
    """
    mean, margin = gaps.mean(), gaps.apply(thesis.margin)
    low, high = mean - margin, mean + margin
    found = pd.DataFrame({"mean": mean, "margin": margin, "low": low, "high": high})
    return found.assign(sign=1 * (low > 0) - 1 * (high < 0), ahead=(gaps > 0).sum())


def table(gaps: pd.DataFrame, decimals: int = 1) -> pd.DataFrame:
    """`intervals`, as a page shows them."""
    rows = {}
    for name, own in intervals(gaps).iterrows():
        lead = f"{own['mean']:+.{decimals}f} ± {own.margin:.{decimals}f}"
        rows[name] = {"points": lead, "above zero": f"{own.ahead:.0f} of {len(gaps)}"}
    return pd.DataFrame(rows).T
