"""Whose rows a loss is over."""

from dataclasses import dataclass

import numpy as np

from .sampling import Piece


@dataclass
class Origin:
    piece: Piece | None
    whole: bool  # the piece's rows can be told apart, and `places` are positions in it
    places: list[np.ndarray]  # for each call of the model, of its rows
    owners: np.ndarray  # the unit at each place
    filtered: bool  # the rows that are missing were left out for their own data
    carried: bool  # the identity came with the model's inputs
    rows: np.ndarray  # the places that some call took
    counts: np.ndarray  # of each unit's places


def whole(piece: Piece) -> Origin:
    rows, owners = np.arange(len(piece.rows)), np.arange(len(piece.counts)).repeat(piece.counts)
    return Origin(piece, True, [rows], owners, False, True, rows, piece.counts)
