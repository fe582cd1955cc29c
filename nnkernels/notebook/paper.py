"""The paper's networks, and the measures that its chapters share."""

import time
from typing import Any

import numpy as np

from nnkernels.arrays import Array
from nnkernels.data.datasets import Dataset
from nnkernels.gp.classification import GPClassifier
from nnkernels.kernels.base import Kernel


def trial(kernel: Kernel, train: Dataset, test: Dataset, **options: Any) -> dict[str, Any]:
    """Fits the sources' classifier and scores it. `answers` packs which images it got right."""
    wall, processor = time.perf_counter(), time.process_time()
    model = GPClassifier(kernel, **options).fit(*train)
    right = model.predict(test.images) == test.labels
    return {
        "n_train": len(train.labels),
        "n_test": len(right),
        "accuracy": 100 * right.mean(),
        "time": time.perf_counter() - wall,
        "processor_time": time.process_time() - processor,
        "jitter": model.jitter_,
        "answers": "x" + np.packbits(right).tobytes().hex(),
    }


def right(row: Any) -> Array:
    """For a row made by `trial`, 100 for each test image answered correctly and 0 for the rest."""
    bits = np.unpackbits(np.frombuffer(bytes.fromhex(row["answers"][1:]), np.uint8))
    return 100.0 * bits[: int(row["n_test"])]
