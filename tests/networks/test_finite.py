"""The closed forms against the definition: random networks with real weights."""

import numpy as np
import pytest

import nnkernels as nk

X = np.random.default_rng(0).normal(size=(3, 4, 5, 2)) + 0.5
HEAD = [nk.Flatten(), nk.Dense(1.5, 0.1)]
UNIT = [nk.Conv(2, var_weight=2.0, var_bias=0.2), nk.Relu()]
LAYERS = {
    "Dense": [nk.Dense(2.0, 0.3), nk.Identity()],
    "Relu": [nk.Dense(), nk.Relu(), nk.Dense(2.0), nk.Relu()],
    "Erf": [nk.Dense(2.0), nk.Erf(), nk.Dense(2.0, 0.1), nk.Erf()],
    "Conv same": [nk.Conv((4, 2), stride=(1, 2)), nk.Relu(), UNIT],
    "Conv valid": [nk.Conv(3, padding="valid"), nk.Relu()],
    "Conv circular": [nk.Conv(4, stride=2, padding="circular"), nk.Erf()],
    "Conv explicit": [nk.Conv(3, stride=2, padding=((2, 0), (1, 3))), nk.Relu()],
    "Sum": [nk.Dense(), nk.Sum([], [nk.Relu(), nk.Conv(2)]), nk.Relu()],
    "Sum on pixels": [nk.Sum([], nk.Conv(3))],
    "Concat": [nk.Concat([], nk.Concat(UNIT, nk.Dense(3.0)), weights=[1, 3]), UNIT],
    "AvgPool": [UNIT, nk.AvgPool(2), nk.Dense(), nk.Relu()],
    "AvgPool overlapping": [nk.Conv(2), nk.AvgPool(3, stride=2, padding="same"), nk.Relu()],
    "GlobalAvgPool": [UNIT, nk.Sum(nk.GlobalAvgPool(), [nk.Flatten(), nk.Dense(0.1)])],
    "SamePixelPool": [nk.Conv(2), nk.SamePixelPool(2, padding="same"), nk.Relu()],
    "LayerNorm": [nk.Conv(2, var_weight=9.0), nk.LayerNorm(), nk.Erf()],
}
ACTIVATIONS = [nk.LeakyRelu(-0.4), nk.Abs(), nk.Gelu(), nk.Sin(), nk.NormalizedExp()]
ACTIVATIONS += [nk.Tanh(), nk.Sigmoid(), nk.Elu(), nk.Activation(lambda u: np.logaddexp(u, 0))]
LAYERS |= {type(f).__name__: [nk.Flatten(), nk.Dense(2.0, 0.5), f] for f in ACTIVATIONS}


@pytest.mark.parametrize("name", LAYERS)
def test_wide_networks_have_the_ntk_as_their_gradients_product(name, by_reference):
    network = nk.Sequential(LAYERS[name], HEAD)
    width = 1001 if name == "NormalizedExp" else 65
    mean, error = nk.finite.tangent(network, X, width=width, n_draws=60)
    exact = by_reference(network, X, X, tangent=True)[1]
    assert (abs(mean - exact) < 4 * error).all() and error.max() < 0.05 * exact.max()


@pytest.mark.parametrize("name", LAYERS)
def test_wide_networks_have_the_kernel_as_their_covariance(name, by_reference):
    network = nk.Sequential(LAYERS[name], HEAD)
    width = 1001 if name == "NormalizedExp" else 65  # It estimates a deviation from the channels.
    mean, error = nk.finite.covariance(network, X, width=width, n_draws=250)
    exact = by_reference(network, X, X)
    assert (abs(mean - exact) < 4 * error).all() and error.max() < 0.025 * exact.max()


def test_the_error_falls_as_the_root_of_the_draws_and_the_standard_error_says_so():
    network, x = nk.models.mlp(1), X[:, 0, 0]  # One hidden layer has no bias at any width.
    exact, sizes = nk.NNGP(network)(x), []
    for draws in (8, 128):
        runs = [nk.finite.covariance(network, x, width=8, n_draws=draws, seed=s) for s in range(60)]
        sizes.append(np.sqrt(np.mean([(run.mean - exact) ** 2 for run in runs])))
        assert np.sqrt(np.mean([run.standard_error**2 for run in runs])) == pytest.approx(
            sizes[-1], rel=0.25
        )
    assert sizes[0] / sizes[1] == pytest.approx(4, rel=0.3)


def test_the_bias_falls_as_one_over_the_width():
    network, x = nk.models.mlp(2, var_weight=6.0, var_bias=0, activation=nk.Erf()), [[0.2]]
    exact = nk.NNGP(network).diag(x)[0]
    bias = [
        exact - nk.finite.covariance(network, x, width=w, n_draws=20_000).mean[0, 0]
        for w in (3, 12)
    ]
    assert bias[0] / bias[1] == pytest.approx(4, rel=0.3)


def test_a_sum_after_relus_is_not_the_limit_of_its_network():
    network = nk.Sequential(nk.Sum(UNIT, UNIT), HEAD)
    mean, error = nk.finite.covariance(network, X[:1], X[1:], width=64)
    assert (mean - nk.NNGP(network)(X[:1], X[1:]) > 8 * error).all()


def test_a_drawn_network_is_one_function():
    f, other = (nk.finite.sample(nk.models.resnet(8), 4, n_outputs=2, seed=s) for s in (0, 1))
    assert f(X).shape == (3, 2) and not np.allclose(f(X), other(X))
    np.testing.assert_allclose(f(X[1:]), f(X)[1:])
