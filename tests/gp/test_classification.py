import numpy as np
import pytest

import nnkernels as nk

RANDOM = np.random.default_rng(0)
X, LABELS, NEW = RANDOM.normal(size=(30, 6)), np.arange(30) % 3, RANDOM.normal(size=(7, 6))


@pytest.mark.parametrize(("n", "correct"), [(500, 8999), (1000, 9361)])
def test_cnn_gp_7_scores_as_other_implementations_do(n, correct, full_data):
    train, test = nk.datasets.mnist()
    model = nk.GPClassifier(nk.NNGP(nk.models.cnn_gp())).fit(train.images[:n], train.labels[:n])
    assert abs(10_000 * model.score(test.images, test.labels) - correct) <= 3


def test_scores_are_the_posterior_mean_of_signed_targets(device):
    kernel = nk.NNGP(nk.models.mlp(2), device=device)
    model = nk.GPClassifier(kernel, noise_var=0.3, kernel_scale=2.0).fit(X, LABELS)
    weights = np.linalg.solve(2 * kernel(X) + 0.3 * np.eye(30), 2 * np.eye(3)[LABELS] - 1)
    np.testing.assert_allclose(model.decision_function(NEW), 2 * kernel(NEW, X) @ weights)
    assert model.jitter_ == 0


def test_without_noise_it_interpolates_even_at_entries_of_1e180(digits):
    labels = np.array(list("abcdefghij"))[np.arange(20) % 10]
    model = nk.GPClassifier(nk.NNGP(nk.models.cnn_gp(100))).fit(digits[:20], labels)
    assert (model.predict(digits[:20]) == labels).all()


def test_repeated_inputs_get_jitter_and_a_warning(device):
    kernel = nk.NNGP(nk.models.mlp(2), device=device)
    with pytest.warns(nk.JitterWarning):
        model = nk.GPClassifier(kernel).fit(np.tile(X, (2, 1)), np.tile(LABELS, 2))
    clean = nk.GPClassifier(kernel).fit(X, LABELS)
    np.testing.assert_allclose(
        model.decision_function(NEW), clean.decision_function(NEW), atol=1e-4
    )


def test_cupy_inputs_give_cupy_scores(cupy):
    model = nk.GPClassifier(nk.NNGP(nk.models.mlp(2))).fit(cupy.asarray(X), cupy.asarray(LABELS))
    scores = model.decision_function(cupy.asarray(NEW))
    np.testing.assert_allclose(scores.get(), model.decision_function(NEW))
