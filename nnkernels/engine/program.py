"""Lowering: a network and an input shape become a list of steps, all of one form.

A map holds one covariance per pixel. Map 0 is the inputs' pixel products, step i writes map
i + 1, and the last map is a single number. Shapes, padding and validity are settled here.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from nnkernels.networks.activations import Nonlinearity
from nnkernels.networks.layers import Concat, Conv, Dense, Flatten, Identity, Layer, Sequential, Sum


class Axis(NamedTuple):
    """A window sliding along one axis. Output i sums `size` inputs from i * stride - before."""

    inputs: int
    outputs: int
    size: int = 1
    stride: int = 1
    before: int = 0
    circular: bool = False

    @property
    def span(self) -> int:
        """How many positions of the padded axis the windows cover."""
        return (self.outputs - 1) * self.stride + self.size

    @property
    def trivial(self) -> bool:
        return self == Axis(self.inputs, self.inputs, circular=self.circular)


class Form(NamedTuple):
    """The part of a step that is compiled. It holds no variance, so sweeps never recompile."""

    down: Axis
    across: Axis
    activation: Nonlinearity | None = None
    adds: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return self.down.outputs, self.across.outputs

    @property
    def taps(self) -> int:
        return self.down.size * self.across.size

    @property
    def planes(self) -> int:
        return self.activation.planes if self.activation else 0


@dataclass(frozen=True)
class Step:
    """share * activation(weight * window mean of maps[source] + bias) + keep * maps[skip].

    The activation is optional, and so is the addition, with its `share`.
    """

    form: Form
    source: int
    weight: float = 1.0
    bias: float = 0.0
    skip: int = 0
    share: float = 1.0
    keep: float = 1.0

    @property
    def reads(self) -> set[int]:
        return {self.source, self.skip} if self.form.adds else {self.source}


@dataclass(frozen=True)
class Program:
    """The steps that turn inputs of `shape` (height, width, channels) into a kernel entry."""

    shape: tuple[int, int, int]
    steps: tuple[Step, ...]

    @property
    def sizes(self) -> list[int]:
        """The number of pixels in each map."""
        return [math.prod(self.shape[:2]), *(math.prod(step.form.shape) for step in self.steps)]

    @property
    def breadth(self) -> int:
        """About how many numbers one image takes at its largest."""
        return max(*self.sizes, math.prod(self.shape) // 2)

    @property
    def cost(self) -> float:
        """About how many pixel updates one pair takes."""
        return sum(self.sizes) + math.prod(self.shape) / 8 + 8

    def slots(self, in_place: bool = True) -> list[int]:
        """A storage slot for each map, reusing the slots of maps that no later step reads."""
        last_read = {index: i for i, step in enumerate(self.steps) for index in step.reads}
        slots, live = [0], {0}
        for i in range(len(self.steps)):
            needed = {index for index in live if last_read[index] > i}
            taken = {slots[index] for index in (needed if in_place else live)}
            slots.append(min(set(range(len(taken) + 1)) - taken))
            live = needed | {i + 1}
        return slots


def lower(network: Layer, shape: tuple[int, ...]) -> Program:
    """The program of `network` on inputs of shape (features,) or (height, width, channels)."""
    network = Sequential(network)
    flat = len(shape) == 1 or network.layers[:1] == (Flatten(),)
    height, width, channels = (1, 1, math.prod(shape)) if flat else shape
    lowering = _Lowering()
    result = lowering.apply(network, _Value(0, (height, width), len(shape) == 1, "the raw input"))
    if result.shape != (1, 1):
        raise ValueError(
            f"The network ends in a {result.shape[0]} x {result.shape[1]} map and never reduces "
            "to one number. End it with nk.Flatten() and nk.Dense()."
        )
    return Program((height, width, channels), tuple(lowering.steps))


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
            case Conv():
                if value.flat:
                    raise ValueError(
                        "Conv needs images, but its input is flat rows. Pass arrays of shape (n, "
                        "height, width[, channels]), or give the kernel input_shape=(height, "
                        "width, channels), and put Flatten after the last Conv."
                    )
                form = Form(_axis(layer, value.shape, 0), _axis(layer, value.shape, 1))
                value = self.append(value, Step(form, value.map, layer.var_weight, layer.var_bias))
                return value._replace(not_gaussian=None)
            case Dense():
                value, step = self.reopen(value)
                weight, bias = (layer.var_weight * v for v in (step.weight, step.bias))
                step = replace(step, weight=weight, bias=bias + layer.var_bias)
                return self.append(value, step)._replace(not_gaussian=None)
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


def _axis(conv: Conv, shape: tuple[int, int], axis: int) -> Axis:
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
            f"A Conv filter of size {conv.size} is larger than its {shape[0]} x {shape[1]} input "
            f'with padding={padding!r}. Use padding="same", a smaller filter or fewer layers.'
        )
    outputs = (before + inputs + after - size) // stride + 1
    return Axis(inputs, outputs, size, stride, before, padding == "circular")
