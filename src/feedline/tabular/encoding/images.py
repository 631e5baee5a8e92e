"""This module decodes image files as a viewer shows them: upright, in RGB, on white."""

import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from feedline.common.machine import usable_cpus
from feedline.errors import DataError
from feedline.tabular.encoding.cells.spelling import BadCell

try:
    from PIL import Image, ImageOps, UnidentifiedImageError
except ImportError:
    raise DataError("An image column needs an extra: pip install 'feedline[images]'.") from None

MAX_PIXELS = 80_000_000
# Pillow knows more, and some of those run another program to decode.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")
_TOO_LARGE = f"has more than {MAX_PIXELS:,} pixels, which is the limit. Scale it down."

T = TypeVar("T")


def map_images(
    function: Callable[[Image.Image], T], paths: Mapping[int, str], least: int | None = None
) -> list[T]:
    """Apply `function` to the image of each row, on all cores.

    With `least`, a JPEG may be decoded at a smaller scale, which keeps that many pixels a side.
    """

    def apply(row: int) -> T:
        return function(_decode(row, paths[row], least))

    Image.init()
    with warnings.catch_warnings(), ThreadPoolExecutor(usable_cpus()) as threads:
        # Pillow warns of sizes that are refused here, and of damaged metadata that is not used.
        warnings.filterwarnings("ignore", module=r"PIL\.")
        return list(threads.map(apply, paths))


def fitted(image: Image.Image, height: int, width: int) -> np.ndarray:
    """Scale the image to cover the size, and return its centre as uint8 `[3, height, width]`."""
    return np.asarray(ImageOps.fit(image, (width, height))).transpose(2, 0, 1)


def squarer(image: Image.Image, ratio: int) -> Image.Image:
    """Return the image's centre, with neither side more than `ratio` times the other."""
    width, height = (min(side, ratio * min(image.size)) for side in image.size)
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))


def blank() -> Image.Image:
    return Image.new("RGB", (64, 64))


def _decode(row: int, path: str, least: int | None) -> Image.Image:
    try:
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if least:
                image.draft("RGB", (least, least))
            return _in_rgb(ImageOps.exif_transpose(image))
    except Image.DecompressionBombError:
        problem = _TOO_LARGE
    except UnidentifiedImageError:
        problem = f"is none of {', '.join(_FORMATS)}. Convert it, or remove it."
    except Exception as error:  # Each decoder has its own errors for a damaged file.
        problem = f"cannot be read ({error}). Replace it, or remove it."
    raise BadCell(row, f"names the image {path}, which {problem}")


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion clips these at 255, which makes most of them white.
        values, white = np.asarray(image), 1 if image.mode == "F" else 2**16 - 1
        if not 0 <= values.min() <= values.max() <= white:
            raise ValueError(f"its values are not within 0 to {white}")
        image = Image.fromarray((values * np.float32(255 / white)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
