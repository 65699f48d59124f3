"""Decodes an image as an image viewer would show it: upright, in RGB, and on white where it is transparent."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from PIL import ExifTags, Image, UnidentifiedImageError

from baton.api.input.multimodal.attachments import media_error

MAX_PIXELS = 1 << 26
MAX_ASPECT_RATIO = 200
_FORMATS = "JPEG", "PNG", "WEBP", "GIF"
_DECODE_ERRORS = OSError, SyntaxError, ValueError, TypeError, EOFError, struct.error
_TRANSPOSES = {  # by EXIF orientation. Pillow's exif_transpose also rewrites every tag, which fails on bad ones.
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = 5, 6, 7, 8

Size = tuple[int, int]  # width and height


def measure(content: bytes) -> Size:
    """The upright size, read from the file's header."""
    with _open(content) as image:
        width, height = image.size
        return (height, width) if _orientation(image) in _SIDEWAYS else (width, height)


def decode(content: bytes) -> Image.Image:
    with _open(content) as opened:
        transpose = _TRANSPOSES.get(_orientation(opened))
        opened.load()
        image = opened if transpose is None else opened.transpose(transpose)
        if image.mode.startswith("I"):  # 16 bits, which a plain conversion would clip
            image = image.convert("I").point(lambda value: value / 257 + 0.5).convert("L")
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


def check_size(size: Size) -> None:
    pixels = f"{size[0]} x {size[1]} pixels"
    if size[0] * size[1] > MAX_PIXELS:
        raise media_error(f"has {pixels}, and the limit is {MAX_PIXELS:,}")
    if not 0 < max(size) <= MAX_ASPECT_RATIO * min(size):
        raise media_error(f"has {pixels}, and one side may be at most {MAX_ASPECT_RATIO} times the other")


def _orientation(image: Image.Image) -> int:
    with suppress(*_DECODE_ERRORS):  # bad EXIF data does not spoil the image
        return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))  # PNG's override decodes pixels
    return 1


@contextmanager
def _open(content: bytes) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            check_size(image.size)
            yield image
    except UnidentifiedImageError:
        raise media_error(f"is none of {', '.join(_FORMATS)}, or is cut off. A file's path is never read") from None
    except Image.DecompressionBombError:
        raise media_error(f"has more than the limit of {MAX_PIXELS:,} pixels") from None
    except _DECODE_ERRORS as error:
        raise media_error(f"is cut off or damaged: {error}") from None
