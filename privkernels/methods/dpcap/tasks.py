"""A captioner or a masked autoencoder, together with images for it."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from ..._transfer import sent
from ...data.pairs.batches import Batch, Loader, uniforms
from ...models.classifier import PADDING
from ...models.tokenizers import Tokenizer
from ...models.vision import caption_losses, masked_pixels, normalised
from ...training.task import BaseTask


@dataclass
class VisionTask(BaseTask):
    score_name: ClassVar[str]

    model: Any
    loader: Loader

    def __len__(self) -> int:
        return len(self.loader.pairs)

    @property
    def module(self) -> nn.Module:
        return self.model

    def tensor(self, array: np.ndarray) -> Tensor:
        return sent(torch.from_numpy(array), self.model.image_table.device)

    def images(self, pixels: np.ndarray) -> Tensor:
        return normalised(self.tensor(pixels)).to(self.model.image_table.dtype)

    def usable(self, batch: Batch) -> np.ndarray:
        return batch.readable

    @abstractmethod
    def losses(self, batch: Batch) -> Tensor:
        """One for each example. That of an example which is not usable is a constant zero."""

    def batches(self, most: int, limit: int | None = None) -> Iterator[Batch]:
        """For evaluation, in which it leaves the model."""
        self.model.eval()
        rows = np.arange(min(len(self), limit or len(self)))
        return self.loader.ahead((rows[piece], None) for piece in self.pieces(rows, most))

    @torch.no_grad()
    def mean_loss(self, most: int, limit: int | None = None) -> float:
        parts = [self.losses(b).cpu()[self.usable(b)] for b in self.batches(most, limit)]
        return torch.cat(parts).double().mean().item()


@dataclass
class Captioning(VisionTask):
    score_name: ClassVar[str] = "caption_loss"

    tokenizer: Tokenizer

    def _order(self, rows: np.ndarray, most: int) -> np.ndarray:
        """Captions of like length go together, to save padding."""
        return self.loader.pairs.lengths(rows).argsort(kind="stable")

    def usable(self, batch: Batch) -> np.ndarray:
        return batch.readable & np.array([*map(bool, batch.captions)], bool)

    def losses(self, batch: Batch) -> Tensor:
        ids = self.tokenizer(batch.captions)
        ids[~self.usable(batch), 1:] = PADDING
        return self.token_losses(self.images(batch.pixels), self.tensor(ids))

    def logits(self, images: Tensor, ids: Tensor | None = None, **options: bool) -> Tensor:
        with self.autocast():
            return self.model(images, None if ids is None else ids.clamp(min=0), **options)

    def token_losses(self, images: Tensor, ids: Tensor, **options: bool) -> Tensor:
        return caption_losses(self.logits(images, ids[:, :-1], **options), ids[:, 1:])


@dataclass
class Reconstruction(VisionTask):
    score_name: ClassVar[str] = "reconstruction_loss"

    def losses(self, batch: Batch) -> Tensor:
        size, images = self.model.size, self.images(batch.pixels)
        order = self.tensor(uniforms(batch.words, size.grid**2, 1).argsort(1))
        with self.autocast():
            predicted = self.model(images, order)
        errors = predicted.to(images.dtype) - masked_pixels(images, order, size.patch)
        return errors.square().mean((1, 2)) * self.tensor(batch.readable)
