"""Lowering: a network and an input shape become a program.

Shapes, padding and validity are settled here, and so is where pooling needs slices.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from nnkernels.engine.program import SAME_PIXEL, Axis, Form, Offsets, Program, Step
from nnkernels.networks.activations import Nonlinearity
from nnkernels.networks.layers import (
    AvgPool,
    Concat,
    Conv,
    Dense,
    Flatten,
    GlobalAvgPool,
    Identity,
    Layer,
    LayerNorm,
    SamePixelPool,
    Sequential,
    Sum,
    Window,
)

WIDE_POOL = 16  # A pool of more pixels takes one axis at a time, which keeps its sums short.


def lower(network: Layer, shape: tuple[int, ...], tangent: bool = False) -> Program:
    """The program of `network` on inputs of shape (features,) or (height, width, channels)."""
    network = Sequential(network)
    flat = len(shape) == 1 or network.layers[:1] == (Flatten(),)
    height, width, channels = (1, 1, math.prod(shape)) if flat else shape
    lowering = _Lowering()
    result = lowering.apply(network, _Value(0, (height, width), len(shape) == 1, "the raw input"))
    if result.shape != (1, 1):
        raise ValueError(
            f"The network ends in a {result.shape[0]} x {result.shape[1]} map and never reduces "
            "to one number. End it with nk.Flatten() or nk.GlobalAvgPool(), and nk.Dense()."
        )
    steps = _in_sweeps(lowering.steps)
    return Program((height, width, channels), tuple(steps), tuple(_offsets(steps)), 1 + tangent)


def _offsets(steps: list[Step]) -> list[Offsets]:
    """The slices of each map that the result depends on, found from the end backwards."""
    needed = [SAME_PIXEL] * (len(steps) + 1)

    def need(index: int, more: Any) -> None:
        needed[index] = needed[index][0].union(more[0]), needed[index][1].union(more[1])

    for i, step in reversed(list(enumerate(steps, 1))):
        form = step.form
        if form.pools or needed[i] != SAME_PIXEL:
            axes = zip((form.down, form.across), needed[i], strict=True)
            need(
                step.source,
                [{d for e in own for d, _ in a.links(e, form.pools)} for a, own in axes],
            )
        if form.adds:
            need(step.skip, needed[i])
    return needed


def _in_sweeps(steps: list[Step]) -> list[Step]:
    """Gives each window that mixes slices a step of its own, and sorts the steps into sweeps."""
    split: list[Step] = []
    renamed, ready = [0], [0]  # Each old map's new number; the sweep that may read each new map.

    def append(step: Step) -> None:
        split.append(replace(step, sweep=max(ready[index] for index in step.reads)))
        ready.append(split[-1].sweep + step.form.mixes)

    for step, offsets in zip(steps, _offsets(steps)[1:], strict=True):
        form, source = step.form._replace(sliced=offsets != SAME_PIXEL), renamed[step.source]
        irregular = any(axis.stride > 1 or (axis.circular and axis.size > 1) for axis in form[:2])
        if form.pools or (form.sliced and irregular):
            append(Step(Form(form.down, form.across, pools=form.pools, mixes=True), source))
            down, across = (Axis(n, n) for n in form.shape)
            form, source = form._replace(down=down, across=across, pools=False), len(split)
        append(replace(step, form=form, source=source, skip=renamed[step.skip]))
        renamed.append(len(split))
    order = sorted(range(len(split)), key=lambda i: split[i].sweep)
    moved = {0: 0} | {old + 1: new + 1 for new, old in enumerate(order)}
    return [replace(s := split[i], source=moved[s.source], skip=moved[s.skip]) for i in order]


class _Value(NamedTuple):
    """What flows between layers while lowering."""

    map: int
    shape: tuple[int, int]
    flat: bool
    not_gaussian: str | None  # What the value is, if it cannot feed an activation.
    private: bool = False  # Only the next layer reads it, so that layer may join its step.


class _Lowering:
    def __init__(self) -> None:
        self.steps: list[Step] = []

    def apply(self, layer: Layer, value: _Value) -> _Value:
        match layer:
            case Sequential():
                for inner in layer.layers:
                    value = self.apply(inner, value)
                return value
            case Identity():
                return value
            case Conv() | AvgPool() | SamePixelPool():
                if value.flat:
                    name = type(layer).__name__
                    raise ValueError(
                        f"{name} needs images, but its input is flat rows. Pass arrays of shape "
                        "(n, height, width[, channels]), or give the kernel input_shape=(height, "
                        f"width, channels), and put Flatten after the last {name}."
                    )
                down, across = _axis(layer, value.shape, 0), _axis(layer, value.shape, 1)
                if isinstance(layer, AvgPool):
                    return self.pool(value, down, across)
                value = self.append(value, Step(Form(down, across), value.map))
                if isinstance(layer, Conv):
                    return self.apply(Dense(layer.var_weight, layer.var_bias), value)
                return value._replace(not_gaussian=None)
            case GlobalAvgPool():
                down, across = (Axis(n, 1, size=n) for n in value.shape)
                return self.pool(value, down, across)._replace(flat=True)
            case Dense():
                value, step = self.reopen(value)
                weight, bias = (
                    layer.var_weight * step.weight,
                    layer.var_weight * step.bias + layer.var_bias,
                )
                step = replace(
                    step,
                    weight=weight,
                    bias=bias,
                    trained=step.trained + 1,
                    trained_bias=layer.var_weight * step.trained_bias + bias,
                )
                return self.append(value, step)._replace(not_gaussian=None)
            case LayerNorm():
                value, step = self.reopen(value._replace(private=False))
                return self.append(value, replace(step, normalizes=True))
            case Nonlinearity():
                name = type(layer).__name__
                if value.not_gaussian:
                    raise ValueError(
                        f"The activation {name} needs a Gaussian input, but gets "
                        f"{value.not_gaussian}. Put a Dense or Conv before it."
                    )
                value, step = self.reopen(value)
                value = self.append(value, replace(step, form=step.form._replace(activation=layer)))
                return value._replace(not_gaussian=f"the output of {name}")
            case Flatten():
                if value.shape != (1, 1):
                    down, across = (Axis(n, 1, size=n) for n in value.shape)
                    value = self.append(value, Step(Form(down, across), value.map))
                return value._replace(flat=True, not_gaussian="the output of Flatten")
            case Sum():
                return self.join(layer, [1.0] * len(layer.branches), value)
            case Concat():
                widths = layer.weights or [1.0] * len(layer.branches)
                value = self.join(layer, [width / sum(widths) for width in widths], value)
                return value._replace(not_gaussian="the output of Concat")
        raise TypeError(f"{layer!r} is not a layer that nnkernels can compute.")

    def append(self, value: _Value, step: Step) -> _Value:
        self.steps.append(step)
        return value._replace(map=len(self.steps), shape=step.form.shape, private=True)

    def pool(self, value: _Value, down: Axis, across: Axis) -> _Value:
        if down.size * across.size > WIDE_POOL and min(down.size, across.size) > 1:
            value = self.pool(value, down, Axis(across.inputs, across.inputs))
            down = Axis(down.outputs, down.outputs)
        pools = down.size * across.size > 1
        return self.append(value, Step(Form(down, across, pools=pools), value.map))

    def reopen(self, value: _Value, to_add: bool = False) -> tuple[_Value, Step]:
        """Takes back the step that made `value` if more can join it, or else starts a new one."""
        if value.private:
            form = self.steps[-1].form
            if not form.adds and (to_add or not form.activation):
                return value, self.steps.pop()
        down, across = (Axis(n, n) for n in value.shape)
        return value, Step(Form(down, across), value.map)

    def join(self, layer: Sum | Concat, shares: list[float], value: _Value) -> _Value:
        # Short branches go first, so that each addition joins the last step of a longer one.
        branches = sorted(zip(layer.branches, shares, strict=True), key=lambda b: len(b[0].layers))
        shared = value._replace(private=False)
        total, keep = self.apply(branches[0][0], shared), branches[0][1]
        for branch, share in branches[1:]:
            term = self.apply(branch, shared)
            if (term.shape, term.flat) != (total.shape, total.flat):
                shapes = ["flat" if v.flat else "{} x {}".format(*v.shape) for v in (total, term)]
                raise ValueError(
                    f"The branches of {type(layer).__name__} have different shapes: {shapes[0]} "
                    f"and {shapes[1]}. Give them the same strides and padding; a skip can take "
                    "a Conv(1, stride=...)."
                )
            term, step = self.reopen(term, to_add=True)
            form = step.form._replace(adds=True)
            step = replace(step, form=form, skip=total.map, share=share, keep=keep)
            cause = term.not_gaussian or total.not_gaussian
            total, keep = self.append(term, step)._replace(not_gaussian=cause), 1.0
        return total


def _axis(conv: Window, shape: tuple[int, int], axis: int) -> Axis:
    def own(setting: Any) -> Any:
        return setting[axis] if isinstance(setting, tuple) else setting

    inputs, size, stride = shape[axis], own(conv.size), own(conv.stride)
    padding: Any = conv.padding
    if padding in ("same", "circular"):
        total = max((-(-inputs // stride) - 1) * stride + size - inputs, 0)
        before, after = total // 2, total - total // 2
    elif padding == "valid":
        before, after = 0, 0
    else:
        before, after = own(padding) if isinstance(padding[0], tuple) else padding
    if size > before + inputs + after:
        raise ValueError(
            f"A {type(conv).__name__} window of size {conv.size} is larger than its {shape[0]} x "
            f'{shape[1]} input with padding={padding!r}. Use padding="same", a smaller window or '
            "fewer layers."
        )
    outputs = (before + inputs + after - size) // stride + 1
    return Axis(inputs, outputs, size, stride, before, padding == "circular")
