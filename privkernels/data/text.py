"""Labelled text in CSV or TSV files."""

import csv
import io
import re
from pathlib import Path

import numpy as np

from .examples import Examples, check_fits

Row = tuple[int, list[str]]  # with its line number
TEXT_NAMES = ("text", "sentence", "review", "content")
NUMBER = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?", re.IGNORECASE)
WHOLE = re.compile(r"([-+]?\d{1,18})([.,]0+(?=e)|[.,]0{1,2})?(e\+?0+)?")
MISSING = {"", "nan", "n/a", "#n/a", "null", "inf"}


def _decode(path: Path) -> str:
    check_fits(path.stat().st_size, path)
    content = path.read_bytes()
    try:
        return content.decode(
            "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        )
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: not UTF-8; save the file as UTF-8") from None


def _name(cell: str) -> str:
    return cell.strip().strip('"').casefold()


def _rows(content: str, delimiter: str, skipped: int, path: Path) -> list[Row]:
    def parse(quoting: int) -> list[Row]:
        source = io.StringIO(content, newline=None)
        reader = csv.reader(source, delimiter=delimiter, quoting=quoting, strict=True)  # type: ignore[arg-type]
        try:
            return [(reader.line_num + skipped, row) for row in reader if "".join(row).strip()]
        except csv.Error as error:
            raise ValueError(
                f"{path}, line {reader.line_num + skipped}: {error}; check its quotes"
            ) from None

    csv.field_size_limit(max(csv.field_size_limit(), min(len(content), 2**31 - 1)))
    if delimiter != "\t":
        return parse(csv.QUOTE_MINIMAL)
    # Spreadsheets quote in TSV and most corpora do not; there, a lone quote would swallow lines.
    try:
        rows = parse(csv.QUOTE_MINIMAL)
        if not any("\t" in cell and "\n" in cell for _, row in rows for cell in row):
            return rows
    except ValueError:
        pass
    return parse(csv.QUOTE_NONE)


def _table(path: Path, label: str) -> list[Row]:
    """The header and what follows it. The header is the first line that names the label column."""
    lines = io.StringIO(_decode(path), newline=None).readlines()
    for index, line in enumerate(lines[:20]):
        for delimiter in "\t,;|":
            if _name(label) in map(_name, line.split(delimiter)):
                return _rows("".join(lines[index:]), delimiter, index, path)
    first = lines[0].strip()[:80] if lines else ""
    raise ValueError(
        f"{path} has no column {label!r} (it starts with {first!r}): name it with --label"
    )


def _text_column(header: list[str], label_at: int, wanted: str | None, path: Path) -> int:
    others = [i for i, name in enumerate(header) if name and i != label_at]
    named = [i for i in others if header[i] in ((_name(wanted),) if wanted else TEXT_NAMES)]
    found = named if named or wanted else others
    if len(found) != 1:
        raise ValueError(
            f"{path}: name the one column of text with --text-column (it has "
            f"{', '.join(header[:12])}); tables of features go in an .npz file"
        )
    return found[0]


def read(path: Path, label: str, text_column: str | None) -> Examples:
    (_, names), *rows = _table(path, label)
    header = [_name(name) for name in names]
    if header.count(_name(label)) != 1:
        raise ValueError(f"{path} must have exactly one column named {label!r}")
    label_at = header.index(_name(label))
    text_at = _text_column(header, label_at, text_column, path)
    texts, labels = [], []
    for line, row in rows:
        if [_name(cell) for cell in row] == header:  # files joined end to end repeat it
            continue
        beyond = [
            cell for i, cell in enumerate(row) if i >= len(header) or (i > 0 and not header[i])
        ]
        if len(row) <= max(label_at, text_at) or "".join(beyond).strip():
            raise ValueError(f"{path}, line {line}: {len(row)} cells do not fit the header")
        text, value = row[text_at].strip(), row[label_at].strip().casefold()
        if value in MISSING or not text:
            raise ValueError(f"{path}, line {line}: the {'label' if text else 'text'} is missing")
        texts.append(text)
        labels.append(str(int(whole[1])) if (whole := WHOLE.fullmatch(value)) else value)
    if not texts:
        raise ValueError(f"{path} holds no examples")
    if texts[-1].casefold() == "total" and labels.count(labels[-1]) == 1:
        raise ValueError(f"{path} ends with a row of totals: remove it")
    if all(NUMBER.fullmatch(text) for text in texts):
        raise ValueError(
            f"{path}: column {header[text_at]} holds numbers; features go in an .npz file"
        )
    words = [value for value in labels if not WHOLE.fullmatch(value)]
    if 0 < len(set(words)) < len(set(labels)) and len(words) < len(labels) / 10:
        raise ValueError(f"{path}: the labels are whole numbers, except {words[0]!r}")
    return Examples(
        np.array(texts, dtype=object), np.array(labels, dtype=str if words else np.int64)
    )
