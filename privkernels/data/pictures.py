"""Image files of any mode and orientation, as RGB pixels."""

import io
import struct
from pathlib import Path, PurePath
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

SUFFIXES = {
    ".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm",
}  # fmt: skip
MOST_PIXELS = 10**8


def hidden(path: PurePath) -> bool:
    return any((part[0] == "." and part != "..") or part == "__MACOSX" for part in path.parts)


def rgb(image: "Picture") -> "Picture":
    from PIL import Image

    if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def decode(source: Path | bytes, side: int | None = None) -> "Picture":
    """Upright. A JPEG may come smaller than it is, and faster, but no smaller than `side`."""
    from PIL import Image, ImageOps

    try:
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as file:
            if file.width * file.height > MOST_PIXELS:
                raise ValueError(f"it claims {file.width} x {file.height} pixels, over the limit")
            if side:
                file.draft(None, (side, side))
            return rgb(ImageOps.exif_transpose(file))
    except Image.UnidentifiedImageError:
        raise ValueError("not an image in any known format") from None
    except (OSError, SyntaxError, EOFError, struct.error, Image.DecompressionBombError) as error:
        raise ValueError(str(error)) from error


def square(image: "Picture", side: int) -> np.ndarray:
    """Its centre, as [3, side, side]."""
    from PIL import ImageOps

    return np.asarray(ImageOps.fit(image, (side, side))).transpose(2, 0, 1)
