"""Records that are stored twice. In test data they would get exact scores, and in training data
they would be protected less than ε says. Only a refusal comes of this, so it may look exactly."""

import math

import numpy as np

from .examples import Examples

STRAYS = 0.01  # the share of equal records that public benchmarks have on both sides
MOST_COPIES = 0.05  # as a share of the training records
NOT_APART = (
    "Scores on test data are exact, so they would give those {} away. Leave out --test-data, and "
    "the run holds out a share with noised scores, or give test data of other people"
)


def refuse_shared_people(train: np.ndarray, test: np.ndarray, column: str) -> None:
    """From the digests of their ids."""
    if shared := len(np.intersect1d(train, test)):
        raise ValueError(
            f"the test data shares {shared} values of {column!r} with the training data. "
            f"{NOT_APART.format('people')}. If each file numbers its own, tell their ids apart"
        )


def _is_slice(part: np.ndarray, whole: np.ndarray) -> bool:
    """Even where rows are often equal, a hundred are not in one order by chance."""
    return len(part) >= 100 and whole.tobytes().count(part.tobytes()) == 1


def _beyond_chance(train: np.ndarray, test: np.ndarray) -> bool:
    """As Good and Turing found, a new record equals one of the others about as often as a training
    record does. That is asked of all the training records, and of those that occur once, since
    test data of a narrower kind can exceed either."""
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
    """New records that meet many of the rarest training records would bring some of their own."""
    distinct, counts = np.unique(train, return_counts=True)
    once, twice = np.count_nonzero(counts == 1), np.count_nonzero(counts == 2)
    met = np.count_nonzero(np.isin(distinct[counts == 1], test))
    return bool(min(met, met * once / (2 * twice + 1)) > 20 and np.isin(test, train).all())


def refuse_shared_records(train: np.ndarray, test: np.ndarray, *, images: bool) -> None:
    """From the digests of their contents. Two images are equal by chance only if they are blank, so
    each counts once."""
    same = len(train) == len(test) and np.array_equal(np.sort(train), np.sort(test))
    compared = (np.unique(train), np.unique(test)) if images else (train, test)
    within = _is_slice(test, train) or _is_slice(train, test) or _is_subset(train, test)
    if same or within or _beyond_chance(*compared):
        raise ValueError(
            f"{np.count_nonzero(np.isin(test, train))} of the {len(test)} test records are in the "
            f"training data too. {NOT_APART.format('records')}"
        )


def refuse_copies(examples: Examples) -> None:
    """Rows that are equal by chance have many neighbours that are half equal. If the repeated rows
    have none, they were copied, as oversampling does. Texts repeat for other reasons."""
    if examples.kind == "text":
        return
    _, firsts, counts = np.unique(examples.digests(), return_index=True, return_counts=True)
    repeated, copies = np.sort(firsts[counts > 1]), len(examples) - len(firsts)
    if len(repeated) < 30 or copies <= MOST_COPIES * len(examples):
        return
    rows = np.asarray(examples.x[repeated[:500]]).reshape(min(500, len(repeated)), -1)
    rows = rows[:, (rows != rows[0]).any(0)]
    halves = np.array_split(rows, 2, axis=1)
    if rows.shape[1] > 3 and all(len({*map(bytes, half.copy())}) == len(rows) for half in halves):
        raise ValueError(
            f"{copies} training records are exact copies of others, and ε is for one copy. Remove "
            "them (--class-weights balanced does the work of oversampling), or name their people "
            'with --unit. If each is another person\'s, say {"manifest": 1, "copies": true} in '
            "--schema FILE"
        )
