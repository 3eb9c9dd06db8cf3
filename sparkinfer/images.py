"""Reads the bytes of an image file as a person would see the picture: upright, in 8-bit RGB, and on white."""

import io
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from sparkinfer.errors import DeviceError, RowError

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_PIXELS = 80_000_000
MOST_ASPECT_RATIO = 500
"""For transformers' own processors, which may scale a sliver's short edge up and so fill the memory."""
BLACK_IMAGE = b"P6 64 64 255\n" + bytes(64 * 64 * 3)

_TOO_LARGE = f"The image has more than the limit of {MOST_PIXELS:,} pixels. Scale it down first."
_HOW_TO_READ = "Read the files with spark.read.format('binaryFile'), and pass its column `content`."


def require_pillow() -> None:
    try:
        import PIL  # noqa: F401
    except ImportError as error:
        raise DeviceError("Images need Pillow. Install sparkinfer's `media` extra on every node.") from error


def read_image(content: bytes) -> "Image":
    """Of an animation, the first frame. Raises `RowError`."""
    require_pillow()
    from PIL import Image, ImageOps

    Image.init()
    try:
        # This reads only the header. For EPS, Pillow would hand the row to Ghostscript to run.
        image = Image.open(io.BytesIO(content), formats=[name for name in Image.ID if name != "EPS"])
    except Image.DecompressionBombError:
        raise RowError(_TOO_LARGE) from None
    except Exception:
        raise RowError(f"The bytes are not a whole image in a format that Pillow reads. {_hint(content)}") from None
    if image.width * image.height > MOST_PIXELS:
        raise RowError(_TOO_LARGE)
    try:
        image.load()
    except MemoryError:
        raise RowError("The image does not fit in memory. Scale it down first.") from None
    except Exception:
        raise RowError(f"The bytes are not a whole image: the {image.format} file is cut short or damaged.") from None
    with suppress(Exception):  # Many files have broken tags around a sound picture.
        ImageOps.exif_transpose(image, in_place=True)
    return _on_white(_at_8_bits(image))


def for_transformers(image: "Image") -> "Image":
    """The image in a shape that any of transformers' processors reads rightly. Raises `RowError`."""
    if max(image.size) > MOST_ASPECT_RATIO * min(image.size):
        raise RowError(f"The image is over {MOST_ASPECT_RATIO} times as long as it is wide. Crop it first.")
    if image.height in (1, 3):  # They would take these rows for the channels.
        return image.resize((2 * image.width, 2 * image.height), resample=0)
    return image


def _hint(content: bytes) -> str:
    if not content:
        return "The file is empty."
    if content[4:8] == b"ftyp" and content[8:11] in (b"hei", b"hev", b"mif"):
        return "They are HEIC. Convert it to JPEG or PNG."
    start = content[:256]
    if not start.isascii() or b"\0" in start:
        return _HOW_TO_READ
    return f"They are text. If that is a path: {_HOW_TO_READ}"


def _at_8_bits(image: "Image") -> "Image":
    """Pillow's own conversion clips deeper greys at 255, which leaves most of a picture white."""
    if not image.mode.startswith(("I", "F")):
        return image
    from PIL import Image

    values = np.asarray(image)
    white = 65535.0
    if not image.mode.startswith("I;16"):  # These types have no usual range.
        values = np.nan_to_num(values, posinf=0, neginf=0)
        ranges = (1, 255, 65535) if image.mode == "F" else (255, 65535) if image.format == "TIFF" else (65535,)
        white = float(next((top for top in ranges if values.max() <= top), values.max()))
    grey = np.multiply(values, 255 / white, dtype=np.float32)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey.round(out=grey).clip(0, 255, out=grey).astype(np.uint8))


def _on_white(image: "Image") -> "Image":
    from PIL import Image

    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    drawing = image if image.mode == "RGBA" else image.convert("RGBA")
    ground = Image.new("RGB", image.size, "white")
    ground.paste(drawing, mask=drawing)
    return ground
