"""Every notebook's parameters: what each may be, and its value in the two profiles.

`quick` uses the embedded digits and is what the book runs. `published` has the sources' sizes.
"""

import os
from typing import Any, NamedTuple

from nnkernels.engine.devices import DEVICES
from nnkernels.networks import models
from nnkernels.notebook.readers import (
    Reader,
    depth_of,
    flag,
    names_of,
    names_or_paths,
    one_of,
    real,
    text,
    whole,
    wholes,
)

PROFILES = ("quick", "published")
DATASETS = ("mnist_sample", "mnist", "fashion_mnist", "cifar10")
HARDER = ("cifar100", "tiny_imagenet")
MADE_UP = "made_up"
GRAPH_SETS = (MADE_UP, "MUTAG", "PROTEINS", "NCI1")


class Parameter(NamedTuple):
    read: Reader
    quick: Any
    published: Any


def same(read: Reader, value: Any) -> Parameter:
    """A parameter that is already at the source's size in the quick profile."""
    return Parameter(read, value, value)


names_or_folders = names_or_paths(DATASETS, os.path.isdir, "folder")

SEED = {"seed": same(whole(0, 2**32 - 1), 0)}
DEVICE = {"device": same(one_of(*DEVICES), "auto")}
RUNS = {"n_runs": Parameter(whole(1), 1, 5)}
DATASET = {"dataset": Parameter(one_of("mnist_sample", "mnist"), "mnist_sample", "mnist")}
SCALE = {"length_scale": same(real(0.05, 10), 1.0)}
DEEPEST = 150  # The thesis's networks pass the range of float64 soon after.
DEPTHS = wholes(1, DEEPEST)
CIFAR = {"dataset": Parameter(one_of(*DATASETS), "mnist_sample", "cifar10")}
VARIANCE = real(0, 1e4)
RESNET_DEPTH = depth_of(models.resnet, whole(8, DEEPEST), "of the form 6m + 2")
RESNET_DEPTHS = depth_of(models.resnet, wholes(8, DEEPEST), "of the form 6m + 2")
MYRTLE_DEPTHS = depth_of(models.myrtle, wholes(5, 10), "namely 5, 7 or 10")

