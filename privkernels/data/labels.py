"""What is to be predicted: classes, sets of tags or numbers, from labels of any source."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .legacy import conventions_of
from .manifest import MOST_CLASSES, Label, Manifest
from .statistics import Statistics
from .tables import durations
from .tables.cells import MISSING, Cells, flags, spelling, spread
from .tables.learning import Column, owners

WHOLE = re.compile(r"([-+]?(?:0|[1-9]\d{0,17}))([.,]0+(?=e)|[.,]0{1,2})?(e\+?0+)?", re.IGNORECASE)
NOT_LABELS = set(MISSING) - {"none", "na", "-", "unknown", "nil", "not applicable", "undefined"}
TAGS_OF_A_UNIT = 32
TRUTHS = ("true", "false")
KNOWN_CLASS = "one of the model's classes"


@dataclass
class Labels:
    """The label column, or for multilabel data several columns with one tag each.

    Labels from an array are `verbatim`: unlike a table's, they are case-sensitive and never count
    as missing.
    """

    where: str
    columns: dict[str, Cells]
    verbatim: bool = False
    inferred: bool = False  # another program chose their type, by looking at all of them

    @classmethod
    def of(cls, y: np.ndarray, where: str) -> "Labels":
        columns = y.reshape(len(y), -1).T
        return cls(where, {str(i): Cells(pa.array(c)) for i, c in enumerate(columns)}, True, True)

    @property
    def cells(self) -> Cells:
        return next(iter(self.columns.values()))

    def _canonical(self, text: str, *, keeps_zeros: bool = True) -> str:
        if self.inferred and not self.verbatim and text.lower() in TRUTHS:
            return text.lower()  # as a column of booleans spells them
        whole = WHOLE.fullmatch(text if keeps_zeros else re.sub(r"^0+(?=\d)", "", text))
        return str(int(whole[1])) if whole and not self._as_given else text

    @property
    def _as_given(self) -> bool:
        return self.verbatim and self.cells.is_text

    def key(self, label: Label) -> str:
        """A normal form, which is equal for two spellings of one class."""
        return str(label) if self._as_given else self._canonical(spelling(label)).casefold()

    def _occurrences(self, manifest: Manifest) -> tuple[list[str], np.ndarray, np.ndarray]:
        """The distinct spellings, and for each occurrence of a label its row and the index of its
        spelling."""
        cells = self.cells
        texts = (cells.distinct if self._as_given else cells.spelled).to_pylist()
        split = manifest.task == "multilabel"
        parts = [re.split("[;|,]", text.strip("[]")) if split else [text] for text in texts]
        stripped = ([part.strip(" '\"") if split else part for part in own] for own in parts)
        keeps_zeros = conventions_of(manifest).keeps_zeros
        lists = [
            [self._canonical(t, keeps_zeros=keeps_zeros) for t in own if self._is_label(t)]
            for own in stripped
        ]
        spellings: dict[str, int] = {}
        places = np.array([spellings.setdefault(t, len(spellings)) for own in lists for t in own])
        rows, items = spread(np.cumsum([0, *map(len, lists)]), cells.codes)
        return list(spellings), rows, places.astype(int)[items]

    def _is_label(self, text: str) -> bool:
        return self._as_given or text.casefold() not in NOT_LABELS

    def count(
        self, manifest: Manifest, units: np.ndarray | None, statistics: Statistics, share: float
    ) -> dict[str, float]:
        spellings, rows, places = self._occurrences(manifest)
        single = units is None and manifest.task != "multilabel"
        most = 1 if single else TAGS_OF_A_UNIT
        found = statistics.frequent(places, owners(units, rows), most, share)
        return {spellings[place]: count for place, count in found.items()}

    def blank(self, manifest: Manifest) -> np.ndarray | bool:
        """A mask of the rows that are left out because their label is empty. False if that never
        leaves a row out."""
        if self.verbatim or manifest.task == "multilabel":
            return False
        return flags(pc.equal(self.cells.keys, ""))[self.cells.codes]

    def fractions(self, decimal: str | None) -> np.ndarray:
        """For each row, whether its label is a number with a fractional part. A time such as 08:30
        does not count, since it may be a class."""
        cells = self.cells
        spans = np.isfinite(durations.parse(cells.keys)) if cells.is_text else np.False_
        return ((cells.values(decimal) % 1 > 0) & ~spans)[cells.codes]

    def refuse_measurements(self, decimal: str | None) -> None:
        """Refuses labels with so many distinct values that they are probably not classes. Only the
        data's owner sees the error, so this may read the labels without noise."""
        cells = self.cells
        sizes, values = np.bincount(cells.codes)[~cells.missing], cells.values(decimal)
        values = values[np.isfinite(values)]
        if len(values) > max(50, 0.9 * len(sizes)):
            numbered = values.min() in (0, 1) and values.max() < 1.1 * len(values)
            if not (numbered and np.quantile(sizes, 0.1) >= max(2, sizes.mean() / 3)):
                raise ValueError(
                    f"{self.where}: the label takes {len(values)} numeric values. Pass --task "
                    "regress to predict it as a number, or --task classify if they are classes"
                )
        elif len(sizes) > max(50, len(cells.codes) / 2):
            raise ValueError(
                f"{self.where}: nearly every row has a label of its own; is --label right?"
            )

    def refuse_token_tags(self, decimal: str | None) -> None:
        """Refuses labels that look like one tag per token: lists in which an item repeats, as in no
        class's name."""
        cells, tagged = self.cells, []
        if not cells.is_text:
            return
        for text in cells.distinct.to_pylist():
            parts = re.split(r"[\s,;|]+", (text or "").strip("[] "))
            tagged.append(len(set(parts)) < len(parts) > 2)
        lists = np.array(tagged, bool) & np.isnan(cells.values(decimal))  # not 1 000 000
        if lists[cells.codes].mean() > 1 / 3:
            raise ValueError(
                f"{self.where}: the labels look like a tag for each token, and not like one class "
                "for each row. Train a token classifier with pk.private(transformers.Trainer). For "
                "a set of tags pass --task multilabel, and for classes declare them in --schema"
            )

    def with_declared(self, manifest: Manifest) -> Manifest:
        """Normalises the classes that the user declared. A table's classes are stored in lower
        case, with their spelling in `class_names`."""
        names = [*map(str, manifest.classes or ())]
        keys = [*map(self.key, names)]
        if len(set(keys)) < len(keys) or len(keys) < 1 + (manifest.task != "multilabel"):
            raise ValueError(f"the schema's classes must be two or more, and differ: {names!r:.80}")
        if not self._as_given and all(map(WHOLE.fullmatch, keys)):
            return manifest.but(classes=[*map(int, keys)])
        return manifest.but(classes=keys, class_names=manifest.class_names or names)

    def with_classes(
        self,
        manifest: Manifest,
        counts: Mapping[str, float],
        spare: Callable[[], int] | None,
        statistics: Statistics,
    ) -> Manifest:
        """Sets the manifest's classes from `counts`, which has a count for each spelling. If
        integer labels were found for too few records, `spare()` says how many class indices to
        assume."""
        merged: dict[str, float] = {}
        names: dict[str, str] = {}
        for spelled, count in sorted(counts.items(), key=lambda item: (-item[1], item[0])):
            names.setdefault(key := self.key(spelled), spelled)
            merged[key] = merged.get(key, 0) + count
        if not self.verbatim:
            self._settle_doubts(merged, names)
        whole = not self._as_given and all(WHOLE.fullmatch(key) for key in merged)
        classes: list[Label] = [*sorted(map(int, merged) if whole else merged)]  # type: ignore[list-item]
        if whole and manifest.task == "classify":
            numbers = [int(label) for label in classes]
            if min(numbers, default=0) >= 0 and max(numbers, default=0) < 2 * len(numbers) + 10:
                short = sum(merged.values()) < 0.9 * (manifest.size or 0)
                classes = [*_indices(numbers, spare() if spare else 0, short, statistics.noised)]
        if not (1 if manifest.task == "multilabel" else 2) <= len(classes) <= MOST_CLASSES:
            raise ValueError(
                f"{self.where} has {len(classes)} classes that enough records share to be named, "
                f"and needs 2 to {MOST_CLASSES}. Declare them in --schema FILE, as "
                '{"manifest": 1, "classes": ["no", "yes"]}'
            )
        spelled_apart = not (whole or self.verbatim)
        shares = np.array([merged.get(str(label), 0) for label in classes])
        return manifest.but(
            classes=classes,
            class_names=[names[str(c)] for c in classes] if spelled_apart else manifest.class_names,
            class_shares=(shares / max(1, shares.sum())).round(5).tolist(),
        )

    def refuse_numbers_as_texts(self, manifest: Manifest) -> None:
        """One word among numbers makes pandas and NumPy store them all as texts. The classes would
        then be published as "01" and not 1, which reveals that record."""
        names = [name for name in manifest.classes or () if isinstance(name, str)]
        if not (self.inferred and names and self.cells.is_text):
            return
        if np.isnan(Cells(pa.array(names)).values(None)).any():
            return
        gaps = flags(pc.is_in(self.cells.keys, pa.array(["", "none", "nan"], pa.large_string())))
        words = np.flatnonzero(np.isnan(self.cells.values(None)) & ~gaps)
        if len(words) and (self.verbatim or not set(names) <= set(TRUTHS)):
            raise ValueError(
                f"{self.where}: the label {self.cells.distinct[words[0]].as_py()!r:.40} turns the "
                "others into texts, which would show in the classes. Declare them in the schema"
            )

    def _settle_doubts(self, counts: dict[str, float], names: dict[str, str]) -> None:
        """Drops NA and - as missing values, unless NA stands among other codes, as of continents,
        or - beside +. Refuses a few words among integer labels."""
        others = [name for key, name in names.items() if key != "na"]
        codes = all(re.fullmatch("[A-Z]{2,5}", name) for name in others) and "yes" not in names
        for key, is_class in (("na", codes), ("-", "+" in counts)):
            if not is_class:
                counts.pop(key, None)
        words = [key for key in counts if not WHOLE.fullmatch(key) and not key.isdigit()]
        if 0 < sum(counts[key] for key in words) < sum(counts.values()) / 10:
            raise ValueError(
                f"{self.where}: the labels are whole numbers, except {words[0]!r}. Correct those "
                "rows, or declare the classes in --schema"
            )

    def with_range(
        self, manifest: Manifest, units: np.ndarray | None, statistics: Statistics, share: float
    ) -> Manifest:
        column = Column(self.cells, manifest, units, statistics)
        column.count_kinds(0.2 * share)
        found = column.range(0.8 * share)
        return manifest.but(target_range=found and [found.low, found.high])

    def parse(self, manifest: Manifest) -> tuple[np.ndarray, np.ndarray]:
        """Class indices, numbers or rows of flags, and which of them are usable."""
        cells = self.cells
        if manifest.task == "regress":
            y = cells.values(manifest.decimal)[cells.codes]
            return y, np.isfinite(y)
        if len(self.columns) > 1:
            y = np.stack([_ticks(own, manifest)[own.codes] for own in self.columns.values()], 1)
            return y == 1, np.isin(y, (0, 1)).min(1)
        index = {self.key(label): i for i, label in enumerate(manifest.classes or ())}
        spellings, rows, places = self._occurrences(manifest)
        found = np.array([index.get(self.key(text), -1) for text in spellings], int)[places]
        if manifest.task == "multilabel":
            y = np.zeros((len(cells.codes), len(index)), bool)
            y[rows[found >= 0], found[found >= 0]] = True
            return y, np.ones(len(y), bool)
        y = np.full(len(cells.codes), -1)
        y[rows] = found
        return y, y >= 0

    def cause(self, row: int, manifest: Manifest) -> str:
        """Why this row's label is not usable."""
        if len(self.columns) > 1:
            return "a label is neither 0 nor 1"
        text = spelling(self.cells.distinct[self.cells.codes[row]].as_py())
        if not self._is_label(text):
            return "the label is missing"
        kind = "a number" if manifest.task == "regress" else KNOWN_CLASS
        return f"the label {text!r:.40} is not {kind}"


def _indices(numbers: list[int], width: int, short: bool, noised: bool) -> Sequence[int]:
    """The classes for labels that are small integers. `width` is the fewest outputs that the model
    has, or 0 if the labels are not indices. `short` says that the counted labels cover too few of
    the records."""
    largest = max(numbers, default=-1)
    if len(numbers) < 2 or width > len(numbers) or (noised and short and width):
        return range(max(width * (short and noised), largest + 1))
    # A class that nobody has would cost two classes their AUC, and take a share of the noise. But
    # between the classes that were found may lie others that the noise hid.
    return range(numbers[0], largest + 1) if noised and len(numbers) > 2 else numbers


def _ticks(cells: Cells, manifest: Manifest) -> np.ndarray:
    words = {"yes": 1, "y": 1, "x": 1, "no": 0, "n": 0, "": 0}
    named = np.array([words.get(key, np.nan) for key in cells.keys.to_pylist()])
    return np.where(np.isnan(named), cells.values(manifest.decimal), named)
