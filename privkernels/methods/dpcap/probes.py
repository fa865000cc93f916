"""How much a trained encoder knows of classes that it was not taught. None of this is private."""

import copy
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...data.examples import Examples
from ...data.manifest import Manifest
from ...data.pairs.generated import labelled_scenes
from ...models.classifier import Classifier
from ...models.vision import normalised
from ...tasks import caption_tests
from ...tasks.caption import Captioning
from ...tasks.supervised import Classify
from ...training.config import TrainConfig
from ...training.finished import OpenedRun
from ...training.labelled import Labelled
from ...training.plain import ORDINARY
from ...training.setup import Given
from ...training.trainer import seeded
from .finished import VisionRun, model_settings, require_trained_encoder

FEW_SHOT_PENALTY = 0.0025
LINEAR_PENALTIES = (1000.0, 100.0, 10.0, 1.0)
BLOCKS = 12


def _resized(x: np.ndarray, side: int) -> np.ndarray:
    """Images of 8 bits, or of floats from 0 to 1, as 8-bit RGB."""
    images = torch.from_numpy(x).float() * (1 if x.dtype == np.uint8 else 255)
    images = images[:, :3] if images.shape[1] >= 3 else images[:, :1].expand(-1, 3, -1, -1)
    images = F.interpolate(images, (side, side), mode="bicubic", antialias=True)
    return images.round().clamp(0, 255).byte().numpy()


def _pieces(run: VisionRun, examples: Examples) -> Iterator[np.ndarray]:
    most, side = run.task.micro_batch_size, run.task.model.size.side
    return (_resized(examples.x[i : i + most], side) for i in range(0, len(examples), most))


@torch.no_grad()
def _features(run: VisionRun, examples: Examples) -> tuple[np.ndarray, np.ndarray]:
    """The last blocks' mean patch tokens side by side, and the mean token after the bridge."""
    model, layered, bridged = run.task.model, [], []
    for pixels in _pieces(run, examples):
        tokens, means = model.encoder.embed(run.task.images(pixels)), []
        for block in model.encoder.blocks:
            tokens = block(tokens)
            means.append(tokens[:, 1:].mean(1))
        layered.append(torch.cat(means[-BLOCKS:], 1).cpu())
        bridged.append(model.bridge(model.encoder.norm(tokens)).mean(1).cpu())
    return torch.cat(layered).double().numpy(), torch.cat(bridged).double().numpy()


def _regression(x: np.ndarray, y: np.ndarray, penalty: float, *, intercept: bool) -> Any:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        warnings.filterwarnings("ignore", "The number of unique classes")  # as with one shot
        return LogisticRegression(C=1 / penalty, fit_intercept=intercept, max_iter=300).fit(x, y)


