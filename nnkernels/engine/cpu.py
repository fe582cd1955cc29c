"""The CPU executor: threads take tiles of pairs through all the steps while they are in cache."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from nnkernels.arrays import Array, move
from nnkernels.engine import cpu_steps
from nnkernels.engine.program import Program, Step
from nnkernels.engine.simd import LANES, TILE
from nnkernels.engine.tables import Place, Tables, offsets, tabulate

CHUNK_PIXELS = 50_000  # Pixels tabulated at once: their float64 maps stay in cache.
TASK_PIXELS = 3e7  # Pixel updates per task: hundredths of a second, so Ctrl-C is prompt.


class CpuExecutor:
    """Runs one program at one precision."""

    table_bytes = 2**27

    def __init__(self, program: Program, precision: str) -> None:
        self.program, self.precision = program, precision
        self.threads = numba.get_num_threads()
        self.local = threading.local()
        self.length = offsets(program)[-1]

        # Scratch memory, counted in vectors: the maps, then the lines, then the zeros.
        slots, area = program.slots(in_place=False), max(program.sizes)
        axes = [step.form.across for step in program.steps]
        width = max((max(axis.span, axis.inputs) for axis in axes), default=0)
        lines = (max(slots) + 1) * area
        zeros = lines + cpu_steps.BLOCK * width
        self.scratch_size = (zeros + width) * LANES

        # One row per call: the function's address, then its `Pointers` as offsets in bytes.
        itemsize = np.dtype(precision).itemsize
        calls: list[Any] = [(program.shape, 0, 0, 0, 0)]
        for i, (step, start) in enumerate(zip(program.steps, offsets(program), strict=False)):
            calls.append((step.form, step.source, step.skip, i + 1, start))
        self.plan = np.empty((len(calls), 7), np.int64)
        for row, (what, *maps, start) in zip(self.plan, calls, strict=True):
            row[0] = cpu_steps.compiled(what, 8 * itemsize).address
            row[1:6] = np.array([*(slots[m] * area for m in maps), lines, zeros]) * LANES * itemsize
            row[6] = start * TILE * itemsize

    def tabulate(self, images: Array) -> Tables:
        """Tables whose entries have shape (tiles, length, TILE)."""
        n, tiles = len(images), -(-len(images) // TILE)
        entries = np.empty((tiles, self.length, TILE), self.precision)
        most = CHUNK_PIXELS // (TILE * self.program.breadth)
        chunk = max(1, min(most, -(-tiles // self.threads)))

        def work(first: int) -> list[Array]:
            count = min(chunk, tiles - first)
            rows = np.arange(first * TILE, (first + count) * TILE).clip(max=n - 1)
            part, *rest = tabulate(self.program, move(images[rows], np), self.precision, _affine)
            entries[first : first + count] = part.reshape(-1, count, TILE).swapaxes(0, 1)
            return rest

        columns = zip(*self._map(work, range(0, tiles, chunk)), strict=True)
        return Tables(entries, *(np.concatenate(column)[:n] for column in columns))

    def fill(self, x: Tables, y: Tables, out: Array, place: Place) -> Iterator[int]:
        """Writes one block of `out`, yielding counts of finished pairs."""
        rows, columns = len(x.entries), len(y.entries)
        shared = rows * columns / (16 * self.threads)
        tiles = max(1.0, min(TASK_PIXELS / (LANES * self.program.cost), shared))
        height = min(rows, math.ceil(math.sqrt(tiles)))
        width = math.ceil(tiles / height)

        def work(corner: tuple[int, int]) -> int:
            top, left = corner
            bounds = top, min(top + height, rows), left, min(left + width, columns)
            return _run(self.plan, self._scratch(), tuple(x), tuple(y), out, tuple(place), bounds)

        for band in range(0, rows, 16 * height):  # A band at a time keeps the queue short.
            corners = [
                (top, left)
                for top in range(band, min(band + 16 * height, rows), height)
                for left in range(0, min(top + height, rows) if place.diagonal else columns, width)
            ]
            yield from self._map(work, corners)

    def _scratch(self) -> Array:
        if not hasattr(self.local, "scratch"):
            memory = np.zeros(self.scratch_size + LANES, self.precision)
            self.local.scratch = memory[-memory.ctypes.data % 64 // memory.itemsize :]
        return self.local.scratch

    def _map(self, work: Callable[[Any], Any], tasks: Iterable[Any]) -> Iterator[Any]:
        pool = ThreadPoolExecutor(self.threads)
        try:
            yield from pool.map(work, tasks)
        finally:
            pool.shutdown(cancel_futures=True)


def _affine(maps: Array, step: Step) -> Array:
    """`reference.affine` for (height, width, n) variances, in one pass."""
    form = step.form
    out = np.empty((*form.shape, maps.shape[2]))
    _window(maps, tuple(form.down), tuple(form.across), step.weight / form.taps, step.bias, out)
    return out


@numba.njit(nogil=True, cache=True)
def _window(maps: Array, down: Any, across: Any, weight: float, bias: float, out: Array) -> None:
    height, _, down_size, down_stride, top, down_circular = down
    width, columns, size, stride, left, circular = across
    n, rows = maps.shape[2], maps.reshape(height, -1)
    line = np.zeros((left + width + columns * stride + size) * n)
    inner, total = line[left * n : (left + width) * n], np.empty(((columns - 1) * stride + 1) * n)
    for i in range(len(out)):
        inner[:] = 0
        for row in range(i * down_stride - top, i * down_stride - top + down_size):
            if down_circular or 0 <= row < height:
                _add(inner, rows[row % height])
        if circular:
            for j in range(len(line) // n):
                for k in range(n):
                    line[j * n + k] = inner[(j - left) % width * n + k]
        total[:] = 0
        for tap in range(size):
            _add(total, line[tap * n :])
        for j in range(columns):
            sums, pixel = total[j * stride * n :], out[i, j]
            for k in range(n):
                pixel[k] = weight * sums[k] + bias


@numba.njit(inline="always")
def _add(total: Array, terms: Array) -> None:
    for k in range(len(total)):
        total[k] += terms[k]


@intrinsic
def _call(_: Any, address: Any, pointers: Any) -> Any:
    """Calls the C function at `address` with a tuple of addresses."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = ir.IntType(8).as_pointer()
        kind = ir.FunctionType(ir.VoidType(), [pointer] * len(pointers)).as_pointer()
        values = (builder.extract_value(arguments[1], i) for i in range(len(pointers)))
        builder.call(
            builder.inttoptr(arguments[0], kind), [builder.inttoptr(v, pointer) for v in values]
        )

    return types.void(address, pointers), generate


