"""Single numbers that describe kernel matrices and their eigenvectors."""

from typing import Any

from nnkernels.arrays import Array, move, namespace
from nnkernels.inputs import real_array
from nnkernels.spectral.eigen import unit_symmetric


def alignment(first: Any, second: Any, *, centered: bool = True) -> float:
    """The cosine between two (n, n) kernel matrices of the same points: 1 if proportional.

    `centered` first removes each kernel's mean feature, which otherwise dominates a deep kernel.
    """
    a, b = unit_symmetric(first)[0], unit_symmetric(second)[0]
    if a.shape != b.shape:
        raise ValueError(f"The matrices are {a.shape} and {b.shape}. Use the same points for both.")
    b = move(b, namespace(a))
    for matrix in (a, b) if centered else ():
        matrix -= matrix.mean(0)
        matrix -= matrix.mean(1, keepdims=True)
    norms = [float((matrix * matrix).sum()) ** 0.5 for matrix in (a, b)]
    if min(norms) < 1e-14 * len(a):
        raise ValueError("A constant matrix has no direction, so its alignment is undefined.")
    return float((a * b).sum()) / (norms[0] * norms[1])


def participation_ratio(vectors: Any) -> Array:
    """(sum v^2)^2 / sum v^4 for a vector v, or each column: over how many entries it spreads.

    It runs from 1, for a single entry, to n. Of `sqrt(eigenvalues.clip(0))`, it is the
    effective rank.
    """
    magnitude = abs(real_array(vectors, "vectors").astype(float))
    if magnitude.ndim not in (1, 2) or not magnitude.size or not bool(magnitude.max(0).all()):
        raise ValueError("vectors must be (n,) or (n, k), and none of them may be all zeros.")
    squares = (magnitude / magnitude.max(0)) ** 2
    return squares.sum(0) ** 2 / (squares**2).sum(0)
