"""Image folders: CLASS/image, or train/CLASS/image beside test/CLASS/image."""

import dataclasses
import re
import sys
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from . import pictures, spill, wording
from .arrays import from_arrays
from .examples import Problem, check_framing
from .ids import as_cells
from .source import Arrays, Sources
from .tables.cells import normal

PARTS = ("train(?:ing)?", "test(?:ing)?", "val(?:id(?:ation)?)?|dev|eval(?:uation)?")


def parts(paths: Iterable[Path]) -> tuple[list[Path], list[Path]]:
    """The paths that are named for training, and those named for testing or, failing that, for
    validation."""
    paths = sorted(path for path in paths if "=" not in path.name)  # that names a cell, as in Hive
    train, test, validation = (
        [
            p
            for p in paths
            if re.search(rf"(?<![a-z])(?:{part})(?:set|data)?(?![a-z])", p.name.lower())
        ]
        for part in PARTS
    )
    return train, [path for path in test or validation if path not in train]


def subfolders(folder: Path) -> list[Path]:
    return [p for p in folder.iterdir() if p.is_dir() and not pictures.hidden(Path(p.name, "x"))]


def image_files(folder: Path, pattern: str = "**/*", beside: str | None = None) -> list[Path]:
    """The images under `folder`, as relative paths. Files that end in `beside`, such as captions,
    are skipped without a warning."""
    files = sorted(path.relative_to(folder) for path in folder.glob(pattern) if path.is_file())
    for name in {path.parts[0] for path in files if len(path.parts) > 1}:
        if name.lower() in ("thumbs", "thumbnails"):
            print(f"{folder}: left out {name}; if it is a class, rename it", file=sys.stderr)
    files = [path for path in files if not pictures.hidden(path) and path.suffix != beside]
    images = [path for path in files if path.suffix.lower() in pictures.SUFFIXES]
    if images and (skipped := len(files) - len(images)):
        print(f"{folder}: left out {skipped} files that are not images", file=sys.stderr)
    return images


def from_files(folder: Path, images: list[Path], size: int, labelled: bool) -> Arrays:
    spill.check_size(3 * size**2 * len(images), folder)
    pixels, kept, problems = spill.Appender(np.uint8), [], []
    for path in images:
        try:
            pixels.add(pictures.square(pictures.decode(folder / path), size))
            kept.append(path)
        except ValueError as error:
            problems.append(Problem(str(folder / path), f"cannot read the image: {error}"))
    check_framing(folder, problems, len(kept))
    labels = [path.parts[0] for path in kept] if labelled else None
    source = from_arrays(pixels.finish((-1, 3, size, size)), labels, folder)
    if source.labels:
        source.labels.inferred = False  # a folder's name is always a text
    source.files, source.problems = [*map(str, kept)], problems
    return source


def _unwrapped(folder: Path) -> Path:
    """An archive often unpacks into a folder that holds only the real one."""
    while len(inner := subfolders(folder)) == 1 and subfolders(inner[0]):
        folder = inner[0]
    return folder


def _whose(image: Path) -> str:
    """The person whom an image belongs to: a code such as patient_17 in its path below the class,
    or else its subfolder there. Empty if it has neither."""
    label, *below = (part.lower() for part in image.parts)
    found = wording.CODE_IN_A_PATH.search("/".join(below))
    if found and found[1] not in label:  # person_17.png in the class person is only numbered
        return found[0]
    return below[0] if len(below) > 1 else ""


def _classes(folder: Path, size: int, labelled: bool, unit: str | None) -> Arrays:
    folder = _unwrapped(folder) if labelled else folder
    images = image_files(folder, "*/**/*" if labelled else "**/*")
    if not images:
        raise ValueError(
            f"{folder} holds no table, no IDX files, no CIFAR files and no CLASS/image files"
        )
    source = from_files(folder, images, size, labelled)
    owners = [_whose(Path(file)) for file in source.files or ()]
    if not labelled or not any(owners):
        return source
    ids = as_cells(owners)
    return dataclasses.replace(
        source, id_columns={"path": ids}, ids=ids if normal(unit) == "path" else None
    )


def read(folder: Path, size: int, labelled: bool, unit: str | None = None) -> Sources:
    """Every image becomes RGB and `size` square: a size taken from the data would leak."""
    train, test = parts(subfolders(_unwrapped(folder)))
    only_parts = test and len(subfolders(_unwrapped(folder))) <= len(PARTS)
    if labelled and only_parts and len(train) == 1 and not subfolders(train[0]):
        raise ValueError(f"{train[0]} has no classes: sort its images into {train[0].name}/CLASS/")
    if len(train) != 1 or not subfolders(train[0]):  # which may be a class, of trains
        return _classes(folder, size, labelled, unit), None
    test = [part for part in test if not labelled or subfolders(part)]
    held = _classes(test[0], size, labelled, None) if test else None
    return _classes(train[0], size, labelled, unit), held
