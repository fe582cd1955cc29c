"""The per-image half of the work: a float64 variance recursion, tabled for the fast executors.

Every map of every image gets its own unit, the image's largest deviation there. A pair's
covariance is carried divided by the product of the two units, so it lies in [-1, 1] at any depth
and pixel scale, and an entry does not depend on what else is in the batch.

An image's table is one column of numbers: its pixels, channel by channel, and then for each step
SCALARS numbers (gain, bias, share, keep) followed by the activation's planes. The executors only
ever use the product of two images' entries.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nnkernels.arrays import Array, namespace
from nnkernels.engine.program import Program, Step
from nnkernels.engine.reference import affine

SCALARS = 4
SMALLEST, LARGEST = 1e-290, 1e305  # Variances, with room for rounding and window sums.


class Tables(NamedTuple):
    """What is known of each of n images before any pair is formed."""

    entries: Array  # (length, n), until an executor rearranges it.
    unit: Array  # The unit of the last map.
    variance: Array  # k(x, x), which is also the entry of two identical images.
    key: Array  # A 64-bit hash that finds identical images.
    error: Array  # The relative rounding error to expect between nearly identical images.


class Place(NamedTuple):
    """Where the block of two `Tables` starts in the result. A symmetric result gets it twice."""

    row: int
    column: int
    symmetric: bool

    @property
    def diagonal(self) -> bool:
        """Whether the block is its own mirror image, so that half of it is enough."""
        return self.symmetric and self.row == self.column


def offsets(program: Program) -> list[int]:
    """Where each step's part of a table starts, and lastly the table's length."""
    parts = (SCALARS + step.form.planes * math.prod(step.form.shape) for step in program.steps)
    return list(itertools.accumulate(parts, initial=math.prod(program.shape)))


@np.errstate(over="ignore", invalid="ignore")  # _check_range reports both.
def tabulate(
    program: Program, images: Array, precision: str, affine: Callable[[Array, Step], Array] = affine
) -> Tables:
    """The tables of `images`, on their device. An executor may bring a faster `affine`."""
    xp, n, info = namespace(images), len(images), np.finfo(precision)
    starts, slots, cap = offsets(program), program.slots(), math.sqrt(info.max) / 4
    entries = xp.empty((starts[-1], n), precision)
    pixels = images.reshape(n, *program.shape).transpose(3, 1, 2, 0).astype(float, order="C")
    unit = _peak(abs(pixels))
    _check_range(unit**2, unit > 0, "The squared pixels")
    entries[: starts[0]] = (pixels * _inverse(unit)).reshape(-1, n)
    maps = {0: ((pixels * pixels).mean(0), unit, xp.full(n, float(info.eps)))}

    for i, step in enumerate(program.steps):
        form, part = step.form, entries[starts[i] : starts[i + 1]]
        variance, source_unit, error = maps[slots[step.source]]
        variance = affine(variance, step)
        peak = _peak(variance)
        carried = step.weight * source_unit**2
        expected = (peak > 0) | ((carried < SMALLEST) & (source_unit > 0) & (step.weight > 0))
        _check_range(peak, expected, f"At step {i + 1} of {len(program.steps)}, the variances")
        unit = xp.sqrt(peak)
        to_input = _inverse(unit)
        gain = math.sqrt(step.weight / form.taps) * source_unit * to_input
        part[0], part[1] = xp.minimum(gain, cap), math.sqrt(step.bias) * to_input
        part[2:SCALARS] = 0
        # A bias dilutes the error. A large gain brings up pixels that were too faint to hold.
        error = error * (1 - step.bias * to_input**2) + gain**2 * math.sqrt(info.tiny)
        if f := form.activation:
            unit = xp.sqrt(f.variance(peak))
            to_output = _inverse(unit)
            planes = part[SCALARS:].reshape(form.planes, *form.shape, n)
            for k, factor in enumerate(f.factors(variance, to_input, to_output)):
                xp.minimum(factor, cap, out=planes[k])
            variance = f.variance(variance)
            error = (error + float(info.eps) / 2) * (f.slope(peak) * peak * to_output**2)
        if form.adds:
            skipped, skip_unit, skip_error = maps[slots[step.skip]]
            variance = step.share * variance + step.keep * skipped
            share, keep = math.sqrt(step.share) * unit, math.sqrt(step.keep) * skip_unit
            unit = xp.hypot(share, keep)
            share, keep = share * _inverse(unit), keep * _inverse(unit)
            part[2], part[3] = share, keep
            error = error * share**2 + skip_error * keep**2
        maps[slots[i + 1]] = variance, unit, error

    variance, unit, error = maps[slots[-1]]
    _check_range(unit**2, unit > 0, "The kernel's values")
    return Tables(entries, unit, variance[0, 0], _hash(pixels.reshape(-1, n)), error)


def _peak(maps: Array) -> Array:
    while maps.ndim > 1:  # Axis by axis is several times faster than all at once.
        maps = maps.max(0)
    return maps


def _inverse(unit: Array) -> Array:
    """1 / unit, and 0 for an image whose map is all zeros."""
    return 1 / namespace(unit).where(unit > 0, unit, math.inf)


def _check_range(peak: Array, nonzero: Array, what: str) -> None:
    if bool((~(peak < LARGEST) | (nonzero & (peak < SMALLEST))).any()):
        large = not bool((peak < LARGEST).all())
        raise OverflowError(
            f"{what} {'overflow' if large else 'underflow'} the range of float64. Use fewer "
            f"layers, a {'smaller' if large else 'larger'} var_weight, or pixels nearer to 1."
        )


def _hash(pixels: Array) -> Array:
    """Sums the splitmix64 mix of each pixel's bits and position. Integer sums are exact."""
    xp, word = namespace(pixels), np.uint64
    position = xp.arange(1, len(pixels) + 1, dtype=word)[:, None] * word(0x9E3779B97F4A7C15)
    bits: Any = (pixels + 0.0).view(word) + position  # Adding 0.0 turns -0.0 into 0.0.
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> word(shift))) * word(factor)
    return (bits ^ (bits >> word(31))).sum(0)
