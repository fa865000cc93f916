"""Centred kernel alignment between layers."""

import functools
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .. import _checks as check
from .. import _trees
from .._checks import Number
from .._dispatch import define, kernels, pattern
from .._trees import Tree
from .gradient import Comparison
from .matrices import similarities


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
    cka, found = kernels(__name__, layers[0].device).compare(layers, rows, bandwidth, unbiased)
    return cka, *found


def _fake(layers: list[Tensor], rows: int, _: Tensor | None, unbiased: bool) -> tuple[Tensor, ...]:
    n, count, new = _samples(layers, rows, unbiased), len(layers), layers[0].new_empty
    return (
        new((rows, count - rows % count), dtype=check.compute_dtype(*layers)),
        new((count, count), dtype=torch.float64),
        new((count, n, n), dtype=check.compute_dtype(*layers)),
        new(count, dtype=torch.float64),
        new(count, dtype=torch.float64),
    )


def _gradients(layers: list[Tensor], wanted: list[int], *_: object) -> Tensor:
    """Those of the wanted layers, end to end."""
    dtype = functools.reduce(torch.promote_types, [layers[i].dtype for i in wanted])
    return layers[0].new_empty(sum(layers[i].numel() for i in wanted), dtype=dtype)


def _run_gradients(
    layers: list[Tensor], wanted: list[int], grad: Tensor, found: list[Tensor], width: float | None
) -> Tensor:
    out = _gradients(layers, wanted)
    kernels(__name__, out.device).gradients(layers, wanted, grad, Comparison(*found), width, out)
    return out


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    layers, _, bandwidth, _ = inputs
    ctx.wanted = [i for i, layer in enumerate(layers) if layer.requires_grad]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(bandwidth, *output[1:], *layers)


def _backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Any, ...]:
    bandwidth, *saved = ctx.saved_tensors
    found, layers, grads = saved[:4], saved[4:], {}
    if grad is not None and ctx.wanted:
        flat = _gradients_op(layers, ctx.wanted, grad, found, bandwidth)
        parts = zip(ctx.wanted, flat.split([layers[i].numel() for i in ctx.wanted]), strict=True)
        grads = {i: part.view(layers[i].shape) for i, part in parts}
    return [grads.get(i) for i in range(len(layers))], None, None, None


# Returns the result, and then the fields of a Comparison.
_op = define(
    "cka_matrix(Tensor[] layers, int rows, Tensor? bandwidth, bool unbiased)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _run,
    _fake,
    numbers=["bandwidth"],
    backward=_backward,
    setup_context=_save,
)
_gradients_op = define(
    "cka_matrix_backward(Tensor[] layers, int[] wanted, Tensor grad, Tensor[] found,"
    " Tensor? bandwidth) -> Tensor",
    _run_gradients,
    _gradients,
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
    return _op(layers, rows, _bandwidth(kernel, bandwidth), bool(unbiased))[0]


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
        _, products, grams, scales, _ = _op(layers, rows, self._bandwidth, True)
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
        return similarities(self._total, self._rows).to(self._dtype)


def exercise(backend: ModuleType, device: torch.device) -> list[Tensor]:
    layers = [pattern(9, 72, device=device), pattern(9, 4, 2, device=device)]
    rbf, _ = backend.compare(layers, 2, 1.0, False)
    layers.append(pattern(9, 12, device=device))
    layers[2][4] *= 1e6  # which takes float64
    linear, found = backend.compare(layers, 3, None, True)
    grads = _gradients(layers, [0, 2])
    backend.gradients(layers, [0, 2], pattern(3, 3, device=device), found, None, grads)
    return [linear, rbf, grads]
