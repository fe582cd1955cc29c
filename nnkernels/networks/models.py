"""Named networks, with the settings of Xu (2022) and of Fu, Hu and Yu as defaults.

Each remembers its arguments, so a kernel's `set_params(network__depth=9)` rebuilds it.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, ParamSpec

from nnkernels import checks
from nnkernels.networks.activations import NormalizedExp, Relu
from nnkernels.networks.layers import (
    Aggregate,
    Attention,
    AvgPool,
    ChannelNorm,
    Conv,
    Conv1d,
    Dense,
    Flatten,
    GaussianPool,
    GlobalAvgPool,
    GlobalSumPool,
    Layer,
    Pair,
    PositionEmbedding,
    Sequential,
    Sum,
)

__all__ = [
    "cnn_gp",
    "convnet",
    "densenet",
    "gntk",
    "mlp",
    "myrtle",
    "photo_cnn",
    "res_cnn_gp",
    "resnet",
    "resnet_gp",
    "signal_cnn",
    "transformer",
]

_Arguments = ParamSpec("_Arguments")
_RELU = Relu()


class Model(Sequential):
    """A `Sequential` that knows the function that built it, and with which arguments."""

    name: str
    arguments: dict[str, Any]

    def __init__(self, network: Sequential, name: str, arguments: dict[str, Any]) -> None:
        self._set(layers=network.layers, name=name, arguments=arguments)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequential) and self.layers == other.layers

    __hash__ = Sequential.__hash__

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(f'{k}={v!r}' for k, v in self.arguments.items())})"


MODELS: dict[str, Callable[..., Model]] = {}


def _named(build: Callable[_Arguments, Sequential]) -> Callable[_Arguments, Model]:
    @functools.wraps(build)
    def named(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Model:
        network = build(*args, **kwargs)
        call = inspect.signature(build).bind(*args, **kwargs)
        call.apply_defaults()
        return Model(network, build.__name__, dict(call.arguments))

    MODELS[build.__name__] = named
    return named


@_named
def mlp(
    depth: int = 3, *, var_weight: float = 2.0, var_bias: float = 0.01, activation: Layer = _RELU
) -> Sequential:
    """`depth` hidden layers of Dense and activation, then Dense. Images are flattened first."""
    dense = Dense(var_weight=var_weight, var_bias=var_bias)
    return Sequential(Flatten(), [dense, activation] * checks.whole("depth", depth, 0), dense)


def _head(conv: Conv) -> list[Layer]:
    """The sources' read-out, whose var_weight is the convolutions' per tap."""
    height, width = conv.size if isinstance(conv.size, tuple) else (conv.size, conv.size)
    return [Flatten(), Dense(conv.var_weight / (height * width), conv.var_bias)]


@_named
def cnn_gp(
    depth: int = 7,
    *,
    size: int | Pair = 7,
    var_weight: float = 136.71,
    var_bias: float = 7.86,
    activation: Layer = _RELU,
) -> Sequential:
    """The thesis's CNN-GP: `depth` times Conv and activation, then Flatten and Dense.

    `var_weight` is the convolutions'. Dense gets it divided by the number of taps: 2.79.
    """
    conv = Conv(size, var_weight=var_weight, var_bias=var_bias)
    return Sequential([conv, activation] * checks.whole("depth", depth), _head(conv))


@_named
def res_cnn_gp(
    depth: int = 9,
    *,
    size: int | Pair = 4,
    var_weight: float = 116.32,
    var_bias: float = 4.69,
    activation: Layer = _RELU,
) -> Sequential:
    """The thesis's ResCNN-GP: as `cnn_gp`, with a skip around every layer but the last.

    The skips are added after the activation; `Sum` says what that kernel is and is not.
    """
    conv = Conv(size, var_weight=var_weight, var_bias=var_bias)
    blocks = [Sum([], [conv, activation])] * (checks.whole("depth", depth) - 1)
    return Sequential(blocks, conv, activation, _head(conv))


@_named
def convnet(
    depth: int = 26,
    *,
    size: int | Pair = 3,
    var_weight: float = 2.0,
    var_bias: float = 0.0,
    activation: Layer = _RELU,
) -> Sequential:
    """The paper's ConvNet: `cnn_gp` with other defaults. The paper records none; these are ours."""
    return cnn_gp(depth, size=size, var_weight=var_weight, var_bias=var_bias, activation=activation)


