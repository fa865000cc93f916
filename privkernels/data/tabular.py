"""A table as a source of examples."""

import contextlib
import dataclasses
import re
import sys
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow.compute as pc

from . import ids, people, spill, wording
from .examples import Problem, check_framing
from .labels import Labels
from .lazy import scrambled
from .legacy import conventions_of
from .manifest import ONLY_TEXT, UNUSED, Manifest, Rule
from .source import Options, Source
from .statistics import EXACT, Statistics
from .tables import derived, features, files, headers, learning, nested, remarks, totals, unseen
from .tables.cells import Cells, as_text, normal
from .tables.table import Table, in_threads

TEXT_NAMES = ("text", "sentence", "review", "content")
ROW_NAMES = re.compile(r"id|idx|index|unnamed: \d+|__index_level_\d+__")


def label_names(label: str | None, header: Sequence[str]) -> list[str]:
    """One column, or several that commas separate."""
    if label is None:
        return []
    several = [normal(name) for name in label.split(",")]
    return several if normal(label) not in header and len(several) > 1 else [normal(label)]


def _with_target(manifest: Manifest) -> Manifest:
    """A schema may declare the classes or the range as a rule for the label's column."""
    columns = {normal(name): rule for name, rule in manifest.columns.items()}
    match columns.pop(normal(manifest.label), None):
        case {"categories": names}:
            manifest = manifest.given(classes=manifest.classes or names)
        case {"range": ends} if manifest.task in (None, "regress"):
            manifest = manifest.but(task="regress", target_range=ends)
    return manifest.but(columns=columns)


def _plain_columns(table: Table, names: Iterable[str]) -> dict[str, Cells]:
    """These columns, without nested ones, plus the levels of a DataFrame's index. A pipeline that
    has transformed the ids still has them there."""
    found = {}
    for name in names:
        with contextlib.suppress(ValueError):  # nested, which is refused if it is to be used
            found[name] = table.cells(name)
    return found | table.index


def _cell_digests(cells: Cells) -> np.ndarray:
    """A hash of each row's cell. Numbers are hashed as float32, so that a file agrees with its
    DataFrame, and texts by their first 32 characters."""
    numbers = cells.values(None)
    with np.errstate(over="ignore"):
        found = np.nan_to_num(numbers).astype(np.float32).view(np.uint32).astype(np.uint64)
    if (texts := np.isnan(numbers) & ~cells.missing).any():
        found[texts] = ids.digests(pc.utf8_slice_codeunits(cells.keys.filter(texts), 0, 32))
    return scrambled(found)[cells.codes]


def _listed(table: Table) -> str:
    if table.keys:
        return f"it has {', '.join([*table.spellings][:12])}"
    return headers.listing(headers.sample(table))


def _named(table: Table, manifest: Manifest, training: bool) -> Table:
    """Checks the names of a table that is no text file or workbook, and gives those of --columns to
    a DataFrame whose own are only numbered."""
    naming, own = files.naming_of(manifest), [*table.columns]
    if table.inferred and own == [*map(str, range(len(own)))]:
        for names in (names for names in naming.choices() if len(names) == len(own)):
            columns = dict(zip(names, table.columns.values(), strict=True))
            return dataclasses.replace(table, columns=columns)
    elif training and table.inferred:
        headers.refuse_record_as_names(table.where, headers.sample(table), naming)
    if training and (table.inferred or table.keys) and naming.given and not naming.is_header(own):
        raise ValueError(f"{table.where} names its own columns: leave out --columns")
    return table


