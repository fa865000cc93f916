"""Captioning on a frozen encoder, whose features are computed once."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from ..data.lazy import Lazy
from ..data.pairs.batches import Decoded, Loader
from ..data.statistics import Statistics
from ..models.classifier import PADDING
from ..models.probe import Probe
from ..ops import tokens
from ..runtime.ranks import ALONE
from . import padding, whitening
from .caption import Captioning

REPEAT = 3  # no run of this many tokens is written twice


@dataclass
class BridgedCaptioning(Captioning):
    sorts_by_seeds: ClassVar[bool] = True
    reordered_share: ClassVar[float] = 0.2  # a language model's pass is expensive

    encoder: Probe
    features: Tensor = field(default_factory=lambda: torch.empty(0))

    @property
    def probe(self) -> Probe:
        return self.encoder

    @property
    def side(self) -> int:
        return self.encoder.resolution

    def on(self, loader: Loader) -> Self:
        shape, digests = (3, self.side, self.side), np.zeros(len(loader.pairs), np.uint64)
        pixels = Lazy(lambda rows, _: loader.load(rows).pixels, shape, np.dtype(np.uint8), digests)
        return dataclasses.replace(super().on(loader), features=self.encoder.encode(pixels))

    def whiten(self, statistics: Statistics) -> None:
        encoder, size = self.encoder, self.size if statistics.noised else len(self)
        encoder.whitening = encoder.whitening or self.ranks.on_first(
            lambda: whitening.learn(
                self.features.numpy(), encoder.width, True, size, None, statistics
            )
        )
        self.model.whiten(encoder.whitening)

    def _order(self, rows: np.ndarray, most: int, seeds: np.ndarray | None) -> np.ndarray:
        """Sorts by the length of the captions that this step picks, since an image's other captions
        say little about it."""
        parts = ALONE.cut(np.arange(len(rows)), 256)
        drawn = (self.loader.load(rows[p], None if seeds is None else seeds[p]) for p in parts)
        lengths = [len(ids) for batch in drawn for ids in self.tokenizer.encode(batch.captions)]
        return np.argsort(lengths, kind="stable")

    def seen(self, batch: Decoded) -> Tensor:
        return self.tensor(self.features.numpy()[batch.rows]).to(self.model.mean.dtype)

    def rows_that_fit(self) -> int:
        blank = dataclasses.replace(self, features=torch.zeros_like(self.features[:1]))
        return Captioning.rows_that_fit(blank)

    def check_padding(self) -> None:
        def logits(ids: Tensor, _mask: Tensor) -> Tensor:
            return self.logits(self.model.mean.expand(len(ids), -1), ids)

        padding.refuse_if_looking_ahead(self.model, logits, self.tokenizer.limit - 1)

    def token_losses(self, images: Tensor, ids: Tensor, **options: bool) -> Tensor:
        labels = ids[:, 1:].where(ids[:, 1:] != PADDING, tokens.IGNORED)
        losses = tokens.token_losses(self.logits(images, ids[:, :-1]), labels, consume=True)
        return tokens.example_means(losses, labels)

    def next_logits(self, memory: Tensor, ids: Tensor, past: Any) -> tuple[Tensor, Any]:
        """The image favours the same words at every place, so greedy writing would loop."""
        with self.autocast():
            logits, past = self.model.next_logits(memory, ids, past)
        if ids.shape[1] >= REPEAT:
            runs = ids.unfold(1, REPEAT, 1)
            again = (runs[..., :-1] == ids[:, None, 1 - REPEAT :]).all(2)
            logits = logits.scatter_add(1, runs[..., -1], again.to(logits.dtype) * -1e4)
        return logits, past
