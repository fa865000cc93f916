"""A linear head and its cross-entropy, a tile of the logits at a time. The work is all in matrix
products, so every back end leaves it to torch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import _checks as check
from ._checks import Number
from ._dispatch import define, full_precision
from .tokens import IGNORED

# Tokens and classes. A CPU's tile stays in its cache, and a GPU's is larger to save launches.
CPU_TILE, GPU_TILE = (512, 2048), (4096, 8192)


def _slices(count: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def _product(a: Tensor, b: Tensor) -> Tensor:
    """Never rounded to half precision."""
    return a @ b if a.itemsize > 2 else torch.mm(a, b, out_dtype=torch.float32)


@dataclass
class _Head:
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    targets: Tensor
    scale: float
    cap: float | None

    def __post_init__(self) -> None:
        self.wide = check.compute_dtype(self.hidden, self.weight)
        on_tensor_cores = self.hidden.is_cuda and self.hidden.dtype == self.weight.dtype
        self.operands = self.hidden.dtype if on_tensor_cores else self.wide
        self.labelled = self.targets != IGNORED
        # Only a CPU can leave tokens out: a GPU would have to tell the host how many remain.
        self.kept: Any = self.labelled if self.hidden.is_cpu else slice(None)
        self.states = self.hidden.where(self.labelled[:, None], 0)[self.kept].to(self.operands)
        self.labels = self.targets[self.kept, None]

    def tiles(self) -> Iterator[tuple[slice, Tensor, Iterator[tuple[slice, Tensor]]]]:
        """For each span of classes, its weights and each span of tokens' logits."""
        tokens, classes = CPU_TILE if self.hidden.is_cpu else GPU_TILE
        for columns in _slices(len(self.weight), classes):
            weight = self.weight[columns].to(self.operands)
            spans = _slices(len(self.states), tokens)
            yield columns, weight, ((rows, self._logits(rows, columns, weight)) for rows in spans)

    def _logits(self, rows: slice, columns: slice, weight: Tensor) -> Tensor:
        logits = _product(self.states[rows], weight.T)
        if self.bias is not None:
            logits += self.bias[columns]
        if self.cap is not None:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)

    def places(self, rows: slice, columns: slice) -> tuple[Tensor, Tensor]:
        """Each token's label within a tile, and whether it does lie there."""
        own = self.labels[rows] - columns.start
        inside = own.clamp(0, columns.stop - columns.start - 1)
        return inside, inside == own

    def spread(self, values: Tensor) -> Tensor:
        """From the tokens that were kept to all, with zeros for the unlabelled ones."""
        out = values.new_zeros(len(self.hidden), values.shape[1])
        out[self.kept] = values
        return out.where(self.labelled[:, None], 0)


def _losses(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, *_: object
) -> tuple[Tensor, Tensor]:
    check.floats("hidden", hidden, hidden.device, "[N, d]")
    check.floats("weight", weight, hidden.device, "[V, d]")
    if weight.shape[0] == 0 or weight.shape[1] != hidden.shape[1]:
        raise ValueError(f"weight must have shape [V, {hidden.shape[1]}], not {list(weight.shape)}")
    if bias is not None:
        check.floats("bias", bias, hidden.device)
        if bias.shape != weight.shape[:1]:
            raise ValueError(f"bias must have shape [{weight.shape[0]}], not {list(bias.shape)}")
    if targets.dtype not in check.INTEGERS:
        raise TypeError(f"targets must be integers, not {targets.dtype}")
    if targets.device != hidden.device:
        raise ValueError(f"targets is on device {targets.device}, but hidden on {hidden.device}")
    out = hidden.new_empty(hidden.shape[0], dtype=check.compute_dtype(hidden, weight))
    return out, out.new_empty(hidden.shape[0], 2)


def _run(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    scale: float,
    cap: float | None,
) -> tuple[Tensor, Tensor]:
    _losses(hidden, weight, bias, targets)
    check.positive("logit_scale", scale)
    if cap is not None:
        check.positive("softcap", cap)
    targets = targets.long()
    known = ((targets >= 0) & (targets < len(weight))) | (targets == IGNORED)
    check.holds(known.all(), f"targets must lie in [0, {len(weight)}), or be {IGNORED}")
    head = _Head(hidden, weight, bias, targets, scale, cap)
    total, own = hidden.new_zeros(2, len(head.states), 1, dtype=head.wide)
    top = torch.full_like(total, torch.finfo(head.wide).min)  # finite, for a tile that is all -inf
    with full_precision():
        for columns, _, tiles in head.tiles():
            for rows, logits in tiles:
                places, inside = head.places(rows, columns)
                own[rows] += logits.gather(1, places).where(inside, 0)
                new = top[rows].maximum(logits.amax(1, keepdim=True))
                total[rows] *= (top[rows] - new).exp_()
                total[rows] += logits.sub_(new).exp_().sum(1, keepdim=True)
                top[rows] = new
    losses = head.spread((top - own) + total.log())
    return losses[:, 0], head.spread(torch.cat([top, total], 1))


