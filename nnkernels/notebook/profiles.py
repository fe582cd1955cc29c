"""Every notebook's parameters: what each may be, and its value in the two profiles.

`quick` uses the embedded digits and is what the book runs. `published` has the sources' sizes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from nnkernels import checks
from nnkernels.arrays import DEVICES

PROFILES = ("quick", "published")
Reader = Callable[[str, Any], Any]


class Parameter(NamedTuple):
    read: Reader  # Checks and converts a value, given the parameter's name.
    quick: Any
    published: Any


def whole(least: int) -> Reader:
    return lambda name, value: checks.whole(name, value, least)


def one_of(*options: str) -> Reader:
    return lambda name, value: checks.choice(name, value, options)


def wholes(least: int) -> Reader:
    """Reads 9, [3, 5, 7] or, as papermill's -p passes it, "3,5,7"."""

    def read(name: str, value: Any) -> list[int]:
        if isinstance(value, str):
            value = [int(v) if v.strip().isdecimal() else v for v in value.split(",")]
        values = value if isinstance(value, list | tuple | range) and value else [value]
        return sorted({checks.whole(name, v, least) for v in values})

    return read


COMMON = {
    "dataset": Parameter(one_of("mnist_sample", "mnist"), "mnist_sample", "mnist"),
    "seed": Parameter(whole(0), 0, 0),
    "device": Parameter(one_of(*DEVICES), "auto", "auto"),
}

CHAPTERS = {
    "depth": COMMON
    | {
        "depth": Parameter(wholes(1), [3, 5, 7, 9, 11, 20, 30], [3, 5, 7, 9, 11, 15, 20, 30]),
        "n_train": Parameter(whole(1), 250, 500),
        "n_test": Parameter(whole(1), 400, 10_000),
        "n_runs": Parameter(whole(1), 1, 3),
        "n_naive": Parameter(whole(2), 20, 100),
    },
}
