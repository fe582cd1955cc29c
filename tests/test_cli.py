import csv
import json
import shlex
from pathlib import Path

import numpy as np
import pytest
import zarr
from PIL import Image
from typer.testing import CliRunner

import nnkernels as nk
from nnkernels.cli import app

CLASSES = ["=1+1", "café au lait", "$x_$"]


def run(line):
    return CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch, digits):
    """The digits 0, 1 and 2 as folders and as arrays. The test folder lacks a class."""
    monkeypatch.chdir(tmp_path)
    for i in range(200):
        if i % 10 < (3 if i < 150 else 2):
            folder = Path("train" if i < 150 else "test", CLASSES[i % 10])
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.uint8(np.round(255 * digits[i, ..., 0]))).save(
                folder / f"{i:03}.png"
            )
    labels = np.arange(200) % 10
    np.savez(
        "both.npz",
        x_train=digits[:150],
        y_train=labels[:150],
        x_test=digits[150:],
        y_test=labels[150:],
    )
    np.save("x.npy", digits[:9])
    np.save("y.npy", labels[:9])


def table(path):
    return list(csv.DictReader(Path(path).read_text("utf-8-sig").splitlines()))


def test_folders_give_accuracy_time_predictions_and_a_picture():
    result = run(
        "classify train test --model cnn_gp --depth 2 --predictions p.csv --confusion c.png"
    )
    assert "accuracy: 100.00% (10 of 10)\ntime: " in result.stdout
    rows = table("p.csv")
    assert [row["predicted"] for row in rows] == ["'=1+1"] * 5 + ["café au lait"] * 5
    assert rows[0]["input"] == "'=1+1/150.png" and float(rows[0]["probability"]) > 0.5
    with Image.open("c.png") as picture:
        assert min(picture.size) > 400


def test_names_and_arrays_give_the_librarys_accuracy():
    train, test = nk.datasets.mnist_sample()
    model = nk.GPClassifier(nk.NNGP(nk.models.mlp())).fit(*train.first(150))
    assert f"{model.score(*test):.2%}" in run("classify both.npz mnist_sample --model mlp").stdout
    assert (
        f"{model.score(*test.first(99)):.2%}"
        in run("classify mnist-sample mnist_sample --model mlp --n-train 150 --n-test 99").stdout
    )
    assert "(9 of 9)" in run("classify both.npz x.npy --model mlp --test-labels y.npy").stdout
    assert run("classify both.npz x.npy --model mlp --predictions p.csv").exit_code == 0
    assert [row["predicted"] for row in table("p.csv")] == list("012345678")


def test_a_test_class_that_training_lacks_is_warned_of():
    assert "$x_$" in run("classify test train --model mlp --n-train 4").stderr


YAML = "# é\n- layer: Flatten\n- {layer: Dense, var_weight: 2, var_bias: 1e-3}\n"
JSON = json.dumps(
    [{"layer": "Flatten"}, {"layer": "Dense", "var_weight": 2, "var_bias": 1e-3}], indent="\t"
)


@pytest.mark.parametrize(("name", "text"), [("net.yml", YAML), ("net.JSON", JSON)])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_gram_reads_a_spec_as_windows_saves_it(name, text, encoding):
    Path(name).write_text(text, encoding, newline="\r\n")
    assert run(f"gram x.npy --spec {name} --out K.npy").exit_code == 0
    rows = np.load("x.npy").reshape(9, -1)
    np.testing.assert_allclose(np.load("K.npy"), 1e-3 + 2 * rows @ rows.T / 784, rtol=1e-6)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("classify nowhere test", "nowhere is no file"),
        ("classify train test --model vgg", "--model must be one of"),
        ("classify train test --model resnet --depth 9", "6m + 2"),
        ("classify train test --depth 2 --spec net.yml", "Leave out"),
        ("classify train test --resize big", "--resize takes"),
        ("classify train test --n-train 999", "has 45 inputs"),
        ("classify train test --predictions nowhere/p.csv", "Cannot write"),
        ("classify x.npy test", "x.npy has no labels"),
        ("classify train bytes.npy --predictions p.csv", "Scale the array"),
        ("classify both.npz test --resize 9", "--resize applies to image folders"),
        ("gram mixed --out K.npy", "odd.png is 5 high"),
        ("gram mixed --out K.npy", "--resize"),
        ("gram cut.npy --out K.npy", "cut.npy is truncated"),
        ("gram cut.npz --out K.npy", "cut.npz is truncated"),
        ("gram objects.npy --out K.npy", "never unpickled"),
        ("gram x.npy --out x.npy", "also an input"),
        ("gram x.npy --out K.csv", "must end in .npy"),
        ("gram x.npy --out K.npy --depth 500", "overflow"),
        ("gram x.npy --out K.npy --spec code.yml", "not a valid network spec"),
        ("gram x.npy --out K.npy --spec endless.yml", "over 50 deep"),
    ],
)
def test_a_mistake_gets_a_message_and_spoils_no_result(line, message):
    Path("mixed").mkdir()
    for name, side in (("a.png", 4), ("odd.png", 5)):
        Image.new("L", (side, side)).save(f"mixed/{name}")
    np.save("bytes.npy", np.full((2, 28, 28), 255, np.uint8))
    np.save("objects.npy", np.array([{}]))
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-5])
    Path("cut.npz").write_bytes(Path("both.npz").read_bytes()[:-50])
    Path("code.yml").write_text("!!python/object/apply:os.getcwd []")
    Path("endless.yml").write_text("&a [{layer: Sum, branches: [*a, *a]}]")
    Path("K.npy").write_text("old")
    before = set(Path().iterdir())
    result = run(line)
    assert result.exit_code == 1 and message in result.stderr
    assert Path("K.npy").read_text() == "old" and set(Path().iterdir()) == before


def test_flat_rows_with_float_labels_match_numbered_folders(digits):
    for digit, name in enumerate(CLASSES):
        Path("train", name).rename(f"train/{digit}")
    np.savez("rows.npz", X=digits[:3].reshape(3, -1), y=[0.0, 1.0, 2.0])
    assert "(3 of 3)" in run("classify train rows.npz --depth 2 --input-shape 28x28").stdout
    np.savez("rows.npz", X=digits[:3], y=[0.0, np.nan, 2.0])
    assert "labels[1] contains NaN" in run("classify train rows.npz").stderr


def test_a_store_from_gram_serves_classify_and_no_other_network():
    assert run("gram both.npz --depth 2 --out K.zarr").exit_code == 0
    assert run("gram both.npz --depth 2 --out K.npy").exit_code == 0
    assert (zarr.open("K.zarr")[:] == np.load("K.npy")).all()
    stored, plain = (
        run(f"classify both.npz both.npz --depth 2 {s}") for s in ("--store K.zarr", "")
    )
    assert stored.exit_code == 0 and stored.output.split("time")[0] == plain.output.split("time")[0]
    assert "another kernel" in run("gram both.npz --depth 3 --out K.zarr").output


def test_the_book_is_not_built_over_other_files():
    result = run("book --out train")
    assert result.exit_code == 1 and "train is not empty" in result.output
