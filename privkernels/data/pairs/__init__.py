"""Reads images with captions."""

import glob
import re
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ...runtime.ranks import ALONE, Ranks
from .. import folders, pictures
from ..arrays import as_array
from ..datasets import pair
from ..manifest import Manifest
from ..tables import files
from . import listings, shards
from .base import Pair, Pairs
from .generated import Scenes, Textures
from .indexed import ImageEntry, Indexed, cleaned, summarise

GENERATED = {"scenes": (Scenes, 20_000), "textures": (Textures, 1_000_000)}
MOST_GENERATED = 10**10


def _shard_paths(source: str) -> list[Path]:
    """Takes shell patterns, and WebDataset's {000..123}."""
    if match := re.search(r"\{(\d{1,7})\.\.(\d{1,7})\}", source):
        numbers = range(int(match[1]), int(match[2]) + 1)
        return [Path(source.replace(match[0], f"{n:0{len(match[1])}}")) for n in numbers]
    return sorted(map(Path, glob.glob(source)))  # noqa: PTH207


def _folder(path: Path, manifest: Manifest, workers: int, captioned: bool, ranks: Ranks) -> Pairs:
    own = sorted(file for file in path.iterdir() if file.is_file() and file.name[0] != ".")
    if archives := [file for file in own if file.name.lower().endswith(shards.SUFFIXES)]:
        return shards.read(archives, workers, ranks)
    named = [file for file in own if re.match("metadata|captions|annotations", file.name.lower())]
    if len(named := [file for file in named if file.suffix.lower() in files.SUFFIXES]) > 1:
        raise ValueError(
            f"{path} has both {named[0].name} and {named[1].name}: name the one to read"
        )
    if named:
        return listings.read(named[0], manifest, workers, captioned)

    def beside(name: Path) -> list[str]:
        text = (path / name).with_suffix(".txt")
        try:
            return cleaned(text.read_text(manifest.encoding or "utf-8-sig").splitlines())
        except (OSError, UnicodeError):  # reported as an image without a caption
            return []

    images = folders.image_files(path, beside=".txt")
    listed = (listings.Listed(str(name), beside(name)) for name in images)
    return listings.from_list(listed, path, [path], workers)


def read(
    source: str,
    manifest: Manifest = Manifest(),  # noqa: B008
    workers: int = 0,
    *,
    captioned: bool = True,
    ranks: Ranks = ALONE,
) -> Pairs:
    """Opens shards, a listing, a folder or generated images. The `ranks` share the work of indexing
    shards."""
    path = Path(source).expanduser()
    if match := re.fullmatch(r"(scenes|textures)(?::(\d+))?", source):
        kind, usual = GENERATED[match[1]]
        if not 2 <= (count := int(match[2] or usual)) <= MOST_GENERATED:
            raise ValueError(f"{source}: the count must lie between 2 and {MOST_GENERATED}")
        if captioned and kind is Textures:
            raise ValueError("textures have no captions: use scenes, or your own captioned images")
        return kind(count)
    if path.is_dir():
        return _folder(path, manifest, workers, captioned, ranks)
    if path.name.lower().endswith(shards.SUFFIXES):
        if paths := [path] if path.exists() else _shard_paths(str(path)):
            return shards.read(paths, workers, ranks)
    elif path.exists() and files.suffix(path) in files.SUFFIXES:
        return listings.read(path, manifest, workers, captioned)
    elif path.exists() and path.suffix.lower() in pictures.SUFFIXES and not captioned:
        return listings.from_list([listings.Listed(path.name, [])], path, [path.parent], workers)
    raise ValueError(
        f"{source} {'holds no captioned images' if path.exists() else 'does not exist'}: give "
        "WebDataset shards, COCO JSON, a CSV, TSV or JSON Lines file beside its images, or scenes"
    )


def _picture(image: Any) -> Image.Image:
    if not isinstance(image, Image.Image):
        pixels = as_array(image)
        if pixels.ndim == 3 and pixels.shape[0] in (1, 3, 4):
            pixels = pixels.transpose(1, 2, 0)
        scaled = pixels * 255.0 if pixels.dtype.kind == "f" else pixels
        if pixels.ndim not in (2, 3) or not 0 <= scaled.min() <= scaled.max() <= 255:
            raise ValueError("an image must be a PIL image, or pixels from 0 to 255 or 0.0 to 1.0")
        pixels = np.rint(scaled).astype(np.uint8)
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    return pictures.rgb(image)


def given(dataset: Any, where: str, workers: int) -> Pairs:
    """A Dataset of (image, caption or captions), or the two as sequences. It is read on demand."""
    if isinstance(dataset, tuple) and len(dataset) == 2:
        dataset = list(zip(*dataset, strict=True))
    if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__"):
        raise ValueError(
            f"{where} must be a Dataset that can be indexed, so that it can be sampled"
        )

    def entry(number: int) -> ImageEntry:
        try:
            image, captions = pair(dataset[number], where)
            return ImageEntry(f"item {number}", _picture(image), cleaned(captions))
        except OSError as error:
            return ImageEntry(f"item {number}", error, [])

    return Indexed.of(entry, summarise(entry, len(dataset), workers), where)


__all__ = ["Pair", "Pairs", "given", "read"]
