"""What the tests of stores share: a job that lasts long enough to be disturbed."""

import time

import numpy as np

import nnkernels as nk

KERNEL = nk.NNGP(nk.models.cnn_gp(2), device="cpu")
IMAGES = np.random.default_rng(0).random((240, 28, 28))
TILE, TILES = 16, 15 * 15


def files(store):
    """Each tile's file, with what would change if it were written again."""
    found = (path for path in store.glob("c/*/*") if path.name.isdecimal())
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in found}


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
