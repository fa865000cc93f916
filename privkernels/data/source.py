"""`Source`: records that have been read but not yet parsed. It completes a manifest, and then turns
them into examples by it."""

import sys
import warnings
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from . import overlap, people, spill
from .examples import Examples, Problem, UnitCodes, check_framing
from .ids import named_units, units_of
from .labels import KNOWN_CLASS, Labels
from .legacy import conventions_of
from .manifest import Manifest
from .statistics import EXACT, FOR_UNITS, MOST_ROWS, NOBODY, Statistics
from .tables.cells import Cells, normal
from .tables.features import used


@dataclass(frozen=True)
class Options:
    """How to read, beside what the manifest says."""

    training: bool = False  # the manifest is still to be learnt from this data
    labelled: bool = True
    strict: bool = False  # for private runs: refuse any doubt about what one record or person is
    takes_unit: bool = True  # the method accepts --unit
    image_size: int = 32
    text_column: str | None = None
    text_model: bool = False


@dataclass(kw_only=True)
class Source(ABC):
    where: str
    labels: Labels | None
    ids: Cells | None = None
    problems: list[Problem] = field(default_factory=list)
    declared: Manifest = field(default_factory=Manifest)

    patient: bool = False  # tolerate too few usable records, as scikit-learn's estimators must
    names_own_columns: bool = False  # there is no header, and each record has its own keys
    id_columns: dict[str, Cells] = field(default_factory=dict)  # those that may say whose a row is
    undecided: list[str] = field(default_factory=list)  # those that repeat, and have no rule

    def __post_init__(self) -> None:
        check_framing(self.where, self.problems, len(self))
        self._find_units(units_of)

    def _find_units(self, units_of: Callable[[Cells], tuple[np.ndarray, np.ndarray]]) -> None:
        self._digests: np.ndarray | None = None
        self._named: np.ndarray | None = None
        self.units: np.ndarray | None = None
        if self.ids is not None:
            digests, named = units_of(self.ids)
            self._digests, self._named = digests[self.ids.codes], named[self.ids.codes]
            # A row without an id may be anyone's, so it counts in no statistic.
            self.units = np.where(named, UnitCodes.of(digests).codes, NOBODY)[self.ids.codes]

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def inputs(self, manifest: Manifest, rows: np.ndarray) -> Any: ...

    def problem(self, record: int, cause: str) -> Problem:
        return Problem(f"{self.where}, row {record}", cause, record)

    def unusable(self) -> dict[int, str]:
        """The records that give no input, with their causes."""
        return {}

    def declare(self, manifest: Manifest, options: Options) -> None:
        """Sets `declared`: the user's manifest, plus what the header alone implies."""
        if self.labels and len(self.labels.columns) > 1:
            if manifest.task not in (None, "multilabel"):
                raise ValueError(
                    f"{self.where} has several labels in a row: pass --task multilabel"
                )
            manifest = manifest.but(task="multilabel", classes=[*self.labels.columns])
        elif self.labels and manifest.classes and options.training:
            manifest = self.labels.with_declared(manifest)
        usual = "classify" if manifest.classes else "regress" if manifest.target_range else None
        self.declared = manifest.but(task=manifest.task or usual)
        self._takes_unit = options.takes_unit

    def warn(self, manifest: Manifest) -> None:
        """Prints what the data's owner should know about how it was read."""
        if self.ids is not None and self.units is not None:
            own = self.ids.codes[self._named], self.units[self._named]
            spellings, people = (np.count_nonzero(np.bincount(codes)) for codes in own)
            if merged := spellings - people:
                print(
                    f"{merged} ids differ from another only by case, spaces or zeros, and count as "
                    "the same person. If they are other people, rename them.",
                    file=sys.stderr,
                )

    def find_undecided(self, manifest: Manifest) -> None:
        self.undecided = people.undecided(
            self.id_columns, manifest.decisions, manifest.unit, self.units
        )

    def ids_under(self, names: Iterable[str]) -> dict[str, Cells]:
        """The source's columns with these names, and possibly others."""
        return self.id_columns

    def refuse_people_as_classes(self, manifest: Manifest, label: str) -> None:
        if self.labels and len(self.labels.columns) == 1 and not manifest.classes:
            people.refuse_as_classes(self.where, label, self.labels.cells)

    def refuse_shared_people(self, test: "Source", manifest: Manifest) -> None:
        """Compares the units if both sources have them, and otherwise any column that looks like
        people's ids."""
        unit = normal(manifest.unit)
        theirs = test.ids_under([unit]).get(unit) if test.ids is None else test.ids
        if self.ids is None:
            people.refuse_shared(
                self.id_columns, test.ids_under(self.id_columns), manifest.decisions
            )
        elif theirs is not None:
            ours = named_units(self.ids)
            overlap.refuse_shared_people(ours, named_units(theirs), manifest.unit or "unit")

    def questions(self, manifest: Manifest) -> int:
        """Roughly how many columns need their rule learnt. Only the header and the manifest decide
        that."""
        return 0

    def with_keys(self, manifest: Manifest, statistics: Statistics, share: float) -> Manifest:
        return manifest

    def with_dialect(self, manifest: Manifest, statistics: Statistics, share: float) -> Manifest:
        return manifest

    def with_columns(self, manifest: Manifest, statistics: Statistics, share: float) -> Manifest:
        return manifest

    def check(self, manifest: Manifest, rows: np.ndarray) -> None:  # noqa: B027
        """Refuses data that may have been misread. Only its owner sees the error, so this needs no
        noise."""

    def with_size(self, manifest: Manifest, statistics: Statistics, share: float) -> Manifest:
        if self.units is None:
            count = max(2, round(statistics.total(np.ones((len(self), 1)), None, 1, share)[0]))
            return manifest.but(size=count, rows=count)
        sizes = np.bincount(self.units[self._named])
        sizes = sizes[sizes > 0, None]
        count = max(2, round(statistics.total(np.ones_like(sizes), None, 1, FOR_UNITS * share)[0]))
        rows = statistics.total(sizes, None, MOST_ROWS, (1 - FOR_UNITS) * share)[0]
        return manifest.but(size=count, rows=max(count, round(rows)))

    def learn(
        self,
        manifest: Manifest,
        statistics: Statistics,
        *,
        columns: bool = True,
        test: "Source | None" = None,
        spare: Callable[[], int] | None = None,
    ) -> Manifest:
        """Completes a manifest that already has its size.

        Without `columns`, the feature columns keep their fixed default rules. With exact
        statistics, the classes of the `test` data are included. `Labels.with_classes` explains
        `spare`.
        """
        assert self.labels is not None
        people.refuse_undecided(self.where, self.undecided, takes_unit=self._takes_unit)
        labels, open_columns = self.labels, self.questions(manifest) if columns else 0
        for_keys = 0.15 if self.names_own_columns and not used(manifest) else 0
        manifest = self.with_keys(manifest, statistics, for_keys)
        left = 0.9 - for_keys
        for_labels = 0.0 if not lacks_target(manifest) else left / 3 if open_columns else left
        if columns:
            manifest = self.with_dialect(manifest, statistics, 0.05)
        if manifest.task in (None, "classify") and not manifest.classes:
            labels.refuse_token_tags(manifest.decimal)
        if manifest.task is None:
            manifest = self._with_task(manifest, statistics, 0.05)
        if manifest.task == "regress" and not manifest.target_range:
            manifest = labels.with_range(manifest, self.units, statistics, for_labels)
            manifest = manifest if manifest.target_range else self._without_range(manifest)
        elif manifest.task != "regress" and not manifest.classes:
            counts = Counter(labels.count(manifest, self.units, statistics, for_labels))
            if test and test.labels and not statistics.noised:
                counts.update(test.labels.count(manifest, None, EXACT, 1))
            indices = labels.verbatim and not labels.cells.is_text
            manifest = labels.with_classes(manifest, counts, spare if indices else None, statistics)
            if statistics.noised:
                labels.refuse_numbers_as_texts(manifest)
        return self.with_columns(manifest, statistics, left - for_labels) if columns else manifest

    def _without_range(self, manifest: Manifest) -> Manifest:
        message = (
            f"{self.where} has too few numeric labels to learn their range. Declare it in the "
            'schema, as {"manifest": 1, "target_range": [LOW, HIGH]}'
        )
        if not self.patient:
            raise ValueError(message)
        warnings.warn(f"{message}. For now it is taken to be -4 to 4.", stacklevel=1)
        return manifest.but(target_range=[-4, 4])

    def _with_task(self, manifest: Manifest, statistics: Statistics, share: float) -> Manifest:
        assert self.labels is not None
        if self.labels.verbatim and str(self.labels.cells.distinct.type) != "double":
            return manifest.but(task="classify")
        fractions = self.labels.fractions(manifest.decimal)[:, None]
        least = (manifest.size if statistics.noised else manifest.rows) or 0
        if statistics.total(fractions, self.units, 1, share)[0] > max(
            least / 4, 3 * statistics.noise(1, share)
        ):
            return manifest.but(task="regress")
        if not self.labels.verbatim:
            self.labels.refuse_measurements(manifest.decimal)
        return manifest.but(task="classify")

    def examples(self, manifest: Manifest, *, lenient: bool = True) -> Examples:
        """The usable records as examples, with the others in `problems`. Unless `lenient`, a class
        that the manifest lacks is an error."""
        conventions = conventions_of(manifest)
        if conventions.units_of is not units_of:
            self._find_units(conventions.units_of)
        y, usable = np.zeros(len(self), np.int64), np.ones(len(self), bool)
        causes = dict(self.unusable())
        usable[[*causes]] = False
        if self.labels:
            y, usable = self.labels.parse(manifest)
            causes = {
                row: self.labels.cause(row, manifest) for row in np.flatnonzero(~usable).tolist()
            }
        if self._named is not None:
            causes |= dict.fromkeys(np.flatnonzero(~self._named), f"it has no {manifest.unit}")
            usable &= self._named
        own = [self.problem(int(row), cause) for row, cause in sorted(causes.items())]
        rows, problems = np.flatnonzero(usable), self.problems + own
        if not lenient and (unknown := [p for p in own if p.cause.endswith(KNOWN_CLASS)]):
            raise ValueError(f"{unknown[0]}, which the model was not trained on")
        if own and len(own) >= (len(self) if self.patient else len(rows)):
            advice = ": declare them in --schema" if own[0].cause.endswith(KNOWN_CLASS) else ""
            raise ValueError(f"{own[0]}{advice} ({len(own)} such records, {len(rows)} usable)")
        self.check(manifest, rows)
        units = None if self._digests is None else self._digests[rows]
        classes = manifest.classes if manifest.task == "classify" and self.labels else None
        found = Examples(self.inputs(manifest, rows), y[rows], classes, units, problems)
        # Equal images are one picture, but equal rows and texts are commonly different people's.
        found.copies_apart = conventions.copies_apart and found.kind != "image"
        return found


