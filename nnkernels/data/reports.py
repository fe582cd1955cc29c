"""Results as files."""

import csv
import io
import re
from typing import Any, BinaryIO

import numpy as np

from nnkernels.arrays import Array


def write_table(file: BinaryIO, columns: dict[str, Any], encoding: str) -> None:
    """A CSV file. The encoding "utf-8-sig" adds the mark that tells spreadsheets it is UTF-8."""
    text = io.StringIO()
    rows = zip(*columns.values(), strict=True)
    csv.writer(text).writerows([list(columns), *(map(_inert, row) for row in rows)])
    file.write(text.getvalue().encode(encoding, "backslashreplace"))


def _inert(value: Any) -> str:
    """Puts an apostrophe before text that a spreadsheet would run as a formula."""
    text = str(value)
    formula = re.match(r"\s*[=+\-@]|[\t\r]", text) and not re.fullmatch(
        r"[+-][\d.]+(e[+-]?\d+)?", text
    )
    return f"'{text}" if formula else text


def draw_confusion(file: BinaryIO, kind: str, truth: Array, predicted: Array) -> None:
    """A picture of how often each true class got each prediction."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    classes, codes = np.unique(np.concatenate([truth, predicted]), return_inverse=True)
    n, counts = len(classes), np.zeros((len(classes), len(classes)), int)
    np.add.at(counts, tuple(codes.reshape(2, -1)), 1)

    side = min(4 + 0.3 * n, 24)
    figure = Figure((side + 1, side), layout="constrained")
    axis = figure.subplots()
    image = axis.imshow(counts, cmap="Blues", vmin=0)
    figure.colorbar(image, label="test inputs", shrink=0.8, ticks=MaxNLocator(integer=True))
    title = f"{np.trace(counts):,} of {counts.sum():,} correct"
    axis.set(xlabel="predicted class", ylabel="true class", title=title)
    names = [str(name).encode(errors="replace").decode() for name in classes]
    slanted: Any = {"rotation": 45, "ha": "right"} if max(map(len, names)) > 3 else {}
    axis.set_xticks(range(n), names, parse_math=False, **slanted)
    axis.set_yticks(range(n), names, parse_math=False)
    for row, column in np.argwhere(counts) if n <= 40 else ():
        colour = "white" if counts[row, column] > counts.max() / 2 else "black"
        axis.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour)
    figure.savefig(file, format=kind, dpi=120)
