"""Centred kernel alignment between layers."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .. import _checks as check
from .._dispatch import define, kernels, pattern
from . import reference
from .gradient import layer_gradient

Layers = Tensor | Sequence[Tensor]


def _check(layers: list[Tensor], bandwidth: float | None, unbiased: bool, name: str = "xs") -> int:
    samples = check.batch(name, layers, "[n, ...]")
    if samples < (4 if unbiased else 2):
        kind, least = ("unbiased", "four") if unbiased else ("biased", "two")
        raise ValueError(f"{name} has {samples} samples, but {kind} CKA needs at least {least}")
    if bandwidth is not None and not 1e-100 <= bandwidth <= 1e100:
        raise ValueError(f"bandwidth must lie between 1e-100 and 1e100, not {bandwidth}")
    return samples


def _run(layers: list[Tensor], bandwidth: float | None, unbiased: bool) -> tuple[Tensor, ...]:
    _check(layers, bandwidth, unbiased)
    backend = kernels(__name__, layers[0].device)
    grams, scales = backend.centred_grams(layers, bandwidth, unbiased)
    products = backend.gram_products(grams)
    if backend is reference:
        return products, grams, scales, torch.ones_like(scales, dtype=torch.bool)
    if bandwidth is not None:
        scales.fill_(1)
    redone = products.diagonal().isnan()
    if lost := [i for i, flag in enumerate(redone.tolist()) if flag]:
        for i in lost:
            grams[i], scales[i] = reference.centred_gram(layers[i], bandwidth, unbiased)
        products = backend.gram_products(grams)
    return products, grams, scales, redone


def _fake(layers: list[Tensor], bandwidth: float | None, unbiased: bool) -> tuple[Tensor, ...]:
    n, count, new = _check(layers, bandwidth, unbiased), len(layers), layers[0].new_empty
    return (
        new((count, count), dtype=torch.float64),
        new((count, n, n), dtype=check.compute_dtype(*layers)),
        new(count, dtype=torch.float64),
        new(count, dtype=torch.bool),
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    layers, ctx.bandwidth, _ = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output[1:], *layers)


def _backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Any, ...]:
    if torch.is_grad_enabled():
        raise RuntimeError("cka_matrix has no second derivative")
    grams, scales, redone, *layers = ctx.saved_tensors
    if grad is None:
        return [None] * len(layers), None, None
    mixes = (grad + grad.T).to(grams.dtype)
    grads = [
        _gradient_op(layer, grams, mixes[i], scales[i], redone[i], ctx.bandwidth)
        if layer.requires_grad
        else None
        for i, layer in enumerate(layers)
    ]
    return grads, None, None


# Returns the inner products of the layers' centred Gram matrices; those matrices; for each, the
# power of two by whose square it was multiplied to keep it in range; and whether it needed float64.
_products_op = define(
    "cka_products(Tensor[] layers, float? bandwidth, bool unbiased)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _run,
    _fake,
    backward=_backward,
    setup_context=_save,
)
_gradient_op = define(
    "cka_layer_gradient(Tensor layer, Tensor grams, Tensor mix, Tensor scale, Tensor redone,"
    " float? bandwidth) -> Tensor",
    layer_gradient,
    lambda layer, *_: layer.new_empty(layer.shape),
)


def _bandwidth(kernel: str, bandwidth: float) -> float | None:
    check.one_of("kernel", kernel, ("linear", "rbf"))
    return check.number("bandwidth", bandwidth) if kernel == "rbf" else None


def _join(xs: Layers, ys: Layers | None, unbiased: bool) -> tuple[list[Tensor], int]:
    """All the layers, and how many of them are rows of the result."""
    rows = check.tensors("xs", xs)
    if ys is None:
        return rows, len(rows)
    columns = check.tensors("ys", ys)
    n, m = _check(rows, None, unbiased), _check(columns, None, unbiased, "ys")
    if n != m:
        raise ValueError(f"xs has {n} samples but ys has {m}")
    if rows[0].device != columns[0].device:
        raise ValueError(f"xs is on device {rows[0].device} but ys on {columns[0].device}")
    return rows + columns, len(rows)


def _normalise(products: Tensor, rows: int) -> Tensor:
    sq_norms = products.diagonal()
    inverse = sq_norms.masked_fill(sq_norms == 0, torch.inf).rsqrt()
    first = rows % len(products)
    return products[:rows, first:] * inverse[:rows, None] * inverse[first:]


def cka_matrix(
    xs: Layers,
    ys: Layers | None = None,
    *,
    kernel: str = "linear",
    unbiased: bool = True,
    bandwidth: float = 1.0,
) -> Tensor:
    """CKA between each layer of `xs` and each of `ys` (or of `xs`), with a gradient.

    Layers are [n, ...], of any widths. The "rbf" kernel is exp(-d² / (2 · bandwidth² · median d²)).
    A layer that is constant over the samples scores zero against everything. The result is float32
    unless a layer is float64.

    Args:
        xs: A layer or a list of them.
        ys: Likewise.
        kernel: "linear" or "rbf".
        unbiased: The estimate that needs four samples, and can be negative.
        bandwidth: Of the rbf kernel, in median distances.

    Returns:
        [len(xs), len(ys)].

    Raises:
        ValueError: A shape or a value is wrong.
        TypeError: A dtype is wrong.
    """
    layers, rows = _join(xs, ys, unbiased)
    products, grams, *_ = _products_op(layers, _bandwidth(kernel, bandwidth), bool(unbiased))
    return _normalise(products, rows).to(grams.dtype)


class MinibatchCKA:
    """Unbiased CKA over a stream of batches, in memory that does not grow with their number.

    Args:
        kernel: "linear" or "rbf".
        bandwidth: Of the rbf kernel, in median distances.
    """

    def __init__(self, *, kernel: str = "linear", bandwidth: float = 1.0) -> None:
        self._bandwidth = _bandwidth(kernel, bandwidth)
        self._total: Tensor | None = None

    @torch.no_grad()
    def update(self, xs: Layers, ys: Layers | None = None) -> None:
        """Adds one batch of at least four samples, given as for `cka_matrix`."""
        layers, rows = _join(xs, ys, unbiased=True)
        products, grams, scales, _ = _products_op(layers, self._bandwidth, True)
        # All batches are brought to the scale of the largest so far. A constant one has no say.
        scales = scales.masked_fill(products.diagonal() == 0, 2.0**1023)
        if self._total is None:
            self._total, self._rows, self._units = torch.zeros_like(products), rows, scales
        if (rows, len(layers)) != (self._rows, len(self._total)):
            raise ValueError("xs and ys must have the same number of layers in every batch")
        units = self._units.minimum(scales)
        old, new = (units / self._units).square(), (units / scales).square()
        self._total, self._units = self._total * old * old[:, None], units
        products = products * new * new[:, None]
        n, self._dtype = grams.shape[1], grams.dtype
        self._total = self._total + products / (n * (n - 3))

    def compute(self) -> Tensor:
        """The CKA of all the batches so far, [len(xs), len(ys)]."""
        if self._total is None:
            raise RuntimeError("MinibatchCKA has seen no batch: call update() first")
        return _normalise(self._total, self._rows).to(self._dtype)


def exercise(backend: ModuleType, device: torch.device) -> list[Tensor]:
    layers = [pattern(9, 70, device=device), pattern(9, 3, 2, device=device)]
    linear, scales = backend.centred_grams(layers, None, True)
    linear = linear / scales[:, None, None].square().float()  # each back end picks its own
    rbf, _ = backend.centred_grams(layers, 1.0, False)
    return [linear, rbf / rbf.norm(dim=(1, 2), keepdim=True), backend.gram_products(linear)]
