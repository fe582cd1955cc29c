"""Activations. Everything the library knows about one is in its class.

Throughout, u and v are centred, jointly Gaussian inputs of the activation f.
"""

import functools
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev

from nnkernels.arrays import Array, namespace
from nnkernels.networks.layers import Layer


@dataclass(frozen=True)
class Nonlinearity(Layer, ABC):
    """Base class of activations: K' = E[f(u) f(v)].

    `moment` is the textbook formula, which the reference executor uses. The CPU and CUDA
    executors use the same quantity split in two: `factors`, the part that depends on one image,
    and `fast_moment`, the part that depends on a pair.
    """

    planes = 1  # How many arrays `factors` returns.

    @abstractmethod
    def pointwise(self, u: Array) -> Array:
        """f(u), for finite networks."""

    @abstractmethod
    def moment(self, cov: Array, var1: Array, var2: Array) -> Array:
        """E[f(u) f(v)], from the covariance and the two variances."""

    @abstractmethod
    def variance(self, var: Array) -> Array:
        """E[f(u)^2]."""

    @abstractmethod
    def slope(self, var: Array) -> Array:
        """E[f'(u)^2]: how much f magnifies an error in the covariance at correlation 1."""

    @abstractmethod
    def factors(self, var: Array, to_input: Array, to_output: Array) -> list[Array]:
        """One image's share of `fast_moment`'s arguments.

        Args:
            var: the variance of u at each pixel.
            to_input: 1 / s, where s^2 is the image's largest `var`.
            to_output: 1 / t, where t^2 is `variance(s^2)`.
        """

    @abstractmethod
    def fast_moment(self, ops: Any, cov: Any, *products: Any) -> Any:
        """`moment` / (t1 t2), from cov / (s1 s2) and the products of two images' `factors`.

        Runs once, on symbols, to generate code. It may use +, -, *, `abs`, `ops.maximum`,
        `ops.rsqrt`, `ops.tiny` (a small positive number) and `ops.bits` (32 or 64).
        """


@dataclass(frozen=True)
class Relu(Nonlinearity):
    """max(u, 0). With a = sqrt(var1 var2) and cos t = K / a (Cho and Saul, 2009):

    K' = a (sin t + (pi - t) cos t) / (2 pi), and 0 where a = 0.
    """

    def pointwise(self, u: Array) -> Array:
        return np.maximum(u, 0)

    def moment(self, cov: Array, var1: Array, var2: Array) -> Array:
        xp = namespace(cov)
        a = xp.sqrt(var1) * xp.sqrt(var2)  # var1 * var2 would overflow at half the depth.
        cos = xp.clip(cov / xp.where(a > 0, a, 1), -1, 1)
        angle = xp.arccos(cos)
        return a * ((xp.sin(angle) + (math.pi - angle) * cos) / (2 * math.pi))

    def variance(self, var: Array) -> Array:
        return var * 0.5

    def slope(self, var: Array) -> Array:
        return namespace(var).full_like(var, 0.5)

    def factors(self, var: Array, to_input: Array, to_output: Array) -> list[Array]:
        return [namespace(var).sqrt(var) * to_input]

    def fast_moment(self, ops: Any, cov: Any, *products: Any) -> Any:
        # With t = 1 - |correlation|, twice the moment is max(cov, 0) + a t^1.5 p(t), and p is
        # smooth. One reciprocal root gives sqrt(t), so there is no division and no arccos.
        (a,) = products
        gap = ops.maximum(a - abs(cov), 0.0)
        root = gap * ops.rsqrt(gap * a + ops.tiny)
        smooth = _horner(_relu_polynomial(ops.bits), root * root)
        return gap * root * smooth + ops.maximum(cov, 0.0)


@dataclass(frozen=True)
class Erf(Nonlinearity):
    """The error function (Williams, 1997):

    K' = (2 / pi) arcsin(K / sqrt((var1 + 1/2) (var2 + 1/2))).
    """

    planes = 2

    def pointwise(self, u: Array) -> Array:
        from scipy.special import erf

        return erf(u)

    def moment(self, cov: Array, var1: Array, var2: Array) -> Array:
        xp = namespace(cov)
        sine = cov / (xp.sqrt(var1 + 0.5) * xp.sqrt(var2 + 0.5))
        return 2 / math.pi * xp.arcsin(xp.clip(sine, -1, 1))

    def variance(self, var: Array) -> Array:
        xp = namespace(var)
        return 2 / math.pi * xp.arctan2(var, xp.sqrt(var + 0.25))

    def slope(self, var: Array) -> Array:
        return 2 / math.pi / namespace(var).sqrt(var + 0.25)

    def factors(self, var: Array, to_input: Array, to_output: Array) -> list[Array]:
        xp = namespace(var)
        factor = 1 / (xp.sqrt(var + 0.5) * xp.where(to_input > 0, to_input, 1))
        return [factor, factor * to_output]

    def fast_moment(self, ops: Any, cov: Any, *products: Any) -> Any:
        # arcsin(z) / z is smooth in sqrt(1 - |z|). The leading z is taken in the output's unit,
        # so a tiny z keeps its digits.
        to_sine, to_output = products
        gap = ops.maximum(1.0 - abs(cov * to_sine), ops.tiny)
        return cov * to_output * _horner(_erf_polynomial(ops.bits), gap * ops.rsqrt(gap) - 0.5)


def _horner(coefficients: list[float], x: Any) -> Any:
    if len(coefficients) > 8:  # Even and odd terms apart: two short chains run side by side.
        square = x * x
        return _horner(coefficients[1::2], square) * x + _horner(coefficients[::2], square)
    return functools.reduce(lambda total, c: total * x + c, reversed(coefficients))


_NODES = (chebyshev.chebpts1(200) + 1) / 2


def _fit(x: Array, y: Array, terms: int, weight: Array | None = None) -> list[float]:
    fitted = chebyshev.Chebyshev.fit(x, y, terms - 1, w=weight)
    return [float(c) for c in fitted.convert(kind=np.polynomial.Polynomial).coef]


@functools.cache
def _relu_polynomial(bits: int) -> list[float]:
    angle, weight = 2 * np.arcsin(np.sqrt(_NODES / 2)), _NODES**1.5
    excess = (np.sin(angle) - angle * (1 - _NODES)) / np.pi
    return _fit(_NODES, excess / weight, {32: 5, 64: 13}[bits], weight)


@functools.cache
def _erf_polynomial(bits: int) -> list[float]:
    sine, cosine = (1 - _NODES) * (1 + _NODES), _NODES * np.sqrt(2 - _NODES**2)
    return _fit(_NODES - 0.5, 2 / np.pi * np.arctan2(sine, cosine) / sine, {32: 12, 64: 26}[bits])
