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
    ".avif",
}  # fmt: skip
LITTER = {
    "__macosx", "@eadir", "@__thumb", "thumbs", "thumbnails", "_thumbs", "_thumbnails",
    "__pycache__", "$recycle.bin", "#recycle",
}  # fmt: skip
MOST_PIXELS = 10**8


def hidden(path: PurePath) -> bool:
    """Whether a path is hidden, or in a folder of thumbnails or the like that other programs
    leave."""
    folders = (part.lower() in LITTER for part in path.parts[:-1])
    return any(part[0] == "." and part != ".." for part in path.parts) or any(folders)


def _eight_bits(pixels: np.ndarray) -> np.ndarray:
    """Scales to 8 bits from the smallest of 8, 12 and 16 bits that holds this image's values, since
    a scanner's 12 bits come in 16-bit files. Values from 0.0 to 1.0 fill the scale, and negative
    ones are shifted up first."""
    pixels = np.nan_to_num(pixels.astype(np.float64), nan=0, posinf=0, neginf=0)
    pixels, fractional = pixels - pixels.min(initial=0), (pixels % 1).any()
    if pixels.max() <= 1 and fractional:
        return np.rint(255 * pixels).astype(np.uint8)
    depth = next((bits for bits in (8, 12, 16) if pixels.max() < 2**bits), None)
    return (pixels * (2.0 ** (8 - depth) if depth else 255 / pixels.max())).astype(np.uint8)


def rgb(image: "Picture") -> "Picture":
    from PIL import Image

    if image.mode[0] in "IF":  # deep grey, which convert() would clip
        image = Image.fromarray(_eight_bits(np.asarray(image)))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def decode(source: Path | bytes, side: int | None = None) -> "Picture":
    """Decodes an image, rotated as its EXIF data says. For speed a JPEG may be decoded at a smaller
    size, but no smaller than `side`."""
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
    """The centre crop, resized to [3, side, side]."""
    from PIL import ImageOps

    return np.asarray(ImageOps.fit(image, (side, side))).transpose(2, 0, 1)
