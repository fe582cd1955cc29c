from types import SimpleNamespace

import numpy as np
import pytest
from scipy import integrate, special, stats

import nnkernels as nk


def mean_given(layer, mean, deviation):
    """E[f(v)] for Gaussian v."""
    if layer == nk.Erf():
        return special.erf(mean / np.sqrt(1 + 2 * deviation**2))
    return mean * stats.norm.cdf(mean / deviation) + deviation * stats.norm.pdf(mean / deviation)


@pytest.mark.parametrize(
    ("layer", "f"), [(nk.Relu(), lambda u: max(u, 0)), (nk.Erf(), special.erf)]
)
@pytest.mark.parametrize("rho", [-0.9, 0.0, 0.6])
def test_the_moment_is_the_gaussian_integral(layer, f, rho):
    def integrand(z):
        return (
            stats.norm.pdf(z)
            * f(2 * z)
            * mean_given(layer, 0.5 * rho * z, 0.5 * (1 - rho**2) ** 0.5)
        )

    expected = integrate.quad(integrand, -9, 9, points=[0])[0]
    assert layer.moment(np.array(rho), 4.0, 0.25) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("layer", [nk.Relu(), nk.Erf()])
def test_variance_and_slope_are_the_moment_at_correlation_one(layer):
    var = np.array([0.01, 0.3, 40.0])
    np.testing.assert_allclose(layer.variance(var), layer.moment(var, var, var))
    difference = (layer.variance(var) - layer.moment(var * (1 - 1e-7), var, var)) / (1e-7 * var)
    np.testing.assert_allclose(layer.slope(var), difference, rtol=1e-3)


@pytest.mark.parametrize("layer", [nk.Relu(), nk.Erf()])
@pytest.mark.parametrize(("bits", "tolerance"), [(32, 1e-7), (64, 1e-13)])
def test_the_polynomials_reach_their_precision(layer, bits, tolerance):
    ops = SimpleNamespace(maximum=np.maximum, rsqrt=lambda x: x**-0.5, tiny=1e-300, bits=bits)
    rho, var = np.linspace(-1, 1, 20_001), np.array([300.0])
    factors = layer.factors(var, var**-0.5, layer.variance(var) ** -0.5)
    found = layer.fast_moment(ops, rho, *(factor**2 for factor in factors))
    expected = layer.moment(rho * var, var, var) / layer.variance(var)
    assert abs(found - expected).max() < tolerance