@dataclass(kw_only=True)
class Tabular(Source):
    table: Table
    text_column: str | None = None
    text_model: bool = False

    @classmethod
    def of(cls, table: Table, manifest: Manifest, options: Options) -> "Tabular":
        """Checks the header against the manifest."""
        if table.keys:  # or a key would be missed that only unreadable records have
            check_framing(table.where, table.malformed, len(table))
        labelled, training = options.labelled, options.training
        table = _named(table, manifest, training)
        if not table.keys:
            every = training and not (options.text_column or options.text_model)
            whole = nested.kept_whole(manifest, options.text_column)
            table = nested.flattened(table, whole, every=every)
        table.cell_reader = conventions_of(manifest).cells
        manifest, header = _with_target(manifest), list(table.spellings)
        names = label_names(manifest.label, [] if table.keys else header) if labelled else []
        unit = normal(manifest.unit) if manifest.unit and labelled else None
        needed = dict.fromkeys(names, ": name it with --label")
        if unit and training and unit not in table.index:
            needed[unit] = ", which --unit names"
        if not table.keys:  # otherwise a record may lack any
            declared = manifest.columns if training else features.used(manifest)
            declared = {
                n: rule
                for n, rule in declared.items()
                if n not in table.index or rule not in UNUSED
            }
            needed |= dict.fromkeys(declared, "" if training else ", which the training data has")
        for name, advice in needed.items():
            if name not in header:
                raise ValueError(f"{table.where} has no column {name!r}{advice} ({_listed(table)})")
        if unit in names:
            raise ValueError("label and unit must be two columns, but they name the same one")
        columns = {table.spellings[name] if len(names) > 1 else name: name for name in names}
        labels = Labels(table.where, {key: table.cells(name) for key, name in columns.items()})
        labels.inferred = table.inferred
        return cls(
            where=table.where,
            labels=labels if names else None,
            ids=table.cells(unit) if unit in header else table.index.get(unit or ""),
            problems=table.malformed,
            names_own_columns=bool(table.keys),
            table=table,
            text_column=options.text_column,
            text_model=options.text_model,
        )

    def declare(self, manifest: Manifest, options: Options) -> None:
        if options.training:
            manifest = _with_target(manifest)
        if options.training and options.strict:
            self.refuse_people_as_classes(manifest, normal(manifest.label))
            self.id_columns = _plain_columns(self.table, self._beside_labels(manifest))
            self.find_undecided(manifest)
        if options.training and not self.table.keys:
            manifest = self._with_header(manifest, list(self.table.spellings))
        super().declare(manifest, options)

    def _beside_labels(self, manifest: Manifest) -> list[str]:
        """The columns in which a value may repeat, except the labels and a text model's input."""
        table, names = self.table, [*self.table.spellings]
        others = {*label_names(manifest.label, names), normal(self.text_column), ""}
        if table.keys:
            names = [names[i] for i in np.flatnonzero(np.bincount(table.keys[1]) > 1)]
        return [name for name in names if name not in others]

    def ids_under(self, names: Iterable[str]) -> dict[str, Cells]:
        return _plain_columns(self.table, (name for name in names if name in self.table.spellings))

    def row_digests(self, manifest: Manifest) -> np.ndarray:
        """A hash of each row that is the same in every run, whatever rules it learns. Ids are left
        out, since one run may lack another's."""
        names = [n for n in self._beside_labels(manifest) if not wording.may_name_people(n)]
        total = np.zeros(len(self), np.uint64)
        for name, cells in _plain_columns(self.table, names).items():
            if name not in self.table.index and not ROW_NAMES.fullmatch(name):
                total += scrambled(_cell_digests(cells) + np.uint64(zlib.crc32(name.encode())))
        return total

    def __len__(self) -> int:
        return len(self.table)

    def problem(self, record: int, cause: str) -> Problem:
        return Problem(self.table.place(record), cause, int(self.table.rows[record]))

    def _with_header(self, manifest: Manifest, header: Sequence[str]) -> Manifest:
        """A rule for every column but the label's. The unit's is never a feature."""
        labels = label_names(manifest.label, [] if self.table.keys else header)
        only = normal(self.text_column)
        if only and only not in header:
            raise ValueError(f"{self.where} has no column {only!r} ({_listed(self.table)})")
        if only in labels:
            raise ValueError(
                "label and text_column must be two columns, but they name the same one"
            )
        # A draft of the manifest must not pass for the user's decision.
        numbering = {n for n in header if ROW_NAMES.fullmatch(n) and n not in self.undecided}
        rules: dict[str, Rule] = {
            name: manifest.columns.get(name, "identifier" if name in numbering else "auto")
            for name in sorted({*header, *manifest.columns} - {*labels, ""})
        }
        rules |= {normal(manifest.unit): "identifier"} if manifest.unit else {}
        used = [name for name, rule in rules.items() if rule not in UNUSED]
        if only and only == normal(manifest.unit):
            raise ValueError("unit and text_column must be two columns, but they name the same one")
        if not only and self.text_model:
            if len(named := [name for name in used if name in TEXT_NAMES] or used) != 1:
                raise ValueError(f"{self.where}: a text model reads one column: give --text-column")
            only = named[0]
        if not only and len(used) == 1 and used[0] in TEXT_NAMES and rules[used[0]] == "auto":
            only = used[0]
        if only:
            rules = {name: rule for name, rule in rules.items() if rule == "identifier"}
            return manifest.but(columns=rules | {only: ONLY_TEXT})
        if not used:
            raise ValueError(f"{self.where} has no column to learn from beside {manifest.label!r}")
        return manifest.but(columns=rules)

    def _open(self, manifest: Manifest) -> list[str]:
        return [name for name, rule in manifest.columns.items() if rule == "auto"]

    def questions(self, manifest: Manifest) -> int:
        if self.table.keys and not features.used(manifest):
            return 30
        return len(self._open(manifest))

    def with_keys(self, manifest: Manifest, statistics: Statistics, share: float) -> Manifest:
        if not self.table.keys:
            return manifest
        names = [*manifest.columns, *label_names(manifest.label, [])]
        if not features.used(manifest):
            names += learning.keys(self.table, self.units, statistics, share)
        return self._with_header(manifest, [*names, *filter(None, [normal(self.text_column)])])

    def with_dialect(self, manifest: Manifest, statistics: Statistics, share: float) -> Manifest:
        names = [name for name, rule in features.used(manifest).items() if rule != ONLY_TEXT]
        columns = in_threads(self.table.cells, names)
        columns += self.labels.columns.values() if self.labels else ()
        inferred = self.table.inferred and statistics.noised
        for name in names if inferred and not manifest.dates else ():
            learning.refuse_dates_as_texts(self.table, name)
        return learning.dialect(columns, manifest, self.units, statistics, share, inferred=inferred)

    def as_new_data(self, asked: Manifest, trained: Manifest) -> Manifest:
        """The manifest by which a trained model reads this table. The decimal mark and the order of
        dates are those `asked` for, else those that the cells prove, else the training data's,
        unless a cell contradicts them."""
        own = self.with_dialect(asked, EXACT, 1)
        usual = unseen.without_disproved(self.table, trained)
        own = own.but(decimal=own.decimal or usual.decimal, dates=own.dates or usual.dates)
        unseen.check_columns(self.table, own)
        return own

    def with_columns(self, manifest: Manifest, statistics: Statistics, share: float) -> Manifest:
        names, rules = self._open(manifest), dict(manifest.columns)
        unused = self.labels.blank(manifest) if self.labels else False
        for name in names:
            if statistics.noised and wording.names_people(name):
                rules[name] = "identifier"
                continue
            if statistics.noised:
                derived.refuse_one_units(self.table, name, self.units)
            cells = self.table.cells(name)
            column = learning.Column(cells, manifest, self.units, statistics, unused)
            column.count_kinds(0.2 * share / len(names))
            rules[name] = column.rule(0.8 * share / len(names))
            if statistics.noised and people.lists_people(name, rules[name]):
                rules[name] = "identifier"
        if all(rule in UNUSED for rule in rules.values()):
            raise ValueError(
                f"{self.where}: no column has values that records share: declare the columns' "
                "categories or ranges in --schema"
            )
        return manifest.but(columns=rules)

    def check(self, manifest: Manifest, rows: np.ndarray) -> None:
        rules = features.used(manifest)
        numeric = [n for n, rule in rules.items() if rule in ("auto", "number") or "range" in rule]
        if self.labels and manifest.task == "regress":
            numeric += [name for name in self.labels.columns if name in self.table.spellings]
        dated = [name for name, rule in rules.items() if "dates" in rule]
        learning.refuse_doubt(self.table, manifest, numeric, dated)
        if self.labels and conventions_of(manifest).refuses_doubt:
            totals.refuse(self.table, rows, numeric, manifest.decimal)

    def identifiers(self, manifest: Manifest) -> list[str]:
        """The columns that say whose a row is."""
        return [
            name
            for name in self.table.spellings
            if manifest.columns.get(name) == "identifier"
            or ROW_NAMES.fullmatch(name)
            or remarks.ID_NAMES.search(name)
        ]

    def warn(self, manifest: Manifest) -> None:
        """Also prints which columns were left out, hashed or partly unreadable."""
        super().warn(manifest)
        for remark in (*self.lost_columns(manifest), *remarks.on_cells(self.table, manifest)):
            print(remark, file=sys.stderr)

    def lost_columns(self, manifest: Manifest) -> list[str]:
        """Sentences that name the columns which the run chose to leave out or to hash."""
        decided = {name for name, rule in self.declared.columns.items() if rule != "auto"}
        decided |= {*label_names(manifest.label, [*self.table.spellings]), normal(manifest.unit)}
        return [*remarks.on_columns(self.table, manifest, decided)]

    def inputs(self, manifest: Manifest, rows: np.ndarray) -> Any:
        name, rule = next(iter(features.used(manifest).items()))
        if rule == ONLY_TEXT:
            texts = as_text(self.table.column(name)).take(rows)
            return spill.Texts(text.as_py().strip() for text in texts)
        x = features.encode(self.table.cells, manifest, rows)
        return x if manifest.version else spill.concatenate([x])
