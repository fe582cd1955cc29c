"""NumPy and CuPy side by side: where an array lives, where work runs, and what fits there."""

import functools
import importlib
import math
from typing import Any, TypeAlias

import numpy as np
import psutil

from nnkernels import checks

Array: TypeAlias = Any  # A NumPy or a CuPy array.
DEVICES = ("auto", "cpu", "cuda")
USE_A_STORE = "Keep it on disk, with nk.gram(kernel, x, store=PATH) or --out K.zarr."


def namespace(*arrays: Any) -> Any:
    """The module cupy if any of the arrays is CuPy's, else numpy."""
    on_device = any(type(array).__module__.partition(".")[0] == "cupy" for array in arrays)
    return importlib.import_module("cupy") if on_device else np


def move(array: Array, xp: Any) -> Array:
    """`array` as an array of the module `xp`, copied only if it lives elsewhere."""
    return array.get() if xp is np and namespace(array) is not np else xp.asarray(array)


def device_namespace(device: str) -> Any:
    """The array module that runs the work for "auto", "cpu" or "cuda"."""
    if checks.choice("device", device, DEVICES) == "cpu":
        return np
    problem = _cuda_problem()
    if problem and device == "cuda":
        raise RuntimeError(
            f'device="cuda" needs an NVIDIA GPU, but {problem}, or use device="cpu".'
        )
    return np if problem else importlib.import_module("cupy")


@functools.cache
def _cuda_problem() -> str | None:
    try:
        cupy = importlib.import_module("cupy")
        cupy.cuda.runtime.getDeviceCount()
    except ImportError as error:
        return f"CuPy does not import ({error}). Install nnkernels with its gpu extra"
    except RuntimeError as error:
        return f"CUDA finds no card ({error}). Check the driver with nvidia-smi"
    return None


def _free(xp: Any) -> int:
    if xp is np:
        return int(psutil.virtual_memory().available)
    return int(xp.cuda.Device().mem_info[0] + xp.get_default_memory_pool().free_bytes())


def fits(shape: tuple[int, ...], xp: Any) -> bool:
    """Whether there is memory for a float64 array."""
    return (needed := 8 * math.prod(shape)) < 2**24 or needed <= _free(xp)


def require_memory(shape: tuple[int, ...], xp: Any, cure: str) -> None:
    """Refuses a float64 array that will not fit, before the system kills the process for it."""
    if not fits(shape, xp):
        needed, free = 8 * math.prod(shape), _free(xp)
        raise MemoryError(
            f"A {' x '.join(f'{n:,}' for n in shape)} array is too large: it needs "
            f"{needed / 1e9:,.1f} GB of {'' if xp is np else 'GPU '}memory, and "
            f"{free / 1e9:,.1f} GB is free. {cure}"
        )