@_named
def resnet(
    depth: int = 26, *, var_weight: float = 1.0, var_bias: float = 0.0, activation: Layer = _RELU
) -> Sequential:
    """The ResNet of the paper's released code. `depth` is 6m + 2: 8, 14, 20, 26, ...

    A 3 x 3 stem, then three stages of m two-convolution units with strides 1, 2 and 2, then
    Flatten, Dense, activation and Dense. A stage's first unit has a 1 x 1 convolution as its skip.
    """
    return _three_stages(depth, var_weight, var_bias, activation, first_skip=True)


@_named
def densenet(
    depth: int = 26, *, var_weight: float = 1.0, var_bias: float = 0.0, activation: Layer = _RELU
) -> Sequential:
    """The DenseNet of the paper's released code. `depth` is 6m + 2: 8, 14, 20, 26, ...

    Within a stage h[j] = F(h[0]) + ... + F(h[j-1]), which is `resnet` without the stage's first
    identity skip. It concatenates nothing; use `Concat` for a network that does.
    """
    return _three_stages(depth, var_weight, var_bias, activation, first_skip=False)


@_named
def resnet_gp(
    depth: int = 32, *, var_weight: float = 1.0, var_bias: float = 0.0, activation: Layer = _RELU
) -> Sequential:
    """The ResNet GP of Garriga-Alonso et al. (2019), as their cnn-gp library runs it on MNIST.

    It is `resnet` at depth 32. Their last, unpadded 7 x 7 convolution covers all that is left of a
    28 x 28 image, so it is that network's Flatten and Dense.
    """
    return _three_stages(depth, var_weight, var_bias, activation, first_skip=True)


@_named
def myrtle(
    depth: int = 10, *, var_weight: float = 2.0, var_bias: float = 0.0, activation: Layer = _RELU
) -> Sequential:
    """The Myrtle networks of Shankar et al. (2020), with exact pooling. `depth` is 5, 7 or 10.

    Three stages of 3 x 3 Conv and activation, with `AvgPool(2)` between them, then `GlobalAvgPool`
    and Dense. The stages have 2, 1 and 1 convolutions at depth 5, two each at 7, and three each at
    10. Their most accurate kernels take `activation=nk.NormalizedExp()`, and `nk.ZCA` first.
    """
    stages = {5: (2, 1, 1), 7: (2, 2, 2), 10: (3, 3, 3)}
    if checks.whole("depth", depth) not in stages:
        raise ValueError(f"depth must be 5, 7 or 10, but is {depth}.")
    unit = [Conv(3, var_weight=var_weight, var_bias=var_bias), activation]
    first, second, third = (unit * count for count in stages[depth])
    head = [GlobalAvgPool(), Dense(var_weight=var_weight, var_bias=var_bias)]
    return Sequential(first, AvgPool(2), second, AvgPool(2), third, head)


@_named
def photo_cnn(
    depth: int = 2,
    *,
    size: int = 5,
    sharpness: float = 2.5,
    var_weight: float = 1.0,
    var_bias: float = 0.1,
) -> Sequential:
    """For photographs of 32 to 48 pixels a side, after `Whitener`. It follows Mairal (2016).

    Each of `depth` stages is Conv, `NormalizedExp(sharpness)` and `GaussianPool`, and Flatten ends
    them. The last stage has a filter of `size` and a stride of 6; the others have 3 and 2. Only the
    first has a bias, which keeps a faint window from counting as a strong one of its direction.
    With thousands of images, `size=3` and `var_bias=0` do better.
    """
    first = [(3, GaussianPool(2))] * (checks.whole("depth", depth) - 1)
    layers: list[Layer] = []
    for side, pool in (*first, (size, GaussianPool(6, 3.6))):
        conv = Conv(side, var_weight=var_weight, var_bias=0.0 if layers else var_bias)
        layers += [conv, NormalizedExp(sharpness), pool]
    return Sequential(layers, Flatten(), Dense(var_weight=var_weight))


