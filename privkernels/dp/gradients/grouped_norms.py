"""The norms and the weighted sums of many terms, in one call for each device and kind."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...ops import clipping, layers
from ...ops.layers.weights import Weights
from .terms import Dense, Outer


def _sorted(terms: Sequence[Any]) -> dict[tuple[type, torch.device | None], list[int]]:
    places = defaultdict(list)
    for place, term in enumerate(terms):
        kind = type(term)
        tensor = term.grads if kind is Dense else term.left if kind is Outer else None
        places[kind, None if tensor is None else tensor.device].append(place)
    return places


def sq_norms(terms: Sequence[Any]) -> Tensor:
    """float64 [B], over all the terms, of which there is at least one."""
    parts = []
    for (kind, _), places in _sorted(terms).items():
        alike = [terms[place] for place in places]
        if kind is Dense:
            parts.append(clipping.sq_norms([term.grads for term in alike]))
        elif kind is Outer:
            parts += [term.measured for term in alike if term.measured is not None]
            if pairs := [(term.left, term.right) for term in alike if term.measured is None]:
                parts.append(layers.backend(pairs[0][0]).outer_sq_norms(pairs))
        else:
            parts += [term.sq_norms() for term in alike]
    if len(parts) == 1:
        return parts[0]
    device = parts[0].device
    parts = [part if part.device == device else part.to(device) for part in parts]
    return torch.stack(parts).sum(0)


def weighted_sums(
    terms: Sequence[Any], devices: Sequence[torch.device], weights: Weights
) -> list[Tensor]:
    sums: list[Any] = [None] * len(terms)
    for (kind, device), places in _sorted(terms).items():
        alike = [terms[place] for place in places]
        if device is None:
            parts = [terms[place].weighted_sum(weights.to(devices[place])) for place in places]
        elif kind is Dense:
            parts = clipping.weighted_sums([t.grads for t in alike], weights.to(device).factors)
        else:
            pairs = [(term.left, term.right) for term in alike]
            parts = layers.backend(pairs[0][0]).outer_sums(pairs, weights.to(device))
        for place, part in zip(places, parts, strict=True):
            sums[place] = part
    return sums
