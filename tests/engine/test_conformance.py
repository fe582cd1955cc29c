"""Against values from neural-tangents 0.6.5."""

import json
import re

import numpy as np
import pytest

import nnkernels as nk
from nnkernels.networks.spec import LAYERS
from tests.support.shared import SHARED, need

FOLDER = SHARED / "conformance"
CASES = {
    case["name"]: case["layers"]
    for case in (json.loads((FOLDER / "cases.json").read_bytes()) if FOLDER.exists() else [])
    if set(re.findall(r'"layer": "(\w+)"', json.dumps(case))) <= set(LAYERS)
}


def load(name):
    with np.load(FOLDER / "arrays.npz") as arrays:
        values = [arrays[f"{name}/{key}"] for key in ("x", "y", "nngp_xy", "nngp_xx")]
    return nk.from_spec(CASES[name]), *values


def test_every_case_of_our_layers_is_run():
    need(FOLDER.exists(), "the conformance cases")
    assert len(CASES) == 18


@pytest.mark.parametrize("name", CASES)
def test_reference(name, by_reference):
    network, x, y, xy, xx = load(name)
    for found, expected in ((by_reference(network, x, y), xy), (by_reference(network, x, x), xx)):
        assert abs(found - expected).max() < 1e-10 * abs(expected).max()


@pytest.mark.parametrize("name", CASES)
def test_fast_executors(name, device, precision, close):
    network, x, y, xy, xx = load(name)
    kernel = nk.NNGP(network, precision=precision, device=device)
    close(kernel(x, y), xy)
    close(kernel(x), xx)
    np.testing.assert_allclose(kernel.diag(x), xx.diagonal(), rtol=1e-10)


@pytest.mark.parametrize("depth", [3, 7, 11, 20])
def test_cnn_gp_is_the_published_network(depth, by_reference):
    need(FOLDER.exists(), "the conformance cases")
    _, x, y, xy, _ = load(f"convnet_gp_{depth}")
    np.testing.assert_allclose(by_reference(nk.models.cnn_gp(depth), x, y), xy, rtol=1e-10)
