"""MNIST's IDX files and CIFAR's binary files."""

import gzip
import math
import re
import zlib
from pathlib import Path

import numpy as np

from . import spill
from .arrays import from_arrays
from .source import Arrays, Sources

IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
IDX_NAME = re.compile(r"(?:^|[-_])(train|t10k|test)[-_](images|labels)[-_.]idx\d[-_]ubyte(\.gz)?$")
CIFAR_PIXELS = 3 * 32 * 32


def _files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_file() and path.name[0] != ".")


def idx(path: Path) -> np.ndarray:
    with path.open("rb") as raw:
        zipped = raw.read(2) == b"\x1f\x8b"  # browsers unzip downloads and keep the name
    try:
        with gzip.open(path) if zipped else path.open("rb") as file:
            magic = file.read(4)
            if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in IDX_TYPES:
                raise ValueError(f"{path} is not an IDX file")
            shape = [int.from_bytes(file.read(4)) for _ in range(magic[3])]
            spill.check_unpacked(math.prod(shape) * zipped, path, spill.IN_MEMORY)
            return spill.read(file, IDX_TYPES[magic[2]], shape, path)  # type: ignore[arg-type]
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is damaged: {error}") from error


def idx_folder(folder: Path) -> Sources | None:
    found: dict[tuple[bool, str], Path] = {}
    for path in _files(folder):
        if match := IDX_NAME.search(path.name.lower()):
            other = found.setdefault((match[1] == "train", match[2]), path)
            if other.name.removesuffix(".gz") != path.name.removesuffix(".gz"):
                raise ValueError(
                    f"{folder} holds both {other.name} and {path.name}: keep one data set"
                )

    def split(train: bool) -> Arrays | None:
        images, labels = found.get((train, "images")), found.get((train, "labels"))
        if images and labels:
            return from_arrays(idx(images), idx(labels), images)
        if images or labels:
            raise ValueError(
                f"{images or labels} has no file of {'labels' if images else 'images'} beside it"
            )
        return None

    return _pair(split(True), split(False))


def _pair(train: Arrays | None, test: Arrays | None) -> Sources | None:
    if train is None:
        return None if test is None else (test, None)
    return train, test


def cifar(paths: list[Path]) -> Arrays:
    """Each record is a label (CIFAR-100: a coarse one, then the fine one) and 3,072 pixels."""
    parts = []
    for path in paths:
        size = path.stat().st_size
        widths = (1, 2) if "batch" in path.name.lower() else (2, 1)
        width = next((w for w in widths if size and size % (CIFAR_PIXELS + w) == 0), None)
        if width is None:
            raise ValueError(f"{path} is damaged, or not one of CIFAR's binary files")
        parts.append(
            np.memmap(path, np.uint8, "r").reshape(-1, CIFAR_PIXELS + width)[:, width - 1 :]
        )
    records = spill.concatenate(parts)
    return from_arrays(records[:, 1:].reshape(-1, 3, 32, 32), records[:, 0], paths[0])


def cifar_folder(folder: Path) -> Sources | None:
    def split(pattern: str) -> Arrays | None:
        paths = [path for path in _files(folder) if re.fullmatch(pattern, path.name.lower())]
        return cifar(paths) if paths else None

    if (folder / "data_batch_1").is_file():
        raise ValueError(
            f"{folder} is CIFAR's pickled version, which is never read: use the binary one"
        )
    for unpacked in (folder / "cifar-10-batches-bin", folder / "cifar-100-binary"):
        if unpacked.is_dir():
            return cifar_folder(unpacked)
    return _pair(split(r"(data_batch_\d+|train)\.bin"), split(r"test(_batch)?\.bin"))
