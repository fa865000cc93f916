"""Files that list images and their captions: COCO JSON, JSON Lines, CSV, TSV and Parquet."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from .. import people, spill, wording
from ..examples import Problem, check_framing
from ..manifest import Manifest
from ..tables import files, headers
from ..tables.cells import normal
from ..tables.headers import NoHeader
from .indexed import ImageEntry, Indexed, cleaned, summarise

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


class Listed(NamedTuple):
    name: str  # of the image's file
    captions: list[str]
    ids: Mapping[str, object] = {}  # the fields that may say whose it is


def _object(item: Any) -> Listed:
    """Reads one JSON object. One that names no image still counts as a record, which is reported as
    unusable."""
    fields = {normal(k): v for k, v in item.items()} if isinstance(item, dict) else {}
    name = next((fields[key] for key in IMAGE_NAMES if key in fields), None)
    others = {key: own for key, own in fields.items() if key not in IMAGE_NAMES + CAPTION_NAMES}
    ids = people.short_fields(others)
    return Listed(name if isinstance(name, str) else "", cleaned(fields), ids)


def _json(path: Path) -> Iterator[Listed]:
    spill.check_fits(8 * path.stat().st_size, f"{path}, once parsed,")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if isinstance(content, list):
        yield from map(_object, content)
        return
    try:
        images = {str(image["id"]): _object(image) for image in content["images"]}
        if len(images) < len(content["images"]):
            raise ValueError(f"{path} gives two images the same id")
        for note in content.get("annotations", ()):
            images[str(note["image_id"])].captions.extend(cleaned(note))
    except (KeyError, TypeError) as error:
        raise ValueError(
            f"{path} is not in COCO's form, with images that have an id and annotations that have "
            f"such an image_id: it fails at {error}"
        ) from None
    yield from images.values()


def _table(path: Path, manifest: Manifest, captioned: bool) -> tuple[list[Listed], list[Problem]]:
    if files.suffix(path) in files.JSON_LINES:
        records, malformed = files.json_records(path, manifest.encoding)
        return [*map(_object, records.values())], malformed
    needs = f"{path} needs a column such as file_name or image, and one such as caption or text"
    try:
        table = files.read([path], path, IMAGE_NAMES + CAPTION_NAMES, manifest, strict=True)
    except NoHeader as error:
        raise ValueError(f"{needs} ({error})") from None
    image, caption = (
        [table.column(name).to_pylist() for name in names if name in table.spellings]
        for names in (IMAGE_NAMES, CAPTION_NAMES)
    )
    if not image or (captioned and not caption):
        raise ValueError(f"{needs} ({headers.listing(headers.sample(table))})")
    ids = {n: table.column(n).to_pylist() for n in table.spellings if wording.may_name_people(n)}
    listed = [
        Listed(str(name or "").strip(), cleaned(texts), {k: own[row] for k, own in ids.items()})
        for row, (name, *texts) in enumerate(zip(image[0], *caption[:1], strict=True))
    ]
    return listed, table.malformed


def _image_folders(listing: Path) -> list[Path]:
    """The folders to search: beside the listing, and where COCO has the images of
    annotations/captions_X.json, in X/."""
    near, part = listing.resolve().parent, listing.stem.rpartition("_")[2]
    folders = [near, near / "images", near / "Images", near / part, near / listing.stem]
    folders += [near.parent / name for name in (part, "images", f"images/{part}")]
    return [folder for folder in dict.fromkeys(folders) if folder.is_dir()]


def from_list(listed: Iterable[Listed], where: Path, folders: list[Path], workers: int) -> Indexed:
    """Each image is looked up in `folders` independently, so that no record decides how the others
    are read."""
    lines = spill.Texts(json.dumps([own.name.replace("\\", "/"), own.captions]) for own in listed)
    if not len(lines):
        raise ValueError(f"{where} lists no images")

    def entry(number: int) -> ImageEntry:
        name, captions = json.loads(lines[number])
        try:
            for path in (folder / name for folder in folders if "\0" not in name):
                if path.is_file():
                    return ImageEntry(name, path.read_bytes(), captions)
            raise OSError(f"no such file in {folders[0]}")
        except OSError as error:
            return ImageEntry(name, error, captions)

    if not (summaries := summarise(entry, len(lines), workers))["readable"].any():
        raise ValueError(
            f"no image that {where} lists can be read, such as {entry(0).name!r}: if they are not "
            "beside it, give --images FOLDER"
        )
    return Indexed.of(entry, summaries, where)


def read(path: Path, manifest: Manifest, workers: int, captioned: bool) -> Indexed:
    folders = [Path(manifest.images).expanduser()] if manifest.images else _image_folders(path)
    if path.suffix.lower() == ".json":
        listed, malformed = [*_json(path)], list[Problem]()
    else:
        listed, malformed = _table(path, manifest, captioned)
        check_framing(path, malformed, len(listed))
    found = from_list(listed, path, folders, workers)
    found.malformed = malformed
    by_image = {own.name: own.ids for own in listed}  # an image may have a line for each caption
    found.id_columns = people.id_columns([*by_image.values()])
    return found
