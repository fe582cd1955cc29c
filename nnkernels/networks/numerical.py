"""Activations with no closed form, through the Hermite series of hermite.py."""

import functools
import itertools
import reprlib
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np

from nnkernels import checks
from nnkernels.arrays import Array, namespace
from nnkernels.networks import hermite
from nnkernels.networks.activations import Nonlinearity, Planes, correlation, inverse, product


class _Numerical(Nonlinearity):
    terms: ClassVar[int] = 8

    @property
    def series(self) -> hermite.Series:
        return _expand(self)

    @property
    def planes(self) -> int:
        return 1 + len(self.series.powers)

    @property
    def recipe(self) -> str:
        return repr(self.series.powers)

    def _locate(self, var: Array) -> tuple[Array, Array, Array]:
        """The table's row below each variance, the share of the next row, and the size."""
        xp, log_size = namespace(var), namespace(var).asarray(self.series.log_size)
        place = (xp.log(xp.clip(var, 1e-300, 1e308)) / 2 + hermite.REACH) / hermite.STEP
        row = place.astype(int).clip(0, len(log_size) - 2)
        below = log_size[row]
        size = xp.exp(below + (place - row) * (log_size[row + 1] - below)) * (var > 0)
        return row, xp.clip(place - row, 0, 1), size

    def _coefficients(self, var: Array, unit: Any = 1.0, dtype: Any = float) -> Array:
        """The weighted coefficients times `unit`, on a new last axis."""
        xp, (row, share, size) = namespace(var), self._locate(var)
        shape = xp.asarray(self.series.single if dtype == np.float32 else self.series.shape)
        values, above = shape.take(row, 0), shape.take(row + 1, 0)
        values *= (size * unit * (1 - share)).astype(dtype)[..., None]
        above *= (size * unit * share).astype(dtype)[..., None]
        values += above
        values[..., 0] += self.series.at_zero * unit
        return values

    def _squares(self, var: Array, kind: int) -> Array:
        """The sum of the squared `_coefficients`, each times its power if `kind` is 1."""
        xp, (row, t, size) = namespace(var), self._locate(var)
        own, mixed = xp.asarray(self.series.squares[kind])
        total = (1 - t) ** 2 * own[row] + 2 * t * (1 - t) * mixed[row] + t * t * own[row + 1]
        first = xp.asarray(self.series.shape[:, 0])
        mean = self.series.at_zero + size * ((1 - t) * first[row] + t * first[row + 1])
        return total * size * size + (1 - kind) * mean * mean

    def moment(self, cov: Array, var1: Array, var2: Array) -> Array:
        rho, terms = correlation(cov, var1, var2)[0], self._terms(var1, var2)
        return sum(term * rho**k for k, term in terms)

    def derivative(self, cov: Array, var1: Array, var2: Array) -> Array:
        (rho, a), terms = correlation(cov, var1, var2), self._terms(var1, var2)
        return sum(k * term * rho ** (k - 1) for k, term in terms if k) * inverse(a)

    def _terms(self, var1: Array, var2: Array) -> Any:
        first, second = self._coefficients(var1), self._coefficients(var2)
        return ((k, first[..., j] * second[..., j]) for j, k in enumerate(self.series.powers))

    def variance(self, var: Array) -> Array:
        return self._squares(var, 0)

    def steepness(self, var: Array) -> Array:
        return self._squares(var, 1) * inverse(var)

    def shortfall(self, var: Array) -> Array:
        return namespace(var).asarray(self.series.error)[:, self._locate(var)[0] + 1]

    def factors(self, var: Array, to_input: Array, to_output: Array, dtype: Any) -> list[Array]:
        to_rho = inverse(namespace(var).sqrt(var) * to_input)
        return [self._coefficients(var, to_output, dtype), to_rho]

    def fast_moments(self, ops: Any, cov: Any, planes: Planes) -> tuple[Any, Any]:
        # Term k = 2m + 1 or 2m + 2 is summed with (rho^2)^m, and gets its other factors at the end.
        powers, floor = self.series.powers, 1e-15  # Smaller numbers would turn subnormal.
        to_rho = product(planes, len(powers))
        rho = ops.maximum(ops.minimum(cov * to_rho, 1.0), -1.0)
        square = leap = ops.maximum(rho * rho, floor)
        sums, slopes, power, reached, length = [0.0, 0.0], [0.0, 0.0], 1.0, 0, 1
        for m, group in itertools.groupby(powers[1:], lambda k: (k - 1) // 2):
            if m - reached > length:
                leap, length = ops.maximum(leap * leap, floor), 2 * length
            if m:
                power, reached = ops.maximum(leap * power, floor), m
            for k in group:
                term = product(planes, powers.index(k))
                sums[k % 2] = term * power + sums[k % 2]
                slopes[k % 2] = term * power * float(k) + slopes[k % 2]
        moment = square * sums[0] + rho * sums[1] + product(planes, 0)
        return moment, (rho * slopes[0] + slopes[1]) * to_rho


@functools.lru_cache(8)
def _expand(layer: _Numerical) -> hermite.Series:
    return hermite.expand(layer.pointwise, layer.terms)


@dataclass(frozen=True)
class Tanh(_Numerical):
    """tanh u, computed as `Activation` is."""

    def pointwise(self, u: Array) -> Array:
        return np.tanh(u)


@dataclass(frozen=True)
class Sigmoid(_Numerical):
    """1 / (1 + exp(-u)), computed as `Activation` is."""

    def pointwise(self, u: Array) -> Array:
        return (1 + np.tanh(u / 2)) / 2


@dataclass(frozen=True)
class Elu(_Numerical):
    """u above zero and `alpha` (exp(u) - 1) below, computed as `Activation` is."""

    alpha: float = 1.0

    def __post_init__(self) -> None:
        self._set(alpha=checks.real("The alpha of Elu", self.alpha))

    def pointwise(self, u: Array) -> Array:
        return np.maximum(u, 0) + self.alpha * np.expm1(np.minimum(u, 0))


@dataclass(frozen=True, eq=False)
class Activation(_Numerical):
    """Any function of one number, through its Hermite series: `Activation(scipy.special.erf)`.

    For a function that bends only near zero, as tanh, ELU and softplus do, K' is within 1e-6 of
    the variance of f(u), at either precision, while u's variance is at most 1,000. The NTK's factor
    is within 1e-4, or 1e-3 if the slope jumps. Both errors are estimated for your function and
    inputs, and a `PrecisionWarning` tells of any above 1e-4, or for the NTK 3e-3.

    A kernel that holds your function cannot be saved.

    Args:
        function: takes a NumPy array, or else one float. Its derivative is not needed.
        terms: how many terms of the series are taken one by one, up to 256. The rest are summed
            by a quadrature. Raise it for a function that oscillates, or bends far from zero.
    """

    function: Callable[[Any], Any]
    _: KW_ONLY
    terms: int = 8  # type: ignore[misc]

    def __post_init__(self) -> None:
        if isinstance(self.function, type) and issubclass(self.function, Nonlinearity):
            raise TypeError(f"{self.function.__name__} is a layer itself. Leave out Activation.")
        if not callable(self.function):
            raise TypeError(
                f"Activation takes a Python function, such as np.tanh, not "
                f"{reprlib.repr(self.function)}. A spec can name only the built-in activations."
            )
        self._set(terms=checks.whole("terms", self.terms, 8))
        if self.terms > 256:
            raise ValueError(f"terms must be at most 256, but is {self.terms}.")
        probe = np.array([-2.0, -0.3, 0.5, 1.0, 3.0])
        with np.errstate(all="ignore"):
            together, apart = self.pointwise(probe), [self.pointwise(u) for u in probe[:, None]]
        if not np.isfinite(together).all():
            raise ValueError(f"At {probe}, the function gives {together}. It must be finite.")
        if not np.allclose(together, np.concatenate(apart)):
            raise ValueError(
                "The function must act on each number alone, and the same way each time. Softmax "
                "and the like have no such kernel; nk.LayerNorm() normalises."
            )
        self._set(_values=together.tobytes())

    def _key(self) -> tuple[Any, ...]:
        # One function may give other values later, if it reads a global. Not all can be hashed.
        return id(self.function), self.terms, vars(self)["_values"]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Activation) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def pointwise(self, u: Array) -> Array:
        flat = np.resize(u, max(u.size, 2))  # Older NumPy lets math.tanh take one entry, but warns.
        try:
            values = np.asarray(self.function(flat.copy()))
        except (TypeError, ValueError):  # It takes one number, as math.tanh does.
            values = np.array([self._at(v) for v in flat.tolist()])
        if values.size != flat.size or values.dtype.kind not in "biuf":
            raise ValueError("The function must give one real number for each that it takes.")
        return values.astype(float).ravel()[: u.size].reshape(u.shape)

    def _at(self, u: float) -> Any:
        try:
            return self.function(u)
        except OverflowError:  # Where NumPy gives infinity. The table reaches far beyond most uses.
            return np.inf
