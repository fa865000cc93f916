"""Follows a private model's outputs through the user's loss, to check it and run backward."""

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import PrivacyError
from . import divisors
from .interceptor import mutates, results
from .passes import Pass
from .plan import Func, name_of
from .trees import operands

_BACKWARD = {Tensor.backward, torch.autograd.backward}
_PRODUCTS = {torch.mul, Tensor.mul, Tensor.mul_, Tensor.__mul__, Tensor.__rmul__, Tensor.__imul__}
_LOSSES = {"cross_entropy", "nll_loss", "mse_loss", "l1_loss", "binary_cross_entropy_with_logits"}
_SHAPING = {"view", "reshape", "flatten", "squeeze", "contiguous", "float", "to", "__getitem__"}
_LINEAR = {"add", "add_", "sub", "neg", "mul", "div", "div_", "mean", "sum"}

# Stands in for GradScaler's scale. That one changes when a gradient overflows, which would leak.
FIXED_SCALE = 1024.0


class Trail(NamedTuple):
    """How a tensor came from the model's outputs."""

    passes: tuple[Pass, ...]
    used: frozenset[int]  # which outputs
    unusual: frozenset[str] = frozenset()  # operations that could couple examples
    ragged: bool = False  # its length depends on the data
    reduction: str | None = None  # "mean" or "sum", where that is plain to see
    unscaled: Tensor | None = None  # this loss before its product with a scalar tensor


class Tracked(Tensor):
    """Behaves as a plain tensor. Only results that still require grad stay tracked."""

    _trail: Trail

    @classmethod
    def __torch_function__(cls, func: Func, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func in _BACKWARD:
                return _backward(*args, **kwargs)
            result = func(*args, **kwargs)
            outputs = [t for t in results(func, args, result) if t.grad_fn is not None]
            if outputs:
                trail = _extend(func, args, kwargs, outputs[0])
                for output in outputs:
                    track(output, trail)
            return result

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        with torch._C.DisableTorchFunctionSubclass():
            return repr(self.as_subclass(Tensor))

    def __format__(self, spec: str) -> str:
        return format(self.detach(), spec) if self.ndim == 0 else repr(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)


def track(tensor: Tensor, trail: Trail) -> None:
    if type(tensor) in (Tensor, Tracked):
        tensor.__class__ = Tracked  # in place, so that outputs need not be rebuilt
        tensor._trail = trail  # type: ignore[attr-defined]


def _extend(func: Func, args: Any, kwargs: Any, result: Tensor) -> Trail:
    tensors, name = operands(*args, *kwargs.values()), name_of(func)
    trails = [t._trail for t in tensors if isinstance(t, Tracked)]
    # Two passes are enough to refuse by; keeping all would grow with a running total.
    passes = tuple(dict.fromkeys(p for trail in trails for p in trail.passes))[-2:]
    scalar = result.ndim == 0
    reduces = scalar and any(t.ndim for t in tensors)
    reduction = (name if name in ("mean", "sum") else kwargs.get("reduction")) if reduces else None
    masked = name in ("__getitem__", "masked_select") and any(
        t.dtype == torch.bool for t in tensors
    )
    ragged = masked or any(trail.ragged for trail in trails)
    constant = any(t.ndim == 0 and not t.requires_grad for t in tensors)
    scaled = scalar and constant and func in _PRODUCTS and not mutates(func)

    divisors.check(func, args, kwargs, result, passes[-1].ledger)
    if ragged and reduction == "mean":
        divisors.forbid(result, "the loss is a mean over terms that a mask picked from the batch")
    rescales = func in _PRODUCTS or (func in divisors.DIVISIONS and not scalar)
    if (constant and rescales and not scaled) or any(t.unscaled is not None for t in trails):
        divisors.forbid(result, _SCALED)
    if func in divisors.DIVISIONS and trails[0].reduction == "sum":
        _check_count(result, args[-1], passes[-1])

    unusual = frozenset().union(*(trail.unusual for trail in trails))
    linear = scalar and name in _LINEAR and (len(trails) == 1 or name[:3] in ("add", "sub"))
    if not (linear or name in _SHAPING or name in _LOSSES):
        unusual |= {name}
    # After an earlier partial reduction, the last one may not be the one over the batch.
    if unusual & ({"mean", "div"} if reduction == "sum" else {"mean", "div", "sum", "mul"}):
        reduction = None
    used = frozenset().union(*(trail.used for trail in trails))
    unscaled = next(t for t in tensors if t.requires_grad) if scaled else None
    return Trail(passes, used, unusual, ragged and not reduces, reduction, unscaled)


def _check_count(result: Tensor, divisor: Any, forward: Pass) -> None:
    """A mean written as a sum over a number: that number must be in proportion to the batch."""
    rows, mean = forward.ledger.rows, forward.loss_reduction == "mean"
    if mean and rows and isinstance(divisor, int | float) and divisor % rows:
        divisors.forbid(result, f"a sum over {rows} examples is divided by {divisor}")


_SCALED = (
    "the loss is scaled by a tensor, which may count the batch's data (if it is a constant, "
    "make it a Python number; only GradScaler may scale the final loss)"
)


def _backward(roots: Any, *args: Any, **kwargs: Any) -> None:
    """Takes the arguments of Tensor.backward or torch.autograd.backward."""
    losses = operands(roots)
    seeds = args[0] if args else kwargs.get("gradient", kwargs.get("grad_tensors"))
    if kwargs.get("create_graph") or kwargs.get("inputs"):
        raise PrivacyError("backward() of a private loss takes neither create_graph nor inputs")
    trails = [loss._trail for loss in losses if isinstance(loss, Tracked)]
    passes = {p for trail in trails for p in trail.passes}
    if len(passes) > 1:
        raise PrivacyError(
            "the loss uses two forward passes, and their rows may belong to the same records: call "
            "backward() after each, pass both inputs to one call, or use augmentation_multiplicity"
        )
    (forward,), trail, scale = passes, trails[0], None
    if trail.unscaled is not None and len(losses) == 1 and seeds is None:
        losses, scale = [trail.unscaled], FIXED_SCALE
        seeds, trail = torch.full_like(losses[0], scale), trail.unscaled._trail  # type: ignore[attr-defined]
        forward.scaling_doubt = f"{_SCALED}. {divisors.REMEDY}"
    if trail.reduction in ("mean", "sum") and trail.reduction != forward.loss_reduction:
        warnings.warn(
            f"the loss looks like a {trail.reduction} over the batch, but loss_reduction is "
            f"{forward.loss_reduction!r}. The guarantee does not hold unless the two agree.",
            stacklevel=4,
        )
    if trail.unusual and losses[0].ndim == 0:
        forward.check_separable(losses[0], trail.used, trail.unusual)
    forward.backward(losses, seeds, scale or 1.0)
