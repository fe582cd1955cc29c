"""What the command line reads: a data set's name, NumPy files, image folders and network specs."""

import json
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ruamel.yaml import YAML, YAMLError

from nnkernels import inputs
from nnkernels.arrays import Array
from nnkernels.data import datasets, images
from nnkernels.networks.layers import Sequential
from nnkernels.networks.spec import from_spec

NAMES = ("mnist_sample", "mnist", "fashion_mnist", "cifar10")


class Source(NamedTuple):
    """Inputs, their labels if known, and a name for each: its file or its row."""

    images: Array
    labels: Array | None
    names: list[str]


def read(
    text: str,
    split: str,
    count: int | None = None,
    resize: tuple[int, int] | None = None,
    label_file: Path | None = None,
    input_shape: tuple[int, ...] | None = None,
) -> Source:
    """The "train" or "test" data that `text` names, or `count` inputs of it."""
    path, name = Path(text), text.lower().replace("-", "_").replace("_10", "10")
    if name in NAMES and path.exists():
        raise ValueError(f"{text} is both a data set and a path here. For the path, write ./{text}")
    if not (name in NAMES or path.exists()):
        raise FileNotFoundError(f"{text} is no file or folder, nor one of {', '.join(NAMES)}.")
    if path.is_dir():
        if label_file:
            raise ValueError(f"{text} is labelled by its sub-folders. Leave out {label_file}.")
        files, labels = images.find(path)
        rows = _subset(text, len(files), count, labels)
        pixels = images.read([files[i] for i in rows], resize, "--resize 32, or --resize HxW")
        names = [files[i].relative_to(path).as_posix() for i in rows]
        return Source(pixels, None if labels is None else labels[rows], names)

    if name in NAMES:
        pixels, labels = getattr(datasets, name)()[split == "test"]
    else:
        pixels, labels = _arrays(path, split)
    pixels = inputs.batch(pixels, text, input_shape)
    if resize and resize != pixels.shape[1:3]:
        raise ValueError(f"--resize applies to image folders, and {text} has shape {pixels.shape}.")
    if label_file:
        labels = _load(label_file)
    if labels is not None:
        if getattr(labels, "shape", None) not in ((len(pixels),), (len(pixels), 1)):
            raise ValueError(f"{text} needs an array of {len(pixels)} labels, one for each input.")
        labels = labels.ravel()
        if labels.dtype.kind == "f" and not (inputs.real_array(labels, "labels") % 1).any():
            labels = labels.astype(int)  # So that 3.0 is the folder "3".
        elif labels.dtype.kind == "S":
            labels = np.char.decode(labels, "utf-8")
    rows = _subset(text, len(pixels), count, None)
    return Source(
        pixels[: len(rows)], None if labels is None else labels[rows], list(map(str, rows))
    )


def _subset(text: str, n: int, count: int | None, labels: Array | None) -> Array:
    """The first `count` rows. A folder is sorted by class, so there the classes take turns."""
    if not n or (count or n) > n:
        raise ValueError(f"{text} has {n} inputs, which is fewer than the {count or 1} asked for.")
    return np.arange(count or n) if labels is None else np.sort(datasets.in_turns(labels)[:count])


def _arrays(path: Path, split: str) -> tuple[Array, Array | None]:
    if path.suffix.lower() not in (".npy", ".npz"):
        raise ValueError(f"{path} must be a folder of images, an .npy file or an .npz file.")
    arrays = _load(path)
    if not isinstance(arrays, dict):
        return arrays, None
    if len(arrays) == 1:
        return arrays.popitem()[1], None
    pairs = [(f"x_{split}", f"y_{split}"), (f"{split}_images", f"{split}_labels")]
    pairs += [("images", "labels"), ("x", "y")]
    for x, y in pairs:
        if x in arrays and y in arrays:
            return arrays[x], arrays[y]
    raise ValueError(
        f"{path} holds the arrays {', '.join(arrays)}. Name them "
        f"{', or '.join(' and '.join(pair) for pair in pairs)}."
    )


def _load(path: Path) -> Any:
    with path.open("rb") as file:
        try:
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return loaded
            return {name.lower(): loaded[name] for name in loaded}
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
            raise ValueError(
                f"{path} is truncated, is not a NumPy file, or holds Python objects, which are "
                "never unpickled. Save it again as numbers, with text labels as labels.astype(str)."
            ) from None


def read_spec(path: Path) -> Sequential:
    """The network in a JSON or YAML file."""
    parse = json.loads if path.suffix.lower() == ".json" else YAML(typ="safe", pure=True).load
    try:
        return from_spec(parse(path.read_bytes()))
    except (ValueError, TypeError, YAMLError, RecursionError) as error:
        raise ValueError(f"{path} is not a valid network spec. {error}") from None
