"""The temporary layers through which a student module learns from its teacher module."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...models.blocks import pooled
from . import linear
from .probe import Network
from .targets import GRID, Targets, places


def _zeros(inputs: Tensor, outputs: int) -> nn.Linear:
    layer = nn.utils.skip_init(nn.Linear, inputs.shape[-1], outputs, device=inputs.device)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer  # type: ignore[return-value]


def _set(layer: nn.Module, fitted: linear.Affine) -> None:
    layer.load_state_dict(dict(zip(("weight", "bias"), fitted, strict=True)))


def _side_by_side(output: Tensor, hint: Tensor) -> tuple[Tensor, Tensor]:
    """Both as [places, channels], on the coarser of their grids."""
    own = places(output, hint.shape[1:3])
    if own.shape[1:3] != hint.shape[1:3]:
        hint = F.adaptive_avg_pool2d(hint.permute(0, 3, 1, 2), own.shape[1:3]).permute(0, 2, 3, 1)  # type: ignore[arg-type]
    return own.flatten(0, 2), hint.flatten(0, 2)


class Heads:
    """For each trained module, one to logits, and one to its teacher module's hint."""

    def __init__(self, outputs: list[Tensor], classes: int, hints: list[Tensor]) -> None:
        self.logits = nn.ModuleList(_zeros(pooled(output, GRID), classes) for output in outputs)
        pairs = zip(outputs, hints, strict=False)
        self.hints = nn.ModuleList(_zeros(places(own), hint.shape[-1]) for own, hint in pairs)

    def fit(self, student: Network, taps: list[str], targets: Targets, partners: list[int]) -> None:
        """So that a stage spends its steps on the module, and not on its heads."""
        pieces = targets.pieces()
        features, hinted = [], []
        for rows in pieces:
            with torch.no_grad():  # as in training: a short warm-up leaves BatchNorm unsettled
                outputs = student.tap(taps, student.task.inputs(rows), stop=True)[0]
            features.append([pooled(output, GRID) for output in outputs])
            hints = targets(rows, None).hints if self.hints else []
            hinted.append([*map(_side_by_side, outputs, (hints[p] for p in partners if hints))])
        labels = torch.cat([student.task.labels(rows) for rows in pieces])
        for head, parts in zip(self.logits, zip(*features, strict=True), strict=True):
            _set(head, linear.logistic(torch.cat(parts), labels, head.out_features))  # type: ignore[arg-type]
        for head, pairs in zip(self.hints, zip(*hinted, strict=True), strict=True):
            _set(head, linear.least_squares(*map(torch.cat, zip(*pairs, strict=True))))

    def hint_loss(self, index: int, output: Tensor, hint: Tensor) -> Tensor:
        own, wanted = _side_by_side(output, hint)
        return F.mse_loss(self.hints[index](own), wanted)