def _linear(
    x: np.ndarray, y: np.ndarray, test_x: np.ndarray, test_y: np.ndarray, order: np.ndarray
) -> float:
    """With the penalty that does best on a fifth of the training set."""
    mean, spread = x.mean(0), x.std(0) + 1e-6
    x, test_x = (x - mean) / spread, (test_x - mean) / spread
    held, kept = np.split(order, [max(1, len(order) // 5)])
    penalty = max(
        LINEAR_PENALTIES,
        key=lambda p: _regression(x[kept], y[kept], p, intercept=True).score(x[held], y[held]),
    )
    return float(_regression(x, y, penalty, intercept=True).score(test_x, test_y))


def _few_shot(x: np.ndarray, y: np.ndarray, test_x: np.ndarray, test_y: np.ndarray) -> float:
    centred = (part - x.mean(0) for part in (x, test_x))
    x, test_x = (part / (np.linalg.norm(part, axis=1, keepdims=True) + 1e-12) for part in centred)
    return float(_regression(x, y, FEW_SHOT_PENALTY, intercept=False).score(test_x, test_y))


class _Tuned(nn.Module):
    def __init__(self, encoder: nn.Module, width: int, classes: int) -> None:
        super().__init__()
        self.encoder, self.head = copy.deepcopy(encoder), nn.Linear(width, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.encoder(normalised((x + 2) * 64)).mean(1))  # see Classifier.inputs


def _fine_tuned(
    run: VisionRun, train: Examples, test: Examples, manifest: Manifest, seed: int
) -> float:
    model, most = run.task.model, run.task.micro_batch_size
    with seeded(seed):
        tuned = _Tuned(model.encoder, model.size.encoder.width, len(manifest.classes or ()))
    classifier = Classifier(tuned.to(run.settings.device))

    def task(examples: Examples, pixels: np.ndarray) -> Classify:
        x, y = torch.from_numpy(pixels), torch.from_numpy(examples.y)
        return Classify(classifier, x, y, manifest, lambda _: classifier, micro_batch_size=most)

    recipe = TrainConfig(
        epochs=50, batch_size=min(32, len(train)), micro_batch_size=most, optimizer="adamw",
        lr=0.06 / model.size.encoder.width, weight_decay=0.05, warmup=0.1, seed=seed,
        device=run.settings.device,
    )  # fmt: skip
    ORDINARY.trainer(recipe, task(train, np.concatenate([*_pieces(run, train)]))).fit()
    parts = [test[np.arange(i, min(len(test), i + most))] for i in range(0, len(test), most)]
    right = sum(task(p, next(_pieces(run, p))).accuracy(most) * len(p) for p in parts)
    return right / len(test)


def _labelled(
    data: str, test_data: str | None, side: int, seed: int
) -> tuple[Examples, Examples, Manifest]:
    if data == "scenes" and not test_data:
        train, test = labelled_scenes(1200, side, "train"), labelled_scenes(480, side, "test")
        return train, test, Manifest(task="classify", classes=train.classes)
    reader = Labelled(
        TrainConfig(data=data, test_data=test_data, image_size=side, seed=seed), Given()
    )
    splits = reader.split(prepared := reader.prepare())
    for part in splits.values():
        if part.kind != "image":
            raise ValueError(f"{data} holds no images")
        if part.x.dtype != np.uint8 and not 0 <= part.x.min() <= part.x.max() <= 1:
            raise ValueError(f"{data}: a probe needs pixels of 8 bits, or floats from 0 to 1")
    return splits["train"], splits["test"], prepared.manifest


def probe(
    run: str | Path,
    data: str = "scenes",
    test_data: str | None = None,
    *,
    shots: Sequence[int] = (1, 2, 5, 10),
    fine_tune: Sequence[int] = (10,),
    prompt: str | None = None,
    seed: int = 0,
    device: str | None = None,
) -> dict[str, Any]:
    """How much a dpcap or vip run's encoder knows of other classes. None of this is private.

    Args:
        run: The run folder.
        data: Labelled images.
        test_data: Held-out ones. By default a share of `data`.
        shots: Images of each class for the few-shot probes.
        fine_tune: Images of each class to fine-tune on.
        prompt: The words before a class's name, for a captioner's zero-shot accuracy.
        seed: Fixes the random choices.
        device: cpu, cuda or cuda:N. By default a GPU if there is one.

    Returns:
        The accuracies `linear_probe`, `few_shot` and `fine_tuned`, and the zero-shot ones if the
        classes have names.

    Raises:
        ValueError: The folder is not a finished run of a suitable kind, or its data has changed.
    """
    if min((*shots, *fine_tune), default=1) < 1 or seed < 0:
        raise ValueError("shots must be positive, and seed at least 0")
    settings = model_settings(OpenedRun(run, device=device))
    require_trained_encoder(settings)
    if settings.has_own_encoder:
        raise ValueError(
            "probe reads the blocks of our own ViT: export your encoder, and fine-tune that"
        )
    opened = VisionRun(run, device=device)
    train, test, manifest = _labelled(data, test_data, opened.task.model.size.side, seed)
    y, test_y = train.y, test.y
    order = np.random.default_rng(seed).permutation(len(train))
    counts = np.unique(y, return_counts=True)[1]
    if (most := max((*shots, *fine_tune), default=1)) > counts.min():
        raise ValueError(f"{most} shots are too many: a class has only {counts.min()} images")

    def few(count: int) -> np.ndarray:
        return np.concatenate([order[y[order] == label][:count] for label in np.unique(y)])

    (layered, bridged), (test_layered, test_bridged) = (_features(opened, p) for p in (train, test))
    results: dict[str, Any] = {
        "linear_probe": _linear(layered, y, test_layered, test_y, order),
        "few_shot": {
            str(k): _few_shot(bridged[few(k)], y[few(k)], test_bridged, test_y) for k in shots
        },
        "fine_tuned": {
            str(k): _fine_tuned(opened, train[few(k)], test, manifest, seed) for k in fine_tune
        },
    }
    names = manifest.class_names or manifest.classes or []
    if isinstance(opened.task, Captioning) and all(isinstance(name, str) for name in names):
        prompt = ("a" if data == "scenes" else caption_tests.PROMPT) if prompt is None else prompt
        results |= caption_tests.zero_shot(
            opened.task, _pieces(opened, test), test_y, [*map(str, names)], prompt
        )
    return {**results, "train_examples": len(train), "test_examples": len(test)}