def _gradients(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any
) -> tuple[Tensor, ...]:
    """Of the hidden states, the weight and the bias. One that is not needed is empty."""
    inputs = hidden, weight, weight if bias is None else bias
    return tuple(
        each.new_empty(each.shape if needed else 0)
        for each, needed in zip(inputs, rest[-3:], strict=True)
    )


def _run_gradients(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    scale: float,
    cap: float | None,
    normalisers: Tensor,
    seeds: Tensor,
    *needed: bool,
) -> tuple[Tensor, ...]:
    head = _Head(hidden, weight, bias, targets.long(), scale, cap)
    for_hidden, for_weight, for_bias = grads = _gradients(hidden, weight, bias, *needed)
    top, total = normalisers[head.kept].split(1, 1)
    seeds = (seeds * scale).where(head.labelled, 0)[head.kept, None]
    # An unlabelled token's probabilities are made zero, so that no zero seed meets an overflow.
    top, total = top.where(total != 0, math.inf), total.where(total != 0, 1)
    for_states = torch.zeros_like(head.states if needed[0] else top, dtype=head.wide)
    with full_precision():
        for columns, own_weight, tiles in head.tiles():
            for_rows = torch.zeros_like(
                own_weight if needed[1] else own_weight[:0], dtype=head.wide
            )
            for_classes = top.new_zeros(len(own_weight))
            for rows, logits in tiles:
                slopes = None if cap is None else 1 - (logits / cap).square_()
                places, inside = head.places(rows, columns)
                errors = logits.sub_(top[rows]).exp_().div_(total[rows])
                errors.scatter_add_(1, places, -inside.to(head.wide)).mul_(seeds[rows])
                if slopes is not None:
                    errors *= slopes
                if needed[2]:
                    for_classes += errors.sum(0)
                errors = errors.to(head.operands)
                if needed[0]:
                    for_states[rows] += _product(errors, own_weight)
                if needed[1]:
                    for_rows += _product(errors.T, head.states[rows])
            if needed[1]:
                for_weight[columns] = for_rows
            if needed[2]:
                for_bias[columns] = for_classes
    if needed[0]:
        for_hidden.copy_(head.spread(for_states))
    return grads


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*inputs[:4], output[1])
    ctx.numbers = inputs[4:]


def _backward(ctx: Any, seeds: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    (*inputs, normalisers), needed = ctx.saved_tensors, ctx.needs_input_grad[:3]
    grads = _gradients_op(*inputs, *ctx.numbers, normalisers, seeds, *needed)
    return *(g if wanted else None for g, wanted in zip(grads, needed, strict=True)), *[None] * 3


_HEAD = "Tensor hidden, Tensor weight, Tensor? bias, Tensor targets, Tensor scale, Tensor? cap"
# The second result has each token's greatest logit, and its sum of exp(logit - that).
_op = define(
    f"linear_cross_entropy({_HEAD}) -> (Tensor, Tensor)",
    _run,
    _losses,
    numbers=["scale", "cap"],
    backward=_backward,
    setup_context=_save,
)
_gradients_op = define(
    f"linear_cross_entropy_backward({_HEAD}, Tensor normalisers, Tensor seeds, bool for_hidden,"
    " bool for_weight, bool for_bias) -> (Tensor, Tensor, Tensor)",
    _run_gradients,
    _gradients,
    numbers=["scale", "cap"],
)


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    logit_scale: Number = 1.0,
    softcap: Number | None = None,
) -> Tensor:
    """Each token's cross-entropy under a linear head, without ever holding all the logits.

    The logits are z = (hidden @ weight.T + bias) · logit_scale, and then softcap · tanh(z /
    softcap). The backward pass forms them again, and skips the gradient of a frozen head.

    Args:
        hidden: The final states, [..., d].
        weight: The head's weight, [V, d].
        targets: Class indices [...], which are not shifted here. A token with -100 has a loss of
            zero, and adds nothing to any gradient.
        bias: The head's bias, [V].
        logit_scale: As in Cohere's models, or one over Granite's `logits_scaling`.
        softcap: As Gemma's `final_logit_softcapping`.

    Returns:
        The shape of `targets`, in float32 unless an input is float64.

    Raises:
        ValueError: A shape or a value is wrong.
        TypeError: A dtype is wrong.
    """
    hidden, targets = check.tensor("hidden", hidden), check.tensor("targets", targets)
    if hidden.ndim == 0 or hidden.shape[:-1] != targets.shape:
        raise ValueError(
            f"hidden {list(hidden.shape)} must have the shape of targets {list(targets.shape)}, "
            "and one more dimension"
        )
    losses, _ = _op(
        hidden.reshape(targets.numel(), hidden.shape[-1]),
        check.tensor("weight", weight),
        None if bias is None else check.tensor("bias", bias),
        targets.reshape(-1),
        check.operand("logit_scale", logit_scale),
        None if softcap is None else check.operand("softcap", softcap),
    )
    return losses.reshape(targets.shape)
