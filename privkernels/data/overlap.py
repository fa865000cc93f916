"""Detects records that occur twice. A training record that is also in the test data would get exact
scores, and one that is repeated in training is protected less than ε says.

These checks can only raise an error, which only the data's owner sees, so they read the data
without noise.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from . import spill
from .examples import Examples
from .lazy import Lazy, scrambled

STRAYS = 0.01  # the share of equal records that public benchmarks have on both sides
MOST_COPIES = 0.05  # as a share of the training records
MOST_COPIED_TEXTS = 0.15  # since spam and quotations repeat too
FEWEST_WORDS, FEWEST_TEXTS = 8, 100  # shorter or fewer ones may be stock phrases
GRIDS = (1e-5, 1e-4, 1e-3, 0.01, 0.1)  # in standard deviations, to compare rounded numbers
MOST_BLOCKS = 32  # of neighbouring columns
NOT_APART = (
    "Scores on test data are exact, so they would reveal those {}. Leave out --test-data, and "
    "the run holds out a share with noised scores, or give test data of other people"
)


def refuse_shared_people(train: np.ndarray, test: np.ndarray, column: str) -> None:
    """`train` and `test` are the digests of the people's ids."""
    if shared := len(np.intersect1d(train, test)):
        raise ValueError(
            f"the test data shares {shared} values of {column!r} with the training data. "
            f"{NOT_APART.format('people')}. If each file numbers its people separately, give them "
            "distinct ids"
        )


def _is_slice(part: np.ndarray, whole: np.ndarray) -> bool:
    """Whether `part` is a contiguous run of `whole`. Even where rows are often equal, a hundred are
    not in the same order by chance."""
    return len(part) >= 100 and whole.tobytes().count(part.tobytes()) == 1


def _beyond_chance(train: np.ndarray, test: np.ndarray) -> bool:
    """Whether more test records equal a training record than chance explains.

    By the Good-Turing estimate, a new record matches a training record about as often as the
    training records match each other. Both all training records and those that occur once must
    exceed that, since test data from a narrower population can exceed either alone.
    """
    distinct, counts = np.unique(train, return_counts=True)
    strays = max(2, STRAYS * min(len(train), len(test)))

    def exceeds(records: np.ndarray, chance: float) -> bool:
        shared = np.count_nonzero(np.isin(test, records))
        variance = len(test) * chance * (1 - chance) * (1 + 2 * len(test) / len(train))
        beyond = shared > len(test) * chance + 4 * math.sqrt(variance) + strays
        return bool(beyond or (shared == len(test) and chance < STRAYS))

    repeated, twice = (counts[own].sum() / len(train) for own in (counts > 1, counts == 2))
    return exceeds(distinct, repeated) and exceeds(distinct[counts == 1], twice)


def _is_subset(train: np.ndarray, test: np.ndarray) -> bool:
    """Whether all test records are training records, many of them rare ones. New data that matched
    so many rare records would also hold some unseen ones."""
    distinct, counts = np.unique(train, return_counts=True)
    once, twice = np.count_nonzero(counts == 1), np.count_nonzero(counts == 2)
    met = np.count_nonzero(np.isin(distinct[counts == 1], test))
    return bool(min(met, met * once / (2 * twice + 1)) > 20 and np.isin(test, train).all())


def refuse_shared_records(train: np.ndarray, test: np.ndarray, *, images: bool) -> None:
    """`train` and `test` are the digests of the records. Two images are equal by chance only if
    they are blank, so each distinct image counts once."""
    same = len(train) == len(test) and np.array_equal(np.sort(train), np.sort(test))
    compared = (np.unique(train), np.unique(test)) if images else (train, test)
    within = _is_slice(test, train) or _is_slice(train, test) or _is_subset(train, test)
    if same or within or _beyond_chance(*compared):
        raise ValueError(
            f"{np.count_nonzero(np.isin(test, train))} of the {len(test)} test records are in the "
            f"training data too. {NOT_APART.format('records')}"
        )


