"""Cross-entropy over a vocabulary, with no float32 copy of the logits."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_variadic

from ..runtime import torch_internals

IGNORED = -100
CHUNK = 2**20  # logits that are widened at a time on a CPU, which keeps them in its cache


def _chunks(*tensors: Tensor) -> Any:
    """Of matching rows. A GPU takes larger ones, to save launches."""
    most = max(1, (CHUNK if tensors[0].is_cpu else 32 * CHUNK) // tensors[0].shape[1])
    return zip(*(tensor.split(most) for tensor in tensors), strict=True)


class _TokenLosses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, consume: bool) -> Tensor:
        wide, flat = torch.promote_types(logits.dtype, torch.float32), logits.flatten(0, -2)
        labels = labels.reshape(-1, 1)
        totals = torch.cat([part.to(wide).logsumexp(1, True) for (part,) in _chunks(flat)])
        ctx.save_for_backward(logits, labels, totals)
        ctx.consume = consume
        losses = totals - flat.gather(1, labels.where(labels != IGNORED, 0))
        return losses.where(labels != IGNORED, 0).view(logits.shape[:-1])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, seeds: Tensor) -> tuple[Tensor, None, None]:
        logits, labels, totals = ctx.saved_tensors
        again = torch_internals.keeps_graph()
        flat, counted = logits.detach().flatten(0, -2), labels != IGNORED
        grads = flat if ctx.consume and not again else torch.empty_like(flat)
        rows = labels.where(counted, 0), totals, seeds.reshape(-1, 1).where(counted, 0)
        for own, grad, label, total, seed in _chunks(flat, grads, *rows):
            grad.copy_((own - total).exp_().mul_(seed).scatter_add_(1, label, -seed))
        return grads.view(logits.shape), None, None


def token_losses(logits: Tensor, labels: Tensor, *, consume: bool = False) -> Tensor:
    """[B, T] from logits [B, T, V], and zero where the label is -100. With `consume` the backward
    pass writes its gradient over the logits."""
    if has_torch_function_variadic(logits, labels):  # the engine must see one call, not the chunks
        return handle_torch_function(
            token_losses, (logits, labels), logits, labels, consume=consume
        )
    return _TokenLosses.apply(logits, labels, consume)


def shifted(labels: Tensor, positions: int | None = None) -> Tensor:
    """Each position's next label. Slicing the logits instead would copy them. There are more
    `positions` than labels where a tuned prompt's tokens come first."""
    if extra := positions and positions - labels.shape[1]:
        return torch.nn.functional.pad(labels, (extra - 1, 1), value=IGNORED)
    return torch.nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED)


def example_means(losses: Tensor, labels: Tensor) -> Tensor:
    """[B]: each example's mean over its own labelled tokens, or zero if it has none."""
    return losses.sum(1) / (labels != IGNORED).sum(1).clamp(min=1)
