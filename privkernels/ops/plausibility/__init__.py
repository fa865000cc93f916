"""PD-SGD's test: how many batches' gradients could have produced a noised gradient."""

from types import ModuleType

import torch
from torch import Tensor

from .. import _checks as check
from .. import _trees
from .._checks import Number
from .._dispatch import define, kernels, pattern
from .._trees import Tree
from .reference import COUNTINGS


def _distances(x: Tensor, y: Tensor) -> Tensor:
    check.floats("x", x, x.device, "[n, P]")
    check.floats("y", y, x.device, "[m, P]")
    if x.shape[1] != y.shape[1]:
        raise ValueError(f"x has {x.shape[1]} columns but y has {y.shape[1]}")
    return x.new_empty((x.shape[0], y.shape[0]), dtype=torch.float64)


def _run_distances(x: Tensor, y: Tensor) -> Tensor:
    out = _distances(x, y)
    if not x.numel() or not y.numel():
        return out.zero_()
    kernels(__name__, x.device).pairwise_sqdist(x, y, out)
    return out


def _ratios(noisy: list[Tensor], seed: list[Tensor], others: list[Tensor], *_: object) -> Tensor:
    count = check.batch("others", others, "[m, ...]")
    for name, parts in (("noisy", noisy), ("seed", seed)):
        if len(parts) != len(others):
            raise ValueError(f"{name} has {len(parts)} tensors but others has {len(others)}")
        for part, other in zip(parts, others, strict=True):
            check.floats(name, part, other.device)
            if part.shape != other.shape[1:]:
                raise ValueError(
                    f"{name} has shape {list(part.shape)}, but each row of others has "
                    f"{list(other.shape[1:])}"
                )
    return others[0].new_empty(count, dtype=torch.float64)


def _run_ratios(
    noisy: list[Tensor], seed: list[Tensor], others: list[Tensor], sigma: float
) -> Tensor:
    check.positive("sigma", sigma)
    out = _ratios(noisy, seed, others)
    if out.numel():
        backend = kernels(__name__, out.device, dtype=others[0].dtype)
        backend.log_ratios(noisy, seed, others, sigma, out)
    return out


def _check_counting(gamma: float, counting: str, offset: float | None) -> None:
    if not gamma > 0:
        raise ValueError(f"gamma must be positive, not {gamma}")
    check.one_of("counting", counting, COUNTINGS)
    if counting == "bins" and (offset is None or not 0 <= offset < 1):
        raise ValueError(f"offset must be a fresh secret draw from [0, 1) for bins, not {offset}")


def _run_count(
    noisy: list[Tensor],
    seed: list[Tensor],
    others: list[Tensor],
    sigma: float,
    gamma: float,
    counting: str,
    offset: float | None,
) -> Tensor:
    _check_counting(gamma, counting, offset)
    ratios = _run_ratios(noisy, seed, others, sigma)
    backend = kernels(__name__, ratios.device, dtype=others[0].dtype)
    # An infinite gamma must still leave out infinite ratios.
    return backend.count_similar(ratios, min(gamma, 1e300), counting, offset or 0.0)


_GRADIENTS = "Tensor[] noisy, Tensor[] seed, Tensor[] others, Tensor sigma"
_distances_op = define("pairwise_sqdist(Tensor x, Tensor y) -> Tensor", _run_distances, _distances)
_ratios_op = define(
    f"plausibility_log_ratios({_GRADIENTS}) -> Tensor", _run_ratios, _ratios, numbers=["sigma"]
)
_count_op = define(
    f"plausible_count({_GRADIENTS}, Tensor gamma, str counting, Tensor? offset) -> Tensor",
    _run_count,
    lambda *args: _ratios(*args).new_empty((), dtype=torch.int64),
    numbers=["sigma", "gamma", "offset"],
)


def _gradients(noisy: Tree, seed: Tree, others: Tree, sigma: Number) -> tuple[object, ...]:
    others = _trees.listed(others)
    return (
        _trees.tensors("noisy", _trees.aligned("noisy", noisy, "others", others)),
        _trees.tensors("seed", _trees.aligned("seed", seed, "others", others)),
        _trees.tensors("others", others),
        check.operand("sigma", sigma),
    )


def pairwise_sqdist(x: Tensor, y: Tensor) -> Tensor:
    """Squared Euclidean distances, summed from differences.

    Args:
        x: [n, P].
        y: [m, P].

    Returns:
        float64 [n, m].

    Raises:
        ValueError: A shape or a value is wrong.
        TypeError: A dtype is wrong.
    """
    return _distances_op(check.tensor("x", x), check.tensor("y", y))


def plausibility_log_ratios(noisy: Tree, seed: Tree, others: Tree, sigma: Number) -> Tensor:
    """ln N(noisy; seed, σ²) - ln N(noisy; others[i], σ²) for each i, as float64 [m].

    Shapes are [P], [P] and [m, P], or pytrees with one [...], [...] and [m, ...] per parameter.

    Args:
        noisy: The noised seed gradient.
        seed: The seed batch's gradient.
        others: The other batches' gradients.
        sigma: The noise's standard deviation.

    Raises:
        ValueError: A shape or a value is wrong.
        TypeError: A dtype is wrong.
    """
    return _ratios_op(*_gradients(noisy, seed, others, sigma))


def plausible_count(
    noisy: Tree,
    seed: Tree,
    others: Tree,
    sigma: Number,
    gamma: Number,
    *,
    counting: str = "simple",
    offset: Number | None = None,
) -> Tensor:
    """How many batches, the seed included, explain `noisy` alike, as an int64 scalar.

    With L the log ratios, "simple" counts |L| <= gamma, "bins" counts floor(L / gamma + offset) = 0
    and "clique" is the largest set with the seed in it whose ratios span at most gamma. A
    non-finite ratio never counts.

    Args:
        noisy: The noised seed gradient.
        seed: The seed batch's gradient. Shapes are as for `plausibility_log_ratios`.
        others: The other batches' gradients.
        sigma: The noise's standard deviation.
        gamma: The width of similarity.
        counting: "simple", "bins" or "clique".
        offset: For bins: from [0, 1), drawn afresh and in secret.

    Raises:
        ValueError: A shape or a value is wrong.
        TypeError: A dtype is wrong.
    """
    check.one_of("counting", counting, COUNTINGS)
    return _count_op(
        *_gradients(noisy, seed, others, sigma),
        check.operand("gamma", gamma),
        counting,
        None if offset is None else check.operand("offset", offset),
    )


def exercise(backend: ModuleType, device: torch.device) -> list[Tensor]:
    x = pattern(7, 150, device=device)
    distances = x.new_empty((7, 5), dtype=torch.float64)
    ratios = x.new_empty(5, dtype=torch.float64)
    backend.pairwise_sqdist(x, x[2:], distances)
    backend.log_ratios([x[0]], [x[1]], [x[2:]], 2.0, ratios)
    steps = torch.arange(-3.0, 4.0, dtype=torch.float64, device=device)
    counts = [backend.count_similar(steps.clone(), 1.5, each, 0.25) for each in COUNTINGS]
    return [distances, ratios, *counts]
