import numpy as np
import pandas as pd
import pytest
from scipy import stats

import nnkernels as nk
from nnkernels.notebook import paper, repeats
from nnkernels.notebook.runs import Settings


def test_each_run_draws_other_images_and_a_seed_repeats_them():
    def compare(known, new, seed):
        return {"n": len(known.labels), "m": len(new.labels), "ink": known.images.sum(), "s": seed}

    def drawn(n_runs, seed):
        run = Settings(n_runs=n_runs, seed=seed)
        return repeats.over_draws(run, "test", compare, nk.datasets.mnist_sample(), (30, 7))

    three = drawn(3, 0)
    assert (three.n == 30).all() and (three.m == 7).all()
    assert three.ink.is_unique and three.s.is_unique
    assert three[:2].equals(drawn(2, 0)) and not three.ink.isin(drawn(3, 1).ink).any()


def test_accuracies_are_those_of_separate_fits():
    train, test = nk.datasets.mnist_sample()
    known, new = train.first(60), test.first(100)
    networks = {"deep": nk.models.cnn_gp(3), "shallow": nk.models.cnn_gp(1)}
    alone = {k: paper.trial(nk.NNGP(one), known, new)["accuracy"] for k, one in networks.items()}
    assert repeats.accuracies(networks, known, new, "cpu") == pytest.approx(alone)


def test_an_interval_is_students():
    gaps = pd.DataFrame({"lead": [1.0, -0.5, 2.0, 0.0, 3.5]})
    found = repeats.intervals(gaps).loc["lead"]
    reference = stats.ttest_1samp(gaps.lead, 0).confidence_interval()
    np.testing.assert_allclose([found.low, found.high], reference)
    assert list(repeats.table(gaps).loc["lead"]) == ["+1.2 ± 2.0", "3 of 5"]
