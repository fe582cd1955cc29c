"""The machine code of each kind of step, compiled by Numba and cached on disk.

A step handles one tile of pairs. Its maps are arrays of vectors, one per pixel, so strides,
padding and odd shapes are only a matter of which vectors it loads.
"""

import functools
import hashlib
import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
from numba.core import types
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from nnkernels.engine import simd, sums
from nnkernels.engine.program import Axis, Form
from nnkernels.engine.simd import Code, Index, Vector
from nnkernels.engine.tables import SCALARS

BLOCK = 4  # Neighbouring windows that share their additions.
WIDE = 16  # Windows wider than this are summed one at a time, in a loop.


class Pointers(NamedTuple):
    """The arguments of every step."""

    source: Any
    skip: Any
    target: Any
    lines: Any  # Room for BLOCK padded rows.
    zeros: Any  # A row of zeros.
    x: Any  # This step's part of each side's tables.
    y: Any


def emit_products(code: Code, p: Pointers, shape: tuple[int, int, int]) -> None:
    """Map 0: the mean over channels of the pixels' products."""
    pixels, channels = shape[0] * shape[1], shape[2]
    with code.loop(pixels) as i:
        total = code.total(channels, lambda channel: code.outer(p.x, p.y, i + channel * pixels))
        code.store(p.target, i, total * (1 / channels))


def emit_step(code: Code, p: Pointers, form: Form) -> None:
    """A few rows at a time: sum down into `lines`, then sum across and finish each pixel."""
    down, across = form.down, form.across
    gain, bias, share, keep = (code.outer(p.x, p.y, i) for i in range(SCALARS))
    area = down.outputs * across.outputs

    def finish(values: list[Vector], pixel: Index) -> None:
        group = _pixels_in_flight(code.bits)
        for first in range(0, len(values), group):
            cov = code.join(values[first : first + group]) * gain + bias
            places = [pixel + (first + k) for k in range(len(cov.parts))]
            if form.activation:
                products = [
                    code.join([code.outer(p.x, p.y, i + (SCALARS + plane * area)) for i in places])
                    for plane in range(form.planes)
                ]
                cov = form.activation.fast_moment(code, cov, *products)
            if form.adds:
                cov = cov * share + code.join([code.load(p.skip, i) for i in places]) * keep
            code.store(p.target, places[0], cov)

    if down.trivial and across.trivial:
        with code.loop(area, min(BLOCK, area)) as pixel:
            finish([code.load(p.source, pixel + k) for k in range(min(BLOCK, area))], pixel)
        return

    def source_row(row: Index) -> Any:
        row = row + -down.before
        if down.circular:
            return code.at(p.source, row % down.inputs * across.inputs)
        return row.if_below(down.inputs, code.at(p.source, row * across.inputs), p.zeros)

    rows, columns = _block(down), _block(across)
    lines = [code.at(p.lines, k * across.span) for k in range(rows)]
    left = 0 if across.circular else min(across.before, across.span)
    right = across.span if across.circular else min(across.span, left + across.inputs)
    for start, stop in ((0, left), (right, across.span)):
        with code.loop(stop - start) as i:
            for line in lines:
                code.store(line, i + start, code.vector(0.0))

    with code.loop(down.outputs, rows) as row:
        with code.loop(right - left) as i:
            column = (i + -across.before) % across.inputs if across.circular else i
            totals = _sums(code, down, row, lambda r: code.load(source_row(r), column))
            for line, total in zip(lines, totals, strict=True):
                code.store(line, i + left, total)
        with code.loop(rows) as k, code.loop(across.outputs, columns) as i:
            totals = _sums(code, across, i, lambda c: code.load(p.lines, k * across.span + c))
            finish(totals, (row + k) * across.outputs + i)


def _block(axis: Axis) -> int:
    return 1 if axis.size > WIDE else min(BLOCK, axis.outputs)


def _sums(code: Code, axis: Axis, first: Index, item: Callable[[Index], Vector]) -> list[Vector]:
    """The window sums of one block of outputs."""
    start = first * axis.stride
    if axis.size > WIDE:
        return [code.total(axis.size, lambda tap: item(start + tap))]
    return sums.window_sums(lambda i: item(start + i), axis.size, axis.stride, _block(axis))


@functools.cache
def _pixels_in_flight(bits: int) -> int:
    """As many pixels as fill about a quarter of the registers. More would spill."""
    features = cpu_target.target_context.codegen().magic_tuple()[2]
    return BLOCK if "+avx512f" in features else 64 // bits


@functools.cache
def compiled(what: Form | tuple[int, int, int], bits: int) -> Any:
    """A C function of `Pointers`: a step of this form, or the products of inputs of this shape."""
    # Numba judges a cached function by its name and its own file alone, so the name carries
    # everything else that shapes the code.
    modules = [__name__, simd.__name__, sums.__name__, Form.__module__]
    if isinstance(what, Form) and what.activation:
        modules.append(type(what.activation).__module__)
    digest = hashlib.sha256(repr((what, bits, SCALARS, *map(_source, modules))).encode())
    name = f"step_{digest.hexdigest()[:24]}"
    _RECIPES[name] = what, bits

    def step(source: Any, skip: Any, target: Any, lines: Any, zeros: Any, x: Any, y: Any) -> None:
        _emit(name, (source, skip, target, lines, zeros, x, y))  # type: ignore[call-arg]

    step.__qualname__ = name
    pointer = types.CPointer(types.Float(f"float{bits}"))
    return numba.cfunc(types.void(*[pointer] * len(Pointers._fields)), cache=True)(step)


_RECIPES: dict[str, tuple[Any, int]] = {}


@functools.cache
def _source(module: str) -> str:
    return inspect.getsource(sys.modules[module])


@intrinsic(prefer_literal=True)
def _emit(_: Any, name: Any, pointers: Any) -> Any:
    what, bits = _RECIPES[name.literal_value]

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        values = (builder.extract_value(arguments[1], i) for i in range(len(pointers)))
        emit = emit_step if isinstance(what, Form) else emit_products
        emit(Code(builder, bits), Pointers(*values), what)

    return types.void(name, pointers), generate
