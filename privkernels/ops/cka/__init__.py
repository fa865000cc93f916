"""Centred kernel alignment between layers."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .. import _checks as check
from .. import _trees
from .._checks import Number
from .._dispatch import define, kernels, pattern
from .._trees import Tree
from . import reference
from .gradient import layer_gradient


def _samples(layers: list[Tensor], rows: int, unbiased: bool) -> int:
    """The first `rows` layers are xs, and any others ys."""
    n = check.batch("xs", layers[:rows], "[n, ...]")
    if n < (4 if unbiased else 2):
        kind, least = ("unbiased", "four") if unbiased else ("biased", "two")
        raise ValueError(f"xs has {n} samples, but {kind} CKA needs at least {least}")
    if columns := layers[rows:]:
        if (m := check.batch("ys", columns, "[n, ...]")) != n:
            raise ValueError(f"xs has {n} samples but ys has {m}")
        if layers[0].device != columns[0].device:
            raise ValueError(f"xs is on device {layers[0].device} but ys on {columns[0].device}")
    return n


def _run(
    layers: list[Tensor], rows: int, bandwidth: float | None, unbiased: bool
) -> tuple[Tensor, ...]:
    _samples(layers, rows, unbiased)
    if bandwidth is not None and not 1e-100 <= bandwidth <= 1e100:
        raise ValueError(f"bandwidth must lie between 1e-100 and 1e100, not {bandwidth}")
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


def _fake(layers: list[Tensor], rows: int, _: Tensor | None, unbiased: bool) -> tuple[Tensor, ...]:
    n, count, new = _samples(layers, rows, unbiased), len(layers), layers[0].new_empty
    return (
        new((count, count), dtype=torch.float64),
        new((count, n, n), dtype=check.compute_dtype(*layers)),
        new(count, dtype=torch.float64),
        new(count, dtype=torch.bool),
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    layers, _, bandwidth, _ = inputs
    ctx.needed = [layer.requires_grad for layer in layers]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output[1:], bandwidth, *layers)


def _backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Any, ...]:
    grams, scales, redone, bandwidth, *layers = ctx.saved_tensors
    if grad is None:
        return [None] * len(layers), None, None, None
    mixes = (grad + grad.T).to(grams.dtype)
    grads = [
        _gradient_op(layer, grams, mixes[i], scales[i], redone[i], bandwidth)
        if ctx.needed[i]
        else None
        for i, layer in enumerate(layers)
    ]
    return grads, None, None, None


# Returns the inner products of the layers' centred Gram matrices; those matrices; for each, the
# power of two by whose square it was multiplied to keep it in range; and whether it needed float64.
_products_op = define(
    "cka_products(Tensor[] layers, int rows, Tensor? bandwidth, bool unbiased)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _run,
    _fake,
    numbers=["bandwidth"],
    backward=_backward,
    setup_context=_save,
)
_gradient_op = define(
    "cka_matrix_backward(Tensor layer, Tensor grams, Tensor mix, Tensor scale, Tensor redone,"
    " Tensor? bandwidth) -> Tensor",
    layer_gradient,
    lambda layer, *_: layer.new_empty(layer.shape),
    numbers=["bandwidth"],
)


def _bandwidth(kernel: str, bandwidth: Number) -> Number | None:
    check.one_of("kernel", kernel, ("linear", "rbf"))
    return check.operand("bandwidth", bandwidth) if kernel == "rbf" else None


def _join(xs: Tree, ys: Tree | None) -> tuple[list[Tensor], int]:
    """All the layers, and how many of them are rows of the result."""
    rows, columns = _trees.tensors("xs", xs), [] if ys is None else _trees.tensors("ys", ys)
    if not rows or (ys is not None and not columns):
        raise ValueError(f"{'ys' if rows else 'xs'} must hold at least one tensor")
    return rows + columns, len(rows)


def _normalise(products: Tensor, rows: int) -> Tensor:
    sq_norms = products.diagonal()
    inverse = sq_norms.masked_fill(sq_norms == 0, torch.inf).rsqrt()
    first = rows % len(products)
    return products[:rows, first:] * inverse[:rows, None] * inverse[first:]


def cka_matrix(
    xs: Tree,
    ys: Tree | None = None,
    *,
    kernel: str = "linear",
    unbiased: bool = True,
    bandwidth: Number = 1.0,
) -> Tensor:
    """CKA between each layer of `xs` and each of `ys` (or of `xs`), with a gradient.

    Layers are [n, ...], of any widths. The "rbf" kernel is exp(-d² / (2 · bandwidth² · median d²)).
    A layer that is constant over the samples scores zero against everything. The result is float32
    unless a layer is float64.

    Args:
        xs: A layer, or a list, a dict or another pytree of them.
        ys: The layers to compare them with, in the same form.
        kernel: "linear" or "rbf".
        unbiased: The estimate that needs four samples, and can be negative.
        bandwidth: The width of the rbf kernel, as a multiple of the median distance.

    Returns:
        [len(xs), len(ys)].

    Raises:
        ValueError: A shape or a value is wrong.
        TypeError: A dtype is wrong.
    """
    layers, rows = _join(xs, ys)
    products, grams, *_ = _products_op(layers, rows, _bandwidth(kernel, bandwidth), bool(unbiased))
    return _normalise(products, rows).to(grams.dtype)


class MinibatchCKA:
    """Unbiased CKA over a stream of batches, in memory that does not grow with their number.

    Args:
        kernel: "linear" or "rbf".
        bandwidth: The width of the rbf kernel, as a multiple of the median distance.
    """

    def __init__(self, *, kernel: str = "linear", bandwidth: Number = 1.0) -> None:
        self._bandwidth = _bandwidth(kernel, bandwidth)
        self._total: Tensor | None = None

    def update(self, xs: Tree, ys: Tree | None = None) -> None:
        """Adds one batch of at least four samples, given as for `cka_matrix`."""
        layers, rows = _join(xs, ys)
        layers = [layer.detach() for layer in layers]
        products, grams, scales, _ = _products_op(layers, rows, self._bandwidth, True)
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