def _inputs(examples: Examples, rows: np.ndarray | slice) -> np.ndarray:
    """The inputs, without the extra features that only restate a table's numbers."""
    x = np.asarray(examples.x[rows])
    if isinstance(examples.x, Lazy) and examples.x.redundant:
        return np.delete(x, np.r_[examples.x.redundant], axis=1)
    return x


def _rows(examples: Examples) -> Iterator[np.ndarray]:
    """Inputs and labels side by side, a chunk at a time."""
    for part in spill.chunks(examples.x):
        x, y = _inputs(examples, part), examples.y[part]
        yield np.hstack([x.reshape(len(x), -1), y.reshape(len(y), -1)], dtype=np.float32)


def _cell_hashes(rows: np.ndarray) -> np.ndarray:
    """A hash of each cell's value and column. Summing them hashes a row, or a part of one."""
    columns = np.arange(1, rows.shape[1] + 1, dtype=np.uint64) << np.uint64(32)
    return scrambled(columns | np.ascontiguousarray(rows, np.float32).view(np.uint32))


def refuse_rounded_records(kept: Sequence[Examples], test: Examples) -> None:
    """Refuses test records that are training records with their numbers rounded. Rounded to a fine
    grid, they match a training record far more often than the training records match each other."""
    parts = [*kept, test]
    if any(part.kind != "vector" or getattr(part.x, "random", False) for part in parts):
        return
    if test.x.shape[1:] != kept[0].x.shape[1:]:
        return  # a later check refuses this with a clearer message
    spread = next(_rows(kept[0])).std(0)
    varied = spread > 0

    def cells(rows: np.ndarray) -> np.ndarray:
        scaled = rows[:, varied] / spread[varied]
        return np.stack([_cell_hashes(np.rint(scaled / step) + 0.0).sum(1) for step in GRIDS])

    *ours, theirs = (np.hstack([*map(cells, _rows(part))]) for part in parts)
    for train, held in zip(np.hstack(ours), theirs, strict=True):
        distinct, counts = np.unique(train, return_counts=True)
        shared = np.count_nonzero(np.isin(np.unique(held), distinct))
        chance = counts[counts > 1].sum() / len(train)
        if shared > 5 + len(held) * (5 * STRAYS + 20 * chance):
            raise ValueError(
                f"at least {shared} of the {len(held)} test records are in the training data too, "
                f"but for rounding. {NOT_APART.format('records')}"
            )


