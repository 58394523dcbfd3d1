import struct

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from fastmlr.data.image_paths import images_under
from fastmlr.encoders.images.files import check_readable, open_upright


@pytest.mark.parametrize(
    ("mode", "suffix", "colour", "expected"),
    [
        ("L", "jpg", 90, (90, 90, 90)),
        ("1", "png", 1, (255, 255, 255)),
        ("I;16", "png", 90 * 256, (90, 90, 90)),
        ("CMYK", "jpg", (0, 255, 155, 0), (255, 0, 100)),
        ("P", "gif", (200, 10, 60), (200, 10, 60)),
        ("RGBA", "png", (0, 0, 0, 0), (255, 255, 255)),
    ],
)
def test_every_mode_is_read_as_rgb(tmp_path, mode, suffix, colour, expected):
    Image.new(mode, (16, 8), colour).save(path := tmp_path / f"photo.{suffix}")
    check_readable([path])
    pixels = np.asarray(open_upright(path), float)
    np.testing.assert_allclose(pixels, np.full((8, 16, 3), expected), atol=2)


@pytest.mark.parametrize(
    ("dtype", "white", "suffix"),
    [
        *(("<u2", 65535, suffix) for suffix in ("png", "pgm", "tif")),
        (">u2", 65535, "tif"),
        *(("i4", white, "tif") for white in (255, 65535, 2**31 - 1)),
        *(("f4", white, "tif") for white in (1, 255, 65535, 1e9)),
    ],
)
def test_a_deep_image_keeps_its_greys(tmp_path, dtype, white, suffix):
    image = Image.fromarray((np.array([[0, 0.25, 0.5, 1]]) * white).astype(dtype))
    image.save(path := tmp_path / f"photo.{suffix}")
    for picture in (path, image):
        np.testing.assert_allclose(open_upright(picture).convert("L"), [[0, 64, 128, 255]], atol=1)


def test_dark_and_odd_values_of_a_deep_image(tmp_path):
    (tmp_path / "dark.pgm").write_bytes(b"P5 1 1 65535 " + struct.pack(">H", 200))
    (tmp_path / "10-bit.pgm").write_bytes(b"P5 1 1 1023 " + struct.pack(">H", 512))
    greys = [open_upright(tmp_path / x).getpixel((0, 0))[0] for x in ("dark.pgm", "10-bit.pgm")]
    assert greys == [0, 128]
    odd = Image.fromarray(np.array([[np.nan, np.inf, -np.inf, -0.1, 0.5, 1.2]], "f4"))
    assert np.asarray(open_upright(odd))[0, :, 0].tolist() == [0, 0, 0, 0, 128, 255]


def test_exif_rotation_is_applied_once(tmp_path):
    upright = Image.fromarray(np.arange(18, dtype=np.uint8).reshape(2, 3, 3))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # a viewer turns it clockwise
    upright.transpose(Image.Transpose.ROTATE_90).save(path := tmp_path / "photo.png", exif=exif)
    for picture in (path, Image.open(path), open_upright(path)):
        np.testing.assert_array_equal(open_upright(picture), upright)


def test_missing_and_truncated_images_are_named_and_counted(tmp_path):
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype="u1"))
    paths = [tmp_path / name for name in ("good.jpg", "cut.jpg", "cut.png", "text.jpg")]
    for path in paths:
        noise.save(path)
    for path in paths[1:3]:
        path.write_bytes(path.read_bytes()[:-500])
    paths[3].write_text("<html>")
    with pytest.raises(ValueError, match=r"3 of 4 images are unreadable.*cut\.jpg.*cut\.png.*text"):
        check_readable(paths)
    absent = [tmp_path / f"{number}.jpg" for number in range(12)]
    with pytest.raises(FileNotFoundError, match=r"12 of 16 images are missing.*9\.jpg and 2 more"):
        check_readable(paths + absent)


def test_a_folder_gives_its_visible_images_in_order(tmp_path):
    for name in ("b.JPG", "a/c.png", "._b.JPG", ".trash/d.jpg", "notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert images_under(tmp_path) == [tmp_path / "a/c.png", tmp_path / "b.JPG"]


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_every_orientation_is_turned_as_pillow_turns_it(tmp_path, orientation, suffix):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored = Image.fromarray(np.arange(18, dtype=np.uint8).reshape(2, 3, 3))
    stored.save(path := tmp_path / f"photo.{suffix}", exif=exif)
    np.testing.assert_array_equal(open_upright(path), ImageOps.exif_transpose(Image.open(path)))


@pytest.mark.parametrize(("header", "size"), [(b"II*\0", (8, 16)), (b"junk", (16, 8))])
@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_odd_exif_data_does_not_stop_a_photo(tmp_path, header, size, suffix):
    # Two tags: orientation 6, and XResolution as the text "72".
    tags = struct.pack("<IHHHIIHHI4sI", 8, 2, 0x112, 3, 1, 6, 0x11A, 2, 3, b"72", 0)
    path = tmp_path / f"photo.{suffix}"
    Image.new("RGB", (16, 8)).save(path, exif=b"Exif\0\0" + header + tags, dpi=(72, 72))
    assert open_upright(path).size == size
