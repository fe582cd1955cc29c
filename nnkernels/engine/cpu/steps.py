"""The machine code of each kind of step, compiled by Numba and cached on disk.

A step handles one tile of pairs. Its maps are arrays of vectors, `kinds` to a pixel, so strides,
padding and odd shapes are only a matter of which vectors it loads.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from nnkernels.engine import sums, tables
from nnkernels.engine.cpu import processor, schedule
from nnkernels.engine.cpu.compiling import Pointers, Recipe, c_function
from nnkernels.engine.cpu.simd import Code, Index, Vector
from nnkernels.engine.program import FEW_PLANES, Axis, Form
from nnkernels.engine.tables import SCALARS

BLOCK = 4  # Neighbouring windows that share their additions.
WIDE = 16  # Windows wider than this are summed one at a time, in a loop.


class Products(NamedTuple):
    """What makes map 0."""

    shape: tuple[int, int, int]
    sliced: bool


class _Call:
    """One call's arguments, while its code is being written."""

    def __init__(self, code: Code, p: Pointers, sliced: bool) -> None:
        self.code = code
        self.p = p
        self.source, self.skip, self.target = (
            code.at(p.maps, self.field(name)) for name in ("source", "skip", "target")
        )
        self.corners = [self.field(name) if sliced else 0 for name in "xy"]

    @property
    def tables(self) -> Iterator[tuple[Any, Any]]:
        """Each side's part of the tables, and the slice's first pixel there."""
        return zip((self.p.x, self.p.y), self.corners, strict=True)

    def field(self, name: str) -> Index:
        return self.code.integer(self.p.call, schedule.FIELDS.index(name))

    def table(self, pixel: Any, stride: int, first: Any) -> tuple[Vector, Vector]:
        """Each side's entry for a pixel of the slice, in a list with `stride` to a pixel."""
        x, y = (
            self.code.table(pointer, side, (pixel + corner) * stride + first)
            for side, (pointer, corner) in enumerate(self.tables)
        )
        return x, y


def emit_products(code: Code, p: Pointers, what: Products) -> None:
    """Map 0: the mean over channels of the pixels' products."""
    (height, width, channels) = what.shape
    call = _Call(code, p, what.sliced)
    rows, columns = (call.field(f"{axis}_outputs") for axis in ("down", "across"))
    with code.loop(rows) as row, code.loop(columns) as column:
        i = row * width + column

        def term(channel: Any) -> Vector:
            x, y = call.table(i, 1, channel * (height * width))
            return x * y

        cov = code.total(channels, term) * (1 / channels)
        code.store(call.target, i, code.join([cov, code.vector(0.0)][: code.kinds]))