def _equal_by_chance(distinct: Examples, counts: np.ndarray) -> Iterator[np.ndarray]:
    """Yields estimates of how many other rows equal each row by chance.

    Each estimate splits the columns into two groups and assumes that they are independent. The rows
    that match on just one group then predict how many should match on both. A row's own copies are
    left out of its estimate.
    """
    first = next(_rows(distinct))
    varied = np.flatnonzero((first != first[0]).any(0))
    starts = np.r_[0, varied[:: 1 + len(varied) // MOST_BLOCKS][1:]]
    blocks = np.vstack(
        [np.add.reduceat(_cell_hashes(rows), starts, axis=1) for rows in _rows(distinct)]
    )
    whole, total = blocks.sum(1), counts.sum()

    def others(side: np.ndarray) -> np.ndarray:
        codes = np.unique(side, return_inverse=True)[1]
        return np.bincount(codes, counts)[codes] - counts

    for width in (1, 2, 4, 8, 16):
        for start in range(0, len(starts), max(1, width // 2)):
            inside = blocks[:, start : start + width].sum(1)
            one, other = others(inside), others(whole - inside)
            yield one * other / np.maximum(1, total - counts - one - other)


def copied_texts(texts: Iterable[np.ndarray]) -> int:
    """The number of texts that are copies, or 0 if they are few enough to allow. Each text is an
    array of words or tokens. A text from a template shares both its halves with other texts, and is
    not counted, since it may repeat by chance."""
    counts, total = Counter[tuple[int, int]](), 0
    for words in texts:
        total += 1
        if len(words) >= FEWEST_WORDS:
            first, second = (hash((*half.tolist(),)) for half in np.array_split(words, 2))
            counts[first, second] += 1
    halves = Counter(half for pair in counts for half in pair)
    own = [count for pair, count in counts.items() if min(map(halves.__getitem__, pair)) == 1]
    copies = sum(own) - len(own)
    return copies if len(own) >= FEWEST_TEXTS and copies > MOST_COPIED_TEXTS * total else 0


def _spares_a_class(examples: Examples, firsts: np.ndarray, counts: np.ndarray) -> bool:
    """Whether a large class has next to no copies, as oversampling leaves the commonest."""
    if not examples.classes:
        return False
    labels = np.unique(examples.y[firsts], return_inverse=True)[1]
    distinct, rows = np.bincount(labels), np.bincount(labels, counts)
    return bool(((distinct >= len(firsts) / 4) & (rows - distinct <= STRAYS * rows)).any())


def _multiplies_a_class(examples: Examples, firsts: np.ndarray, counts: np.ndarray) -> bool:
    """Whether most rows of one class repeat, while few do in a class that has more kinds of row,
    and far more often than that class's own columns explain."""
    if not examples.classes:
        return False
    labels = np.unique(examples.y[firsts], return_inverse=True)[1]
    distinct, repeated = np.bincount(labels), np.bincount(labels, counts > 1)
    largest = distinct.argmax()
    multiplied = (repeated >= 30) & (repeated > 2 / 3 * distinct)
    if repeated[largest] >= distinct[largest] / 5:
        return False
    order = firsts.argsort()
    for label in np.flatnonzero(multiplied):
        rows = order[labels[order] == label]
        expected = _equal_by_chance(examples[firsts[rows]], counts[rows])
        if all(np.median(counts[rows] - 1) > 3 * np.median(own) for own in expected):
            return True
    return False


def _are_copied(examples: Examples, firsts: np.ndarray, counts: np.ndarray) -> bool:
    """Rows that are equal by chance have many neighbours that are partly equal. If repeated rows
    have too few, they were copied, as oversampling does."""
    if _multiplies_a_class(examples, firsts, counts):
        return True
    repeated = counts[counts > 1]
    some = _inputs(examples, np.sort(firsts[counts > 1])[:100])
    few = np.count_nonzero((some != some[0]).any(0)) <= 3  # so one may settle the others
    if few and not _spares_a_class(examples, firsts, counts):
        return False
    # A few very common rows, such as one of all zeros, must not outweigh the rest.
    counts = np.minimum(counts, np.sort(repeated)[-10])
    order, seen = firsts.argsort(), counts[counts > 1].sum()
    expected = _equal_by_chance(examples[firsts[order]], counts[order])
    estimates = (counts[order] @ -np.expm1(-own) for own in expected)
    return all(seen > 3 * chance + MOST_COPIES * counts.sum() for chance in estimates)


def _words_of(text: str | np.ndarray) -> np.ndarray:
    """A text's words, or the token ids of a language model's example, which are its first row."""
    return np.array(text.split(), object) if isinstance(text, str) else text[0]


def refuse_copies(examples: Examples) -> None:
    _, firsts, counts = np.unique(examples.digests(), return_index=True, return_counts=True)
    copies = len(examples) - len(firsts)
    if np.count_nonzero(counts > 1) < 10 or copies <= MOST_COPIES * len(examples):
        return
    is_text = examples.kind == "text"
    if (
        copied_texts(map(_words_of, examples.x))
        if is_text
        else _are_copied(examples, firsts, counts)
    ):
        raise ValueError(
            f"{copies} training records are exact copies of others, and ε is for one copy. Remove "
            "them (--class-weights balanced does the work of oversampling), or name their people "
            'with --unit. If each copy belongs to a different person, write {"manifest": 1, '
            '"copies": true} in --schema FILE'
        )
