"""A user's image encoder, in a captioner that trains it or under a bridge that leaves it frozen."""

import dataclasses

import torch
from torch import Tensor, nn

from .blocks import as_map, evaluating
from .classifier import Classifier
from .vision import Captioner, Size, Stack, line_table, normalised


def _as_tokens(features: Tensor) -> Tensor:
    return features if features.ndim == 3 else as_map(features).flatten(2).mT


def _token_shape(encoder: nn.Module, side: int) -> torch.Size:
    """How many tokens an image has, and their width. A lazy layer sees only made-up images."""
    images = torch.rand(2, 3, side, side)
    try:
        with torch.no_grad(), evaluating(encoder.cpu()):
            features = encoder(images)
    except (RuntimeError, TypeError, AssertionError) as error:
        raise ValueError(
            f"the encoder fails on images of {side} pixels, which resolution changes: {error}"
        ) from error
    if not isinstance(features, Tensor) or features.ndim not in (2, 3, 4) or len(features) != 2:
        raise ValueError(
            "the encoder must return one tensor: [B, width], [B, tokens, width] or a feature map"
        )
    return _as_tokens(features).shape[1:]


class OwnCaptioner(Captioner):
    """A captioner with the user's encoder, and the built-in decoder of this `size`."""

    def __init__(self, encoder: nn.Module, size: Size, vocabulary: int, tokens: int) -> None:
        count, width = _token_shape(encoder, size.side)
        super().__init__(dataclasses.replace(size, encoder=Stack(0, width, 1)), vocabulary, tokens)
        self.encoder = encoder  # type: ignore[assignment]
        self.feature_norm = nn.LayerNorm(width, elementwise_affine=False)  # its scale is unknown
        self.image_table = line_table(count, size.decoder.width)[None]

    def memory(self, images: Tensor, kept: Tensor | None = None) -> Tensor:
        return self.bridge(self.feature_norm(_as_tokens(self.encoder(images)))) + self.image_table


class _Pooled(nn.Module):
    """A probe reads the input of a model's last layer, which here is the mean of the tokens."""

    def __init__(self, encoder: nn.Module, width: int) -> None:
        super().__init__()
        self.encoder, self.head = encoder, nn.Linear(width, 2)

    def get_classifier(self) -> nn.Module:
        return self.head

    def forward(self, x: Tensor) -> Tensor:
        images = normalised((x + 2) * 64).contiguous()  # see Classifier.inputs
        return self.head(_as_tokens(self.encoder(images)).mean(1))


def frozen_body(encoder: nn.Module, side: int) -> Classifier:
    return Classifier(_Pooled(encoder, _token_shape(encoder, side)[1]), resolution=side)
