"""Signals, dilation, attention and graphs, on every executor."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse

import nnkernels as nk
from nnkernels.engine.codegen import cuda
from nnkernels.engine.positions import cpu, executor
from nnkernels.notebook import molecules
from tests.support import differences
from tests.support.positions import DENSE, NETWORKS, conv, graphs, signals

FOLDER = Path(__file__).parents[1] / "conformance" / "positions"
CASES = {case["name"]: case["layers"] for case in json.loads((FOLDER / "cases.json").read_bytes())}
SIZES = [5, 9, 1, 20, 9, 17, 3]


def load(name):
    with np.load(FOLDER / "arrays.npz") as arrays:
        x = [arrays[f"{name}/input{i}"] for i in range(7)]
        if f"{name}/adjacency0" in arrays:
            x = [nk.Graph(one, arrays[f"{name}/adjacency{i}"]) for i, one in enumerate(x)]
        return nk.from_spec(CASES[name]), x, arrays[f"{name}/nngp"], arrays[f"{name}/ntk"]


def test_every_case_is_run():
    assert len(CASES) == 15


@pytest.mark.parametrize("name", CASES)
def test_conformance_of_the_reference(name):
    network, x, nngp, ntk = load(name)
    found = nk.NTK(network, device="reference").both(x)
    np.testing.assert_allclose(found[0], nngp, rtol=0, atol=1e-10 * abs(nngp).max())
    np.testing.assert_allclose(found[1], ntk, rtol=0, atol=1e-6 * abs(ntk).max())
    assert nk.from_spec(json.loads(json.dumps(nk.to_spec(network)))) == network


@pytest.mark.parametrize("name", CASES)
def test_conformance_of_the_fast_executors(name, device, precision, close):
    network, x, nngp, ntk = load(name)
    kernel = nk.NTK(network, precision=precision, device=device)
    found = kernel.both(x)
    close(found[0], nngp)
    close(found[1], ntk, tangent=True)
    assert (found[1] == found[1].T).all()
    close(kernel.both(x[:3], x[2:])[1], ntk[:3, 2:], tangent=True)
    np.testing.assert_allclose(kernel.diag(x), ntk.diagonal(), rtol=1e-6)
    if device == "cpu":
        close(kernel.nngp(x[2:], x[:3]), nngp[2:, :3])


@pytest.mark.parametrize("name", [n for n in CASES if n.startswith(("signal", "image"))])
def test_the_executors_on_positions_take_the_fused_ones_cases(name, monkeypatch, precision, close):
    monkeypatch.setattr("nnkernels.engine.images.program.serves", lambda *_: False)
    network, x, nngp, ntk = load(name)
    for device in ("cpu", "reference"):
        found = nk.NTK(network, precision=precision, device=device).both(x)
        close(found[0], nngp)
        close(found[1], ntk, tangent=True)


def test_the_graph_ntk_is_its_authors(full_data):
    mutag = molecules.load("MUTAG").graphs[:2]
    theirs = [[4175298.16, 2430878.18], [2430878.18, 1549764.00]]
    ours = nk.NTK(nk.models.gntk(), precision="float64")(mutag)
    np.testing.assert_allclose(7 * ours, theirs, rtol=1e-8)
    np.testing.assert_allclose(7 * nk.NTK(nk.models.gntk())(mutag), theirs, rtol=1e-4)


def test_jumps_add_the_kernel_of_every_depth_and_of_the_input():
    x = graphs(SIZES)
    totals = np.array([graph.features.sum(0) for graph in x])
    depths = sum(nk.NTK(nk.models.gntk(depth), precision="float64")(x) for depth in (1, 2, 3))
    found = nk.NTK(nk.models.gntk(3, jumps=True), precision="float64")(x)
    np.testing.assert_allclose(found, depths + totals @ totals.T, rtol=1e-7)


def test_jumps_are_refused_just_past_a_depth_that_works(monkeypatch):
    monkeypatch.setattr("sys.getrecursionlimit", lambda: 1000)  # Python's own.
    with pytest.raises(ValueError, match=r"room for 266\. Lower depth from 267"):
        nk.models.gntk(267, jumps=True)
    network = nk.models.gntk(266, mlp_depth=1, mean=True, jumps=True)
    assert (nk.NNGP(network, device="reference")(graphs(SIZES)[:1]) > 0).all()


def test_renumbering_nodes_changes_nothing(device):
    kernel = nk.NNGP(NETWORKS["graph"][0], precision="float64", device=device)
    x = graphs(SIZES)
    orders = [np.random.default_rng(size).permutation(size) for size in SIZES]
    shuffled = [
        nk.Graph(graph.features[order], sparse.coo_matrix(graph.adjacency[order][:, order]))
        for graph, order in zip(x, orders, strict=True)
    ]
    np.testing.assert_allclose(kernel(shuffled, x), kernel(x), rtol=1e-10)


def test_a_signal_is_an_image_one_pixel_wide(device, precision, close):
    x = np.array(signals([13] * 5))
    window = {"var_weight": 2.0, "var_bias": 0.1, "stride": (2, 1), "dilation": (3, 1)}
    head = [nk.Relu(), nk.GlobalAvgPool(), DENSE]
    narrow = nk.Sequential(nk.Conv((3, 1), **window), nk.Erf(), nk.AvgPool((2, 1)), DENSE, head)
    linear = nk.Sequential(conv(3, stride=2, dilation=3), nk.Erf(), nk.AvgPool1d(2), DENSE, head)
    options = {"precision": precision, "device": device}
    close(nk.NTK(linear, **options)(x), nk.NTK(narrow, **options)(x[:, :, None]), tangent=True)


def test_one_channel_needs_no_axis_and_flat_rows_take_a_shape():
    x = np.array(signals([12] * 3))
    kernel = nk.NNGP(nk.models.transformer(1))
    assert (kernel(x[:, :, 0]) == kernel(x[:, :, :1])).all()
    assert (kernel(list(x[:, :, 0]), [[1, 2]]) == kernel(x[:, :, :1], [[[1], [2]]])).all()
    shaped = nk.NNGP(kernel.network, input_shape=(12, 2))
    assert (shaped(x.reshape(3, -1), x) == kernel(x, x)).all()


def test_attention_alone_takes_an_images_pixels_for_positions():
    kernel = nk.NNGP(nk.Sequential(DENSE, nk.Attention(), nk.Relu(), nk.Flatten()))
    images = np.random.default_rng(0).normal(size=(3, 5, 6, 1))
    np.testing.assert_allclose(kernel(images), kernel(images.reshape(3, 30)), rtol=1e-6)


@pytest.mark.parametrize("name", NETWORKS)
def test_a_ragged_list_gives_each_pair_what_it_gets_alone(name, device):
    network, make = NETWORKS[name]
    x = make(SIZES)
    plain = nk.NTK(network, device="reference")
    alone = np.array([[plain([a], [b])[0, 0] for b in x] for a in x])
    np.testing.assert_allclose(nk.NTK(network, device=device)(x), alone, rtol=1e-3)
    found = nk.NTK(network, device=device, precision="float64")(x[1:], x)
    np.testing.assert_allclose(found, alone[1:], rtol=1e-7)


@pytest.mark.parametrize("name", NETWORKS)
def test_batches_chunks_and_tasks_change_nothing(name, device, monkeypatch):
    network, make = NETWORKS[name]
    x = make([*SIZES, 40, *SIZES, 70], seed=1)
    x.append(x[1])
    kernel = nk.NTK(network, device=device, precision="float64")
    expected = nk.NTK(network, device="reference")(x)
    monkeypatch.setattr(cpu, "CHUNK", 12)
    monkeypatch.setattr(cpu, "TASK_CHUNKS", 2)
    monkeypatch.setattr(cuda, "working_bytes", lambda xp: 2**17)
    monkeypatch.setattr(executor.PackedExecutor, "budget", 10**5)
    found = kernel(x)
    np.testing.assert_allclose(found, expected, rtol=1e-7)
    assert (found == found.T).all() and found[1, 1] == found[1, -1]
    np.testing.assert_allclose(kernel(x[:9], x), expected[:9], rtol=1e-7)


@pytest.mark.parametrize("activation", [nk.Tanh(), nk.Elu(), nk.Sin(), nk.NormalizedExp()])
def test_every_kind_of_activation_runs_on_positions(activation, precision):
    network = nk.models.gntk(2, mlp_depth=1, mean=True, var_bias=0.1, activation=activation)
    x = graphs(SIZES)
    expected = nk.NTK(network, device="reference")(x)
    found = nk.NTK(network, precision=precision)(x)
    np.testing.assert_allclose(found, expected, atol=1e-4 * expected.max())


def test_scales_far_apart_and_zeros_share_a_batch():
    x = signals(SIZES)
    scales = np.array([1e-40, 1, 0, 1e40, 1e-5, 1e5, 1])
    kernel = nk.NNGP(nk.models.signal_cnn(var_bias=0.0), precision="float32")
    found = kernel([scale * signal for scale, signal in zip(scales, x, strict=True)])
    np.testing.assert_allclose(found, kernel(x) * np.outer(scales, scales), rtol=1e-5)
    for device in ("cpu", "reference"):
        with pytest.raises(OverflowError, match="range of float64"):
            nk.NNGP(kernel.network, device=device)([x[0], 1e170 * x[1]])


def test_cupy_inputs_give_cupy_results(cupy):
    x = np.array(signals([6] * 4))
    kernel = nk.NNGP(nk.models.transformer(1), device="cuda", precision="float64")
    np.testing.assert_allclose(kernel(cupy.asarray(x)).get(), kernel(x), rtol=1e-12)
    slopes = kernel.gradients(cupy.ones((4, 4)), cupy.asarray(x)).x.get()
    expected = nk.NNGP(kernel.network, device="reference").gradients(np.ones((4, 4)), x).x
    np.testing.assert_allclose(slopes, expected, atol=1e-10)


@pytest.mark.parametrize("name", NETWORKS)
def test_wide_networks_have_these_kernels(name):
    network, make = NETWORKS[name]
    x = make([4, 7, 4])
    for kind, sample in ((nk.NNGP, nk.finite.covariance), (nk.NTK, nk.finite.tangent)):
        exact = kind(network)(x)
        mean, error = sample(network, x, width=96, n_draws=100)
        assert (abs(mean - exact) < 4 * error + 0.03 * abs(exact)).all()
        assert (error < 0.06 * exact.max()).all()


def test_a_sampled_network_is_one_function_of_any_length():
    function = nk.finite.sample(NETWORKS["transformer"][0], 8)
    x = signals(SIZES)
    np.testing.assert_allclose(function(x), np.vstack([function([one]) for one in x]))


def moved(x, directions, step):
    def one(item, direction):
        if isinstance(item, nk.Graph):
            return nk.Graph(item.features + step * direction, item.adjacency)
        return item + step * direction

    return list(map(one, x, directions))


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("kind", [nk.NNGP, nk.NTK])
def test_gradients_of_ragged_inputs(name, kind, device):
    network, make = NETWORKS[name]
    kernel = kind(network, device=device) + 0.5
    judge = kind(network, device="reference")
    x, y = make([5, 9, 5]), make([4, 6], seed=1)
    along_x, along_y = signals([5, 9, 5], seed=2), signals([4, 6], seed=3)
    weights = np.random.default_rng(0).normal(size=(3, 3))

    def agree(found, directions, function):
        expected = (function(1e-4) - function(-1e-4)).sum() / 2e-4
        assert sum(map(np.vdot, found, directions)) == pytest.approx(expected, rel=1e-3)

    found = kernel.gradients(weights[:, :2], x, y)
    agree(found.x, along_x, lambda h: weights[:, :2] * judge(moved(x, along_x, h), y))
    agree(found.y, along_y, lambda h: weights[:, :2] * judge(x, moved(y, along_y, h)))
    agree(kernel.gradients(weights, x).x, along_x, lambda h: weights * judge(moved(x, along_x, h)))
    own = kernel.diag_gradients(weights[0], x).x
    agree(own, along_x, lambda h: weights[0] * judge.diag(moved(x, along_x, h)))
    for key, value in judge.layer_params().items():

        def changed(h, key=key, value=value):
            other = kind(network, device="reference").set_params(**{key: value + h})
            return weights[:, :2] * other(x, y)

        agree([found.params[f"k1__{key}"]], [1.0], changed)


DILATED = {
    "signal": ((11, 2), [conv(3, dilation=2), nk.Erf(), conv(2, dilation=3, stride=2)]),
    "circle": ((7, 1), [conv(4, dilation=3, padding="circular"), nk.Erf(), conv(1)]),
    "image": ((6, 7, 2), [nk.Conv(3, dilation=(2, 3), stride=(1, 2), var_bias=0.1), nk.Erf()]),
    "patches": ((6, 6, 2), [nk.Conv(3, stride=2), nk.PositionEmbedding(), nk.Attention(2.0)]),
}


@pytest.mark.parametrize("name", DILATED)
def test_gradients_of_arrays(name, device):
    shape, layers = DILATED[name]
    network = nk.Sequential(layers, nk.Flatten(), DENSE)
    x, y = np.random.default_rng(0).normal(size=(2, 3, *shape))
    kernel = nk.NTK(network, precision="float64", device=device)
    differences.check(kernel, x, y, judge=nk.NTK(network, device="reference"))


@pytest.mark.parametrize("seed", range(6))
def test_random_dilations_before_a_pool(seed):
    random = np.random.default_rng(seed)

    def layer():
        size, stride, dilation = random.integers(1, [[5], [3], [5]], (3, 2)).tolist()
        padding = ["same", "circular", (6, 7)][random.integers(3)]
        return nk.Conv(size, stride=stride, dilation=dilation, padding=padding, var_bias=0.1)

    network = nk.Sequential(layer(), nk.Relu(), layer(), nk.GlobalAvgPool())
    x = random.normal(size=(3, 6, 5, 1))
    expected = nk.NNGP(network, device="reference")(x)
    np.testing.assert_allclose(nk.NNGP(network)(x), expected, rtol=1e-5)


def test_a_spec_may_leave_out_the_dilation():
    assert nk.from_spec([{"layer": "Conv", "size": 3}]) == nk.Sequential(nk.Conv(3, dilation=1))
    assert nk.to_spec(nk.Conv(3, dilation=2))[0]["dilation"] == 2


def test_grams_takes_any_mixture():
    kernels = [nk.NNGP(nk.models.signal_cnn(depth)) for depth in (1, 2)]
    kernels.append(nk.NTK(nk.models.transformer(1)))
    for x in (signals([6, 6, 6]), signals([6, 4, 6])):
        expected = [kernel(x) for kernel in kernels]
        np.testing.assert_allclose(nk.grams(kernels, x), expected, rtol=1e-5)


POOLED, FLAT, GNTK = nk.models.signal_cnn(1), nk.models.signal_cnn(1, pool=False), nk.models.gntk(1)
VALID = nk.Sequential(conv(5, padding="valid"), nk.GlobalAvgPool())
ORDERED = nk.Sequential(nk.Aggregate(), nk.Flatten())
MIXED = nk.Sequential(conv(3), nk.Conv(3), nk.Flatten())
REFUSALS = [
    (FLAT, signals([4, 4, 5]), None, r"x\[2\] cannot be used. It reaches Flatten with 5"),
    (FLAT, signals([4, 4]), signals([6]), r"y\[0\] cannot be used. It reaches Flatten with 6"),
    (POOLED, signals([4, 0, 5]), None, r"x\[1\] is empty"),
    (POOLED, [*signals([4]), *signals([4], 3)], None, r"x\[1\] has 3 channels, but x\[0\] has 2"),
    (POOLED, signals([4, 5]), signals([4], 3), "Each x has 2 channels, but each y has 3"),
    (POOLED, [np.ones(3), np.array([1, np.nan])], None, r"x\[1\]\[1\] contains NaN"),
    (POOLED, np.ones((4, 3, 100)), None, "looks channels-first"),
    (POOLED, np.ones((4, 8, 8, 1)), None, "Conv1d needs signals"),
    (POOLED, graphs([3]), None, "Conv1d needs positions in an order"),
    (VALID, signals([9, 3]), None, r"x\[1\] cannot be used. A Conv1d window of size 5"),
    (GNTK, [*graphs([4]), *graphs([4], 3)], None, r"x\[1\] has 3 channels"),
    (GNTK, [*graphs([4]), np.ones((4, 2))], None, r"x\[1\] is not a Graph"),
    (GNTK, graphs([4])[0], None, "x is one Graph"),
    (GNTK, np.ones((2, 4, 2)), None, "Aggregate needs graphs"),
    (ORDERED, graphs([4]), None, "Flatten needs positions in an order"),
    (nk.Aggregate(), graphs([4]), None, "never reduces"),
    (MIXED, signals([4]), None, "both 1-D and 2-D"),
    (nk.models.mlp(), signals([4, 5]), None, "must have one shape"),
]


@pytest.mark.parametrize(("network", "x", "y", "message"), REFUSALS)
def test_bad_inputs_are_named(network, x, y, message):
    with pytest.raises((ValueError, TypeError), match=message):
        nk.NNGP(network)(x, y)


@pytest.mark.parametrize(
    ("features", "adjacency", "message"),
    [
        (np.ones(3), np.zeros((3, 4)), r"shape \(3, 4\), but must be square"),
        (np.ones(3), sparse.eye(4), "each of the 3 nodes"),
        (np.ones((0, 2)), np.zeros((0, 0)), "not empty"),
        (np.ones(2), np.eye(2), "self-loop at node 0"),
        (np.ones(2), [[0, 1], [0, 0]], "not symmetric"),
        (np.ones(2), [[0, -1], [-1, 0]], "negative"),
        (np.ones(2), sparse.csr_array([[0, np.nan], [np.nan, 0]]), "NaN"),
    ],
)
def test_bad_graphs_are_refused(features, adjacency, message):
    with pytest.raises(ValueError, match=message):
        nk.Graph(features, adjacency)


def test_a_pair_too_large_is_refused_before_any_work(monkeypatch):
    monkeypatch.setattr(executor.PackedExecutor, "prepare", None)
    huge = nk.Graph(np.ones((10**6, 2)), sparse.csr_array((10**6, 10**6)))
    with pytest.raises(MemoryError, match=r"y\[1\] cannot be used. A pair with 1,000,000"):
        nk.NTK(GNTK)(graphs([3]), [*graphs([3]), huge])
    with pytest.raises(MemoryError, match=r"x\[0\] cannot be used"):
        nk.NNGP(nk.models.transformer())(np.ones((1, 10**6)))


def test_empty_lists_give_empty_matrices():
    assert nk.NNGP(GNTK)([], graphs([3, 4])).shape == (0, 2)
    assert nk.NTK(POOLED)(signals([3, 4]), []).shape == (2, 0)
    assert nk.NNGP(POOLED).diag([]).shape == (0,)