def lacks_target(manifest: Manifest) -> bool:
    return not (manifest.target_range if manifest.task == "regress" else manifest.classes)


@dataclass(kw_only=True)
class Arrays(Source):
    x: Any
    files: list[str] | None = None  # an image folder's
    names: list[str] = field(default_factory=list)  # of the class indices, from a header
    mixed_labels: bool = False  # numbers beside texts, all of which are then read as texts

    def __len__(self) -> int:
        return len(self.x)

    def problem(self, record: int, cause: str) -> Problem:
        own = super().problem(record, cause)
        return own._replace(place=f"{self.where}/{self.files[record]}") if self.files else own

    def declare(self, manifest: Manifest, options: Options) -> None:
        """If the data comes with class names, they also fix the number of classes."""
        indexed = self.labels and not self.labels.cells.is_text and len(self.labels.columns) == 1
        if indexed and len(self.names) > 1 and not manifest.classes and manifest.task != "regress":
            manifest = manifest.but(task="classify", class_names=self.names)
            manifest = manifest.but(classes=[*range(len(self.names))] if options.strict else None)
        if self.mixed_labels and options.strict:
            raise ValueError(
                f"{self.where} has both numbers and texts as labels, so one record could change "
                "how the others are read: give them one type"
            )
        if options.training and (used(manifest) or manifest.columns.keys() - self.id_columns):
            raise ValueError(f"the schema has rules for columns, but {self.where} is not a table")
        if options.training and options.strict:
            self.refuse_people_as_classes(manifest, "")
            self.find_undecided(manifest)
        if self.id_columns:  # the rules only recorded the user's decision about these ids
            manifest = manifest.but(columns={})
        if manifest.header and options.training:
            raise ValueError(f"--columns names a table's columns, but {self.where} is not a table")
        if manifest.unit and self.ids is None and options.training:
            raise ValueError(f"{self.where} has no column or array {manifest.unit!r} for --unit")
        super().declare(manifest, options)

    def inputs(self, manifest: Manifest, rows: np.ndarray) -> Any:
        return self.x if len(rows) == len(self) else spill.take(self.x, rows)


Sources = tuple[Source, Source | None]  # for training, and for testing if the data has such a part
