"""Reads labelled data. Nothing here computes a statistic of the features."""

from pathlib import Path
from typing import Any

from . import arrays, binary, folders, pictures, rows, tables
from .examples import Examples, Splits

BUILT_IN = {"digits": arrays.digits}


def read(
    source: str, settings: Any, *, columns: dict[str, Any] | None = None, labelled: bool = True
) -> Splits:
    """A built-in name or a path -> its training examples, and its test examples if it has any.

    `settings` has a TrainConfig's fields. A table is read by the `columns` of an earlier one, if
    given. Unless `labelled`, labels may be absent, and those returned mean nothing.
    """
    if source in BUILT_IN:
        return BUILT_IN[source](), None
    path = Path(source).expanduser()
    if not path.exists():
        raise ValueError(f"{source} is neither a path nor built-in data ({', '.join(BUILT_IN)})")
    if path.is_dir():
        found = binary.idx_folder(path) or binary.cifar_folder(path)
        return found or folders.read(path, settings.image_size, labelled)
    suffix = path.suffix.lower()
    if suffix == ".npz":
        return arrays.npz(path, labelled)
    if suffix == ".bin":
        return binary.cifar([path]), None
    if suffix in rows.DELIMITED + rows.PARQUET:
        return tables.read(path, settings, columns, labelled or not columns), None
    if suffix in pictures.SUFFIXES and not labelled:
        return folders.from_files(path.parent, [Path(path.name)], settings.image_size), None
    raise ValueError(
        f"cannot read {source}: give an .npz file, a CSV, TSV or Parquet table, or a folder of "
        "images, IDX files or CIFAR's .bin files"
    )


def absolute(source: str | None) -> str | None:
    """A path in the form that finds it from any folder. A name stays as it is."""
    if source is None or source in BUILT_IN or not Path(source).expanduser().exists():
        return source
    return str(Path(source).expanduser().resolve())


__all__ = ["BUILT_IN", "Examples", "Splits", "absolute", "read"]
