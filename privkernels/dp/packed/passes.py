"""One pass of a model over a pack, with or without each unit's gradient."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...models.packing import Head, Pack, attention_within_rows, pack_losses
from ..gradients.collector import Entry
from ..gradients.interceptor import undispatched
from .terms import Segments
from .weights import Axes, PackPass, replaced

# A mode that is on stays on, for the checkpointed blocks that run again.
backward = undispatched(torch.autograd.backward)


@dataclass
class Runner:
    model: Any
    head: Head | None
    bfloat16: bool  # under our own autocast; a trainer's is inside the model's forward
    axes: Axes = field(default_factory=dict)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.model.device.type, torch.bfloat16, enabled=self.bfloat16)

    def losses(self, pack: Pack) -> Tensor:
        """Each token's, for ordinary autograd."""
        with attention_within_rows(self.model), self.autocast():
            return pack_losses(self.model, self.head, pack)

    @torch.enable_grad()
    def gradients(
        self, pack: Pack, segments: Segments, reduce: Callable[[Pack, Tensor], Tensor],
        weights: Mapping[Tensor, Tensor], *, learn: bool = False,
    ) -> tuple[list[Entry], Tensor]:  # fmt: skip
        """Each unit's, for the sum of its records' losses, and those losses.

        `reduce` makes the records' losses from the tokens', and `weights` has each trained
        parameter's values.
        """
        own = PackPass(segments, self.axes, learn=learn)
        followed = {p: own.weight(p, values) for p, values in weights.items()}
        with attention_within_rows(self.model), replaced(self.model, followed):
            with self.autocast():
                losses = pack_losses(self.model, self.head, pack, own.head_losses)
            each = reduce(pack, losses)
            backward([each.sum()])
        return own.entries(), each.detach()
