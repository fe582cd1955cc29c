"""A program: the list of steps, all of one form, that computes a network's kernel.

A map holds one covariance per pixel, and for the NTK a second number beside it. Map 0 is the
inputs' pixel products, step i writes map i + 1, and the last map is a single pixel.

Before a pool, a map also holds the covariances of pixel p of one image with pixel p + d of the
other. Those of one offset d make a *slice*: a smaller map, which an ordinary step carries alone.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from nnkernels.networks.activations import Nonlinearity

Offsets = tuple[frozenset[int], frozenset[int]]  # A map's slices: down, by across.
SAME_PIXEL: Offsets = (frozenset([0]), frozenset([0]))
FEW_PLANES = 4  # The most that an activation with a closed form has.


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

    def links(self, offset: int, pools: bool) -> Iterator[tuple[int, "Axis"]]:
        """The input offsets that add to the output's slice at `offset`, each with its window."""
        n, outputs = self.inputs, self.outputs - abs(offset)
        for shift in range(1 - self.size, self.size) if pools else [0]:  # Between the two taps.
            size, gap = self.size - abs(shift), self.stride * offset + shift
            first = self.stride * max(0, -offset) + max(0, -shift) - self.before
            last = first + self.stride * (outputs - 1) + size - 1
            turns = [range((first + g) // n, (last + g) // n + 1) for g in (0, gap)]
            for mine in turns[0] if self.circular else [0]:
                for theirs in turns[1] if self.circular else [0]:
                    d = gap + (mine - theirs) * n
                    before = mine * n + max(0, -d) - first
                    if abs(d) < n and abs(d) - n < before <= last - first:
                        yield d, Axis(n - abs(d), outputs, size, self.stride, before)


class Form(NamedTuple):
    """The part of a step that is compiled. It holds no variance, so sweeps never recompile."""

    down: Axis
    across: Axis
    activation: Nonlinearity | None = None
    adds: bool = False
    pools: bool = False  # The mean is over all pairs of taps, not only the matching ones.
    mixes: bool = False  # A slice is made from other offsets' slices. Nothing follows the mean.
    sliced: bool = False  # It runs once per slice, so its sizes are known only then.

    @property
    def shape(self) -> tuple[int, int]:
        return self.down.outputs, self.across.outputs

    @property
    def taps(self) -> int:
        return int((self.down.size * self.across.size) ** (1 + self.pools))

    @property
    def planes(self) -> int:
        return self.activation.planes if self.activation else 0


@dataclass(frozen=True)
class Step:
    """share * activation(weight * window mean of maps[source] + bias) + keep * maps[skip].

    The activation is optional, and so is the addition, with its `share`. Before the activation,
    the NTK is weight * (its own window mean + trained * the covariance's) + trained_bias.
    """

    form: Form
    source: int
    weight: float = 1.0
    bias: float = 0.0
    skip: int = 0
    share: float = 1.0
    keep: float = 1.0
    trained: int = 0
    trained_bias: float = 0.0
    normalizes: bool = False  # The source is first divided by its mean variance.
    sweep: int = 0  # Steps of one sweep take each slice in turn. Only a later one reads a mix.

    @property
    def reads(self) -> set[int]:
        return {self.source, self.skip} if self.form.adds else {self.source}


@dataclass(frozen=True)
class Program:
    """The steps that turn inputs of `shape` (height, width, channels) into a kernel entry."""

    shape: tuple[int, int, int]
    steps: tuple[Step, ...]
    offsets: tuple[Offsets, ...]  # For each map, the slices that are needed.
    kinds: int  # Numbers per pixel: 1 for the NNGP, and 2 with the NTK.

    @property
    def pooled(self) -> bool:
        return self.steps[-1].sweep > 0 if self.steps else False

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """The height and width of each map."""
        return [self.shape[:2], *(step.form.shape for step in self.steps)]

    @property
    def planes(self) -> int:
        return max((step.form.planes for step in self.steps), default=0)

    @property
    def breadth(self) -> int:
        """About how many numbers one image takes at its largest."""
        sizes = (math.prod(step.form.shape) * max(1, step.form.planes // 4) for step in self.steps)
        return max(math.prod(self.shape[:2]), math.prod(self.shape) // 2, *sizes)

    @property
    def cost(self) -> float:
        """About how many pixel updates one pair takes, in units of a ReLU's."""
        efforts = [1 + self.shape[2] / 8, *(max(1, step.form.planes / 3) for step in self.steps)]
        pixels = (
            math.prod(sum(n - abs(d) for d in some) for n, some in zip(*pair, strict=True))
            for pair in zip(self.shapes, self.offsets, strict=True)
        )
        return self.kinds * sum(a * b for a, b in zip(efforts, pixels, strict=True)) + 8

    def slots(self) -> list[int]:
        """A storage slot for each map, reusing the slots of maps that no later step reads."""
        last_read = {index: i for i, step in enumerate(self.steps) for index in step.reads}
        slots, live = [0], {0}
        for i in range(len(self.steps)):
            needed = {index for index in live if last_read[index] > i}
            taken = {slots[index] for index in needed}
            slots.append(min(set(range(len(taken) + 1)) - taken))
            live = needed | {i + 1}
        return slots
