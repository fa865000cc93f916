import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...models.blocks import tap
from ...models.classifier import Classifier
from ...tasks.supervised import Classify
from ...tasks.task import Batch
from ...training.plain import Plain, complete
from ...training.settings import resolve
from ...training.trainer import Method, seeded
from ..splitting import Split, outputs
from ..teaching import frozen_outputs
from . import InfoScissorsConfig
from .loss import InfoScissorsLoss, Negatives

LINK_RATE = 3e-3
IMITATION = 10.0  # beside cross-entropy

# The inputs, their labels, and what the layers that a link replaces would put out.
Fetched = tuple[Tensor, Tensor, Negatives, Tensor | None]


@dataclasses.dataclass(frozen=True)
class LossWeights:
    lambda_d: float
    lambda_l: float
    lambda_s: float


class InfoScissors(Split[InfoScissorsConfig]):
    def __init__(
        self, config: InfoScissorsConfig, task: Classify, optimizer: torch.optim.Optimizer
    ) -> None:
        super().__init__(config, task, optimizer)
        self._weights = resolve(LossWeights, config)
        with seeded(config.seed):
            self._losses = self.saved["losses"] = nn.ModuleList(
                InfoScissorsLoss(
                    split,
                    **dataclasses.asdict(self._weights),
                    reduction=config.reduction,
                    steps=config.variational_steps,
                    lr=config.variational_lr,
                    clamp=not config.unclamped,
                    standardise=not config.unstandardised,
                )
                for split in self.splits
            )
        for loss in self._losses if self.ranks.size > 1 else ():
            self.keep_in_step(loss._optimizer)  # type: ignore[arg-type]
            loss._together = self.together  # type: ignore[assignment]
            for attacker in () if config.unstandardised else loss.children():
                attacker.standardised = self._standardised  # type: ignore[assignment]
        self._imitates = bool(config.link_bits and task.pretrained)
        if config.max_grad_norm:
            optimizer.register_step_pre_hook(functools.partial(self._clip, config.max_grad_norm))

    def notices(self) -> list[str]:
        # An exact guesser's bound is at least I(Y; Z), and cross-entropy at least H(Y) - I(Y; Z).
        label_weight = self._weights.lambda_l
        task_weight = 1 - self._weights.lambda_d - label_weight
        warning = (
            f"lambda_l is no less than the task's weight, {task_weight:g}, so the encoder does "
            "best by dropping the label: accuracy may fall as training goes on."
        )
        return [warning] if label_weight >= task_weight else []

    def _clip(self, max_norm: float, *_: Any) -> None:
        nn.utils.clip_grad_norm_(self.splits[self.turn].parameters(), max_norm)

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
        words = self.stream._child(f"negatives {index}")._words(
            2 * self.settings.batches.batch_size
        )
        self._picks = words.reshape(2, -1)
        yield

    def fetch(self, batch: Batch) -> Fetched:
        task, negatives = self.task, None
        if self.config.bound == "sampled":
            own = self.shares[self.turn]
            picks = self._picks[:, self.positions if len(self.positions) else [0]]
            for_x, for_y = own[picks % np.uint64(len(own))]
            negatives = task.inputs(for_x, batch.seeds), task.labels(for_y)
        wanted = self._replaced(batch.rows, batch.seeds) if self._imitates else None
        return *task.fetch(batch), negatives, wanted

    def loss(self, fetched: Fetched) -> Tensor:
        x, labels, negatives, wanted = fetched
        run = functools.partial(self._losses[self.turn], x, labels, negatives)
        with self.task.autocast():
            if wanted is None:
                return run()
            (adapted,), loss = tap(self.splits[self.turn], ["encoder.0"], run)
        return loss + IMITATION * F.mse_loss(adapted.float(), wanted) / self._variance

    def start(self) -> None:
        """A pretrained encoder is of use only if it gets what its own first layers would give."""
        super().start()
        if self._imitates and not hasattr(self, "_replaced"):
            (own,) = self.splits[0]._replaced
            self._replaced = frozen_outputs(self.task.with_model(Classifier(own)))
            self._variance = self._replaced(np.arange(min(64, len(self.task))), None).var() + 1e-12


def _complete(config: InfoScissorsConfig, task: Classify) -> InfoScissorsConfig:
    if config.link_bits:  # the link and its adapter start from nothing, whatever the model
        lr = LINK_RATE * (20 if config.optimizer == "sgd" else 1)
        config = dataclasses.replace(config, lr=config.lr or lr)
        task = dataclasses.replace(task, pretrained=False)
    return complete(config, task)


METHOD = Method(Plain, _complete, InfoScissors, outputs)