def emit_mix(code: Code, p: Pointers, form: Form) -> None:
    """Adds one slice's window means to another slice."""
    call = _Call(code, p, sliced=False)
    down, across = schedule.window(form, call.field)

    def bounds(axis: Any, output: Index) -> tuple[Index, Index]:
        """A window's first tap that is not padding, and how many such it has."""
        first = output * axis.stride - axis.before

        def taps_before(edge: Any) -> Index:
            distance = code.index(edge) - first + (axis.dilation - 1)
            return (distance // axis.dilation).clip(0, axis.size)

        skipped = taps_before(0)
        return first + skipped * axis.dilation, taps_before(axis.inputs) - skipped

    row_gap = form.down.dilation * form.across.inputs
    column_gap = form.across.dilation
    with code.loop(down.outputs) as row:
        top, rows = bounds(down, row)
        target = code.at(call.target, row * form.across.outputs)
        earlier = call.field("first").if_below(1, target, p.zeros)
        with code.loop(across.outputs) as column:
            (left, columns) = bounds(across, column)
            total = code.accumulator()
            corner = top * form.across.inputs + left
            for k in range(form.down.size) if form.down.size <= 2 else [None]:
                with code.loop(rows) if k is None else code.when(k, rows) as r:
                    for j in range(form.across.size) if form.across.size <= 2 else [None]:
                        with code.loop(columns) if j is None else code.when(j, columns) as c:
                            total.add(code.load(call.source, corner + r * row_gap + c * column_gap))
            code.store(target, column, total.read() * (1 / form.taps) + code.load(earlier, column))


def emit_step(code: Code, p: Pointers, form: Form, kept: Any = None) -> None:
    """A few rows at a time: sum down into `lines`, then sum across and finish each pixel.

    The window sums are also stored at `kept`, if that is given.
    """
    call = _Call(code, p, form.sliced)
    down, across = schedule.window(form, call.field)
    count = SCALARS * code.kinds
    pitch = form.across.outputs
    streams = form.planes > FEW_PLANES  # Such tables overflow the caches.
    scalars = [code.table(p.x, 0, i) * code.table(p.y, 1, i) for i in range(count)]

    def finish(values: list[Vector], places: list[Index]) -> None:
        def planes(k: int) -> Any:
            for table, corner in call.tables if streams else ():
                ahead = (places[0] + corner + 2 * BLOCK) * form.planes
                code.prefetch(table, ahead + (count + k * len(places)))
            sides = zip(*(call.table(i, form.planes, count + k) for i in places), strict=True)
            return [code.join(side) for side in sides]

        for i, value in zip(places, values, strict=True) if kept else ():
            code.store(kept, i, value)
        skipped = code.transpose([code.load(call.skip, i) for i in places if form.adds])
        new = tables.finish(code, form, scalars, code.transpose(values), planes, skipped)
        for i, vector in zip(places, code.transpose(new), strict=True):
            code.store(call.target, i, vector)

    def finish_row(values: list[Vector], pixel: Index) -> None:
        group = pixels_in_flight(code.bits)
        for first in range(0, len(values), group):
            some = values[first : first + group]
            finish(some, [pixel + (first + k) for k in range(len(some))])

    if form.down.trivial and form.across.trivial:
        rows = down.outputs
        columns = across.outputs
        with code.loop(rows if form.sliced else 1) as row:
            for i, block in code.blocks(columns if form.sliced else rows * columns, BLOCK):
                pixel = row * pitch + i
                finish_row([code.load(call.source, pixel + k) for k in range(block)], pixel)
        return

    def source_row(row: Index) -> Any:
        row = row - down.before
        if down.circular and not form.sliced:
            return code.at(call.source, row % down.inputs * across.inputs)
        return row.if_below(down.inputs, code.at(call.source, row * form.across.inputs), p.zeros)

    span = form.across.span
    circular = across.circular and not form.sliced
    lines = [code.at(p.lines, k * span) for k in range(block_of(form.down))]
    left = 0 if circular else min(across.before, span)
    right = code.index(span if circular else across.inputs + left).clip(0, span)
    for start, stop in (
        (code.index(0), code.index(left)),
        (right, code.index(across.span).clip(0, span)),
    ):
        with code.loop(stop - start) as i:
            for line in lines:
                code.store(line, i + start, code.join([code.vector(0.0)] * code.kinds))

    for row, rows in code.blocks(down.outputs, block_of(form.down)):
        with code.loop(right - left) as i:
            column = (i - across.before) % across.inputs if circular else i
            totals = block_sums(
                code, down, row, rows, lambda r, c=column: code.load(source_row(r), c)
            )
            for line, total in zip(lines, totals, strict=False):
                code.store(line, i + left, total)
        with code.loop(rows) as k:
            line = code.at(p.lines, k * span)
            for i, block in code.blocks(across.outputs, block_of(form.across)):
                totals = block_sums(code, across, i, block, functools.partial(code.load, line))
                finish_row(totals, (row + k) * pitch + i)


def block_of(axis: Axis) -> int:
    return 1 if axis.size > WIDE else min(BLOCK, axis.outputs)


def block_sums(
    code: Code, axis: Axis, first: Index, count: int, item: Callable[..., Vector]
) -> Any:
    """The window sums of one block of outputs."""
    start = first * axis.stride
    if axis.size > WIDE:
        return [code.total(axis.size, lambda tap: item(start + tap * axis.dilation))]
    return sums.window_sums(lambda i: item(start + i), axis, count)


def pixels_in_flight(bits: int) -> int:
    """As many pixels as fill about a quarter of the registers. More would spill."""
    return BLOCK if processor.has_avx512() else 64 // bits


@functools.cache
def compiled(what: Form | Products, bits: int, kinds: int, matched: bool) -> Any:
    """A C function of `Pointers`. `matched` is as for `Code`."""
    emit = emit_products if isinstance(what, Products) else emit_mix if what.mixes else emit_step
    return c_function(Recipe(emit, what, (bits, kinds, matched)))
