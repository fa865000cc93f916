"""Rival defences that only rewrite a trained teacher's answers."""

import math
from collections.abc import Callable

import torch
from torch import Tensor


def stingy(logits: Tensor) -> Tensor:
    """Keeps the top tenth of the classes, and at least two."""
    top = logits.topk(max(2, math.ceil(logits.shape[1] / 10)))
    return torch.full_like(logits, -torch.inf).scatter(1, top.indices, top.values)


def reverse_sigmoid(logits: Tensor) -> Tensor:
    p = logits.double().softmax(1)
    bent = (p - ((0.1 * p.logit(1e-12)).sigmoid() - 0.5)).clamp(0, 1)
    return (bent / bent.sum(1, keepdim=True)).log().to(logits.dtype)


DEFENCES: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda logits: logits,
    "stingy": stingy,
    "reverse-sigmoid": reverse_sigmoid,
}
