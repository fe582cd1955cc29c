"""Fills the small disk at sys.argv[1] in the middle of a job, frees it, and resumes."""

import errno
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import zarr

import nnkernels as nk
from tests.support.jobs import files

X, STORE, BALLAST = np.arange(200.0)[:, None], Path(sys.argv[1], "K"), Path(sys.argv[1], "ballast")
EXPECTED, calls, call = nk.RBF(9.0)(X), [], nk.RBF.__call__


def crowded(kernel, x, y=None):
    calls.append(x)
    if len(calls) == 4:  # Leaves room for part of a tile.
        disk = os.statvfs(STORE)
        BALLAST.write_bytes(bytes((disk.f_bavail - 2) * disk.f_frsize))
    return call(kernel, x, y)


nk.RBF.__call__ = crowded
with pytest.raises(OSError, match=r"No space left.*Finished tiles are kept") as caught:
    nk.gram(nk.RBF(9.0), X, store=STORE, tile=50)
finished = files(STORE)
assert caught.value.errno == errno.ENOSPC and len(finished) == 4
assert np.isnan(zarr.open(STORE)[100:]).all()

with pytest.raises(OSError, match="Free some"):
    nk.gram(nk.RBF(9.0), X, store=STORE)
BALLAST.unlink()
np.testing.assert_allclose(nk.gram(nk.RBF(9.0), X, store=STORE)[:], EXPECTED, rtol=1e-12)
assert finished.items() <= files(STORE).items() and len(calls) == 10 + 1
