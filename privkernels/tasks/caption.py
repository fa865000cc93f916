"""Writing a caption for an image."""

import functools
import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from ..data.pairs.batches import Decoded
from ..data.pairs.generated import CLASSES, Scenes, labelled_scenes
from ..data.statistics import Statistics
from ..models.classifier import PADDING
from ..models.tokenizers import Tokenizer
from ..models.vision import caption_losses
from ..report import Page
from . import caption_tests
from .task import Scores
from .vision import VisionTask

GALLERY = 12


@dataclass
class Captioning(VisionTask):
    score_name: ClassVar[str] = "caption_loss"
    captioned: ClassVar[bool] = True
    largest_loss: ClassVar[float] = 11.0
    reordered_share: ClassVar[float] = 1.0  # of the scored images, whose word order is tested

    tokenizer: Tokenizer

    def _order(self, rows: np.ndarray, most: int, words: np.ndarray | None) -> np.ndarray:
        """Captions of like length go together, to save padding."""
        return self.loader.pairs.lengths(rows).argsort(kind="stable")

    def usable(self, batch: Decoded) -> np.ndarray:
        return batch.readable & np.array([*map(bool, batch.captions)], bool)

    def seen(self, batch: Decoded) -> Tensor:
        """What the model takes of the images."""
        return self.images(batch.pixels)

    def example_losses(self, batch: Decoded) -> Tensor:
        ids = self.tokenizer(batch.captions)
        ids[~self.usable(batch), 1:] = PADDING
        return self.token_losses(self.seen(batch), self.tensor(ids))

    def logits(self, images: Tensor, ids: Tensor | None = None, **options: bool) -> Tensor:
        with self.autocast():
            return self.model(images, None if ids is None else ids.clamp(min=0), **options)

    def next_logits(self, memory: Tensor, ids: Tensor, past: Any) -> tuple[Tensor, Any]:
        """With what the next call may take as `past`."""
        return self.logits(memory, ids, memory=True)[:, -1], None

    def token_losses(self, images: Tensor, ids: Tensor, **options: bool) -> Tensor:
        return caption_losses(self.logits(images, ids[:, :-1], **options), ids[:, 1:])

    @functools.cached_property
    def findings(self) -> dict[str, Tensor]:
        return super().findings | caption_tests.use_of_image_and_order(self)

    @functools.cached_property
    def gallery(self) -> list[tuple[np.ndarray, dict[str, str]]]:
        batch = self.loader.load(np.arange(min(GALLERY, len(self))))
        written = caption_tests.write_captions(self, batch)
        return [
            (batch.pixels[i], {"model": written[i], "reference": batch.captions[i]})
            for i in np.flatnonzero(batch.readable)
        ]

    @functools.cached_property
    def comparisons(self) -> dict[str, float]:
        """Scores in which one image counts against all the others, so that none can be noised."""
        if self.loader.pairs.generated:
            return {}
        return caption_tests.retrieval(self) | caption_tests.cider(self)

    def scores(self, outputs: Tensor, statistics: Statistics, share: float = 1.0) -> Scores:
        found = super().scores(outputs, statistics, share)
        self.gallery  # noqa: B018 (now, since a sharded model needs every rank)
        found.figures |= {} if statistics.noised else self.comparisons
        generated = isinstance(self.loader.pairs, Scenes) and not self.probe
        if generated and self.untrained and caption_tests.fits(self, CLASSES, "a"):
            scenes = labelled_scenes(min(480, len(self)), self.side, "test")
            pixels = np.array_split(scenes.x, math.ceil(len(scenes) / self.micro_batch_size))
            found.figures |= caption_tests.zero_shot(self, pixels, scenes.y, sorted(CLASSES), "a")
        return found

    def illustrate(self, public: Page, private: Page) -> None:
        page = public if self.loader.pairs.generated else private
        page.pictures("Captions of held-out images", self.gallery)
