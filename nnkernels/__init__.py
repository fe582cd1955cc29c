"""Kernels of infinitely wide neural networks, and Gaussian-process inference with them."""

import importlib
from typing import TYPE_CHECKING, Any

from nnkernels.data import datasets
from nnkernels.engine.blocks import PrecisionWarning
from nnkernels.kernels import NNGP, Kernel
from nnkernels.networks import models
from nnkernels.networks.activations import Erf, Relu
from nnkernels.networks.layers import Concat, Conv, Dense, Flatten, Identity, Sequential, Sum
from nnkernels.networks.spec import from_spec, to_spec

if TYPE_CHECKING:
    from nnkernels.gp.classification import GPClassifier
    from nnkernels.gp.solvers import JitterWarning

__version__ = "0.1.0"

__all__ = [
    "NNGP",
    "Concat",
    "Conv",
    "Dense",
    "Erf",
    "Flatten",
    "GPClassifier",
    "Identity",
    "JitterWarning",
    "Kernel",
    "PrecisionWarning",
    "Relu",
    "Sequential",
    "Sum",
    "datasets",
    "from_spec",
    "models",
    "to_spec",
]

# These need SciPy and scikit-learn, which take longer to import than a small kernel to compute.
_LAZY = {"GPClassifier": "gp.classification", "JitterWarning": "gp.solvers"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'nnkernels' has no attribute {name!r}")
    return getattr(importlib.import_module(f"nnkernels.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return __all__
