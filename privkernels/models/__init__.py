"""Classifiers by name. Only convnet has a layer that mixes examples."""

import math
import re
from collections.abc import Callable

from torch import nn

from . import imported, pretrained
from .classifier import Classifier, Shape, hashed_words
from .resnet import cifar_resnet, imagenet_resnet, wide_resnet
from .scattering import scatter_net
from .small import BagOfWords, Table, cnn, convnet, linear, mlp
from .vit import ViT

# A pattern's groups become the builder's last arguments.
IMAGE_MODELS: dict[str, Callable[..., nn.Module]] = {
    "cnn": cnn,
    "convnet": convnet,
    "scattering": scatter_net,
    "resnet(18|34|50)": imagenet_resnet,
    r"resnet(\d+)": cifar_resnet,
    r"wrn-?(\d+)-(\d+)": wide_resnet,
    "vit": ViT,
}
NAMES = (
    "table, linear, mlp, cnn, convnet, scattering, resnet18, resnet20, wrn-16-4, vit, words, "
    "hf:NAME, timm:NAME or MODULE:FUNCTION"
)


def default_name(shape: Shape) -> str:
    if not shape:
        return "words"
    return "cnn" if len(shape) == 3 and min(shape[1:]) >= 4 else "mlp"


def is_pretrained(name: str) -> bool:
    return name.startswith(("hf:", "timm:"))


def is_imported(name: str) -> bool:
    """Whether building this model runs the user's own code. A name with a slash is not a
    module's."""
    where = imported.split(name)[0]
    return not is_pretrained(name) and (where.endswith(".py") or (bool(where) and "/" not in where))


def build(
    name: str,
    shape: Shape,
    classes: int,
    *,
    lora_rank: int = 0,
    max_tokens: int = 128,
    resolution: int = 0,
    by_mean: bool = False,
) -> Classifier:
    """`shape` is one example's: () for text, (d,) or (C, H, W). A pretrained model that can do so
    takes images at `resolution`, if that is below its own."""
    if is_pretrained(name):
        return pretrained.load(name, shape, classes, lora_rank, max_tokens, resolution, by_mean)
    if lora_rank:
        raise ValueError("lora_rank applies to hf: and timm: models only")
    if (name == "words") != (shape == ()):
        raise ValueError(
            "text needs the model words or hf:NAME, and the model words reads only text"
        )
    if name == "words":
        return Classifier(
            BagOfWords(classes),
            tokenise=lambda texts: hashed_words(texts, max_tokens),
            max_tokens=max_tokens,
        )
    if name in ("table", "linear"):
        return Classifier(
            Table(math.prod(shape), classes) if name == "table" else linear(shape, classes)
        )
    if match := re.fullmatch(r"mlp(?:-([1-9]))?", name):
        return Classifier(mlp(shape, classes, int(match[1] or 1)))
    for pattern, builder in IMAGE_MODELS.items():
        if match := re.fullmatch(pattern, name):
            if len(shape) != 3:
                raise ValueError(f"model {name} needs images, but the examples have shape {shape}")
            return Classifier(builder(shape, classes, *map(int, match.groups())))
    if not is_imported(name):
        raise ValueError(f"unknown model {name}: choose from {NAMES}")
    return Classifier(imported.build(name, shape, classes))
