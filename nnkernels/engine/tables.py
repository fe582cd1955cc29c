"""The per-image half of the work: a float64 variance recursion, tabled for the fast executors.

Every map of every image gets its own unit, the image's largest deviation there. A pair's
covariance is carried divided by the product of the two units, so it lies in [-1, 1] at any depth
and pixel scale, and an entry does not depend on what else is in the batch. So is the NTK.

An image's table is one column of numbers: its pixels, channel by channel, and then for each step
SCALARS numbers per kind, followed by the activation's planes, pixel by pixel. With the products of
two images' scalars, and K and T the window sums of the covariance and the NTK, a step is

    cov = gain K + bias
    K' = share moment(cov) + keep (skipped K)
    T' = (carry T + fresh K + offset) derivative(cov) + retain (skipped T)
"""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nnkernels.arrays import Array, namespace
from nnkernels.engine import reference
from nnkernels.engine.program import Form, Program, Step
from nnkernels.networks.activations import Planes, inverse

SCALARS = 4
SMALLEST, LARGEST = 1e-290, 1e305  # Variances, with room for rounding and window sums.
TANGENT_TOLERANCE = 3e-3  # Of a derivative in one layer. A kink alone stays below it.

# Runs one sweep on each image paired with itself, given the tables so far. It returns a function
# that gives the (kinds, height, width, n) variances of a stored map.
Sweep = Callable[[Array, int], Callable[[int], Array]]


class Tables(NamedTuple):
    """What is known of each of n images before any pair is formed."""

    entries: Array  # (length, n), until an executor rearranges it.
    unit: Array  # (n, kinds): the units of the last map.
    variance: Array  # (n, kinds): k(x, x), which is also the entry of two identical images.
    key: Array  # A 64-bit hash that finds identical images.
    error: Array  # The relative rounding error to expect between nearly identical images.
    shortfall: Array  # The largest error of a numerical activation.


class Place(NamedTuple):
    """Where the block of two `Tables` starts in the result. A symmetric result gets it twice."""

    row: int
    column: int
    symmetric: bool

    @property
    def diagonal(self) -> bool:
        """Whether the block is its own mirror image, so that half of it is enough."""
        return self.symmetric and self.row == self.column


class _Map(NamedTuple):
    """One map of n images, each paired with itself."""

    variance: Array  # (kinds, height, width, n)
    unit: Array  # (kinds, n)
    error: Array


def starts(program: Program) -> list[int]:
    """Where each map's part of a table starts, and lastly the table's length."""
    parts = (
        SCALARS * program.kinds + step.form.planes * math.prod(step.form.shape)
        for step in program.steps
    )
    return [0, *itertools.accumulate(parts, initial=math.prod(program.shape))]


def finish(
    ops: Any, form: Form, scalars: list[Any], sums: Any, planes: Planes, skipped: list[Any]
) -> list[Any]:
    """The formulas above for one pixel, on the symbols of either code generator."""
    gain, bias, share, keep, *rest = scalars
    new = [gain * sums[0] + bias]
    if rest:
        carry, fresh, offset, retain = rest
        new.append(carry * sums[1] + (fresh * sums[0] + offset))
    if form.activation:
        moment, derivative = form.activation.fast_moments(ops, new[0], planes)
        new = [moment, *(tangent * derivative for tangent in new[1:])]
    if form.adds:
        new = [new[0] * share + skipped[0] * keep, *(t + skipped[1] * retain for t in new[1:])]
    return new


@np.errstate(over="ignore", invalid="ignore")  # _check_range reports both.
def tabulate(
    program: Program,
    images: Array,
    precision: str,
    sweep: Sweep | None,
    window_sum: Callable[[Array, Form], Array] = reference.same_pixel_sum,
) -> Tables:
    """The tables of `images`, on their device. An executor may bring a faster `window_sum`."""
    xp, n, info = namespace(images), len(images), np.finfo(precision)
    where, slots = starts(program), program.slots()
    # The variances after a pool come from sweeps in float64, which read these tables.
    entries = xp.zeros((where[-1], n), "float64" if program.pooled else precision)
    pixels = images.reshape(n, *program.shape).transpose(3, 1, 2, 0).astype(float, order="C")
    unit = _peak(abs(pixels).max(0)[None])
    _check_range(unit**2, unit > 0, "The squared pixels")
    entries[: where[1]] = (pixels * inverse(unit[0])).reshape(-1, n)
    kinds = xp.asarray([1.0, 0.0][: program.kinds])[:, None]
    variance = (pixels * pixels).mean(0) * kinds[:, :, None, None]
    maps = {0: _Map(variance, unit * kinds, xp.full(n, float(info.eps)))}
    doubts, mixes = xp.zeros((2, n)), list[int]()

    for i, step in enumerate(program.steps, 1):
        if sweep and i > 1 and step.sweep > program.steps[i - 2].sweep:
            read = sweep(entries, step.sweep - 1)
            for k in mixes:
                maps[slots[k]] = _mixed(maps[slots[k]], read(k), program.steps[k - 1].form, info)
            mixes.clear()
        source = maps[slots[step.source]]
        if step.form.mixes:
            maps[slots[i]] = source
            mixes.append(i)
            continue
        if step.normalizes:
            size = reference.NORM_FLOOR + source.variance[0].mean((0, 1))
            source = _Map(source.variance / size, source.unit / xp.sqrt(size), source.error)
        variance = reference.affine(window_sum(source.variance, step.form), step)
        skip = maps[slots[step.skip]] if step.form.adds else source
        part, name = entries[where[i] : where[i + 1]], f"At step {i} of {len(slots) - 1}"
        maps[slots[i]] = _fill(part, step, variance, source, skip, doubts, info, name)

    variance, unit, error = maps[slots[-1]]
    _check_range(unit**2, unit > 0, "The kernel's values")
    if entries.dtype != precision:
        entries = entries.clip(-_cap(precision), _cap(precision)).astype(precision)
    key, error = _hash(pixels.reshape(-1, n)), xp.maximum(error, doubts[0])
    return Tables(entries, unit.T, variance[:, 0, 0].T, key, error, doubts[1])