@_named
def signal_cnn(
    depth: int = 3,
    *,
    size: int = 5,
    growth: int = 1,
    pool: bool = True,
    var_weight: float = 2.0,
    var_bias: float = 0.01,
    activation: Layer = _RELU,
) -> Sequential:
    """For signals: `depth` times Conv1d and activation, then `GlobalAvgPool` and Dense.

    Each layer's dilation is `growth` times the last one's. Without `pool` the network ends in
    Flatten, which is faster but needs signals of one length, and cares where a pattern lies.
    """
    conv = functools.partial(Conv1d, size, var_weight=var_weight, var_bias=var_bias)
    dilations = [checks.whole("growth", growth) ** i for i in range(checks.whole("depth", depth))]
    units = [Sequential(conv(dilation=dilation), activation) for dilation in dilations]
    return Sequential(
        units,
        GlobalAvgPool() if pool else Flatten(),
        Dense(var_weight=var_weight, var_bias=var_bias),
    )


@_named
def transformer(
    depth: int = 2,
    *,
    size: int = 3,
    sharpness: float = 4.0,
    var_position: float = 0.1,
    var_weight: float = 2.0,
    var_bias: float = 0.01,
    activation: Layer = _RELU,
) -> Sequential:
    """For signals: an embedding, `depth` transformer blocks, then `GlobalAvgPool` and Dense.

    The embedding is a Conv1d of this `size` and a `PositionEmbedding(var_position)`. A block has
    two residual branches, each opened by `ChannelNorm`: `Attention`, then Dense, activation, Dense.
    """
    dense = Dense(var_weight=var_weight, var_bias=var_bias)
    embedding = Conv1d(size, var_weight=var_weight, var_bias=var_bias)
    attend = Sum([], [ChannelNorm(), Attention(sharpness, var_weight, var_bias)])
    transform = Sum([], [ChannelNorm(), dense, activation, dense])
    blocks = [attend, transform] * checks.whole("depth", depth)
    return Sequential(
        embedding, PositionEmbedding(var=var_position), blocks, GlobalAvgPool(), dense
    )


@_named
def gntk(
    depth: int = 3,
    *,
    mlp_depth: int = 2,
    mean: bool = False,
    jumps: bool = False,
    var_weight: float = 2.0,
    var_bias: float = 0.0,
    activation: Layer = _RELU,
) -> Sequential:
    """The graph network of Du et al. (2019), whose `NTK` is their graph NTK.

    `depth` blocks, then `GlobalSumPool`. A block is `Aggregate(mean)`, then `mlp_depth` times
    activation and Dense; the first has a Dense after its Aggregate. With `jumps`, their "jumping
    knowledge", the input and every block add their own sum over nodes to the output.

    Their count of layers is `depth` + 1. At the default variances, their kernel is ours times the
    number of channels.
    """
    dense = Dense(var_weight=var_weight, var_bias=var_bias)
    hidden = [activation, dense] * checks.whole("mlp_depth", mlp_depth)
    depth = checks.whole("depth", depth)
    # Lowering takes three calls for each nested block, and its callers need some too.
    if jumps and depth > (deepest := (sys.getrecursionlimit() - 200) // 3):
        raise ValueError(
            f"With jumps, each block nests in the one before, and Python has room for {deepest}. "
            f"Lower depth from {depth}, or raise that limit by sys.setrecursionlimit."
        )
    rest = Sequential(GlobalSumPool())
    for _ in range(depth - 1):
        rest = Sequential(Aggregate(mean), hidden, rest)
        rest = Sequential(Sum(GlobalSumPool(), rest)) if jumps else rest
    blocks = Sequential(Aggregate(mean), dense, hidden, rest)
    return Sequential(Sum([dense, GlobalSumPool()], blocks)) if jumps else blocks


def _three_stages(
    depth: int, var_weight: float, var_bias: float, activation: Layer, first_skip: bool
) -> Sequential:
    units, spare = divmod(checks.whole("depth", depth, 8) - 2, 6)
    if spare:
        raise ValueError(
            f"depth must be 6m + 2, but is {depth}. Try {depth - spare} or {depth - spare + 6}."
        )
    conv = functools.partial(Conv, var_weight=var_weight, var_bias=var_bias)
    unit = Sequential(activation, conv(3), activation, conv(3))
    layers: list[Layer] = [conv(3)]
    for stride in (1, 2, 2):
        main = [conv(3, stride=stride, padding=(1, 1)), activation, conv(3)]
        layers += [activation, Sum(conv(1, stride=stride), main)]
        layers += [Sum([], unit) if j or first_skip else unit for j in range(units - 1)]
    dense = Dense(var_weight=var_weight, var_bias=var_bias)
    return Sequential(layers, Flatten(), dense, activation, dense)
