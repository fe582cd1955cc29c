"""The committed notebooks and the scoreboard."""

import itertools
import re

import nbformat
import numpy as np
import pandas as pd
import pytest

import nnkernels as nk
from nnkernels.notebook import build, results, scoreboard, thesis
from tests.support.shared import SHARED, need

NOTEBOOKS = sorted((build.ROOT / "notebooks").glob("*.ipynb"))


def test_the_scoreboard_is_what_the_notebooks_recorded():
    assert (build.ROOT / "book/scoreboard.md").read_text("utf-8") == scoreboard.page(NOTEBOOKS)


def test_an_item_without_a_finding_is_an_error():
    with pytest.raises(ValueError, match="C8"):
        scoreboard.page([path for path in NOTEBOOKS if path.stem != "mercer"])


def test_every_item_of_both_works_is_listed():
    listed = set(results.claims())
    assert set(pd.read_csv(results.RESULTS / "published.csv").id) <= listed
    need(SHARED.exists(), "the list of experiments")
    items = re.findall(
        r"^\| ((?:thesis|paper)-\S+)", (SHARED / "experiments.md").read_text("utf-8"), re.M
    )
    assert len(items) > 46 and {*items, *(f"C{i}" for i in range(1, 20))} <= listed


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_chapter_is_small_timed_and_has_captions_and_solutions(path):
    cells = nbformat.read(path, 4).cells
    assert path.stat().st_size < 1.5e6 and "{glue:text}`seconds" in cells[0].source
    for cell in cells:
        if any("image/png" in output.get("data", {}) for output in cell.get("outputs", [])):
            assert cell.metadata.mystnb.figure.caption and cell.metadata.mystnb.image.alt
    ending = list(itertools.dropwhile(lambda cell: "## Exercises" not in cell.source, cells))
    solutions = [cell for cell in ending if cell.cell_type == "code"]
    assert solutions and all("hide-cell" in c.metadata.tags and c.outputs for c in solutions)


@pytest.mark.parametrize(("digits", "n"), thesis.COUNTS)
def test_the_thesiss_subsets_are_the_first_such_images_of_mnist(digits, n, full_data):
    first = nk.datasets.mnist()[0].first(n, digits)
    assert (
        thesis.subset(digits, n).images == first.images[np.argsort(first.labels, stable=True)]
    ).all()


@pytest.mark.parametrize("n", [300, 500, 800])
def test_the_thesiss_table_of_eigenvectors(n):
    K = nk.NNGP(nk.models.cnn_gp(3))(thesis.subset((0, 1), n).images)
    vectors = nk.spectral.eigenpairs(K, 3)[1]
    found = np.column_stack([abs(vectors.mean(0)), vectors.std(0)]).ravel()
    np.testing.assert_allclose(found, results.published("thesis-table-3.4").loc[n].abs(), atol=1e-4)
