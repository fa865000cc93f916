"""Finds a half-precision tensor between the loss and its division by the batch's size.

The backward pass starts from that size (see gradients/precision.py). In bfloat16 it would be
rounded there, and in float16 it would overflow, for every example at once."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ....runtime import torch_internals
from ...gradients.precision import HALVES
from ..tolerances import UNDIVIDED

# For each place where gradients first come to be in half precision: the type, and three sizes.
Arrivals = dict[int, tuple[torch.dtype, Tensor]]


@contextlib.contextmanager
def arrivals(losses: list[Tensor]) -> Iterator[Arrivals]:
    """Filled by a backward pass within the block."""
    found: Arrivals = {}

    def note(place: int, grads: Any) -> None:
        with torch_internals.no_torch_function():
            halves = (g for g in grads if g is not None and g.dtype in HALVES and g.numel())
            if (grad := next(halves, None)) is not None:
                sizes = grad.detach().flatten().float().abs()
                found[place] = grad.dtype, torch.stack([sizes[0], sizes.mean(), sizes.max()])

    with contextlib.ExitStack() as hooks:
        seen: set[Any] = set()
        pending: list[Any] = [loss.grad_fn for loss in losses]
        while pending:
            if (node := pending.pop()) is None or node in seen:
                continue
            seen.add(node)
            if any(each.dtype in HALVES for each in node._input_metadata):
                hooks.enter_context(node.register_prehook(partial(note, len(seen))))
            else:
                pending += [following for following, _ in node.next_functions]
        yield found


def undivided(more: Arrivals, fewer: Arrivals, ratio: float) -> set[torch.dtype]:
    """The types in which a gradient was `ratio` times as large in a batch that much larger."""
    return {
        dtype
        for place, (dtype, sizes) in more.items()
        if place in fewer
        and sizes.any()
        and torch.allclose(sizes, ratio * fewer[place][1], rtol=UNDIVIDED, atol=0)
    }
