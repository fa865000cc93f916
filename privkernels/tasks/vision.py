"""Images that are decoded as they are needed, for a captioner or a masked autoencoder."""

import dataclasses
import functools
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from ..data.examples import Problem
from ..data.pairs.batches import Decoded, Loader, uniforms
from ..data.statistics import Statistics
from ..models.vision import masked_pixels, normalised
from ..runtime import memory
from ..runtime.ranks import ALONE
from ..runtime.snapshot import unchanged
from ..runtime.transfer import prefetched, sent
from .estimates import Estimate, Survey, summary
from .task import Batch, Scores, Task

MOST_SCORED = 2000  # held-out images


@dataclass
class VisionTask(Task):
    score_name: ClassVar[str]
    captioned: ClassVar[bool] = False
    largest_loss: ClassVar[float]  # in a noised mean

    model: Any
    loader: Loader
    most_scored: int | None = field(default=None, kw_only=True)
    # The same images with the model as it was before any training.
    untrained: Callable[["VisionTask"], "VisionTask"] | None = field(default=None, kw_only=True)

    def __len__(self) -> int:
        return len(self.loader.pairs)

    @property
    def module(self) -> nn.Module:
        return self.model

    @property
    def takes_seeds(self) -> bool:
        return True

    def tensor(self, array: np.ndarray) -> Tensor:
        return sent(torch.from_numpy(array), next(self.model.parameters()).device)

    def on(self, loader: Loader) -> Self:
        """The same model on other images."""
        return dataclasses.replace(self, loader=loader, ranks=ALONE, public=None)

    @property
    def side(self) -> int:
        return self.model.size.side

    def images(self, pixels: np.ndarray) -> Tensor:
        table = self.model.image_table
        return normalised(prefetched(torch.from_numpy(pixels), table.device)).to(table.dtype)

    def usable(self, batch: Decoded) -> np.ndarray:
        return batch.readable

    @abstractmethod
    def on_device(self, batch: Decoded) -> tuple[Tensor, ...]:
        """What `row_losses` takes. The loss of an example that is not usable is a constant zero."""

    def example_losses(self, batch: Decoded) -> Tensor:
        return self.row_losses(self.on_device(batch))

    def fetch(self, batch: Batch) -> tuple[Tensor, ...]:
        return self.on_device(self.loader.load(batch.rows, batch.seeds))

    def fetched(self, batches: Iterable[Batch]) -> Iterator[tuple[Tensor, ...]]:
        """As `fetch` for each batch, while the next ones are decoded in the background."""
        return map(self.on_device, self.loader.ahead((own.rows, own.seeds) for own in batches))

    def made_up(self, rows: int) -> Decoded:
        """Blank images, with captions that any tokenizer cuts to its limit."""
        pixels, places = np.zeros((rows, 3, self.side, self.side), np.uint8), np.zeros(rows, int)
        captions, readable = ["a b " * 2048] * rows, np.ones(rows, bool)
        return Decoded(pixels, captions, readable, places.astype(np.uint64), [""] * rows, places)

    def rows_that_fit(self) -> int:
        return memory.rows_that_fit(self.model, lambda n: self.example_losses(self.made_up(n)))

    def batches(self, most: int | None = None, share: float = 1.0) -> Iterator[Decoded]:
        """Batches for evaluation, and puts the model in eval mode. They hold about a `share` of the
        images, each chosen independently of the others."""
        self.model.eval()
        rows = np.arange(min(len(self), self.most_scored or len(self)))
        seeds = self.loader.pairs.seeds(rows)
        kept = uniforms(seeds, 1, 2)[:, 0] < share
        rows, seeds = rows[kept], seeds[kept]
        pieces = self.pieces(rows, most or self.micro_batch_size, seeds=seeds)
        return self.loader.ahead((rows[piece], seeds[piece]) for piece in pieces)

    @torch.no_grad()
    def outputs(self, most: int | None = None) -> Tensor:
        """Each usable image's loss."""
        with unchanged(self.model.eval()):
            losses = [self.example_losses(b).cpu()[self.usable(b)] for b in self.batches(most)]
        return torch.cat(losses)

    def headline(self, outputs: Tensor) -> dict[str, float]:
        return {self.score_name: outputs.double().mean().item()}

    def named(self, part: str, figures: dict[str, Any]) -> dict[str, Any]:
        return figures if part == "test" else super().named(part, figures)

    @functools.cached_property
    def findings(self) -> dict[str, Tensor]:
        """Further measurements of the finished model, with a value for each usable image."""
        return (
            {f"untrained_{self.score_name}": self.untrained(self).outputs()}
            if self.untrained
            else {}
        )

    def scores(self, outputs: Tensor, statistics: Statistics, share: float = 1.0) -> Scores:
        values, figures = {self.score_name: outputs, **self.findings}, {}
        survey, own = Survey(statistics, None), share / len(values)
        for name, each in values.items():
            kept = each[each.isfinite()].double().numpy()
            bound = 1.0 if name.endswith("accuracy") else self.largest_loss
            count, most = survey.count(len(kept), 0.2 * own), bound if statistics.noised else np.inf
            # One more image also changes which image its neighbour's caption is tried on.
            reach = 2 if name.startswith("mismatched") else 1
            mean = survey.mean(kept.clip(0, most), reach * bound, count, 0.8 * own)
            if statistics.noised or len(kept):
                figures[name] = Estimate(mean, 0, most, bound / 2)
        return summary(figures)

    def problems(self) -> list[Problem]:
        pairs = self.loader.pairs
        return [*pairs.malformed, *(Problem(*each) for each in pairs.problems(self.captioned))]


@dataclass
class Reconstruction(VisionTask):
    score_name: ClassVar[str] = "reconstruction_loss"
    largest_loss: ClassVar[float] = 4.0

    def on_device(self, batch: Decoded) -> tuple[Tensor, ...]:
        order = uniforms(batch.seeds, self.model.size.grid**2, 1).argsort(1)
        return self.images(batch.pixels), self.tensor(order), self.tensor(batch.readable)

    def row_losses(self, fetched: tuple[Tensor, ...]) -> Tensor:
        images, order, readable = fetched
        with self.autocast():
            predicted = self.model(images, order)
        errors = predicted.to(images.dtype) - masked_pixels(images, order, self.model.size.patch)
        return errors.square().mean((1, 2)) * readable
