import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...tasks.supervised import Classify
from ...training.config import chosen
from ...training.plain import Plain, complete
from ...training.trainer import Method, seeded
from ..splitting import Split, outputs
from . import InfoScissorsConfig
from .loss import InfoScissorsLoss


class InfoScissors(Split[InfoScissorsConfig]):
    def __init__(
        self, config: InfoScissorsConfig, task: Classify, optimizer: torch.optim.Optimizer
    ) -> None:
        super().__init__(config, task, optimizer)
        with seeded(config.seed):
            self._losses = self.saved["losses"] = nn.ModuleList(
                InfoScissorsLoss(
                    split,
                    lambda_d=config.lambda_d,
                    lambda_l=config.lambda_l,
                    reduction=config.reduction,
                    steps=config.variational_steps,
                    lr=config.variational_lr,
                    clamp=not config.unclamped,
                )
                for split in self.splits
            )
        for loss in self._losses if self.ranks.size > 1 else ():
            self.keep_in_step(loss._optimizer)  # type: ignore[arg-type]
            loss._together = self.together  # type: ignore[assignment]
            loss.generator.standardised = loss.guesser.standardised = self._standardised  # type: ignore[union-attr,assignment]
        if config.max_grad_norm:
            optimizer.register_step_pre_hook(self._clip)

    def notices(self) -> list[str]:
        # An exact guesser's bound is at least I(Y; Z), and cross-entropy at least H(Y) - I(Y; Z).
        task_weight = 1 - self.config.lambda_d - self.config.lambda_l
        warning = (
            f"lambda_l is no less than the task's weight, {task_weight:g}, so the encoder does "
            "best by dropping the label: accuracy may fall as training goes on."
        )
        return [warning] if self.config.lambda_l >= task_weight else []

    def _clip(self, *_: Any) -> None:
        nn.utils.clip_grad_norm_(
            self.splits[self.turn].parameters(), chosen(self.config.max_grad_norm)
        )

    def _standardised(self, features: Tensor) -> Tensor:
        """By the statistics of all ranks' rows."""
        count = int(self.counts().sum()) * features[0, 0].numel()

        def mean(values: Tensor) -> Tensor:
            own = values[: len(self.positions)].sum([0, *range(2, values.ndim)], keepdim=True)
            return self.ranks.summed(own) / count

        centred = features.float() - mean(features.float())
        return (centred * (mean(centred.square()) + 1e-5).rsqrt()).to(features.dtype)

    @contextlib.contextmanager
    def stepping(self, index: int, rows: np.ndarray) -> Iterator[None]:
        words = self.stream._child(f"negatives {index}")._words(2 * chosen(self.config.batch_size))
        self._picks = words.reshape(2, -1)
        yield

    def loss(self, rows: np.ndarray, words: np.ndarray | None) -> Tensor:
        task, negatives = self.task, None
        if self.config.bound == "sampled":
            own = self.shares[self.turn]
            picks = self._picks[:, self.positions if len(self.positions) else [0]]
            for_x, for_y = own[picks % np.uint64(len(own))]
            negatives = task.inputs(for_x, words), task.labels(for_y)
        x = task.inputs(rows, words)
        with task.autocast():
            return self._losses[self.turn](x, task.labels(rows), negatives)


METHOD = Method(Plain, complete, InfoScissors, outputs)
