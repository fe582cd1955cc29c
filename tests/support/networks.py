"""Seeded random networks, and their kernel computed straight from the layers' definitions."""

import itertools

import numpy as np

import nnkernels as nk


def random_case(seed):
    """A network and two batches, with odd shapes, a zero image, a repeat and a negation."""
    random = np.random.default_rng(seed)

    def pair(low, high):
        return tuple(random.integers(low, high, 2).tolist())

    def variances():
        return {"var_weight": random.uniform(0.5, 2.5), "var_bias": random.choice([0, 0.3])}

    def activation():
        return [nk.Relu(), nk.Relu(), nk.Erf(), nk.Identity()][random.integers(4)]

    def unit(stride, level):
        """Layers that divide the map's sides by `stride`, rounding up."""
        if level < 2 and random.random() < 0.5:
            branches = [unit(stride, level + 1) for _ in range(2)]
            if stride == (1, 1):
                branches.insert(random.integers(3), [])
            weights = random.uniform(1, 4, len(branches))
            return (
                nk.Sum(branches) if random.random() < 0.6 else nk.Concat(branches, weights=weights)
            )
        if stride == (1, 1) and random.random() < 0.2:
            return [nk.Dense(**variances()), activation()]
        padding = ["same", "circular"][random.integers(2)]
        return [nk.Conv(pair(1, 6), stride=stride, padding=padding, **variances()), activation()]

    padding = ["valid", pair(0, 4), (pair(0, 6), pair(0, 6))][random.integers(3)]
    first = nk.Conv(pair(1, 4), stride=pair(1, 3), padding=padding, **variances())
    body = [unit((1, 1), 0), unit(pair(1, 4), 1)]
    head = [nk.Flatten(), nk.Dense(**variances()), activation(), nk.Dense(**variances())]
    x, y = np.split(random.standard_normal((11, *pair(3, 14), random.integers(1, 5))), [6])
    x[1], y[0], y[2], x[5] = 0, x[3], -x[0], x[4]
    return nk.Sequential(first, activation(), body, head), x, y


def by_definition(network, x, y):
    """The kernel between (n, height, width, channels) batches, sharing no code with the library."""
    z = np.concatenate([x, y])
    K = _apply(nk.to_spec(network), np.einsum("nhwc,mhwc->hwnm", z, z) / z.shape[3])
    return K[0, 0, : len(x), len(x) :]


def _apply(spec, K):
    for layer in spec:
        var = np.einsum("hwnn->hwn", K)
        u, v = var[..., None], var[..., None, :]
        match layer["layer"]:
            case "Dense":
                K = layer["var_bias"] + layer["var_weight"] * K
            case "Conv":
                K = layer["var_bias"] + layer["var_weight"] * _window_mean(layer, K)
            case "Relu":
                root = np.sqrt(np.maximum(u * v - K * K, 0))
                K = (root + np.arctan2(root, -K) * K) / (2 * np.pi)
            case "Erf":
                K = 2 / np.pi * np.arcsin(2 * K / np.sqrt((1 + 2 * u) * (1 + 2 * v)))
            case "Flatten":
                K = K.mean((0, 1), keepdims=True)
            case "Sum":
                K = sum(_apply(branch, K) for branch in layer["branches"])
            case "Concat":
                parts = [_apply(branch, K) for branch in layer["branches"]]
                K = np.average(parts, axis=0, weights=layer.get("weights"))
    return K


def _window_mean(layer, K):
    size, stride = (np.broadcast_to(layer[name], 2) for name in ("size", "stride"))
    padding, shape = layer["padding"], np.array(K.shape[:2])
    if padding in ("same", "circular"):
        total = np.maximum((np.ceil(shape / stride).astype(int) - 1) * stride + size - shape, 0)
        pads = np.stack([total // 2, total - total // 2], 1)
    else:
        pads = np.broadcast_to(0 if padding == "valid" else padding, (2, 2))
    K = np.pad(K, [*pads, (0, 0), (0, 0)], "wrap" if padding == "circular" else "constant")
    out = np.empty((*((K.shape[:2] - size) // stride + 1), *K.shape[2:]))
    for i, j in itertools.product(*map(range, out.shape[:2])):
        out[i, j] = K[i * stride[0] :, j * stride[1] :][: size[0], : size[1]].mean((0, 1))
    return out
