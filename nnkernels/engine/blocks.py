"""Cuts a kernel matrix into blocks whose tables fit a memory budget, for either fast executor."""

import warnings
from typing import Any

import numpy as np

from nnkernels import progress
from nnkernels.arrays import Array, move, namespace, require_memory
from nnkernels.engine.program import Program
from nnkernels.engine.tables import Place, Tables

TOLERANCE = 1e-4  # The expected float32 error above which a kernel asks for float64.


class PrecisionWarning(UserWarning):
    """float32 may not be accurate for this network and these inputs."""


def gram(program: Program, x: Array, y: Array | None, precision: str, xp: Any) -> Array:
    """The kernel matrix, computed with the module `xp` and returned where the inputs live."""
    symmetric, home = y is None, namespace(x, y)
    y = x if y is None else y
    n, m = len(x), len(y)
    cure = "Use fewer inputs, or compute it in parts as kernel(x[i:j], y)."
    keeper = home if home is xp else np
    for module in {home, keeper}:
        require_memory((n, m), module, cure)
    out = keeper.empty((n, m))
    if out.size:
        job = _Job(program, precision, xp, [x] if symmetric else [x, y])
        total = n * (n + 1) // 2 if symmetric else n * m
        with progress.bar(total) as update:
            for row in range(0, n, job.block):
                rows = job.tabulate(x[row : row + job.block])
                for column in range(0, row + 1 if symmetric else m, job.block):
                    place = Place(row, column, symmetric)
                    columns = rows if place.diagonal else job.tabulate(y[column:][: job.block])
                    for pairs in job.executor.fill(rows, columns, out, place):
                        update(pairs)
                    del columns  # Frees one block before the next is made.
    return move(out, home)


def diagonal(program: Program, x: Array, xp: Any) -> Array:
    """k(x[i], x[i]), from the float64 variance recursion."""
    executor, out = _executor(program, "float32", xp), namespace(x).empty(len(x))
    block = _block(executor)
    for row in range(0, len(x), block):
        variance = executor.tabulate(x[row : row + block]).variance
        out[row : row + block] = move(variance, namespace(x))
    return out


def _executor(program: Program, precision: str, xp: Any) -> Any:
    # Imported here, because Numba takes half a second that a GPU run need not pay.
    if xp is np:
        from nnkernels.engine.cpu import CpuExecutor

        return CpuExecutor(program, precision)
    from nnkernels.engine.cuda import CudaExecutor

    return CudaExecutor(program, precision)


def _block(executor: Any) -> int:
    """How many images' tables fit the executor's budget. A multiple of 4 wastes no lane."""
    size = executor.length * np.dtype(executor.precision).itemsize + 64
    return max(1, executor.table_bytes // size // 4) * 4


class _Job:
    """An executor that warns, once, when its tables show that float32 will not do."""

    def __init__(self, program: Program, precision: str, xp: Any, batches: list[Array]) -> None:
        self.executor = _executor(program, precision, xp)
        self.block, self.watching = _block(self.executor), precision == "float32"
        for images in batches:
            if len(images) > self.block:  # A late block should not be the first to overflow.
                axes = tuple(range(1, images.ndim))
                high, low = images.max(axes).astype(float), images.min(axes).astype(float)
                size = namespace(images).maximum(high, -low)
                faintest = namespace(images).where(size > 0, size, np.inf).argmin()
                self.tabulate(images[[int(size.argmax()), int(faintest)]])

    def tabulate(self, images: Array) -> Tables:
        tables: Tables = self.executor.tabulate(images)
        if self.watching and not (error := float(tables.error.max())) < TOLERANCE:
            self.watching = False
            warnings.warn(
                "This network magnifies rounding errors on these inputs: in float32, the entries "
                f"of similar inputs may be off by {min(1.0, error):.0e} of their size. "
                'Use precision="float64".',
                PrecisionWarning,
                stacklevel=5,
            )
        return tables
