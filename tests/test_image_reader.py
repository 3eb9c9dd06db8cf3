"""Image files as people have them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from sparkinfer import RowError
from sparkinfer.images import for_transformers, read_image
from tests.pictures import as_file, opened, picture

COLOURS = picture()
GREY = np.asarray(COLOURS.convert("L"))
HOLE = np.zeros(GREY.shape, bool)
HOLE[:40] = True


def levels(content):
    image = read_image(content)
    assert image.mode == "RGB"
    return np.asarray(image).astype(int)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_picture_is_turned_as_its_camera_recorded(kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    sideways = COLOURS.transpose(Image.Transpose.ROTATE_90)
    upright = levels(as_file(sideways, kind, exif=exif))
    np.testing.assert_array_equal(upright, np.rot90(levels(as_file(sideways, kind)), -1))


def test_broken_tags_do_not_fail_a_sound_picture():
    broken = as_file(COLOURS, "JPEG", exif=b"Exif\0\0II*\0\xff\xff\xff\xff")
    np.testing.assert_array_equal(levels(broken), levels(as_file(COLOURS, "JPEG")))


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        *((GREY.astype(np.uint16) * 257, kind) for kind in ("PNG", "TIFF", "PPM")),
        (GREY.astype(">u2") * 257, "TIFF"),
        (GREY.astype(np.int32), "TIFF"),
        (GREY.astype(np.float32) / 255, "TIFF"),
        (GREY, "PNG"),
    ],
)
def test_deep_greys_read_as_at_8_bits(values, kind):
    np.testing.assert_array_equal(levels(as_file(Image.fromarray(values), kind)), np.dstack([GREY] * 3))


@pytest.mark.parametrize(
    ("mode", "kind"), [("P", "GIF"), ("P", "PNG"), ("CMYK", "JPEG"), ("CMYK", "TIFF"), ("1", "BMP")]
)
def test_other_colour_modes_read_as_pillow_shows_them(mode, kind):
    content = as_file(COLOURS.convert(mode), kind)
    np.testing.assert_array_equal(levels(content), opened(content).convert("RGB"))


def test_every_kind_of_transparency_lies_on_white():
    ink = np.where(HOLE, 0, np.maximum(GREY, 1)).astype(np.uint8)  # Black where it is transparent.
    alpha = np.where(HOLE, 0, 255).astype(np.uint8)
    files = [
        as_file(Image.fromarray(np.dstack([ink, ink, ink, alpha]))),
        as_file(Image.fromarray(np.dstack([ink, alpha]))),
        as_file(Image.fromarray(ink), transparency=0),
        as_file(Image.fromarray(ink).convert("P"), transparency=0),
        as_file(Image.fromarray(ink).convert("RGB"), transparency=(0, 0, 0)),
        as_file(Image.fromarray(ink.astype(np.uint16) * 257), transparency=0),
    ]
    for content in files:
        np.testing.assert_array_equal(levels(content), np.dstack([np.where(HOLE, 255, ink)] * 3))
    assert levels(as_file(Image.new("RGBA", (1, 1), (0, 0, 0, 51)))).tolist() == [[[204] * 3]]


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP"])
def test_an_animation_gives_its_first_frame(kind):
    first, second = (Image.new("RGB", (9, 9), colour) for colour in ("red", "blue"))
    content = as_file(first, kind, save_all=True, append_images=[second], lossless=True)
    np.testing.assert_array_equal(levels(content), first)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"s3://secret/cat.jpg", r"text\. If that is a path: Read the files with spark.read.format\('binaryFile'\)"),
        (COLOURS.tobytes(), "not a whole image in a format"),
        (b"\0\0\0\x18ftypheic" + bytes(40), "HEIC"),
        (as_file(COLOURS, "EPS"), "not a whole image in a format"),
        (as_file(COLOURS, "JPEG")[:-500], "JPEG file is cut short"),
        (as_file(COLOURS)[:-500], "PNG file is cut short"),
        (b"P5 9000 9000 255\n", "limit of 80,000,000 pixels"),
        (b"P5 90000 90000 255\n", "limit of 80,000,000 pixels"),
    ],
    ids=range(9),
)
def test_a_bad_file_is_a_row_error_with_its_cause(content, cause):
    with pytest.raises(RowError, match=cause) as raised:
        read_image(content)
    assert "secret" not in str(raised.value)


def test_a_sliver_is_kept_from_a_processor_that_may_scale_it_up():
    with pytest.raises(RowError, match="500 times as long"):
        for_transformers(Image.new("RGB", (2, 60_000)))


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(["JPEG", "PNG", "GIF", "WEBP", "BMP"]), st.integers(0, 400), st.binary(min_size=1, max_size=2))
def test_a_damaged_file_gives_a_picture_or_a_row_error(kind, place, noise):
    content = as_file(picture(size=(16, 16)), kind)
    try:
        assert read_image(content[:place] + noise + content[place + len(noise) :]).mode == "RGB"
    except RowError as error:
        assert "image" in str(error)
