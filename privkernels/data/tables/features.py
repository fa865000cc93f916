"""A table's records as vectors, each by its own cells and the manifest's rules."""

import functools
import hashlib
import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .. import ranges
from ..lazy import ROWS_AT_ONCE, Lazy, sparse_digests
from ..manifest import UNUSED, Manifest, Rule
from . import dates
from .cells import Cells, spread
from .table import in_threads, typed

BUCKETS = 1024  # shared by the hashed columns
HASHED = ("auto", "category", "text")
# Where a number's scale is unknown, it is shown at several resolutions of its logarithm.
FREQUENCIES = np.array([1.0, 2.5, 6.0, 15.0])
AMPLITUDES = np.array([0.6, 0.6, 0.4, 0.15])
REACH = 3  # a range is mapped to ± this
RAMP = 0.45  # the height of the feature that rises from one knot to the next
USUAL_WORDS = 8  # in a made-up text


class SparseRows(NamedTuple):
    """A sparse row for each of a column's distinct cells."""

    ends: np.ndarray
    places: np.ndarray
    values: np.ndarray

    @classmethod
    def of(
        cls, cells: int, owners: np.ndarray, places: np.ndarray, values: np.ndarray
    ) -> "SparseRows":
        ends = np.r_[0, np.bincount(owners, minlength=cells).cumsum()].astype(np.int32)
        return cls(ends, places.astype(np.int32), values.astype(np.float32))


def used(manifest: Manifest) -> dict[str, Rule]:
    return {name: rule for name, rule in manifest.columns.items() if rule not in UNUSED}


def width(rule: Rule) -> int:
    """A column's number of features. That includes the flag for a missing cell, which comes first,
    but not the shared hash buckets."""
    match rule:
        case {"categories": names} | {"words": names}:
            return 1 + len(names)
        case {"knots": [_, *others]}:
            return 2 + len(others)
        case "auto" | "number":
            return 3 + 2 * len(FREQUENCIES)
    return 1 if rule in HASHED else 2


def total_width(manifest: Manifest) -> int:
    rules = used(manifest).values()
    hashed = not manifest.version or any(rule in HASHED for rule in rules)
    return sum(map(width, rules)) + BUCKETS * hashed


def _scale_free(x: np.ndarray) -> np.ndarray:
    """Features for a number of unknown scale. They are odd in x and zero at zero, so a sparse row
    stays sparse."""
    size, sign = np.abs(x)[:, None], np.sign(x)[:, None]
    phases = np.log(np.maximum(size, 1e-30)) * FREQUENCIES
    waves = np.hstack([np.sin(phases), np.cos(phases)]) * np.tile(AMPLITUDES, 2)
    return sign * np.hstack([np.tanh(size), np.log1p(np.log1p(size)), waves])


def _scaled(x: np.ndarray, low: float, high: float) -> np.ndarray:
    return (2 * REACH * ((x.clip(low, high) - low) / (high - low)) - REACH)[:, None]


class Ramps(NamedTuple):
    """A piecewise linear encoding of a number: one feature for each piece between two knots, which
    rises across that piece. All are zero in the middle of the column's range."""

    knots: np.ndarray
    middle: float  # counted in pieces from the first knot
    height: float  # greater where most values are zero, since few rows then pull on a piece

    @classmethod
    def of(cls, rule: Rule) -> "Ramps | None":
        if not isinstance(rule, dict) or not rule.get("knots"):
            return None
        knots = np.array(rule["knots"], float)
        middle = float(np.interp(sum(rule["range"]) / 2, knots, np.arange(len(knots))))
        return cls(knots, middle, RAMP * (1 - rule.get("zeros", 0)) ** -0.25)

    def positions(self, x: np.ndarray) -> np.ndarray:
        """How many pieces each value lies from the middle."""
        return np.interp(x, self.knots, np.arange(len(self.knots))) - self.middle

    @property
    def starts(self) -> np.ndarray:
        """Each piece's position."""
        return np.arange(len(self.knots) - 1) - self.middle

    def features(self, positions: np.ndarray) -> np.ndarray:
        starts = self.starts.astype(positions.dtype)
        return self.height * ((positions[:, None] - starts).clip(0, 1) - (-starts).clip(0, 1))


