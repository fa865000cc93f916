"""A model that reads an image and predicts its caption."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from ..data.pairs.batches import Decoded
from ..models.classifier import PADDING
from ..models.tokenizers import Tokenizer
from ..models.vision import caption_losses
from .vision import VisionTask


@dataclass
class CaptionPrediction(VisionTask):
    score_name: ClassVar[str] = "caption_loss"
    captioned: ClassVar[bool] = True
    largest_loss: ClassVar[float] = 11.0
    reordered_share: ClassVar[float] = 1.0  # of the scored images, whose word order is tested

    tokenizer: Tokenizer

    def _order(self, rows: np.ndarray, most: int, seeds: np.ndarray | None) -> np.ndarray:
        """Captions of like length go together, to save padding."""
        return self.loader.pairs.lengths(rows).argsort(kind="stable")

    def usable(self, batch: Decoded) -> np.ndarray:
        return batch.readable & np.array([*map(bool, batch.captions)], bool)

    def seen(self, batch: Decoded) -> Tensor:
        """The batch's images as the model takes them."""
        return self.images(batch.pixels)

    def on_device(self, batch: Decoded) -> tuple[Tensor, ...]:
        ids = self.tokenizer(batch.captions)
        ids[~self.usable(batch), 1:] = PADDING
        return self.seen(batch), self.tensor(ids)

    def row_losses(self, fetched: tuple[Tensor, ...]) -> Tensor:
        return self.token_losses(*fetched)

    def logits(self, images: Tensor, ids: Tensor | None = None, **options: bool) -> Tensor:
        with self.autocast():
            return self.model(images, None if ids is None else ids.clamp(min=0), **options)

    def next_logits(self, memory: Tensor, ids: Tensor, past: Any) -> tuple[Tensor, Any]:
        """The next token's logits, and the cache that the next call may take as `past`."""
        return self.logits(memory, ids, memory=True)[:, -1], None

    def token_losses(self, images: Tensor, ids: Tensor, **options: bool) -> Tensor:
        return caption_losses(self.logits(images, ids[:, :-1], **options), ids[:, 1:])