@numba.njit(nogil=True, cache=True)
def _run(plan: Array, scratch: Array, x: Any, y: Any, out: Array, place: Any, bounds: Any) -> int:
    x_entries, x_unit, variance, x_key, _ = x
    y_entries, y_unit, _, y_key, _ = y
    row, column, symmetric = place
    top, bottom, left, right = bounds
    diagonal = symmetric and row == column
    base, result, pairs = np.int64(scratch.ctypes.data), plan[-1, 3] // scratch.itemsize, 0
    for a in range(top, bottom):
        for b in range(left, min(right, a + 1) if diagonal else right):
            p = np.int64(x_entries.ctypes.data) + a * x_entries.strides[0]
            q = np.int64(y_entries.ctypes.data) + b * y_entries.strides[0]
            for s in range(len(plan)):
                maps = base + plan[s, 1], base + plan[s, 2], base + plan[s, 3]
                rest = base + plan[s, 4], base + plan[s, 5], p + plan[s, 6], q + plan[s, 6]
                _call(plan[s, 0], maps + rest)  # type: ignore[call-arg]
            for i in range(a * TILE, min(a * TILE + TILE, len(x_unit))):
                for j in range(b * TILE, min(b * TILE + TILE, i + 1 if diagonal else len(y_unit))):
                    value = scratch[result + i % TILE * TILE + j % TILE] * (x_unit[i] * y_unit[j])
                    out[row + i, column + j] = variance[i] if x_key[i] == y_key[j] else value
                    if symmetric:
                        out[column + j, row + i] = out[row + i, column + j]
                    pairs += 1
    return pairs
