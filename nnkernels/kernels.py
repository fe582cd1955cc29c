"""The kernel protocol, and the kernel of an infinitely wide network."""

import copy
import dataclasses
from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

from nnkernels import checks, inputs
from nnkernels.arrays import DEVICES, Array, device_namespace, namespace
from nnkernels.engine import blocks
from nnkernels.engine.program import lower
from nnkernels.networks.layers import Layer
from nnkernels.networks.models import MODELS, Model


@dataclass
class Kernel(ABC):
    """The protocol that every kernel follows, and all that estimators know of one.

    Inputs are (n, features), (n, height, width) or (n, height, width, channels), of any real
    dtype, and are taken as given: a uint8 255 is 255. Results are float64. They are CuPy arrays
    if an input is one, and NumPy arrays otherwise.
    """

    def __call__(self, x: Any, y: Any = None) -> Array:
        """The (n, m) matrix of k(x[i], y[j]). Without `y`, the exactly symmetric k(x[i], x[j])."""
        x, y = inputs.batches(x, y, getattr(self, "input_shape", None))
        if x.ndim == 1 or (y is not None and y.ndim == 1):  # An empty list has no input shape.
            return namespace(x, y).zeros((len(x), len(x if y is None else y)))
        return self._gram(x, y)

    def diag(self, x: Any) -> Array:
        """The n values k(x[i], x[i])."""
        x = inputs.batch(x, "x", getattr(self, "input_shape", None))
        return self._diag(x) if x.ndim > 1 else namespace(x).zeros(0)

    @abstractmethod
    def _gram(self, x: Array, y: Array | None) -> Array: ...

    @abstractmethod
    def _diag(self, x: Array) -> Array: ...

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The kernel's arguments and, if `deep`, those of its parts, as in `network__depth`."""
        params = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        for name, part in list(params.items()) if deep else []:
            params |= {f"{name}__{key}": value for key, value in _parameters(part).items()}
        return params

    def set_params(self, **params: Any) -> Self:
        """Changes parameters named as in `get_params`. After an error, none has changed."""
        own = self.get_params(deep=False)
        nested: dict[str, dict[str, Any]] = {}
        for key, value in params.items():
            name, _, inner = key.partition("__")
            if name not in own:
                raise ValueError(f"{type(self).__name__} has no {key!r}. It has {', '.join(own)}.")
            if inner:
                nested.setdefault(name, {})[inner] = value
            else:
                own[name] = value
        for name, changes in nested.items():
            known = _parameters(own[name])
            if unknown := [key for key in changes if key.partition("__")[0] not in known]:
                raise ValueError(
                    f"{name} has no {unknown[0]!r}. It has {', '.join(known) or 'none'}."
                )
            own[name] = _changed(own[name], changes)
        vars(self).update(vars(type(self)(**own)))
        return self

    def __sklearn_clone__(self) -> Self:
        return copy.deepcopy(self)


def _parameters(part: Any) -> dict[str, Any]:
    return part.arguments if isinstance(part, Model) else {}


def _changed(part: Any, changes: dict[str, Any]) -> Any:
    return MODELS[part.name](**part.arguments | changes)


@dataclass
class NNGP(Kernel):
    """The covariance of a network's output over random weights, as its width grows without limit.

    Args:
        network: a `Sequential`, such as `nk.models.cnn_gp()`.
        precision: "float32" or "float64", for the recursion through the layers. float32 errs by
            about 1e-6 at any depth and pixel scale; where it would not, a `PrecisionWarning`
            says so.
        device: "cpu", "cuda", or "auto" for a GPU if CuPy finds one.
        input_shape: (height, width[, channels]), to which flat rows are reshaped.
    """

    network: Layer
    _: KW_ONLY
    precision: str = "float32"
    device: str = "auto"
    input_shape: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.network, Layer):
            raise TypeError(
                f"network must be layers, such as nk.models.cnn_gp(), not {self.network!r:.80}. "
                "nk.Sequential joins a list of layers, and nk.from_spec reads a spec."
            )
        checks.choice("precision", self.precision, ("float32", "float64"))
        checks.choice("device", self.device, DEVICES)
        if (shape := self.input_shape) is not None:
            if not isinstance(shape, list | tuple) or not 1 <= len(shape) <= 3:
                raise ValueError(f"input_shape must be (height, width[, channels]), not {shape!r}.")
            self.input_shape = tuple(checks.whole("Each size in input_shape", n) for n in shape)

    def _gram(self, x: Array, y: Array | None) -> Array:
        program = lower(self.network, x.shape[1:])
        return blocks.gram(program, x, y, self.precision, device_namespace(self.device))

    def _diag(self, x: Array) -> Array:
        return blocks.diagonal(lower(self.network, x.shape[1:]), x, device_namespace(self.device))