CHAPTERS = {
    "operators": SEED | SCALE | {"n_points": same(whole(20, 5000), 200)},
    "kernels": SEED | SCALE | {"n_points": same(whole(20, 5000), 500)},
    "embeddings": SEED
    | {"length_scale": same(real(0.05, 10), 0.18), "n_neighbors": same(whole(7, 100), 30)},
    "processes": SEED
    | SCALE
    | {"noise_var": same(real(1e-6, 100), 0.09), "n_points": same(whole(20, 5000), 500)},
    "mercer": SEED
    | SCALE
    | {"deviation": same(real(0.2, 5), 1.0), "n_points": same(wholes(10, 5000), [50, 200, 800])},
    "width": SEED
    | DEVICE
    | {
        "depth": same(whole(1, 20), 3),
        "width": same(wholes(1, 1024), [2, 4, 16, 64]),
        "n_draws": same(whole(20), 300),
    },
    "depth": SEED
    | DEVICE
    | DATASET
    | {
        "depth": Parameter(DEPTHS, [3, 5, 7, 9, 11, 20, 30], [3, 5, 7, 9, 11, 15, 20, 30]),
        "n_train": Parameter(whole(20), 250, 500),
        "n_test": Parameter(whole(20), 400, 10_000),
        "n_runs": Parameter(whole(1), 1, 3),
        "n_naive": Parameter(whole(2, 500), 20, 100),
    },
    "accuracy": SEED
    | DEVICE
    | DATASET
    | {
        "depth": same(whole(3, DEEPEST), 7),
        "n_train": Parameter(whole(20), 100, 500),
        "n_test": Parameter(whole(20), 150, 10_000),
        "n_runs": Parameter(whole(2), 3, 20),
    },
    "eigenvectors": DEVICE
    | {"depth": same(DEPTHS, [3, 5, 7]), "n_images": same(whole(50, 1000), 500)},
    "spectra": DEVICE
    | {
        "depth": same(DEPTHS, [3, 5, 7]),
        "deep": same(DEPTHS, [11, 20, 30]),
        "n_images": same(whole(50, 1000), 500),
        "centered": same(flag, True),
    },
    "convergence": SEED
    | DEVICE
    | {"depth": same(whole(1, DEEPEST), 3), "n_images": same(wholes(50, 800), [300, 500, 800])},
    "sphere": SEED
    | DEVICE
    | {
        "depth": same(whole(2, 20), 3),
        "n_train": same(whole(50, 2000), 300),
        "n_runs": same(whole(2), 5),
    },
    "variations": SEED
    | DEVICE
    | DATASET
    | {
        "depth": Parameter(DEPTHS, [3, 7, 11], [3, 5, 7, 9, 11]),
        "n_train": Parameter(whole(20), 100, 500),
        "n_test": Parameter(whole(20), 150, 10_000),
        "n_runs": Parameter(whole(1), 1, 3),
        "n_images": same(whole(50, 1000), 200),
    },
    "pooling": SEED
    | DEVICE
    | RUNS
    | DATASET
    | {
        "depth": Parameter(wholes(3, DEEPEST), [3, 6], [3, 6, 9, 12, 15, 18]),
        "size": same(whole(1, 27), 7),
        "var_weight": same(real(1e-3, 1e4), 136.71),
        "var_bias": same(VARIANCE, 7.86),
        "window": same(whole(2, 4), 2),
        "n_train": Parameter(wholes(20), [50, 100], [1000, 2000, 5000]),
        "n_test": Parameter(whole(20), 200, 10_000),
        "n_exact": Parameter(whole(20), 40, 400),
    },
    "cifar": SEED
    | DEVICE
    | RUNS
    | CIFAR
    | {
        "depth": Parameter(RESNET_DEPTHS, [8, 14], [26, 38, 50]),
        "n_train": Parameter(wholes(40), [60, 120], [1000, 5000]),
        "n_test": Parameter(whole(20), 100, 1000),
        "n_all": Parameter(whole(20), 200, 10_000),
        "size": same(whole(1, 27), 3),
        "var_weight": same(real(1e-3, 1e4), 1.0),
        "var_bias": same(VARIANCE, 0.0),
        "standardize": same(flag, False),
        "epochs": Parameter(whole(1), 3, 20),
    },
    "inducing": SEED
    | DEVICE
    | RUNS
    | CIFAR
    | {
        "depth": Parameter(RESNET_DEPTH, 8, 26),
        "n_train": Parameter(wholes(50), [100, 400], [1000, 5000, 25_000]),
        "n_test": Parameter(whole(20), 200, 1000),
        "n_data": Parameter(whole(50), 400, 5000),
        "n_inducing": Parameter(wholes(2), [25, 50, 100], [50, 100, 200, 500, 1000]),
        "epochs": Parameter(whole(1), 2, 10),
    },
    "evidence": SEED
    | DEVICE
    | RUNS
    | DATASET
    | {
        "depth": Parameter(whole(1, 20), 2, 3),
        "n_tune": Parameter(whole(20), 40, 300),
        "n_draws": Parameter(whole(2), 10, 30),
        "n_train": Parameter(whole(20), 300, 2000),
        "n_test": Parameter(whole(50), 300, 10_000),
    },
    "datasets": SEED
    | DEVICE
    | RUNS
    | {
        "dataset": Parameter(
            names_or_folders, ["mnist_sample"], ["mnist", "fashion_mnist", "cifar10"]
        ),
        "depth": Parameter(DEPTHS, [1, 3, 12], [1, 3, 6, 12, 24]),
        "size": same(wholes(1, 27), [3, 7]),
        "n_train": Parameter(wholes(4), [50, 100], [100, 500]),
        "n_test": Parameter(whole(2), 200, 1000),
        "image_size": same(whole(4, 256), 32),
    },
    "activations": SEED
    | DEVICE
    | RUNS
    | DATASET
    | {
        "second": CIFAR["dataset"],
        "depth": Parameter(DEPTHS, [3], [3, 6, 12]),
        "deep": Parameter(RESNET_DEPTH, 8, 26),
        "var_weight": same(real(1e-3, 100), 2.0),
        "var_bias": same(real(0, 100), 0.1),
        "n_train": Parameter(whole(20), 30, 250),
        "n_test": Parameter(whole(20), 40, 10_000),
        "n_test_second": Parameter(whole(20), 10_000, 1000),
    },
    "tangent": SEED
    | DEVICE
    | {
        "depth": same(whole(1, 50), 3),
        "n_images": same(whole(50, 1000), 300),
        "width": same(wholes(2, 16_384), [16, 128, 1024]),
        "n_draws": same(whole(2), 10),
    },
    "myrtle": SEED
    | DEVICE
    | RUNS
    | CIFAR
    | {
        "depth": Parameter(MYRTLE_DEPTHS, [5], [10]),
        "n_train": Parameter(wholes(10), [10, 20], [20, 40, 80, 160, 320, 640]),
        "n_test": Parameter(whole(20), 40, 1000),
        "n_whiten": Parameter(whole(20), 1000, 50_000),
        "regularization": same(real(1e-6, 100), 0.1),
    },
    "scale": DEVICE
    | {
        "dataset": Parameter(one_of(*DATASETS), "mnist_sample", "mnist"),
        "network": same(one_of("CNN-GP", "ResCNN-GP", "ConvNet", "ResNet", "DenseNet"), "CNN-GP"),
        "depth": Parameter(whole(1, DEEPEST), 3, 7),
        "n_train": Parameter(
            wholes(50), [125, 250, 500, 1000], [500, 1000, 2500, 5000, 10_000, 25_000, 50_000]
        ),
        "n_test": Parameter(whole(20), 300, 10_000),
        "n_skipped": same(whole(0), 0),
        "n_spectrum": same(whole(50), 60_000),
        "tile": Parameter(whole(10, 10_000), 250, 2500),
        "store": same(text, ""),
        "scheduler": same(text, ""),
    },
    "harder": SEED
    | DEVICE
    | {
        "dataset": Parameter(names_of("mnist_sample", *HARDER), ["mnist_sample"], list(HARDER)),
        "depth": Parameter(DEPTHS, [1, 3], [1, 3, 6, 12, 24]),
        "n_train": Parameter(whole(50, 4000), 200, 4000),
        "n_held": Parameter(whole(20, 1000), 100, 1000),
        "n_test": Parameter(whole(20, 2000), 200, 2000),
        "n_steps": Parameter(whole(1), 20, 1200),
        "n_runs": Parameter(whole(1), 1, 3),
    },
    "features": SEED
    | DEVICE
    | RUNS
    | CIFAR
    | {
        "n_landmarks": Parameter(wholes(1, 4096), [4, 16, 64, 256], [4, 16, 64, 256, 1024]),
        "n_train": Parameter(wholes(20), [100, 400], [100, 500, 2000, 50_000]),
        "n_test": Parameter(whole(20), 300, 10_000),
        "n_held": Parameter(whole(20), 200, 2000),
    },
    "curves": SEED
    | DEVICE
    | {
        "dataset": Parameter(names_of(*DATASETS), ["mnist_sample"], ["mnist", "cifar10"]),
        "n_images": Parameter(whole(50, 2000), 120, 1500),
        "n_runs": Parameter(whole(2), 5, 20),
    },
    "double": SEED
    | DEVICE
    | {
        "n_train": same(whole(40, 400), 100),
        "label_noise": same(real(0, 10), 0.1),
        "n_runs": same(whole(3), 15),
    },
    "order": SEED
    | DEVICE
    | DATASET
    | {
        "depth": Parameter(wholes(1, 300), [10, 50], [10, 50, 200]),
        "n_train": Parameter(whole(20), 95, 500),
        "n_test": Parameter(whole(20), 100, 500),
        "n_grid": Parameter(whole(2, 50), 3, 11),
        "noise_var": same(real(1e-12, 1), 1e-6),
    },
    "finite": SEED
    | DEVICE
    | CIFAR
    | {
        "width": Parameter(wholes(1, 512), [4, 16], [4, 12, 32]),
        "n_train": Parameter(wholes(50), [50, 150], [400, 1600]),
        "n_held": Parameter(whole(20), 100, 800),
        "n_test": Parameter(whole(20), 150, 2000),
        "n_steps": Parameter(whole(1), 60, 1000),
        "n_runs": Parameter(whole(1), 1, 3),
    },
    "real": SEED
    | {
        "width": Parameter(wholes(2, 4096), [8, 32], [8, 32, 128, 512]),
        "n_draws": Parameter(whole(2), 2, 30),
        "n_train": Parameter(whole(20, 500), 50, 200),
        "n_steps": Parameter(whole(10), 50, 3000),
        "n_sets": Parameter(whole(0, 10), 0, 3),
    },
    "beyond": SEED
    | DEVICE
    | {
        "width": same(wholes(16, 2048), [32, 128, 512]),
        "n_steps": same(whole(10, 100), 50),
        "n_runs": same(whole(2), 3),
    },
    "tables": SEED
    | {
        "dataset": Parameter(one_of("embedded", "uci"), "embedded", "uci"),
        "most_rows": Parameter(whole(150), 200, 5000),
        "n_trees": Parameter(whole(1), 50, 500),
        "n_runs": Parameter(whole(2), 2, 10),
    },
    "signals": SEED
    | DEVICE
    | {
        "n_train": Parameter(wholes(50, 4000), [100, 300], [125, 250, 500, 4000]),
        "n_tune": Parameter(whole(50, 4000), 100, 500),
        "n_sets": Parameter(whole(1), 1, 5),
        "n_test": Parameter(whole(20, 1000), 100, 1000),
        "width": same(wholes(1, 1024), [2, 8, 32, 128]),
        "n_draws": same(whole(20), 400),
    },
    "graphs": SEED
    | DEVICE
    | {
        "dataset": Parameter(
            names_or_paths(GRAPH_SETS, os.path.exists, "path"), [MADE_UP], list(GRAPH_SETS[1:])
        ),
        "depth": Parameter(wholes(1, 48), [1, 2], [1, 3, 6, 12, 24, 48]),
    },
    "gradients": SEED
    | DEVICE
    | {
        "depth": same(whole(1, 20), 3),
        "n_images": same(whole(20, 800), 300),
        "n_evaluations": Parameter(whole(6, 200), 15, 40),
        "n_runs": Parameter(whole(1), 1, 20),
    },
    "distillation": SEED
    | DEVICE
    | {
        "dataset": Parameter(names_or_folders, ["mnist_sample"], ["mnist", "cifar10"]),
        "per_class": Parameter(wholes(1, 100), [1], [1, 10]),
        "n_steps": Parameter(whole(40), 80, 2000),
        "batch": Parameter(whole(20), 500, 2000),
        "n_runs": Parameter(whole(1), 1, 3),
        "n_test": Parameter(whole(2), 500, 10_000),
        "image_size": same(whole(4, 256), 32),
    },
}

