"""Inputs with something to predict: a class, a set of tags or a number."""

import copy
import dataclasses
import functools
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data import spill
from ..data.augment import shift_and_flip
from ..data.lazy import Lazy
from ..data.manifest import Label, Manifest
from ..data.statistics import Statistics
from ..dp.checks.partners import refuse_partners
from ..dp.randomness.generators import SecretGenerators
from ..dp.randomness.holders import Generator, held_by
from ..models.classifier import PADDING, Classifier, Shape, padded_width
from ..models.probe import Probe
from ..ops.noise import NoiseStream
from ..runtime import memory
from ..runtime.ranks import ALONE, Ranks
from ..runtime.snapshot import unchanged
from ..runtime.transfer import keep_on, sent, take
from . import importance, padding, scores, whitening
from .task import Batch, Scores, Task


@dataclass
class Supervised(Task):
    classifier: Classifier
    x: Any  # a tensor, or Lazy
    y: Tensor
    manifest: Manifest
    fresh: Callable[[int], Classifier]  # seed -> an untrained model of the same kind
    texts: Any = None  # kept, since another model may cut them into other tokens
    teacher: Classifier | None = None  # one that was given in Python
    augment: bool = field(default=False, kw_only=True)
    micro_batch_tokens: int = field(default=0, kw_only=True)  # 0 limits only the rows
    class_weights: Tensor | None = field(default=None, kw_only=True)
    whitened: bool = field(default=False, kw_only=True)  # `x` holds a probe's whitened features

    def __len__(self) -> int:
        return len(self.y)

    @property
    def classes(self) -> list[Label]:
        return self.manifest.classes or []

    @property
    def module(self) -> nn.Module:
        return self.classifier.module

    @property
    def takes_seeds(self) -> bool:
        return isinstance(self.x, Lazy) and self.x.random

    def published(self) -> nn.Module:
        return self.classifier.plain(self.module)

    def freeze_statistics(self) -> None:
        self.classifier.freeze_statistics()

    @property
    def probe(self) -> Probe | None:
        return self.classifier if isinstance(self.classifier, Probe) else None

    def keep_on_device(self) -> None:
        # Tokens stay on the host, which finds each micro-batch's longest text.
        if isinstance(self.x, Tensor) and not self.classifier.tokenise:
            keep_on(self.classifier.device, self.x)

    def made_up_logits(self, rows: int) -> Tensor:
        """For rows of the examples' largest shape, and none of their values."""
        return self.call(self.classifier.inputs(self.classifier.made_up(self.x, rows)))

    def rows_that_fit(self) -> int:
        return memory.rows_that_fit(self.module, self.made_up_logits)

    def whiten(self, statistics: Statistics) -> None:
        if self.whitened or not (probe := self.probe):
            return
        x, size = self.x.numpy(), self.size if statistics.noised else len(self)
        found = probe.whitening = probe.whitening or self.ranks.on_first(
            lambda: whitening.learn(x, probe.channels, probe.centres, size, self.units, statistics)
        )
        parts = (found(self.x[part]).numpy() for part in spill.chunks(x))
        self.x, self.whitened = torch.from_numpy(spill.gather(parts, x.dtype, x.shape)), True

    def __getitem__(self, rows: np.ndarray) -> Self:
        rows, lazy = np.asarray(rows), isinstance(self.x, Lazy)
        x = self.x.subset(rows) if lazy else torch.from_numpy(spill.take(self.x.numpy(), rows))
        texts, units = (None if part is None else part[rows] for part in (self.texts, self.units))
        own = {"texts": texts, "units": units, "public": None, "search": None}
        return dataclasses.replace(self, x=x, y=self.y[rows], **own)  # type: ignore[arg-type]

    def with_model(self, classifier: Classifier) -> Self:
        x = self.x
        if isinstance(classifier, Probe):
            x = classifier.encode(x if self.texts is None else self.texts)
        elif self.texts is not None and classifier.tokenise is not self.classifier.tokenise:
            x = classifier.encode(self.texts)
        return dataclasses.replace(self, classifier=classifier, x=x)

    def twin(self) -> Self:
        shared = (
            {id(self.probe.body): self.probe.body, id(self.probe.unsaved): {}} if self.probe else {}
        )
        return dataclasses.replace(self, classifier=copy.deepcopy(self.classifier, shared))

    @property
    def is_balanced(self) -> bool:
        """Whether the task is classification, and no class is known to be rare."""
        shares = self.manifest.class_shares or [1.0]
        return self.manifest.task == "classify" and min(shares) * len(self.classes) > 0.25

    @property
    def shape(self) -> Shape:
        return tuple(self.x.shape[1:]) if self.texts is None else ()

    @property
    def padded_length(self) -> int:
        return self.classifier.max_tokens if self.pretrained and self.classifier.tokenise else 0

    def _lengths(self, rows: np.ndarray) -> np.ndarray:
        lengths = [(self.x[part] != PADDING).sum(1) for part in ALONE.cut(rows, 2**16)]
        return torch.cat(lengths).numpy()

    def _order(self, rows: np.ndarray, most: int, seeds: np.ndarray | None) -> np.ndarray:
        """Texts of like length go together, to save padding."""
        if not self.classifier.tokenise or len(rows) <= most:
            return np.arange(len(rows))
        return self._lengths(rows).argsort(kind="stable")

    def pieces(
        self, rows: np.ndarray, most: int, ranks: Ranks = ALONE, seeds: np.ndarray | None = None
    ) -> list[np.ndarray]:
        if not (self.micro_batch_tokens and self.padded_length):
            return super().pieces(rows, most, ranks, seeds)
        return self.unit_pieces(rows, np.ones(len(rows), np.int64), most, ranks)

    def unit_pieces(
        self, rows: np.ndarray, counts: np.ndarray, most: int, ranks: Ranks = ALONE
    ) -> list[np.ndarray]:
        if not (self.micro_batch_tokens and self.padded_length):
            return super().unit_pieces(rows, counts, most, ranks)
        widths, device = padded_width(self._lengths(rows)), self.classifier.device
        return padding.by_width(widths, counts, most, self.micro_batch_tokens, device, ranks)

    @functools.cached_property
    def _generators(self) -> list[Generator]:
        """The generators that a Dataset holds itself, as albumentations does. The reader seeds only
        the global ones."""
        return held_by(self.x.fetch) if self.takes_seeds else []

    def check_records(self) -> None:
        if isinstance(self.x, Lazy) and self.x.dataset is not None:
            refuse_partners(self.x.dataset, self._generators)

    def check_padding(self) -> None:
        classifier = self.classifier

        def logits(width: int) -> Tensor:
            ids = torch.full((len(padding.TRIAL_LENGTHS), width), PADDING)
            text = classifier.made_up(self.x, 1)[0]
            text = text[text != PADDING]
            for row, length in zip(ids, padding.TRIAL_LENGTHS, strict=True):
                row[: length - 1], row[length - 1] = text[: length - 1], text[-1]  # its end mark
            return classifier.call(self.module, sent(ids, classifier.device))

        padding.refuse_if_seen(self.module, logits, self.padded_length)

    def _drawn(self, rows: np.ndarray, seeds: np.ndarray | None) -> np.ndarray:
        """Reads lazy rows. Each row's augmentation depends only on its own seed in `seeds`, and not
        on the rest of the batch."""
        if not self._generators or not len(rows):
            return self.x.drawn(rows, seeds)
        seeds, drawn = np.zeros(len(rows), np.uint64) if seeds is None else seeds, []
        for place, seed in enumerate(seeds.tolist()):
            with SecretGenerators(NoiseStream(seed), self._generators):
                drawn.append(self.x.drawn(rows[[place]], seeds[[place]]))
        return np.concatenate(drawn)

    def inputs(self, rows: np.ndarray, seeds: np.ndarray | None = None) -> Tensor:
        if isinstance(self.x, Lazy):
            x = torch.from_numpy(self._drawn(rows, seeds))
        else:
            x = take(self.x, rows)
        x = self.classifier.inputs(x)
        if (probe := self.probe) and probe.whitening and not self.whitened:
            return probe.whitening(x)
        if self.augment and seeds is not None:
            x = shift_and_flip(x, seeds)
        return self.classifier.laid_out(x)

    def labels(self, rows: np.ndarray) -> Tensor:
        return sent(self.y[rows], self.classifier.device)

    def logits(self, rows: np.ndarray, seeds: np.ndarray | None = None) -> Tensor:
        return self.call(self.inputs(rows, seeds))

    def call(self, x: Tensor) -> Tensor:
        """The logits of what `inputs` gave."""
        x = self.classifier.laid_out(x)  # again, after a CUDA graph's buffer
        with self.autocast():
            return self.classifier.call(self.classifier.module, x).float()

    @abstractmethod
    def criterion(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Each row's loss."""

    def fetch(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return self.inputs(batch.rows, batch.seeds), self.labels(batch.rows)

    def row_losses(self, fetched: tuple[Tensor, Tensor]) -> Tensor:
        return self.criterion(self.call(fetched[0]), fetched[1])

    @torch.no_grad()
    def outputs(self, most: int | None = None) -> Tensor:
        found = torch.empty(0)
        # Filled in place: small results between large inputs would keep the heap from shrinking.
        with unchanged(self.module.eval()) as snapshot:
            for rows in self.pieces(np.arange(len(self)), most or self.micro_batch_size):
                logits = self.logits(rows).cpu()
                found = found if len(found) else logits.new_empty(len(self), *logits.shape[1:])
                found[rows] = logits
                snapshot.restore_buffers()
        return found

    @torch.no_grad()
    def importance(self) -> dict[str, float]:
        classifier = self.classifier
        if not (self.manifest.columns and self.manifest.version and self.shape):
            return {}

        def answers(x: np.ndarray) -> np.ndarray:
            logits = classifier.call(self.module, classifier.inputs(torch.tensor(x)))
            return self.answers(logits.cpu().double(), self.manifest).numpy()

        with unchanged(self.module.eval()):
            return importance.of_columns(answers, self.manifest)

    def width(self) -> int:
        """The number of logits, which a user's model may make more than the classes."""
        return self[np.zeros(2, np.int64)].outputs().shape[1]

    @classmethod
    def targets(cls, y: np.ndarray, manifest: Manifest) -> Tensor:
        return torch.from_numpy(y)

    @classmethod
    @abstractmethod
    def answers(cls, outputs: Tensor, manifest: Manifest) -> Tensor:
        """Probabilities [N, classes] or values [N]. It is exported, so it uses torch alone."""


class Classify(Supervised):
    def criterion(self, logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
        losses = F.cross_entropy(logits, labels, label_smoothing=smoothing, reduction="none")
        return losses if self.class_weights is None else losses * self.class_weights[labels]

    def score(self, logits: Tensor) -> float:
        """The accuracy of these logits, one row for each example."""
        return (logits.argmax(1) == self.y).double().mean().item()

    def merits(self, outputs: Tensor) -> Tensor:
        if self.is_balanced:
            return (outputs.argmax(1) == self.y).float()
        p = self.answers(outputs, self.manifest)
        return 1 - (p - F.one_hot(self.y, p.shape[1])).square().sum(1) / 2

    def accuracy(self, most: int | None = None) -> float:
        return self.score(self.outputs(most))

    def headline(self, outputs: Tensor) -> dict[str, float]:
        return {"accuracy": self.score(outputs)}

    @classmethod
    def answers(cls, outputs: Tensor, manifest: Manifest) -> Tensor:
        return outputs[:, : len(manifest.classes or ())].softmax(1)

    def calibrate(self, outputs: Tensor, statistics: Statistics, share: float) -> float:
        def squared_errors(temperature: float) -> np.ndarray:
            p = self.answers(outputs.double() / temperature, self.manifest)
            return (p.square().sum(1) / 2 - p.gather(1, self.y[:, None])[:, 0]).numpy()

        return scores.temperature(squared_errors, self.units, statistics, share)

    def scores(self, outputs: Tensor, statistics: Statistics, share: float = 1.0) -> Scores:
        p, y = self.answers(outputs.double(), self.manifest).numpy(), self.y.numpy()
        right = outputs.argmax(1).numpy() == y
        found = scores.of_classes(p, y, right, self.units, statistics, share)
        if "positive_class" in found.figures:
            found.figures["positive_class"] = names(self.manifest)[found.figures["positive_class"]]
        return found


class Multilabel(Supervised):
    """Each pair of a row and a tag counts as one yes-or-no question."""

    def criterion(self, logits: Tensor, labels: Tensor) -> Tensor:
        logits, labels = logits[:, : labels.shape[1]], labels.to(logits.dtype)
        losses = F.binary_cross_entropy_with_logits(
            logits, labels, pos_weight=self.class_weights, reduction="none"
        )
        return losses.sum(1)

    @classmethod
    def answers(cls, outputs: Tensor, manifest: Manifest) -> Tensor:
        return outputs[:, : len(manifest.classes or ())].sigmoid()

    def merits(self, outputs: Tensor) -> Tensor:
        return 1 - (self.answers(outputs, self.manifest) - self.y.float()).square().mean(1)

    def headline(self, outputs: Tensor) -> dict[str, float]:
        right = (self.answers(outputs, self.manifest) > 0.5) == self.y
        return {"accuracy": right.double().mean().item()}

    def calibrate(self, outputs: Tensor, statistics: Statistics, share: float) -> float:
        def squared_errors(temperature: float) -> np.ndarray:
            p = self.answers(outputs.double() / temperature, self.manifest)
            return (p - self.y.double()).square().mean(1).numpy()

        return scores.temperature(squared_errors, self.units, statistics, share)

    def scores(self, outputs: Tensor, statistics: Statistics, share: float = 1.0) -> Scores:
        p = self.answers(outputs.double(), self.manifest).numpy().ravel()
        y, tags = self.y.numpy().ravel().astype(int), self.y.shape[1]
        units = (np.arange(len(self)) if self.units is None else self.units).repeat(tags)
        pairs, right = np.stack([1 - p, p], 1), (p > 0.5) == y
        found = scores.of_classes(pairs, y, right, units, statistics, share, positive=1)
        del found.figures["positive_class"]
        return found


class Regress(Supervised):
    """The model's output is in eighths of the target's range, from its middle."""

    @staticmethod
    def _scale(manifest: Manifest) -> tuple[float, float]:
        low, high = manifest.target_range or (-4, 4)
        return (low + high) / 2, (high - low) / 8

    @classmethod
    def targets(cls, y: np.ndarray, manifest: Manifest) -> Tensor:
        middle, unit = cls._scale(manifest)
        return torch.from_numpy(((y - middle) / unit).clip(-1e15, 1e15))

    def criterion(self, logits: Tensor, labels: Tensor) -> Tensor:
        # A mistyped target must not swamp the others.
        return (
            F.mse_loss(logits[:, 0], labels.clamp(-20, 20).to(logits.dtype), reduction="none") / 2
        )

    @classmethod
    def answers(cls, outputs: Tensor, manifest: Manifest) -> Tensor:
        middle, unit = cls._scale(manifest)
        return outputs[:, 0].double() * unit + middle

    def merits(self, outputs: Tensor) -> Tensor:
        return 1 - (outputs[:, 0] - self.y).abs() / 3

    def headline(self, outputs: Tensor) -> dict[str, float]:
        error = (outputs[:, 0] - self.y).square().mean().sqrt().item()
        return {"rmse": error * self._scale(self.manifest)[1]}

    def scores(self, outputs: Tensor, statistics: Statistics, share: float = 1.0) -> Scores:
        predicted, unit = outputs[:, 0].double().numpy(), self._scale(self.manifest)[1]
        return scores.of_numbers(predicted, self.y.numpy(), unit, self.units, statistics, share)


TASKS: dict[str | None, type[Supervised]] = {
    "classify": Classify,
    "multilabel": Multilabel,
    "regress": Regress,
}


def names(manifest: Manifest) -> list[Label]:
    """The classes as the user spells them."""
    classes = manifest.classes or []
    if not manifest.class_names or not isinstance(classes[0], str):
        return classes
    return [*manifest.class_names]
