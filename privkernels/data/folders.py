"""Image folders: CLASS/image, or train/CLASS/image beside test/CLASS/image."""

import sys
from pathlib import Path

import numpy as np

from .examples import Examples, Splits, check_fits

SUFFIXES = {
    ".png",
    ".jpg",
    ".jpeg",
    ".jfif",
    ".bmp",
    ".gif",
    ".webp",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
}


def _hidden(path: Path) -> bool:
    return any(part.startswith(".") or part == "__MACOSX" for part in path.parts)


def _pixels(path: Path, size: int) -> np.ndarray:
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            if image.has_transparency_data:
                white = Image.new("RGBA", image.size, "white")
                image = Image.alpha_composite(white, image.convert("RGBA"))
            return np.asarray(ImageOps.fit(image.convert("RGB"), (size, size))).transpose(2, 0, 1)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read image {path}: {error}") from error


def _classes(folder: Path, size: int) -> Examples:
    files = sorted(path.relative_to(folder) for path in folder.glob("*/**/*") if path.is_file())
    files = [path for path in files if not _hidden(path)]
    images = [path for path in files if path.suffix.lower() in SUFFIXES]
    if not images:
        raise ValueError(f"{folder} holds no IDX files, no CIFAR files and no CLASS/image files")
    if skipped := len(files) - len(images):
        print(f"{folder}: left out {skipped} files that are not images", file=sys.stderr)
    check_fits(len(images) * 3 * size**2, folder)
    x = np.empty((len(images), 3, size, size), np.uint8)
    for row, path in zip(x, images, strict=True):
        row[...] = _pixels(folder / path, size)
    return Examples(x, np.array([path.parts[0] for path in images]))


def read(folder: Path, size: int) -> Splits:
    """Every image becomes RGB and `size` square: a size taken from the data would leak."""
    parts = {path.name.lower(): path for path in folder.iterdir() if path.is_dir()}
    if "train" not in parts or not any(path.is_dir() for path in parts["train"].iterdir()):
        return _classes(folder, size), None
    test = next(
        (parts[name] for name in ("test", "val", "valid", "validation") if name in parts), None
    )
    return _classes(parts["train"], size), _classes(test, size) if test else None
