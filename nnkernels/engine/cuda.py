"""The CUDA executor: CuPy compiles the generated source and launches it tile by tile."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from nnkernels.arrays import Array, device_namespace, move, namespace
from nnkernels.engine import cuda_source
from nnkernels.engine.program import Program
from nnkernels.engine.tables import Place, Tables, tabulate

CHUNK_PIXELS = 2**23  # Pixels tabulated at once.
LAUNCH_PIXELS = 2e10  # Pixel updates per launch, which bounds the wait after Ctrl-C.
LAUNCH_PAIRS = 2**23
SCRATCH_BYTES = 2**28


class CudaExecutor:
    """Runs one program at one precision."""

    def __init__(self, program: Program, precision: str) -> None:
        self.program, self.precision = program, precision
        self.xp = xp = device_namespace("cuda")
        self.source = _generate(program, 8 * np.dtype(precision).itemsize)
        self.kernel = xp.RawKernel(self.source.text, "gram")  # CuPy caches it by its text.
        self.order, self.layout = xp.asarray(self.source.order), xp.asarray(self.source.layout)
        self.length = len(self.source.layout)
        self.table_bytes = min(2**30, xp.cuda.Device().mem_info[1] // 16)

    def tabulate(self, images: Array) -> Tables:
        """Tables whose entries have shape (n, length)."""
        xp, chunk = self.xp, max(1, CHUNK_PIXELS // self.program.breadth)
        entries, parts = xp.empty((len(images), self.length), self.precision), []
        for first in range(0, len(images), chunk):
            some = move(images[first : first + chunk], xp)
            part, *rest = tabulate(self.program, some, self.precision)
            entries[first : first + chunk] = part[self.layout].T
            parts.append(rest)
        return Tables(entries, *(xp.concatenate(column) for column in zip(*parts, strict=True)))

    def fill(self, x: Tables, y: Tables, out: Array, place: Place) -> Iterator[int]:
        """Writes one block of `out`, yielding counts of finished pairs."""
        xp, n, m = self.xp, len(x.unit), len(y.unit)
        slowdown = (4 if self.source.scratch else 1) * (8 if self.precision == "float64" else 1)
        pairs = max(1, int(min(LAUNCH_PAIRS, LAUNCH_PIXELS / slowdown / self.program.cost)))
        height = min(n, max(math.isqrt(pairs), pairs // m))
        width = height if place.diagonal else pairs // height
        for top in range(0, n, height):
            for left in range(0, top + 1 if place.diagonal else m, width):
                a = Tables(*(field[top : top + height] for field in x))
                b = Tables(*(field[left : left + width] for field in y))
                lower = place.diagonal and top == left
                tile = self._launch(a.entries, b.entries, lower) * (a.unit[:, None] * b.unit)
                tile = xp.where(a.key[:, None] == b.key, a.variance[:, None], tile)
                if lower:
                    tile = xp.where(xp.tri(len(tile), dtype=bool), tile, tile.T)
                rows = slice(place.row + top, place.row + top + tile.shape[0])
                columns = slice(place.column + left, place.column + left + tile.shape[1])
                out[rows, columns] = move(tile, namespace(out))
                if place.symmetric and not lower:
                    out[columns, rows] = move(xp.ascontiguousarray(tile.T), namespace(out))
                xp.cuda.get_current_stream().synchronize()
                yield (tile.size + len(tile)) // 2 if lower else tile.size

    def _launch(self, x: Array, y: Array, lower: bool) -> Array:
        xp, source = self.xp, self.source
        blocks = -(-len(x) // source.tile[0]) * -(-len(y) // source.tile[1])
        if source.scratch:
            blocks = max(1, min(blocks, SCRATCH_BYTES // (source.scratch * x.itemsize)))
        scratch = xp.empty(max(1, blocks * source.scratch), self.precision)
        out = xp.zeros((len(x), len(y)), self.precision)
        n, m, half, steps = map(np.int32, (len(x), len(y), lower, len(self.program.steps)))
        arguments = x, y, n, m, half, self.order, steps, scratch, out
        self.kernel((blocks,), (source.threads,), arguments)
        return out


_generate: Any = functools.lru_cache(16)(cuda_source.generate)
