"""Writing a caption for an image, with the tests and the gallery of a finished run."""

import functools
import math
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from ..data.pairs.generated import CLASSES, Scenes, labelled_scenes
from ..data.statistics import Statistics
from ..report import Page
from . import caption_tests
from .captioner import CaptionPrediction
from .task import Scores

GALLERY = 12


@dataclass
class Captioning(CaptionPrediction):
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
