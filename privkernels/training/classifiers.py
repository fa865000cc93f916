"""The model and the task that a config asks for, on labelled data."""

import copy
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from .. import models
from ..data.examples import Examples, UnitCodes
from ..data.manifest import Manifest
from ..data.tables.cells import normal
from ..models.classifier import Classifier, Shape
from ..models.probe import Probe
from ..models.split import SplitModel
from ..runtime.snapshot import unchanged
from ..tasks.supervised import TASKS, Supervised, names
from .run_folder import RunFolder
from .settings import DataSettings, ModelSettings
from .trainer import seeded

MAX_TOKENS = 128


def with_link(
    classifier: Classifier, shape: Shape, settings: ModelSettings, seed: int
) -> Classifier:
    """Replaces the model's first blocks with InfoScissors' noisy link, if `link_bits` is set."""
    if not (bits := settings.link_bits) or isinstance(classifier.module, SplitModel):
        return classifier
    model, ends = classifier.module, (settings.head_end, settings.encoder_end)
    example = torch.zeros(2, *shape).to(next(model.parameters()))
    with seeded(seed):
        split = SplitModel(model, example, *ends, call=classifier.call, link_bits=bits)
    if models.is_pretrained(settings.model):  # the adapter learns to feed it as it is
        split.get_submodule("encoder.1").requires_grad_(False)
    return Classifier(split)


def build_model(settings: ModelSettings, shape: Shape, manifest: Manifest, seed: int) -> Classifier:
    outputs = len(manifest.classes or ()) if manifest.task != "regress" else 1
    with seeded(seed):
        classifier = models.build(
            settings.model,
            shape,
            outputs,
            lora_rank=settings.lora_rank,
            max_tokens=settings.max_tokens or MAX_TOKENS,
            resolution=settings.resolution,
            by_mean=settings.pooling == "mean",
        )
    classifier.module.to(settings.device)
    if settings.finetune != "head":
        return with_link(classifier, shape, settings, seed)
    own = RunFolder(settings.out).features if settings.out else None
    cache = Path(settings.feature_cache) if settings.feature_cache else own
    return Probe.on(classifier, bfloat16=settings.bfloat16, cache=cache)


def _class_weights(wishes: tuple[str, ...], manifest: Manifest) -> list[float]:
    """Public, since they come from the user or the manifest. An example weighs 1 on average."""
    classes, shares = [normal(name) for name in names(manifest)], manifest.class_shares
    if manifest.task == "regress":
        raise ValueError("class_weights needs classes, but the task is regress")
    if wishes == ("balanced",):
        if not shares:
            raise ValueError(
                "balanced needs the classes' shares, which are not learnt when the schema "
                "declares the classes: give weights as CLASS=WEIGHT"
            )
        return [1 / (len(shares) * max(share, 0.01 / len(shares))) for share in shares]
    weights = [1.0] * len(classes)
    for name, _, number in (wish.rpartition("=") for wish in wishes):
        try:
            weights[classes.index(normal(name))] = weight = float(number)
        except ValueError:
            weight = math.nan
        if not 0 < weight < 1e9:
            raise ValueError(
                "class_weights takes balanced, or CLASS=WEIGHT with one of "
                + ", ".join(classes[:12])
            )
    mean = np.dot(weights, shares) if shares and manifest.task == "classify" else 1
    return [weight / float(mean) for weight in weights]


def make_task(
    classifier: Classifier,
    examples: Examples,
    manifest: Manifest,
    data: DataSettings,
    model: ModelSettings,
    fresh: Callable[[int], Classifier],
) -> Supervised:
    kind, weights = TASKS[manifest.task], data.class_weights
    weighted: Tensor | None = None
    if weights:
        weighted = torch.tensor(_class_weights(tuple(weights), manifest), device=model.device)
    return kind(
        classifier,
        classifier.encode(examples.x),
        kind.targets(examples.y, manifest),
        manifest,
        fresh,
        examples.x if examples.kind == "text" else None,
        bfloat16=model.bfloat16 and not isinstance(classifier, Probe),
        micro_batch_size=model.micro_batch_size,
        micro_batch_tokens=model.micro_batch_tokens,
        units=None if examples.units is None else UnitCodes.of(examples.units).codes,
        pretrained=models.is_pretrained(model.model),
        augment=data.augment,
        class_weights=weighted,
    )


def try_out(task: Supervised, name: str | None) -> None:
    """Checks that the model runs and returns logits of the right shape. The rows are made up, since
    a lazy layer would initialise itself from real ones."""
    outputs = 1 if task.manifest.task == "regress" else len(task.classes)
    task.module.eval()
    try:
        with torch.no_grad():
            shape = task.made_up_logits(2).shape
    except (RuntimeError, TypeError, AttributeError, IndexError) as error:
        message = f"model {name} fails on examples of shape {tuple(task.x.shape[1:])}: {error}"
        if task.manifest.columns and task.x.shape[1:]:
            message += (
                ". A table's width follows the rules that each run learns: to go on from a run, "
                "copy the columns of the manifest in its config.json into --schema FILE"
            )
        raise ValueError(message) from error
    if len(shape) != 2 or shape[1] < outputs:
        raise ValueError(
            f"model {name} must return logits of shape [B, {outputs}], not {list(shape)}"
        )


def choose_layout(task: Supervised) -> None:
    """Switches to channels-last images where that is faster.

    A GPU's convolutions otherwise transpose each image there and back. CUDA's GroupNorm and
    InstanceNorm support only channels-first, so a model with those gains nothing.
    """
    classifier, layers = task.classifier, list(task.module.modules())
    if (
        classifier.device.type == "cpu"
        or len(task.shape) != 3
        or not any(isinstance(layer, nn.Conv2d) for layer in layers)
        or any(isinstance(layer, nn.GroupNorm | nn.InstanceNorm2d) for layer in layers)
    ):
        return
    classifier.channels_last = True
    try:
        with unchanged(task.module), torch.no_grad(), seeded(0):
            task.module.train()
            task.made_up_logits(2)
    except RuntimeError:  # as x.view(len(x), -1) raises
        classifier.channels_last = False


def copier(module: nn.Module) -> Callable[[int], Classifier]:
    """A function that returns copies of `module` with its current weights. A module that was given
    in Python cannot be rebuilt, so shadow models and trials start from such copies."""
    initial = {name: value.to("cpu", copy=True) for name, value in module.state_dict().items()}

    def fresh(seed: int) -> Classifier:
        twin = copy.deepcopy(module)
        twin.load_state_dict(initial)
        return Classifier(twin)

    return fresh