def _mixed(source: _Map, found: Array, form: Form, info: Any) -> _Map:
    """A mix keeps its source's units. Its terms may cancel, which leaves their rounding errors."""
    xp, found = namespace(found), found.clip(0)
    noise = float(info.eps) / form.taps * inverse(_peak(found)[0])
    return _Map(
        found * (source.unit**2)[:, None, None], source.unit, xp.maximum(source.error, noise)
    )


def _fill(
    part: Array,
    step: Step,
    variance: Array,
    source: _Map,
    skip: _Map,
    doubts: Array,
    info: Any,
    name: str,
) -> _Map:
    """Writes one step's part of the tables, from the variances before its activation."""
    xp, form, cap, eps = namespace(part), step.form, _cap(part.dtype), float(info.eps)
    peak, tangent = _peak(variance), len(variance) == 2
    carried = step.weight * source.unit[0] ** 2
    expected = (peak[0] > 0) | ((carried < SMALLEST) & (source.unit[0] > 0) & (step.weight > 0))
    _check_range(peak, expected & (peak >= peak[0]), f"{name}, the variances")
    unit = xp.sqrt(peak)
    to_input = to_output = inverse(unit[0])
    carried = math.sqrt(step.weight / form.taps) * source.unit
    gain = carried[0] * to_input
    # A bias dilutes the error. A large gain brings up pixels that were too faint to hold.
    error = source.error * (1 - step.bias * to_input**2) + gain**2 * math.sqrt(info.tiny)
    stretch = 1.0  # From the true derivative to that of `fast_moments`, for one image.
    if f := form.activation:
        before, top = variance[0], peak[0]
        variance = [f.variance(before), *(v * f.steepness(before) for v in variance[1:])]
        unit = xp.sqrt(_peak(variance := xp.stack(variance)))
        short, steep = f.shortfall(top)
        if tangent:
            short = xp.maximum(short, steep * (steep > TANGENT_TOLERANCE))
        doubts[1] = xp.maximum(doubts[1], short)
        if not bool((doubts[1] < math.inf).all()):
            raise OverflowError(f"{name}, {f} is not finite for its inputs. Use smaller variances.")
        to_output, steepness = inverse(unit[0]), f.steepness(top)
        planes = part[SCALARS * len(peak) :].reshape(*form.shape, form.planes, -1)
        for factor in f.factors(before, to_input, to_output, part.dtype):
            factor = factor.swapaxes(2, 3) if factor.ndim > 3 else factor.clip(0, cap)[:, :, None]
            planes[:, :, : factor.shape[2]], planes = factor, planes[:, :, factor.shape[2] :]
        if tangent:
            near = f.derivative(top * (1 - error - eps).clip(0), top, top)
            loss = abs(steepness - near) * inverse(steepness) * (top > 0)
            doubts[0] = xp.maximum(doubts[0], loss * (loss > TANGENT_TOLERANCE))
        error = (error + eps / 2) * (steepness * top * to_output**2)
        stretch = to_input * unit[0]
    share, keep = math.sqrt(step.share) * unit, math.sqrt(step.keep) * skip.unit
    if form.adds:
        variance = step.share * variance + step.keep * skip.variance
        unit = xp.hypot(share, keep)
    share, keep = share * inverse(unit), keep * inverse(unit) * form.adds
    scalars = [gain, math.sqrt(step.bias) * to_input, share[0], keep[0]]
    if tangent:
        scale = stretch * math.sqrt(step.share) * inverse(unit[1])
        fresh, offset = math.sqrt(step.trained) * carried[0], math.sqrt(step.trained_bias)
        scalars += [scale * carried[1], scale * fresh, scale * offset, keep[1]]
    part[: len(scalars)] = xp.minimum(xp.stack(scalars), cap)
    return _Map(variance, unit, error * share[0] ** 2 + skip.error * keep[0] ** 2)


def _cap(precision: Any) -> float:
    """The largest entry of a table, such that products stay finite."""
    return math.sqrt(np.finfo(precision).max) / 4


def _peak(maps: Array) -> Array:
    return maps.max(1).max(1)  # Axis by axis is several times faster than both at once.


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
