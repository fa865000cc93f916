"""CSV and its kin. A record is a line, unless a quoted cell plainly runs on over several."""

import contextlib
import csv
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ..examples import Problem
from . import headers
from .cells import flags, normal
from .headers import MOST_TITLE_LINES, Naming
from .table import Table, check_header, in_threads, unnamed

DELIMITERS = "\t,;|"
LONGEST_LINE = 2**24
MOST_COMMENT_LINES = 1000
BLOCK = 2**21  # bytes that are mended and parsed at a time
COMMENT = re.compile(rf"#(?! *[{DELIMITERS}] *\w)")  # a column may be called #
QUOTED = '"(?:[^"]|"")*"'
SPACED_QUOTE = r'"(?:[^"\\\n]|\\.|"")*"'


def lines(content: bytes, where: object) -> pa.Array:
    """A view of UTF-8 text whose every line ends in a line feed."""
    data = np.frombuffer(content, np.uint8)
    ends = [np.flatnonzero(data[i : i + BLOCK] == 10) + i + 1 for i in range(0, len(data), BLOCK)]
    found = _between(np.concatenate([[0], *ends]).astype(np.int64), pa.py_buffer(content))
    if len(long := np.flatnonzero(pc.binary_length(found).to_numpy() > LONGEST_LINE)):
        raise ValueError(f"{where}, line {long[0] + 1}: over the limit of 16 MB for a line")
    return found


def _between(ends: np.ndarray, content: pa.Buffer) -> pa.Array:
    return pa.LargeStringArray.from_buffers(len(ends) - 1, pa.py_buffer(ends), content)


def _ends(texts: pa.Array) -> np.ndarray:
    return np.frombuffer(texts.buffers()[1], np.int64)[texts.offset :][: len(texts) + 1]


def _count(texts: pa.Array, letter: str) -> np.ndarray:
    """How often `letter` occurs in each text, none of which may be empty. Several times as fast as
    Arrow's search."""
    ends, data, found = _ends(texts), np.frombuffer(texts.buffers()[2] or b"", np.uint8), []
    for start in range(0, len(texts), 2**14):
        own = ends[start : start + 2**14 + 1]
        hits = data[own[0] : own[-1]] == ord(letter)
        some = np.add.reduceat(hits, own[:-1] - own[0], dtype=np.int32) if hits.any() else 0
        found.append(np.broadcast_to(some, len(own) - 1))
    return np.concatenate([np.zeros(0, np.int32), *found], dtype=np.int32)


