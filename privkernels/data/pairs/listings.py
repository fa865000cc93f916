"""Files that list images and their captions: COCO JSON, JSON Lines, CSV, TSV and Parquet."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from .. import rows, spill
from .indexed import Entry, Indexed, cleaned, summarise

Listed = tuple[str, list[str]]  # a file's name, and captions
SUFFIXES = (".json", ".jsonl", ".ndjson", *rows.DELIMITED, *rows.PARQUET)
IMAGE_NAMES = (
    "file_name",
    "filename",
    "image",
    "image_name",
    "image_path",
    "filepath",
    "file",
    "path",
)
CAPTION_NAMES = ("caption", "captions", "text", "comment", "title")


def _parsed(content: bytes | str, where: object) -> Any:
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{where} is not JSON: {error}") from None


def _object(item: Any, where: object) -> Listed:
    fields = {rows.normal(k): v for k, v in item.items()} if isinstance(item, dict) else {}
    name = next((fields[key] for key in IMAGE_NAMES if key in fields), None)
    if not isinstance(name, str):
        raise ValueError(f"{where} names no image: it needs one of {', '.join(IMAGE_NAMES)}")
    return name, cleaned(fields)


def _json(path: Path) -> Iterator[Listed]:
    spill.check_fits(8 * path.stat().st_size, f"{path}, once parsed,")
    content = _parsed(path.read_bytes(), path)
    if isinstance(content, list):
        yield from (_object(item, f"{path}, item {i}") for i, item in enumerate(content))
        return
    try:
        images = {str(image["id"]): _object(image, path) for image in content["images"]}
        if len(images) < len(content["images"]):
            raise ValueError(f"{path} gives two images the same id")
        for note in content.get("annotations", ()):
            images[str(note["image_id"])][1].extend(cleaned(note))
    except (KeyError, TypeError) as error:
        raise ValueError(
            f"{path} is not in COCO's form, with images that have an id and annotations that have "
            f"such an image_id: it fails at {error}"
        ) from None
    yield from images.values()


def _json_lines(path: Path) -> Iterator[Listed]:
    for number, line in enumerate(rows.lines(path), 1):
        if line.strip():
            yield _object(_parsed(line, where := f"{path}, line {number}"), where)


def _table(path: Path, captioned: bool) -> Iterator[Listed]:
    needs = f"{path} needs a column such as file_name or image, and one such as caption or text"
    try:
        header, source = rows.read(path, IMAGE_NAMES + CAPTION_NAMES)
    except LookupError as error:
        raise ValueError(f"{needs} ({error})") from None
    image, caption = (
        [header.index(n) for n in names if n in header] for names in (IMAGE_NAMES, CAPTION_NAMES)
    )
    if not image or (captioned and not caption):
        raise ValueError(f"{needs} (it has {', '.join(header[:12])})")
    for where, cells in source:
        if not (name := str(cells[image[0]] or "").strip()):
            raise ValueError(f"{where} names no image")
        yield name, cleaned([cells[place] for place in caption[:1]])


def _image_folder(listing: Path, names: Iterable[str]) -> Path:
    """Beside the listing, or where COCO has it: annotations/captions_X.json and X/."""
    near, part = listing.resolve().parent, listing.stem.rpartition("_")[2]
    folders = [near, near / "images", near / "Images", near / part, near / listing.stem]
    folders += [near.parent / name for name in (part, "images", f"images/{part}")]
    for name in names:
        if folder := next((f for f in folders if "\0" not in name and (f / name).is_file()), None):
            return folder
    raise ValueError(f"the images that {listing} lists are not beside it: give --images FOLDER")


def from_list(listed: Iterable[Listed], where: Path, folder: Path | None, workers: int) -> Indexed:
    lines = spill.Texts(json.dumps([name.replace("\\", "/"), texts]) for name, texts in listed)
    if not len(lines):
        raise ValueError(f"{where} lists no images")
    root = folder or _image_folder(where, (json.loads(line)[0] for line in lines[:1000]))

    def entry(number: int) -> Entry:
        name, captions = json.loads(lines[number])
        try:
            if not (root / name).is_file():
                raise OSError(f"no such file in {root}")
            return Entry(name, (root / name).read_bytes(), captions)
        except OSError as error:
            return Entry(name, error, captions)

    return Indexed.of(entry, summarise(entry, len(lines), workers), where)


def read(path: Path, folder: Path | None, workers: int, captioned: bool) -> Indexed:
    readers = {".json": _json, ".jsonl": _json_lines, ".ndjson": _json_lines}
    reader = readers.get(path.suffix.lower())
    return from_list(reader(path) if reader else _table(path, captioned), path, folder, workers)
