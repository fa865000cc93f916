"""The rows of a CSV, TSV or Parquet file, as a stream."""

import csv
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from .cells import spelling

Row = tuple[str, Sequence[Any]]  # where it is, and its cells
DELIMITED, PARQUET = (".csv", ".tsv", ".txt"), (".parquet", ".pq")
LONGEST_CELL = 2**24
MOST_COLUMNS = 20_000
MOST_TITLE_LINES = 20


def normal(name: Any) -> str:
    return spelling(name).strip('" ').casefold()


def _open(path: Path) -> IO[str]:
    with path.open("rb") as file:
        wide = file.read(2) in (b"\xff\xfe", b"\xfe\xff")
    return path.open(encoding="utf-16" if wide else "utf-8-sig", errors="surrogateescape")


def lines(path: Path) -> Iterator[str]:
    with _open(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(LONGEST_CELL), ""), 1):
            if len(line) == LONGEST_CELL:
                raise ValueError(f"{path}, line {number}: over the limit of 16 MB for a line")
            try:
                line.encode()
            except UnicodeError:
                raise ValueError(f"{path}, line {number}: not UTF-8; save it as UTF-8") from None
            yield line


def _find_header(path: Path, wanted: Sequence[str]) -> tuple[int, str]:
    """Of the first lines, the one that names most wanted columns, and its delimiter."""
    first = list(itertools.islice(lines(path), MOST_TITLE_LINES))
    names = set(map(normal, wanted))

    def merit(choice: tuple[int, str]) -> tuple[int, bool]:
        cells = [*filter(None, map(normal, first[choice[0]].split(choice[1])))]
        return len(names.intersection(cells)), len(cells) > 1

    best = max(itertools.product(range(len(first)), "\t,;|"), key=merit, default=None)
    if best is None or not merit(best)[0]:
        raise LookupError(f"it starts with {first[0].strip()[:80]!r}" if first else "it is empty")
    return best


def _parse(path: Path, skipped: int, delimiter: str, quoting: Any) -> Iterator[Row]:
    rest = itertools.islice(lines(path), skipped, None)
    reader = csv.reader(
        rest, delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=True
    )
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield f"{path}, line {reader.line_num + skipped}", cells
    except csv.Error as error:
        raise ValueError(
            f"{path}, line {reader.line_num + skipped}: {error}; check its quotes"
        ) from None


def _delimited(path: Path, wanted: Sequence[str]) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_CELL))
    skipped, delimiter = _find_header(path, wanted)
    quoted = True
    # Spreadsheets quote in TSV and most corpora do not; there, a lone quote would swallow lines.
    if delimiter == "\t":
        try:
            rows = _parse(path, skipped, delimiter, csv.QUOTE_MINIMAL)
            quoted = not any("\t" in cell and "\n" in cell for _, row in rows for cell in row)
        except ValueError:
            quoted = False
    return _parse(path, skipped, delimiter, csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE)


def _parquet(path: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            for column in file.schema_arrow:
                if pyarrow.types.is_nested(column.type) or "binary" in str(column.type):
                    raise ValueError(f"{path}: column {column.name} holds {column.type}, not cells")
            yield str(path), file.schema_arrow.names
            batches = (batch.columns for batch in file.iter_batches(4096))
            rows = (zip(*(c.to_pylist() for c in columns), strict=True) for columns in batches)
            for number, cells in enumerate(itertools.chain.from_iterable(rows), 1):
                if any(cell is not None for cell in cells):
                    yield f"{path}, row {number}", cells
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"cannot read {path} as Parquet: {error}") from error


def read(path: Path, wanted: Sequence[str]) -> tuple[list[str], Iterator[Row]]:
    """The columns' names in lower case, and rows of that width. Raises LookupError if no line can
    be the header, since none has any of the `wanted` names."""
    rows = _parquet(path) if path.suffix.lower() in PARQUET else _delimited(path, wanted)
    header = [normal(name) for name in next(rows)[1]]
    if not set(map(normal, wanted)).intersection(header):
        raise LookupError(f"it has {', '.join(header[:12])}")
    if len(header) > MOST_COLUMNS:
        raise ValueError(f"{path} has {len(header)} columns, over the limit of {MOST_COLUMNS}")
    names = sorted(filter(None, header))
    if twice := [a for a, b in itertools.pairwise(names) if a == b]:
        raise ValueError(f"{path} has two columns named {twice[0]!r}")
    return header, _fitted(header, rows)


def _fitted(header: list[str], rows: Iterator[Row]) -> Iterator[Row]:
    # A first column with no name is an index; any other is a delimiter too many.
    unnamed = [i for i, name in enumerate(header) if i and not name]
    width = max(i for i, name in enumerate(header) if name) + 1
    for where, cells in rows:
        if (
            normal(cells[0]).lstrip("\ufeff") == header[0]
            and [*map(normal, cells[1:])] == header[1:]
        ):
            continue  # files joined end to end repeat it
        beyond = [*(cells[i] for i in unnamed if i < len(cells)), *cells[len(header) :]]
        if len(cells) < width or any(str(cell or "").strip() for cell in beyond):
            raise ValueError(
                f"{where}: {len(cells)} cells do not fit the header's {width}; a cell that holds "
                "the delimiter, such as a decimal comma, needs quotes"
            )
        yield where, cells
