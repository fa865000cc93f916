"""Checks the engine against a float64 loop on the user's own model."""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...ops.layers.weights import Weights
from ...runtime import torch_internals
from ..gradients.divisors import settle
from ..gradients.passes import parameter_gradients
from ..gradients.precision import HALVES
from ..gradients.terms import Term
from ..gradients.units import Gradients
from ..mechanism.clipping import FlatClipping, add_weighted, example_weights
from ..mechanism.consumer import GradientConsumer
from ..model.private_model import PrivateModel
from ..trees import map_leaves, tensors
from ..validator import ModuleValidator
from .arithmetic import true_float32
from .tape.trace import Trace
from .tape.tracked import Tracked
from .tolerances import VERIFY_DOUBLE, VERIFY_HALF, VERIFY_SINGLE


@dataclass
class ParameterReport:
    path: str = "no gradient"
    bytes: int = 0  # held until the end of the backward pass
    seconds: float = 0.0  # for its norms and its clipped sum, after the backward pass
    error: float = 0.0  # relative to the norm of the whole clipped sum


@dataclass
class Verification:
    """True if the engine's clipped sum is the loop's. Print it for a table."""

    error: float
    tolerance: float
    parameters: dict[str, ParameterReport]

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        width = max(map(len, ["parameter", *self.parameters]))
        lines = [f"{'parameter':{width}}  {'path':32}{'kB held':>10}{'ms':>8}{'error':>10}"]
        lines += [
            f"{name:{width}}  {r.path:32}{r.bytes / 1e3:10.0f}{r.seconds * 1e3:8.2f}{r.error:10.1e}"
            for name, r in self.parameters.items()
        ]
        verdict = "matches" if self.ok else "DOES NOT MATCH"
        return "\n".join(
            [*lines, f"The engine {verdict} the float64 loop: error {self.error:.1e}."]
        )


class _GroupedInFloat64(TorchFunctionMode):
    """torch's grouped product, which mixtures of experts use, has no float64 kernel."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch_internals.grouped_mm and [t.ndim for t in args[:2]] == [2, 3]:
            ends = (args[2] if len(args) > 2 else kwargs["offs"]).tolist()
            *shares, rest = args[0].tensor_split(ends)
            products = [share @ weight for share, weight in zip(shares, args[1], strict=True)]
            return torch.cat([*products, rest.new_zeros(len(rest), args[1].shape[2])])
        return func(*args, **kwargs)


def _held_bytes(term: Any) -> int:
    values = [getattr(term, field.name) for field in fields(term)]
    inner = sum(_held_bytes(value) for value in values if isinstance(value, Term))
    return inner + sum(value.nbytes for value in values if isinstance(value, Tensor))


def _without_randomness(model: nn.Module, run: Callable[[nn.Module], Any]) -> nn.Module:
    """Dropout would draw other masks in the loop, so a model with any is checked in eval mode."""
    with torch.random.fork_rng():
        first, second = run(copy.deepcopy(model)), run(copy.deepcopy(model))
    return model if torch.equal(first, second) else model.eval()


@true_float32()
def verify(
    model: nn.Module,
    loss_fn: Callable[[nn.Module, Any], Tensor],
    batch: Any,
    *,
    max_grad_norm: float | None = None,
    loss_reduction: str = "mean",
    batch_first: bool = True,
) -> Verification:
    """Compares the engine's clipped sum with one example at a time in float64, on copies.

    TF32 is off meanwhile, since its rounding would hide a small error.

    Args:
        model: The module to check.
        loss_fn: From (model, batch) to the batch's loss. A criterion such as F.cross_entropy may
            stand in for it, with batch = (inputs, targets).
        batch: Every tensor has one row for each example.
        max_grad_norm: By default the median norm, so that half are clipped.
        loss_reduction: Whether the loss is the "mean" or the "sum" over the examples.
        batch_first: False if the batch is the second dimension of the first input.

    Returns:
        A report with `ok`, which prints each parameter's path, memory, time and error.

    Raises:
        PrivacyError: The engine refuses the model or the loss.
    """
    if (
        isinstance(loss_fn, nn.Module)
        or getattr(loss_fn, "__module__", "") == "torch.nn.functional"
    ):
        criterion = loss_fn
        loss_fn = lambda net, pair: criterion(net(pair[0]), pair[1])  # noqa: E731
    ModuleValidator.validate(model, strict=True)
    model = copy.deepcopy(getattr(model, "_orig_mod", model))
    model = _without_randomness(model, lambda net: loss_fn(net, batch))
    exact = copy.deepcopy(model).double()
    names: dict[Tensor, str] = {p: name for name, p in model.named_parameters() if p.requires_grad}
    twins: list[Tensor] = [p for p in exact.parameters() if p.requires_grad]
    if not names or not tensors(batch):
        raise ValueError("verify needs a trainable parameter in model and a tensor in batch")

    def axis(tensor: Tensor) -> int:
        return 0 if batch_first or tensor.ndim < 2 else 1

    def gradient(row: int) -> list[Tensor]:
        def pick(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            leaf = leaf.narrow(axis(leaf), row, 1)
            return leaf.double() if leaf.is_floating_point() else leaf

        with _GroupedInFloat64():
            loss = loss_fn(exact, map_leaves(pick, batch))
        grads = parameter_gradients(twins, [(loss, None)])
        return [torch.zeros_like(p) if g is None else g for p, g in zip(twins, grads, strict=True)]

    rows = range(tensors(batch)[0].shape[axis(tensors(batch)[0])])
    norms = torch.stack([nn.utils.get_total_norm(gradient(row)) for row in rows])
    bound = max_grad_norm or norms.nanmedian().item() or 1.0
    expected = [torch.zeros_like(p) for p in twins]
    for row in rows:  # a second time, since all the gradients at once might not fit
        if norms[row].isfinite():
            factor = (bound / norms[row]).clamp(max=1).item()
            for total, part in zip(expected, gradient(row), strict=True):
                total.add_(part, alpha=factor)

    sums: dict[Tensor, Tensor] = {}
    reports = {name: ParameterReport() for name in names.values()}

    class Reporter(GradientConsumer):
        def add(self, gradients: Gradients) -> None:
            settle(gradients.doubts)
            for parameter, _, term in gradients.entries:
                report, start = reports[names[parameter]], time.perf_counter()
                term.weighted_sum(Weights(term.sq_norms().clamp(0, 1), None)).sum().item()
                report.seconds += time.perf_counter() - start
                report.path, report.bytes = term.path, max(report.bytes, _held_bytes(term))
            if gradients.entries:
                (weights,) = example_weights(gradients, FlatClipping(), bound)
                add_weighted(sums, gradients.entries, weights)

    PrivateModel(model, Reporter(), loss_reduction=loss_reduction, batch_first=batch_first)
    loss = loss_fn(model, batch)
    rough = isinstance(loss, Tracked) and Trace([loss], None).half_precision
    loss.backward()
    size = nn.utils.get_total_norm(expected).item() or 1.0
    for (parameter, name), truth in zip(names.items(), expected, strict=True):
        reports[name].error = (sums.get(parameter, 0) - truth).norm().item() / size
    error = sum(report.error**2 for report in reports.values()) ** 0.5
    dtypes = {p.dtype for p in names}
    rough = rough or not dtypes.isdisjoint(HALVES)
    return Verification(
        error,
        VERIFY_HALF if rough else VERIFY_SINGLE if torch.float32 in dtypes else VERIFY_DOUBLE,
        reports,
    )
