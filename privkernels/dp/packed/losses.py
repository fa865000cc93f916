"""A language model's loss, in a form that `PrivateStep` can take without padding."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...ops.tokens import example_means, shifted, token_losses
from ..mechanism.gaussian import Mechanism
from ..mechanism.sampling import Piece
from .batches import Rows, collates_each_alone, unpadded
from .model import PackedModel


class NextTokenLosses:
    """Each row's mean cross-entropy over its labelled tokens, for `PrivateStep`.

    The step then lays the rows end to end, with no padding and no logits, if the model allows it.

    Args:
        model: A causal language model from transformers, perhaps with a PEFT adapter. Its batches
            are dicts of `input_ids`, `labels` and perhaps `attention_mask`, with -100 as the label
            of padding and of whatever else is not to be learnt.
        bfloat16: Runs the model under autocast.
    """

    def __init__(self, model: Any, *, bfloat16: bool = False) -> None:
        self.packed, self._bfloat16 = PackedModel(model, bfloat16=bfloat16), bfloat16

    def __call__(self, batch: Mapping[str, Tensor]) -> Tensor:
        model = self.packed.model
        inputs = {name: own.to(model.device) for name, own in batch.items()}
        labels = inputs.pop("labels")
        with torch.autocast(model.device.type, torch.bfloat16, enabled=self._bfloat16):
            logits = model(**inputs, use_cache=False).logits
        targets = shifted(labels, logits.shape[1])
        return example_means(token_losses(logits, targets), targets)

    def rows(self, mechanism: Mechanism, piece: Piece, batch: Any) -> Rows | None:
        """The batch without its padding, unless it needs that."""
        if obstacle := self.packed.obstacle():
            warnings.warn(f"the model's rows stay padded, since {obstacle}", stacklevel=3)
            return None
        rows = unpadded(batch)
        return rows if rows and collates_each_alone(mechanism, piece, rows, unpadded) else None
