"""The book's style, and plots that are not the point of a chapter."""

from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

from nnkernels.arrays import Array


def use_style() -> None:
    plt.style.use(Path(__file__).with_name("book.mplstyle"))


def figure(titles: list[str], xlabel: str, ylabel: str) -> list[Any]:
    """A row of panels with one vertical scale."""
    _, axes = plt.subplots(1, len(titles), sharey=True, squeeze=False)
    for axis, title in zip(axes[0], titles, strict=True):
        axis.set(title=title, xlabel=xlabel)
    axes[0, 0].set(ylabel=ylabel)
    return list(axes[0])


def gallery(images: Array, titles: list[str], columns: int = 10) -> None:
    """Images in a grid, each under its title."""
    rows = max(1, -(-len(images) // columns))
    _, axes = plt.subplots(rows, columns, figsize=(7.5, 1.05 * rows), squeeze=False)
    for axis in axes.flat:
        axis.set_axis_off()
    for axis, image, title in zip(axes.flat, images, titles, strict=False):
        axis.imshow(image, cmap="gray_r")
        axis.set_title(title, fontsize=9)