def _sample(first: list[str], delimiter: str) -> list[list[str]]:
    """These lines' cells, roughly: each line is taken for a record."""
    rows, size = [], 0
    for line in first[: headers.SAMPLED_ROWS]:
        with contextlib.suppress(csv.Error):  # a cell too long for the module
            rows.append(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
        if (size := size + len(line)) > BLOCK and len(rows) > MOST_TITLE_LINES:
            break
    return rows


def _given_header(first: list[str], where: str, naming: Naming) -> tuple[list[str], str] | None:
    """The names and the delimiter of a file that has no header."""
    widths = [len(names) for names in naming.choices()]

    def merit(delimiter: str) -> tuple[int, int]:
        found = [len(row) for row in _sample(first[:MOST_TITLE_LINES], delimiter)]
        return sum(width in widths and (width > 1 or widths[0] == 1) for width in found), sum(found)

    delimiter = max(DELIMITERS, key=merit)
    names = headers.given_names(where, _sample(first, delimiter), naming)
    return (names, delimiter) if names else None


def _has_row_names(where: str, rows: list[list[str]], delimiter: str, line: list[str]) -> bool:
    """R begins each record with its name, which has no cell in the header. `rows` begin with the
    header, and `line` has the first record. A file is refused well before the answer changes, so
    that no one record decides how the others are read."""
    header, *records = rows
    longer = [row for row in records if len(row) == len(header) + 1 and row[-1].strip()]
    named = len({row[0] for row in longer}) > 0.9 * len(longer) > len(records) / 2
    # A decimal comma in every record would look the same.
    if named and (delimiter != "," or line[0].startswith('"')):
        return True
    if len(longer) > len(records) / 2:
        raise ValueError(
            f"{where}: its records have one cell more than its header. If they begin with row "
            f"names, begin the header with {delimiter!r}. A cell that holds the delimiter, such "
            "as a decimal comma, needs quotes"
        )
    return False


def _is_spaced(text: pa.Array, wanted: Sequence[str], naming: Naming) -> bool:
    """Whether spaces separate the cells, as by default in R and NumPy."""
    first = [line.as_py() for line in text[:MOST_TITLE_LINES] if line.as_py().strip()]
    if not first or re.search(f"[{DELIMITERS}]", re.sub(SPACED_QUOTE, "", first[0])):
        return False
    rows = [re.findall(rf"{SPACED_QUOTE}|\S+", line.removeprefix("# ")) for line in first]
    width = len(rows[0])
    if naming.given:
        named = all(len(names) > 1 for names in naming.choices())
    else:
        named = not wanted or bool(set(wanted).intersection(map(normal, rows[0])))
    even = sum(len(row) in (width, width + 1) for row in rows) > 0.8 * len(rows)
    delimited = sum(bool(re.search("[\t;|]|,\\D", re.sub(SPACED_QUOTE, "", x))) for x in first)
    return width > 1 and named and even and delimited < len(first) / 2


def _with_tabs(text: pa.Array) -> pa.Array:
    """Replaces the spaces between cells by tabs. R escapes a quote within a cell with a
    backslash."""
    text = pc.replace_substring_regex(text, r"^ +| +(\n)", r"\1")
    text = pc.replace_substring_regex(text, rf"({SPACED_QUOTE}|[^ \n]+)(?: +|\n)", "\\1\t")
    text = pc.replace_substring_regex(text, r"\t$", "\n")
    text = pc.replace_substring_regex(text, r"^#\t", "# ")  # before NumPy's header
    return pc.replace_substring(text, '\\"', '""')


def _header(
    text: pa.Array, where: str, wanted: Sequence[str], strict: bool, naming: Naming
) -> tuple[list[str], str, int]:
    """The header's cells, the delimiter, and the number of lines up to the header's end. A header
    is published, so `strict` refuses a file in which a record might be taken for it."""
    first = [line.as_py() for line in text[: MOST_COMMENT_LINES + 2 * MOST_TITLE_LINES]]
    starts = [i for i, line in enumerate(first) if line.strip(f' \n"{DELIMITERS}')]
    plain = [i for i in starts if not COMMENT.match(first[i])][:MOST_TITLE_LINES]

    if naming.given and plain:
        if given := _given_header([first[i] for i in starts if i >= plain[0]], where, naming):
            return *given, plain[0]
        wanted = [*map(normal, naming.given)]

    def parsed(start: int, delimiter: str) -> tuple[list[str], str, int]:
        own = [first[start].removeprefix("# "), *first[start + 1 : start + MOST_TITLE_LINES]]
        reader = csv.reader(own, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            return next(reader, []), delimiter, start + reader.line_num
        except csv.Error:
            return own[0].rstrip("\n").split(delimiter), delimiter, start + 1

    def merit(choice: tuple[list[str], str, int]) -> tuple[int, int]:
        return len(set(wanted).intersection(map(normal, choice[0]))), len(choice[0])

    def best(start: int) -> tuple[list[str], str, int]:
        return max((parsed(start, delimiter) for delimiter in DELIMITERS), key=merit)

    def names(choice: tuple[list[str], str, int]) -> list[str]:
        return [*filter(None, map(normal, choice[0]))]

    def onwards(choice: tuple[list[str], str, int]) -> list[list[str]]:
        return [choice[0], *_sample([first[i] for i in starts if i >= choice[2]], choice[1])]

    found = [*map(best, plain)]
    # NumPy writes its header as a comment.
    comments = [best(i) for i in starts if plain and i < plain[0]]
    comments = [own for own in comments if merit(own)[0] or not wanted]
    below = not wanted or (found and merit(found[0])[0])
    candidates = found if below else comments[-1:] + found
    place = headers.find_header([cells for cells, _, _ in candidates], wanted)
    if place is None:
        rows = onwards(found[headers.widest([cells for cells, _, _ in found])]) if found else []
        raise headers.no_header(where, rows, naming)
    chosen = candidates[place]
    if _has_row_names(where, onwards(chosen), chosen[1], first[chosen[2] : chosen[2] + 1]):
        chosen = ["", *chosen[0]], *chosen[1:]
    headers.refuse_record(where, onwards(chosen), naming)
    for other in comments + found if strict else ():
        as_wide = len(names(other)) >= max(len(names(chosen)), 2 if other in comments else 3)
        if as_wide and other[2] < chosen[2] and names(other) != names(chosen):
            raise ValueError(
                f"{where}: either line {other[2]} or line {chosen[2]} may be the header. Check "
                "--label, and delete what stands above the header. If it has none, "
                f"{headers.NAME_COLUMNS}"
            )
    return chosen


class _Grammar:
    def __init__(self, delimiter: str, header: list[str], wanted: Sequence[str]) -> None:
        self.delimiter, self.width, self._mark = delimiter, len(header), re.escape(delimiter)
        self._label = next((i for i, name in enumerate(header) if normal(name) in wanted), -1)
        self._mark = r"\t" if delimiter == "\t" else self._mark
        cell = rf'(?: *{QUOTED} *| *(?:[^" \n{self._mark}][^\n{self._mark}]*)?)'
        self._sound = rf"^{cell}(?:{self._mark}{cell})*\n$"

    def sound(self, records: pa.Array) -> np.ndarray:
        """Whether each cell that opens with a quote ends with its partner."""
        return flags(pc.match_substring_regex(records, self._sound))

    def mended(self, records: pa.Array) -> tuple[pa.Array, np.ndarray]:
        """The records as strict CSV, and the number of cells in each. Unbalanced quotes count as
        text."""
        mark, delimiter, bare = self._mark, self.delimiter, records
        if (quoted := pa.array(_count(records, '"') > 0)).true_count:
            own = records.filter(quoted)
            literal = pa.array(~self.sound(own))
            if pc.match_substring_regex(own, rf'(^|{mark}) +"|" +({mark}|\n)').true_count:
                padded = rf"(^|{mark}) *({QUOTED}) *"
                own = pc.if_else(literal, own, pc.replace_substring_regex(own, padded, r"\1\2"))
            if literal.true_count:
                cells = pc.replace_substring(own.filter(literal), '"', '""')
                cells = pc.replace_substring_regex(cells, rf"([^\n{mark}]+)", r'"\1"')
                own = pc.replace_with_mask(own, literal, cells)
            records = pc.replace_with_mask(records, quoted, own)
            own = pc.replace_substring_regex(own, rf"(^|{mark}){QUOTED}", r"\1x")
            bare = pc.replace_with_mask(bare, quoted, own)
        counts = _count(bare, delimiter) + 1
        if (uneven := counts > self.width).any():  # empty cells beyond the header's do no harm
            rest = rf'(?:{mark} *(?:"")?)+\n$'
            spare = pc.extract_regex(records.filter(uneven), f"(?P<rest>{rest})").field("rest")
            kept = counts[uneven] - pc.count_substring(spare.fill_null(""), delimiter).to_numpy()
            ending = [delimiter * max(0, self.width - n) + "\n" for n in range(self.width + 1)]
            stems = pc.replace_substring_regex(records.filter(uneven), rf"{rest}|\n$", "")
            endings = pa.array(ending, stems.type).take(kept.clip(max=self.width))
            whole = pc.binary_join_element_wise(stems, endings, pa.scalar("", stems.type))
            records = pc.replace_with_mask(records, uneven, whole)
            counts[uneven] = kept.clip(min=self.width)
        return records, counts

    def fits(self, records: pa.Array) -> np.ndarray:
        return self.mended(records)[1] == self.width

    def label_shapes(self, records: pa.Array) -> list[str]:
        """The label of each well-formed record, with every number replaced by 0."""
        cell = re.compile(rf"({QUOTED}|[^{self._mark}]*)(?:{self._mark}|\n$)")
        rows = map(cell.findall, self.mended(records)[0].to_pylist())
        labels = (row[self._label % self.width].strip(' "\n') for row in rows)
        return [re.sub(r"\d+", "0", label) for label in labels]


def _starts(
    text: pa.Array, grammar: _Grammar, where: str, before: int, multiline: bool | None, strict: bool
) -> np.ndarray:
    """The indices of the lines that begin a record.

    Two lines with an odd number of quotes enclose one multi-line record if that gives valid CSV.
    They may also be two stray quotes with other people's records between them, so doubtful cases
    are refused.
    """
    odd = np.flatnonzero(_count(text, '"') % 2)
    if multiline is False or len(odd) < 2:
        return np.arange(len(text))
    ends, content = _ends(text), text.buffers()[2]
    spans, opens = np.stack([odd[:-1], odd[1:] + 1], 1), np.zeros(len(odd) - 1, bool)
    for parity in (0, 1):  # neighbouring spans overlap
        if len(own := spans[parity::2]):
            records = _between(ends[own.ravel()], content)[::2]
            opens[parity::2] = grammar.sound(records) & grammar.fits(records)
    begins, enclosed, end = np.ones(len(text), bool), [], 0
    for start, stop in spans[opens].tolist():
        if start >= end:
            begins[start + 1 : stop], end = False, stop
            enclosed.append((start, stop))
    if enclosed and multiline is None:
        first, last = np.array(enclosed).T

        def count(marked: np.ndarray) -> np.ndarray:
            sums = np.r_[0, marked.cumsum()]
            return sums[last] - sums[first]

        alike = np.zeros(len(text), bool)
        alike[~begins] = grammar.fits(text.filter(~begins))
        swallowed, filled = count(alike), count(pc.binary_length(text).to_numpy() > 1)
        doubtful = (swallowed >= 10) & (2 * swallowed > filled)
        if strict and len(enclosed) < 3:
            doubtful |= swallowed > 0
        elif strict:  # so many come from a program, and only lines with a true label are in doubt
            # Two stray quotes leave every line a whole record, which a long cell seldom does.
            alike[first] = grammar.fits(text.take(first))
            whole = count(alike) == filled
            doubtful |= whole & (2 * whole.sum() > len(whole) and grammar.width > 1)
            records = _between(ends[np.r_[np.flatnonzero(begins), len(text)]], content)[:10_000]
            usual = set(grammar.label_shapes(records.filter(grammar.fits(records)))) - {""}
            alike[alike] = [shape in usual for shape in grammar.label_shapes(text.filter(alike))]
            between = count(alike) - alike[first] - alike[last - 1]
            doubtful |= (between > 0) | (alike[first] & alike[last - 1])
        for start, stop in np.array(enclosed)[doubtful][:1]:
            raise ValueError(
                f"{where}, lines {before + start + 1} to {before + stop}: these may be one quoted "
                "cell, or records between two stray quotes. Pass --multiline yes or --multiline no"
            )
    return np.flatnonzero(begins)


def read(
    content: bytes,
    where: str,
    wanted: Sequence[str],
    multiline: bool | None,
    strict: bool,
    naming: Naming = Naming(),  # noqa: B008
) -> Table:
    """`strict` refuses any doubt about where a record ends."""
    text = lines(content, where)
    if _is_spaced(text, wanted, naming):
        text = _with_tabs(text)
    header, delimiter, before = _header(text, where, wanted, strict, naming)
    check_header(where, header)
    header = header[: max(i for i, name in enumerate(header) if normal(name)) + 1]
    grammar, text = _Grammar(delimiter, header, wanted), text[before:]
    starts = _starts(text, grammar, where, before, multiline, strict)
    ends = _ends(text)[np.r_[starts, len(text)]]
    records, names = _between(ends, text.buffers()[2]), [str(i) for i in range(len(header))]
    options = {
        "read_options": pa.csv.ReadOptions(column_names=names, block_size=2**30, use_threads=False),
        "parse_options": pa.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
        "convert_options": pa.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    }
    cuts = np.unique(np.r_[ends.searchsorted(np.arange(0, ends[-1], BLOCK)), len(records)])

    def parse(start: int, stop: int) -> tuple[list[pa.Table], np.ndarray, list[Problem]]:
        block, counts = grammar.mended(records[start:stop])
        blank = flags(pc.equal(pc.ascii_trim(block, f' \t\n"{delimiter}'), ""))
        good, problems = ~blank & (counts == len(header)), []
        for row in np.flatnonzero(~blank & ~good & ~flags(pc.starts_with(block, "#"))):
            cause = (
                f"{counts[row]} cells do not fit the header's {len(header)}; a cell that holds the "
                "delimiter, such as a decimal comma, needs quotes"
            )
            line = before + starts[start + row] + 1
            problems.append(Problem(f"{where}, line {line}", cause, int(start + row)))
        if not good.any():
            return [], np.zeros(0, int), problems
        block = block if good.all() else block.filter(good)
        first, last = _ends(block)[[0, -1]]
        # The parser would drop a byte-order mark from the block's first record alone.
        source = pa.py_buffer(b"\n" + block.buffers()[2][first:last].to_pybytes())
        part = pa.csv.read_csv(source, **options)
        kept = ~_repeats(part, header)
        part = part if kept.all() else part.filter(kept)
        return [part], start + np.flatnonzero(good)[kept], problems

    blocks = in_threads(parse, cuts[:-1], cuts[1:])
    parts, rows = [part for own, _, _ in blocks for part in own], [own for _, own, _ in blocks]
    malformed = [problem for _, _, own in blocks for problem in own]
    found = np.concatenate([np.zeros(0, int), *rows])
    columns = {
        name: pa.chunked_array([a for part in parts for a in part[i].chunks], pa.string())
        for i, name in enumerate(header)
        if normal(name)  # a column with no name is an index
    }
    notes = unnamed(where, [i for i, name in enumerate(header) if not normal(name)])
    return Table(
        where, columns, found, before + starts[found] + 1, malformed, delimiter, notes=notes
    )


def _repeats(part: pa.Table, header: list[str]) -> np.ndarray:
    """Which rows repeat the header, as happens in files that were concatenated."""
    last = pc.utf8_lower(pc.utf8_trim_whitespace(part[-1]))
    found = pc.equal(last, header[-1].strip().lower()).to_numpy()
    for row in np.flatnonzero(found):
        cells = [normal(column[row].as_py().lstrip("\ufeff")) for column in part.columns]
        found[row] = cells == [*map(normal, header)]
    return found
