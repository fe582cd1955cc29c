"""The reference executor: whole float64 arrays, NumPy or CuPy, and the textbook formulas.

A map has the axes (kind, row, column, other row, other column, n, m). Kind 0 is the covariance and
kind 1 the NTK. Where only matching pixels are needed, the other row and column have length 1.
"""

from nnkernels.arrays import Array, namespace
from nnkernels.engine.program import SAME_PIXEL, Axis, Form, Program, Step

NORM_FLOOR = 1e-12  # What LayerNorm adds to the variance.


def gram(program: Program, x: Array, y: Array) -> Array:
    """The (kinds, n, m) kernel matrices. It holds n * m maps at once, so it suits small batches."""
    xp, slots = namespace(x), program.slots()
    x, y = (v.reshape(len(v), *program.shape).astype(float).transpose(1, 2, 0, 3) for v in (x, y))
    x, y = x[:, :, :, None], y[:, :, None, :]
    pairs = [(x, y), (x, x), (y, y)]  # Each image with itself gives the variances.
    maps = {0: [_products(program, a, b) for a, b in pairs]}
    for step, target, offsets in zip(program.steps, slots[1:], program.offsets[1:], strict=True):
        form, crossed, new = step.form, offsets != SAME_PIXEL, maps[slots[step.source]]
        if step.normalizes:
            a, b = (xp.sqrt(NORM_FLOOR + _matching(v)[0].mean((0, 1))) for v in new[1:])
            new = [new[0] / a / b, new[1] / a / a, new[2] / b / b]
        new = [affine(_window_sum(v, form, crossed), step) for v in new]
        if f := form.activation:
            a, b = (xp.maximum(_matching(v)[0], 0) for v in new[1:])
            for v, (first, second) in zip(new, [(a, b), (a, a), (b, b)], strict=True):
                second = second[None, None, :, :, 0, 0] if crossed else second
                itself = first is second
                if program.kinds == 2:
                    v[1] *= f.steepness(first) if itself else f.derivative(v[0], first, second)
                v[0] = f.variance(first) if itself else f.moment(v[0], first, second)
        if form.adds:
            skipped = (v if crossed else _matching(v) for v in maps[slots[step.skip]])
            new = [step.share * a + step.keep * b for a, b in zip(new, skipped, strict=True)]
        maps[target] = new
    between, within, _ = (v[:, 0, 0, 0, 0] for v in maps[slots[-1]])
    return xp.where((x == y).all(axis=(0, 1, 4)), within, between)


def _products(program: Program, x: Array, y: Array) -> Array:
    x = x[:, :, None, None]
    y = y[:, :, None, None] if program.offsets[0] == SAME_PIXEL else y[None, None]
    cov = namespace(x).einsum("...c,...c->...", x, y) / program.shape[2]
    return namespace(x).stack([cov, 0 * cov][: program.kinds])


def _matching(maps: Array) -> Array:
    """The part of a map in which both images' pixels are the same."""
    if maps.shape[3:5] == (1, 1):
        return maps
    return namespace(maps).einsum("kijijnm->kijnm", maps)[:, :, :, None, None]


def affine(sums: Array, step: Step) -> Array:
    """A step's values before its activation, from its window sums, with kinds on the first axis."""
    new = step.weight / step.form.taps * sums
    new[1:] += step.trained * new[0] + step.trained_bias
    new[0] += step.bias
    return new


def _window_sum(maps: Array, form: Form, crossed: bool) -> Array:
    if not (crossed or form.pools):
        return same_pixel_sum(_matching(maps), form)
    for k, axis in ((1, form.down), (2, form.across)):
        for together in [(k,), (k + 2,)] if form.pools else [(k, k + 2)]:
            maps = _slide(maps, axis, together)
    return maps if crossed else _matching(maps)


def same_pixel_sum(maps: Array, form: Form) -> Array:
    """The window sums along the second and third axes."""
    return _slide(_slide(maps, form.down, (1,)), form.across, (2,))


def _slide(maps: Array, axis: Axis, together: tuple[int, ...]) -> Array:
    """Sums a window that moves along these axes of `maps` at once."""
    if axis.trivial:
        return maps
    xp = namespace(maps)
    for k in together:
        if axis.circular:
            maps = maps.take((xp.arange(axis.span) - axis.before) % axis.inputs, k)
        else:
            after = max(0, axis.span - axis.before - axis.inputs)
            maps = xp.pad(
                maps, [(axis.before, after) if i == k else (0, 0) for i in range(maps.ndim)]
            )
    reach = axis.span - axis.size + 1
    taps = (slice(tap, tap + reach, axis.stride) for tap in range(axis.size))
    return sum(
        maps[tuple(t if i in together else slice(None) for i in range(maps.ndim))] for t in taps
    )
