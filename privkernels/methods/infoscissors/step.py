from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...training.method import seeded
from ...training.splitting import Split
from ...training.task import Task
from .loss import InfoScissorsLoss


class InfoScissors(Split):
    def __init__(self, config: Any, task: Task, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(config, task, optimizer)
        with seeded(config.seed):
            self._losses = self.companions["losses"] = nn.ModuleList(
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
        for loss in self._losses:
            self.keep_in_step(loss._optimizer)  # type: ignore[arg-type]
        if config.max_grad_norm:
            optimizer.register_step_pre_hook(self._clip)

    def _clip(self, *_: Any) -> None:
        nn.utils.clip_grad_norm_(self.splits[self.turn].parameters(), self.config.max_grad_norm)

    def loss(self, rows: np.ndarray, augmentation: np.ndarray | None) -> Tensor:
        task, negatives = self.task, None
        if self.config.bound == "sampled":
            own = self.shares[self.turn]
            for_x, for_y = own[torch.randint(len(own), (2, len(rows)), device="cpu").numpy()]
            negatives = task.inputs(for_x, augmentation), task.labels(for_y)
        x = task.inputs(rows, augmentation)
        with task.autocast():
            return self._losses[self.turn](x, task.labels(rows), negatives)
