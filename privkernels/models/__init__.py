"""Classifiers by name. Only convnet has a layer that mixes examples."""

import importlib
import inspect
import math
import re
import runpy
import sys
from collections.abc import Callable
from pathlib import Path

from torch import nn

from . import pretrained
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
    return {0: "words", 3: "cnn" if min(shape[1:], default=0) >= 4 else "mlp"}.get(
        len(shape), "mlp"
    )


def is_pretrained(name: str) -> bool:
    return name.startswith(("hf:", "timm:"))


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
        raise ValueError("text needs the model words or hf:NAME, and words needs text")
    if name == "words":
        return Classifier(
            BagOfWords(classes), tokenise=lambda texts: hashed_words(texts, max_tokens)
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
    return Classifier(_imported(name, shape, classes))


def _imported(name: str, shape: Shape, classes: int) -> nn.Module:
    """package.module:function or file.py:function, given whichever known arguments it names."""
    where, _, attribute = name.rpartition(":" if ":" in name else ".")
    if not where:
        raise ValueError(f"unknown model {name}: choose from {NAMES}")
    sys.path.append(str(Path.cwd()))
    try:
        scope = (
            runpy.run_path(where) if where.endswith(".py") else vars(importlib.import_module(where))
        )
    except (ImportError, OSError, SyntaxError) as error:
        raise ValueError(f"cannot import model {name}: {error}") from error
    finally:
        sys.path.pop()
    if not callable(factory := scope.get(attribute)):
        raise ValueError(f"{where} has no class or function named {attribute}")
    signature = inspect.signature(factory)
    offered = {"input_shape": shape, "num_classes": classes}
    arguments = {key: value for key, value in offered.items() if key in signature.parameters}
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise ValueError(
            f"model {name} may ask only for input_shape and num_classes: {error}"
        ) from None
    if not isinstance(module := factory(**arguments), nn.Module):
        raise ValueError(f"model {name} returned a {type(module).__name__}, not an nn.Module")
    return module