# The parameter that the commands on each chapter's page vary, and two values for it.
EXAMPLES = {
    "operators": ("length_scale", 0.5, 2),
    "kernels": ("length_scale", 0.5, 2),
    "embeddings": ("n_neighbors", 15, 40),
    "processes": ("noise_var", 0.01, 0.25),
    "mercer": ("length_scale", 0.5, 2),
    "width": ("depth", 2, 4),
    "depth": ("n_train", 100, 200),
    "tangent": ("depth", 2, 5),
    "accuracy": ("depth", 3, 5),
    "eigenvectors": ("n_images", 200, 400),
    "spectra": ("n_images", 200, 400),
    "convergence": ("depth", 2, 5),
    "sphere": ("depth", 2, 5),
    "variations": ("n_train", 50, 150),
    "pooling": ("size", 3, 5),
    "cifar": ("var_bias", 0.1, 1),
    "inducing": ("depth", 14, 20),
    "evidence": ("depth", 1, 3),
    "datasets": ("size", 3, 5),
    "activations": ("var_bias", 0.5, 1),
    "myrtle": ("regularization", 0.01, 1),
    "scale": ("depth", 2, 4),
    "harder": ("n_train", 100, 400),
    "features": ("n_train", 200, 600),
    "curves": ("n_images", 80, 200),
    "double": ("label_noise", 0, 0.5),
    "order": ("noise_var", 0.001, 0.1),
    "finite": ("width", 8, 32),
    "real": ("n_train", 30, 100),
    "beyond": ("n_steps", 25, 100),
    "tables": ("n_trees", 20, 100),
    "signals": ("n_tune", 50, 200),
    "graphs": ("depth", 1, 3),
    "gradients": ("depth", 2, 5),
    "distillation": ("per_class", 2, 5),
}