def with_even_knots(rule: Rule, units: int) -> Rule:
    """A declared range gets a grid, which is finer for more units, and costs no privacy."""
    pieces = min(ranges.MOST_PIECES, units // 1000)
    if not isinstance(rule, dict) or [*rule] != ["range"] or pieces < ranges.FEWEST_PIECES:
        return rule
    low, high = rule["range"]
    return rule | {"knots": np.unique(np.linspace(low, high, pieces + 1)).tolist()}


def category_keys(cells: Cells, decimal: str | None) -> pa.Array:
    """A key for each cell, equal for cells that mean the same, such as 1 and 1.0. Empty for a
    missing cell."""
    numbers, keys = cells.values(decimal) + 0.0, cells.keys
    written = pa.array(numbers).cast(keys.type)
    keys = pc.if_else(np.isnan(numbers) | cells.has_unit, keys, written)
    return pc.if_else(cells.missing, "", keys)


def _places(keys: pa.Array, known: pa.Array) -> np.ndarray:
    return pc.index_in(keys, known.cast(keys.type)).fill_null(-1).to_numpy()


def _block(cells: Cells, rule: Rule, manifest: Manifest) -> SparseRows:
    missing, dense = cells.missing, np.zeros((len(cells), 0))
    match rule:
        case {"categories": names}:
            declared = type(cells)(typed(names))
            known = category_keys(declared, manifest.decimal).take(declared.codes)
            places = _places(category_keys(cells, manifest.decimal), known)
            owners = np.flatnonzero(places >= 0)
            return _flagged(missing, owners, 1 + places[owners], np.ones(len(owners)))
        case {"words": names}:
            ends, words = cells.words()
            places = _places(words, pa.array([str(name).casefold() for name in names]))
            owners = np.repeat(np.arange(len(cells)), np.diff(ends))[places >= 0]
            places, owners = places[places >= 0][~missing[owners]], owners[~missing[owners]]
            return _flagged(missing, owners, 1 + places, np.bincount(owners)[owners] ** -0.5)
        case {"range": [low, high]}:
            dense = _scaled(numbers := cells.values(manifest.decimal), low, high)
            missing = np.isnan(numbers) if manifest.version else missing
            if ramps := Ramps.of(rule):  # one number, which `encode` spreads over the ramps
                dense = np.c_[dense, ramps.positions(numbers)]
        case {"dates": [first, last]}:
            dense = _scaled(cells.dates.read(manifest.dates), dates.days(first), dates.days(last))
            missing = np.isnan(dense[:, 0])
        case "auto" | "number":
            dense = _scale_free(np.nan_to_num(cells.values(manifest.decimal)))
    dense = np.nan_to_num(dense).astype(np.float32 if manifest.version else np.float16)
    owners, places = np.nonzero(dense)
    return _flagged(missing, owners, 1 + places, dense[owners, places])


def _flagged(
    missing: np.ndarray, owners: np.ndarray, places: np.ndarray, values: np.ndarray
) -> SparseRows:
    gaps = np.flatnonzero(missing)
    order = np.r_[gaps, owners].argsort(kind="stable")
    parts = np.r_[gaps, owners], np.r_[0 * gaps, places], np.r_[np.ones(len(gaps)), values]
    return SparseRows.of(len(missing), *(part[order] for part in parts))


@functools.lru_cache(maxsize=2**16)
def _bucket(column: str, token: str) -> tuple[int, int]:
    digest = hashlib.blake2b(f"{column}\0{token}".encode(errors="replace"), digest_size=4).digest()
    return int.from_bytes(digest[:3]) % BUCKETS, digest[3] % 2 * 2 - 1


def _hashed(cells: Cells, name: str, rule: Rule, decimal: str | None) -> SparseRows:
    numbers, found = cells.values(decimal), []
    wanted = np.flatnonzero(~cells.missing & (np.isnan(numbers) | (rule in ("category", "text"))))
    for cell, key in zip(wanted.tolist(), cells.keys.take(wanted).to_pylist(), strict=True):
        text = key if math.isnan(numbers[cell]) else f"{numbers[cell]:.17g}"
        words = [] if rule == "category" else re.findall(r"\w+", text)
        # Twice, so that two categories seldom share both buckets.
        tokens = words + ([f"={text}", f"=={text}"] if len(words) < 4 else [])
        for bucket, sign in (_bucket(name, token) for token in tokens):
            found.append((cell, bucket, 2 * sign / math.sqrt(len(tokens))))
    owners, places, values = np.array(found).reshape(-1, 3).T
    return SparseRows.of(len(cells), owners.astype(int), places, values)


def _joined(blocks: Sequence[tuple[np.ndarray, SparseRows]], rows: np.ndarray) -> SparseRows:
    """The sparse matrix of these rows, with the columns' blocks side by side."""
    lengths = sum(np.diff(block.ends)[codes[rows]] for codes, block in blocks)
    ends = np.r_[0, np.cumsum(lengths)]
    whole = SparseRows(ends, np.empty(ends[-1], np.int32), np.empty(ends[-1], np.float32))

    def fill(start: int) -> None:
        some = rows[start : start + ROWS_AT_ONCE]
        cursor = ends[start : start + len(some)].copy()
        for codes, block in blocks:
            own = codes[some]
            sources, targets = block.ends[own], cursor
            counts = block.ends[own + 1] - sources
            if (counts != 1).any():
                owners, places = spread(block.ends, own)
                sources, targets = places, (cursor - sources)[owners] + places
            whole.places[targets] = block.places[sources]
            whole.values[targets] = block.values[sources]
            cursor += counts

    in_threads(fill, range(0, len(rows), ROWS_AT_ONCE))
    return whole


def encode(cells_of: Callable[[str], Cells], manifest: Manifest, rows: np.ndarray) -> Lazy:
    """These rows' features. They are stored sparsely, and made dense a batch at a time."""
    from scipy.sparse import csr_array

    blocks, start, size = [], 0, total_width(manifest)
    piecewise: list[tuple[slice, Ramps]] = []
    for name, rule in used(manifest).items():
        cells = cells_of(name)
        if ramps := Ramps.of(rule):
            piecewise.append((slice(start + 2, start + width(rule)), ramps))
        block = _block(cells, rule, manifest)
        blocks.append((cells.codes, block._replace(places=block.places + start)))
        if rule in HASHED or (not manifest.version and "range" in rule):
            block = _hashed(cells, name, rule, manifest.decimal)
            blocks.append((cells.codes, block._replace(places=block.places + size - BUCKETS)))
        start += width(rule)
    whole = _joined(blocks, rows)
    ends = whole.ends.astype(np.int32) if whole.ends[-1] < 2**31 else whole.ends
    matrix = csr_array((whole.values, whole.places, ends), (len(rows), size))
    dtype = np.dtype(np.float32 if manifest.version else np.float16)

    def fetch(wanted: np.ndarray, _: np.ndarray | None) -> np.ndarray:
        dense = matrix[wanted].toarray().astype(dtype, copy=False)
        for places, ramps in piecewise:
            dense[:, places] = ramps.features(dense[:, places.start])
        return dense

    redundant = tuple(places for places, _ in piecewise)
    return Lazy(fetch, (size,), dtype, sparse_digests(*whole), redundant=redundant)


def _made_up(rule: Rule, rows: int, rng: np.random.Generator) -> np.ndarray:
    """A column's own features, without the flag for a missing cell."""
    size = width(rule) - 1
    if isinstance(rule, str):
        return _scale_free(rng.lognormal(0, 2, rows))[:, :size]
    if ramps := Ramps.of(rule):
        x = np.interp(rng.uniform(0, size - 1, rows), np.arange(size), ramps.knots)
        x *= rng.random(rows) >= rule.get("zeros", 0)
        return np.c_[_scaled(x, *rule["range"]), ramps.features(ramps.positions(x))]
    if "range" in rule or "dates" in rule:
        return _scaled(rng.normal(size=rows), -ranges.SPREAD, ranges.SPREAD)
    count = 1 if "categories" in rule else USUAL_WORDS
    return rng.multinomial(count, np.full(size, 1 / size), rows) / math.sqrt(count)


def made_up(
    manifest: Manifest, rows: int, rng: np.random.Generator
) -> tuple[np.ndarray, dict[str, slice]]:
    """Random rows of features from the manifest alone, and each column's slice of them. A number is
    equally likely to fall in each piece, and so are the categories. Hashed columns share their
    buckets, and count as one."""
    x, parts, start = np.zeros((rows, total_width(manifest)), np.float32), {}, 0
    for name, rule in used(manifest).items():
        if width(rule) > 1:
            parts[name] = slice(start + 1, start + width(rule))
            x[:, parts[name]] = _made_up(rule, rows, rng)
        start += width(rule)
    if hashed := [name for name, rule in used(manifest).items() if rule in HASHED]:
        parts[f"{', '.join(hashed)} (hashed)"] = slice(start, None)
        buckets = rng.integers(BUCKETS, size=(rows, 2 * len(hashed)))
        np.put_along_axis(x[:, start:], buckets, rng.choice([-1, 1], buckets.shape) * 2**0.5, 1)
    return x, parts
