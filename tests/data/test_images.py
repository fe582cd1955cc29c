import unicodedata

import numpy as np
import pytest
from PIL import Image

from nnkernels.data.datasets import image_folder

PIXELS = np.random.default_rng(0).integers(256, size=(6, 8), dtype=np.uint8)
GREY = Image.fromarray(PIXELS)


def save(folder, name, image=GREY, **options):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    image.save(folder / name, **options)
    return folder / name


def test_one_picture_saved_in_many_ways_reads_the_same(tmp_path):
    turned = Image.Exif()
    turned[0x0112] = 6
    deep = PIXELS.astype(np.uint16) * 257
    for name, image, options in [
        ("plain.png", GREY, {}),
        ("UPPER.PNG", GREY, {}),
        ("rgb.bmp", GREY.convert("RGB"), {}),
        ("palette.png", GREY.convert("RGB").quantize(), {}),
        ("palette.gif", GREY, {}),
        ("alpha.png", GREY.convert("RGBA"), {}),
        ("ink.png", Image.fromarray(np.dstack([0 * PIXELS, 255 - PIXELS])), {}),
        ("cmyk.tif", GREY.convert("CMYK"), {}),
        ("deep.png", Image.fromarray(deep), {}),
        ("deep.tiff", Image.fromarray(deep.astype(">u2")), {}),
        ("deep.pgm", Image.fromarray(deep), {}),
        ("turned.png", GREY.rotate(90, expand=True), {"exif": turned}),
        ("turned.tif", GREY.rotate(90, expand=True), {"exif": turned}),
        ("nested/misnamed.jpg", GREY, {"format": "PNG"}),
    ]:
        save(tmp_path, f"a/{name}", image, **options)
    for name in (".DS_Store", "a/.DS_Store", "a/Thumbs.db", "a/._plain.png", "desktop.ini"):
        (tmp_path / name).write_bytes(b"junk")
    save(tmp_path, "__MACOSX/a/x.png")
    save(tmp_path, "a/.ipynb_checkpoints/x.png")
    images, labels = image_folder(tmp_path)
    assert labels.tolist() == ["a"] * 14
    np.testing.assert_allclose(images, np.broadcast_to(PIXELS / 255, (14, 6, 8)), atol=1e-7)


def test_a_rotated_jpeg_is_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 8
    save(tmp_path, "a/x.JPG", GREY.rotate(-90, expand=True), exif=exif, quality=100)
    np.testing.assert_allclose(image_folder(tmp_path).images[0], PIXELS / 255, atol=0.02)


def test_accents_compare_equal_and_colour_sets_the_channels(tmp_path):
    save(tmp_path, unicodedata.normalize("NFD", "crème brûlée/x.png"))
    save(tmp_path, "red/x.png", Image.new("RGB", (8, 6), "red"))
    (tmp_path / "red/notes.txt").touch()
    with pytest.warns(UserWarning, match=r"notes\.txt"):
        images, labels = image_folder(tmp_path)
    assert labels.tolist() == ["crème brûlée", "red"]
    np.testing.assert_allclose(images[:, 0, 0], [[PIXELS[0, 0] / 255] * 3, [1, 0, 0]])


def test_mixed_sizes_name_the_file_and_resize_cures_them(tmp_path):
    save(tmp_path, "a/x.png")
    save(tmp_path, "b/big.png", Image.new("L", (30, 20), 51))
    with pytest.raises(ValueError, match=r"big\.png is 20 high and 30 wide.*resize"):
        image_folder(tmp_path)
    np.testing.assert_allclose(
        image_folder(tmp_path, (4, 5)).images[1], np.full((4, 5), 0.2), rtol=1e-6
    )


@pytest.mark.parametrize("name", ["x.png", "x.jpg", "x.bmp", "x.gif"])
@pytest.mark.parametrize("keep", [0, 0.1, 0.9])
def test_a_truncated_file_is_named(tmp_path, name, keep):
    path = save(tmp_path, f"a/{name}", GREY.resize((99, 99)))
    path.write_bytes(path.read_bytes()[: int(keep * path.stat().st_size)])
    with pytest.raises(ValueError, match=f"{name} cannot be read"):
        image_folder(tmp_path)


def test_ambiguous_folders_are_refused(tmp_path):
    save(tmp_path, "a/film.gif", save_all=True, append_images=[GREY.rotate(180)])
    with pytest.raises(ValueError, match=r"film\.gif holds 2 frames"):
        image_folder(tmp_path)
    save(tmp_path, "stray.png")
    with pytest.raises(ValueError, match=r"stray\.png is in no class"):
        image_folder(tmp_path)
    (tmp_path / "a/loop").symlink_to(tmp_path)
    with pytest.raises(ValueError, match="links back"):
        image_folder(tmp_path)
