"""Takes the padding off a collated batch of token ids."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from ...ops.tokens import IGNORED
from ...runtime import torch_internals
from ..mechanism.gaussian import Mechanism
from ..mechanism.sampling import Piece
from ..randomness.generators import SecretGenerators

Rows = list[np.ndarray]  # each is ids and labels, [2, tokens]
Unpad = Callable[[Any], Rows | None]
FIELDS = ("input_ids", "labels", "attention_mask")


def unpadded(batch: Any) -> Rows | None:
    """None if the model is given more than tokens, or if the padding is a part of the loss."""
    if not isinstance(batch, Mapping) or not {*FIELDS[:2]} <= batch.keys() <= {*FIELDS}:
        return None
    with torch_internals.no_subclass_dispatch():
        if not all(isinstance(own, Tensor) and own.ndim == 2 for own in batch.values()):
            return None
        ids, labels, *masks = (batch[name].cpu().numpy() for name in FIELDS if name in batch)
    real = masks[0] != 0 if masks else np.ones(ids.shape, bool)
    if not ids.shape == labels.shape == real.shape or (labels[~real] != IGNORED).any():
        return None
    if (np.diff(real, prepend=False, append=False).sum(1) != 2).any():  # a gap, or no token
        return None
    return [np.stack([a[kept], b[kept]]) for a, b, kept in zip(ids, labels, real, strict=True)]


def collates_each_alone(mechanism: Mechanism, piece: Piece, rows: Rows, unpad: Unpad) -> bool:
    """Whether every record has the rows that the collator makes of it alone. If not, the collator
    is random or mixes records, and it takes the engine's own check to tell which."""
    records, alone = piece.records, Rows()
    assert records is not None
    with SecretGenerators(mechanism.randomness.stream, records.generators):
        for record in records.fetch(piece.rows):
            alone += unpad(records.collate([record])) or []
    return len(alone) == len(rows) and all(map(np.array_equal, alone, rows))
