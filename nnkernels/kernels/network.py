"""The kernels of an infinitely wide network."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Self

from nnkernels import checks, inputs
from nnkernels.arrays import Array, device_namespace
from nnkernels.engine import blocks
from nnkernels.engine.lowering import lower
from nnkernels.kernels.base import Elementary
from nnkernels.networks import parameters
from nnkernels.networks.layers import Layer


@dataclass(repr=False)
class _NetworkKernel(Elementary):
    _tangent: ClassVar[bool]
    network: Layer
    _: KW_ONLY
    precision: str = "float32"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.network, Layer):
            raise TypeError(
                f"network must be layers, such as nk.models.cnn_gp(), not {self.network!r:.80}. "
                "nk.Sequential joins a list of layers, and nk.from_spec reads a spec."
            )
        checks.choice("precision", self.precision, ("float32", "float64"))

    def _gram(self, x: Array, y: Array | None) -> Array:
        return self._matrices(x, y, 1)[0]

    def _matrices(self, x: Array, y: Array | None, kinds: int, kept: Any = None) -> Array:
        program, xp = lower(self.network, x.shape[1:], self._tangent), device_namespace(self.device)
        return blocks.gram(program, x, y, self.precision, xp, kinds, kept)

    def _against(self, x: Array) -> Callable[[Array | None], Array]:
        if type(self).__call__ is not Elementary.__call__:  # A user's subclass has its own values.
            return super()._against(x)
        kept: list[Any] = []
        return lambda y: self._matrices(*inputs.batches(x, y, self.input_shape), 1, kept)[0]

    def _diag(self, x: Array) -> Array:
        program = lower(self.network, x.shape[1:], self._tangent)
        return blocks.diagonal(program, x, device_namespace(self.device))

    def _cost(self, x: Array, y: Array | None) -> float:
        shape = inputs.batches(x, y, self.input_shape)[0].shape[1:]
        return lower(self.network, shape, self._tangent).cost if shape else 0

    def _inner(self, name: str) -> dict[str, Any]:
        return parameters.get(self.network) if name == "network" else {}

    def _with_inner(self, name: str, changes: dict[str, Any]) -> Layer:
        return parameters.change(self.network, changes)

    def tunable_params(self) -> list[str]:
        return [f"network__{name}" for name in parameters.VARIANCES]

    def to_spec(self) -> dict[str, Any]:
        return super().to_spec() | {"network": parameters.describe(self.network)}

    @classmethod
    def _read(cls, params: dict[str, Any]) -> Self:
        return cls(parameters.restore(params.pop("network")), **params)


class NNGP(_NetworkKernel):
    """The covariance of a network's output over random weights, as its width grows without limit.

    A named model's arguments are parameters of the kernel, as in `network__depth`. Any other
    network has `network__var_weight` and `network__var_bias`: each is the largest among the
    layers, and setting it scales all the layers' together.

    Args:
        network: a `Sequential`, such as `nk.models.cnn_gp()`.
        precision: "float32" or "float64", for the recursion through the layers. float32 errs by
            about 1e-6 at any depth and pixel scale; where it would not, a `PrecisionWarning`
            says so.
        device: "cpu", "cuda", or "auto" for a GPU if CuPy finds one.
        input_shape: (height, width[, channels]), to which flat rows are reshaped.
    """

    _tangent = False


class NTK(_NetworkKernel):
    """The neural tangent kernel: the product of the output's gradients in all weights and biases.

    Those are standard normal, and each layer scales its own (Jacot et al., 2018). The kernel
    governs how gradient descent trains the infinitely wide network; see `GradientDescent`.

    The arguments and parameters are those of `NNGP`. A kink, as in ReLU, turns a rounding error
    into its square root, so between nearly identical inputs float32 errs by up to about 1e-3 and
    float64 by 1e-7. Identical inputs are free of that.
    """

    _tangent = True

    @property
    def nngp(self) -> NNGP:
        """The NNGP kernel of the same network."""
        return NNGP(**self.get_params(deep=False))

    def both(self, x: Any, y: Any = None) -> tuple[Array, Array]:
        """The NNGP matrix and the NTK matrix, in the time of the NTK alone."""
        x, y = inputs.batches(x, y, self.input_shape)
        if inputs.shapeless(x, y):
            return self(x, y), self(x, y)
        nngp, ntk = self._matrices(x, y, 2)
        return nngp, ntk
