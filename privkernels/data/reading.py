"""From a name, a path or a Python object to its records."""

import contextlib
import dataclasses
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from . import arrays, binary, datasets, folders, people, pictures, spill
from .conventions import Conventions
from .legacy import conventions_of
from .manifest import Manifest
from .source import Options, Source, Sources
from .tables import features, files
from .tables.cells import Cells, normal
from .tables.headers import NoHeader
from .tables.table import from_python, typed
from .tabular import Tabular, label_names

BUILT_IN = {"digits": arrays.digits}
MOST_MEMBERS = 5_000_000


def read(name: str, manifest: Manifest, options: Options) -> Sources:
    """The training records, and the test records if the data has any."""
    train, test = _read(name, manifest, options)
    train.declare(manifest, options)
    return train, test


def read_unlabelled(name: str, manifest: Manifest, options: Options) -> Source:
    """Reads the training records, without labels if a table's label column is not found."""
    try:
        return read(name, manifest, options)[0]
    except ValueError as error:
        if "--label" not in str(error):
            raise
    return read(name, manifest.but(label=None), dataclasses.replace(options, labelled=False))[0]


def _read(name: str, manifest: Manifest, options: Options) -> Sources:
    if name in BUILT_IN:
        return BUILT_IN[name](), None
    path = Path(name).expanduser()
    if not path.exists():
        raise ValueError(f"{name} is neither a path nor built-in data ({', '.join(BUILT_IN)})")
    if path.is_dir():
        return _folder(path, manifest, options)
    suffix = files.suffix(path)
    if suffix == ".npz":
        return arrays.npz(path, options.labelled, manifest.unit)
    if suffix == ".bin":
        return binary.cifar([path]), None
    if suffix == ".zip":
        with unpacked(path) as folder:
            return _folder(folder, manifest, options)
    if suffix in pictures.SUFFIXES:
        if options.labelled:
            raise ValueError(f"{name} is one image: give a folder with CLASS/image files")
        return folders.from_files(path.parent, [Path(path.name)], options.image_size, False), None
    return _table([path], path, manifest, options), None


@contextlib.contextmanager
def unpacked(path: Path) -> Iterator[Path]:
    """Unpacks a zip file into a temporary folder. Errors then name the archive, and not that
    folder."""
    with tempfile.TemporaryDirectory() as temporary:
        try:
            with zipfile.ZipFile(path) as archive:
                if len(members := archive.infolist()) > MOST_MEMBERS:
                    raise ValueError(f"{path} has over the limit of {MOST_MEMBERS:,} members")
                size = sum(member.file_size for member in members)
                spill.check_size(size, path)
                spill.check_unpacked(size, path, spill.IN_MEMORY)
                try:
                    archive.extractall(folder := Path(temporary, path.name))
                except OSError as error:
                    raise spill.no_room(error) from error
                folder.mkdir(exist_ok=True)
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            raise ValueError(f"cannot unpack {path}: {error}") from error
        try:
            yield folder
        except ValueError as error:
            raise ValueError(str(error).replace(str(folder), str(path))) from error


def table_files(folder: Path, conventions: Conventions = Conventions()) -> list[Path]:  # noqa: B008
    """The tables in a folder. Empty if it holds images, since a table beside those is only a stray
    file."""
    found = []
    for path in folder.rglob("*"):
        within = path.relative_to(folder)
        # Spark and Arrow keep unfinished parts in folders such as _temporary.
        unfinished = any(part[0] == "_" and "=" not in part for part in within.parts[:-1])
        if path.is_file() and not pictures.hidden(within):
            if path.suffix.lower() in pictures.SUFFIXES:
                return []
            stray = path.name.startswith(("_", "~$")) or (
                unfinished and not conventions.reads_unfinished_parts
            )
            if files.suffix(path) in files.SUFFIXES and not stray:
                found.append(path)
    groups = ([path for path in found if files.suffix(path) in own] for own in files.IN_A_FOLDER)
    return sorted(next(filter(None, groups), []))


def table_parts(folder: Path, tables: list[Path]) -> tuple[list[Path], list[Path]]:
    """Splits a folder's tables into those for training and those for testing, by their names."""
    train, test = folders.parts(tables)
    if not train:
        inner = folders.parts({path.parent for path in tables} - {folder})
        train, test = ([path for path in tables if path.parent in own] for own in inner)
    if train and (others := [path for path in tables if path not in train + test]):
        print(f"{folder}: left out {len(others)} tables, as {others[0].name}", file=sys.stderr)
    return (train, test) if train else (tables, [])


def _folder(folder: Path, manifest: Manifest, options: Options) -> Sources:
    if found := binary.idx_folder(folder) or binary.cifar_folder(folder):
        return found
    if not (tables := table_files(folder, conventions_of(manifest))):
        unit = manifest.unit if options.training else None
        return folders.read(folder, options.image_size, options.labelled, unit)
    train, test = table_parts(folder, tables)
    first = _table(train, folder, manifest, options)
    if not test:
        return first, None
    return first, _table(test, folder, manifest, Options(labelled=options.labelled))


def owners(paths: list[Path], where: Path, manifest: Manifest) -> list[str]:
    """Each file's value in the column `path`, which a folder has if its files are named for people
    or if that is the unit. A Parquet file has patient=17 in its path as a column of its own."""
    within = [path.relative_to(where) for path in paths if path != where]
    codes = [people.of_file(own) for own in within]
    if normal(manifest.unit) == "path":
        return [code or str(own) for code, own in zip(codes, within, strict=True)]
    is_column = files.suffix(paths[0]) in files.PARQUET and any("=" in code for code in codes)
    return codes if any(codes) and not is_column else []


def _table(paths: list[Path], where: Path, manifest: Manifest, options: Options) -> Source:
    wanted = [] if options.training else [*features.used(manifest)]
    if options.labelled and manifest.label:
        wanted = [normal(manifest.label), *label_names(manifest.label, [])]
    try:
        table = files.read(paths, where, wanted, manifest, options.strict)
    except NoHeader as error:
        advice = ": name it with --label" if options.labelled else ""
        raise ValueError(f"{where} has no column {[*wanted, ''][0]!r}{advice} ({error})") from None
    if not wanted and len(table.malformed) > len(table):
        raise ValueError(f"{where}: its first line looks like a title; name a column with --label")
    if (named := owners(paths, where, manifest)) and "path" not in table.spellings:
        places = np.repeat(np.arange(len(paths)), table.sizes or len(table))
        table.index["path"] = Cells(typed(named).take(places))
    return Tabular.of(table, manifest, options)


def is_table(data: Any) -> bool:
    return isinstance(data, Mapping) or hasattr(data, "columns")


def given(data: Any, where: str, manifest: Manifest, options: Options, ids: Any = None) -> Source:
    """A DataFrame or the like, arrays (x, y), or a Dataset."""
    source: Source
    if not is_table(data):
        source = datasets.given(data, where, ids, once=not conventions_of(manifest).redraws)
    elif ids is None:
        source = Tabular.of(from_python(where, data), manifest, options)
    else:
        raise ValueError(f"{where} is a table: name the column of its units in the setting unit")
    source.declare(manifest, options)
    return source


def absolute(source: str | None) -> str | None:
    """A path in the form that finds it from any folder. A name stays as it is."""
    if source is None or source in BUILT_IN or not Path(source).expanduser().exists():
        return source
    return str(Path(source).expanduser().resolve())
