"""The reference executor: whole float64 arrays, NumPy or CuPy, and the textbook formulas."""

from nnkernels.arrays import Array, namespace
from nnkernels.engine.program import Axis, Program, Step


def gram(program: Program, x: Array, y: Array) -> Array:
    """The (n, m) kernel matrix. It holds n * m maps at once, so it suits small batches."""
    xp = namespace(x)
    x, y = (v.reshape(len(v), *program.shape).astype(float).transpose(1, 2, 0, 3) for v in (x, y))
    x, y = x[:, :, :, None], y[:, :, None, :]
    # Each map is three arrays of shape (height, width, n or 1, m or 1): covariance and variances.
    slots = program.slots()
    maps = {0: [(x * y).mean(-1), (x * x).mean(-1), (y * y).mean(-1)]}
    for step, target in zip(program.steps, slots[1:], strict=True):
        new = [affine(v, step) for v in maps[slots[step.source]]]
        if f := step.form.activation:
            new = [f.moment(*new), f.variance(new[1]), f.variance(new[2])]
        if step.form.adds:
            skipped = maps[slots[step.skip]]
            new = [step.share * a + step.keep * b for a, b in zip(new, skipped, strict=True)]
        maps[target] = new
    cov, var, _ = maps[slots[-1]]
    return xp.where((x == y).all(axis=(0, 1, 4)), var[0, 0], cov[0, 0])


def affine(maps: Array, step: Step) -> Array:
    """weight * window mean + bias, along the first two axes."""
    sums = _slide(_slide(maps, step.form.down).swapaxes(0, 1), step.form.across).swapaxes(0, 1)
    return step.weight / step.form.taps * sums + step.bias


def _slide(maps: Array, axis: Axis) -> Array:
    if axis.trivial:
        return maps
    xp = namespace(maps)
    if axis.circular:
        padded = maps[(xp.arange(axis.span) - axis.before) % axis.inputs]
    else:
        padded = xp.zeros_like(maps, shape=(axis.before + axis.inputs + axis.span, *maps.shape[1:]))
        padded[axis.before : axis.before + axis.inputs] = maps
    return sum(padded[tap :: axis.stride][: axis.outputs] for tap in range(axis.size))
