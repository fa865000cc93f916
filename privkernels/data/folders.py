"""Image folders: CLASS/image, or train/CLASS/image beside test/CLASS/image."""

import sys
from pathlib import Path

import numpy as np

from . import pictures, spill
from .examples import Examples, Splits


def image_files(folder: Path, pattern: str = "**/*") -> list[Path]:
    files = sorted(path.relative_to(folder) for path in folder.glob(pattern) if path.is_file())
    files = [path for path in files if not pictures.hidden(path)]
    images = [path for path in files if path.suffix.lower() in pictures.SUFFIXES]
    if images and (skipped := len(files) - len(images)):
        print(f"{folder}: left out {skipped} files that are not images", file=sys.stderr)
    return images


def _pixels(path: Path, size: int) -> np.ndarray:
    try:
        return pictures.square(pictures.decode(path), size)
    except ValueError as error:
        raise ValueError(f"cannot read image {path}: {error}") from error


def from_files(folder: Path, images: list[Path], size: int) -> Examples:
    pixels = (_pixels(folder / path, size) for path in images)
    x = spill.gather(pixels, np.uint8, (len(images), 3, size, size), folder)
    return Examples(x, np.array([path.parts[0] for path in images]), files=[*map(str, images)])


def _classes(folder: Path, size: int, labelled: bool) -> Examples:
    images = image_files(folder, "*/**/*")
    if not labelled:
        images = sorted({*images, *image_files(folder)})
    if not images:
        raise ValueError(f"{folder} holds no IDX files, no CIFAR files and no CLASS/image files")
    return from_files(folder, images, size)


def read(folder: Path, size: int, labelled: bool) -> Splits:
    """Every image becomes RGB and `size` square: a size taken from the data would leak."""
    parts = {path.name.lower(): path for path in folder.iterdir() if path.is_dir()}
    if "train" not in parts or not any(path.is_dir() for path in parts["train"].iterdir()):
        return _classes(folder, size, labelled), None
    test = next(
        (parts[name] for name in ("test", "val", "valid", "validation") if name in parts), None
    )
    train = _classes(parts["train"], size, labelled)
    return train, _classes(test, size, labelled) if test else None
