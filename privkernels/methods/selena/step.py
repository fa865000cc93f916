import dataclasses
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime.transfer import sent
from ...tasks.supervised import Classify
from ...tasks.task import Batch
from ...training.plain import ORDINARY, Plain, complete
from ...training.trainer import Method, Objective
from . import SelenaConfig


class Selena(Objective[SelenaConfig, Classify]):
    soft_labels: Tensor | None = None

    def start(self) -> None:
        if self.soft_labels is None:
            self.soft_labels = self._label()

    def _label(self) -> Tensor:
        config, task = self.config, self.task
        words = self.stream._child("left out")._words(len(task) * config.submodels)
        withheld = words.reshape(len(task), -1).argsort(1) < config.left_out
        labels = torch.zeros(len(task), task.width(), device="cpu")
        for number, unseen in enumerate(withheld.T, 1):
            if unseen.all():
                raise ValueError(f"{len(task)} records are too few: a sub-model would get none")
            if not unseen.any():
                continue
            self.say(f"sub-model {number} of {config.submodels}")
            settings = dataclasses.replace(config, seed=config.seed + number)
            learner = task.with_model(task.fresh(settings.seed))
            ORDINARY.trainer(settings, learner[~unseen]).fit()
            labels[unseen] += learner[unseen].outputs().softmax(1)
        return labels / config.left_out

    def fetch(self, batch: Batch) -> tuple[Tensor, Tensor]:
        assert self.soft_labels is not None
        x = self.task.inputs(batch.rows, batch.seeds)
        return x, sent(self.soft_labels[batch.rows], x.device)

    def loss(self, fetched: tuple[Tensor, Tensor]) -> Tensor:
        return F.cross_entropy(self.task.call(fetched[0]), fetched[1])

    def state_dict(self) -> dict[str, Any]:
        return {"soft_labels": self.soft_labels}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.soft_labels = state["soft_labels"]


METHOD = Method(Plain, complete, Selena)
