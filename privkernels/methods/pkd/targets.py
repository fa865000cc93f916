"""The teacher as the stages see it: each module's pooled features and linear probe."""

import dataclasses

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...models.blocks import pooled, tap
from ..teaching import frozen_outputs
from .probe import Network

GRID = 2  # features are pooled over this many regions each way
MOST_FITTED = 25_000
RIDGE = 1e-2


def fit_probe(features: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Logistic regression's weight and bias."""
    mean, scale = features.mean(0), features.std(0).clamp(min=1e-6)
    standard = (features - mean) / scale
    weight, bias = (
        features.new_zeros(shape, requires_grad=True)
        for shape in ((classes, len(mean)), (classes,))
    )
    solver = torch.optim.LBFGS([weight, bias], max_iter=50, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        solver.zero_grad()
        loss = F.cross_entropy(F.linear(standard, weight, bias), labels)
        (loss := loss + RIDGE / 2 * weight.square().sum()).backward()
        return loss

    solver.step(objective)
    unscaled = weight.detach() / scale
    return unscaled, bias.detach() - unscaled @ mean


class Mentor:
    def __init__(self, teacher: Network, ends: list[str], rows: np.ndarray) -> None:
        """`ends` names each module's last block. The probes are fitted on the first of `rows`."""
        inner = teacher.task.classifier

        def call(module: nn.Module, x: Tensor) -> Tensor:
            outputs, logits = tap(module, ends, lambda: inner.call(module, x))
            parts = [*(pooled(out, GRID) for out in teacher.masked(ends, outputs)), logits.float()]
            self._widths = [part.shape[1] for part in parts]
            return torch.cat(parts, 1)

        task = teacher.task.with_model(dataclasses.replace(inner, call=call))
        self._outputs, rows = frozen_outputs(task), rows[:MOST_FITTED]
        pieces = [rows[piece] for piece in task.pieces(rows, task.micro_batch_size)]
        seen = torch.cat([self._outputs(piece, None) for piece in pieces])
        *features, logits = seen.split(self._widths, 1)
        labels = task.labels(np.concatenate(pieces))
        self._probes = [fit_probe(part, labels, logits.shape[1]) for part in features[:-1]]

    def __call__(
        self, rows: np.ndarray, words: np.ndarray | None
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Each module's features and logits. The last module's logits are the teacher's own."""
        *features, logits = self._outputs(rows, words).split(self._widths, 1)
        pairs = zip(features, self._probes, strict=False)
        return features, [*(F.linear(part, *probe) for part, probe in pairs), logits]
