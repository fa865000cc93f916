"""Linear maps that are fitted in one go. Each function returns a weight and a bias."""

import torch
import torch.nn.functional as F
from torch import Tensor

RIDGE = 1e-2
Affine = tuple[Tensor, Tensor]


def _on_raw(weight: Tensor, bias: Tensor, mean: Tensor, scale: Tensor) -> Affine:
    unscaled = weight.detach() / scale
    return unscaled, bias.detach() - unscaled @ mean


def _statistics(features: Tensor) -> Affine:
    """A feature that hardly varies must not get a huge weight, since training will move it."""
    scale = features.std(0, correction=0)
    return features.mean(0), scale.clamp(min=0.1 * scale.mean().item() + 1e-6)


def logistic(features: Tensor, labels: Tensor, classes: int) -> Affine:
    mean, scale = _statistics(features)
    standard = (features - mean) / scale
    weight, bias = (
        features.new_zeros(shape, requires_grad=True)
        for shape in ((classes, len(mean)), (classes,))
    )
    solver = torch.optim.LBFGS([weight, bias], max_iter=30, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        solver.zero_grad()
        loss = F.cross_entropy(F.linear(standard, weight, bias), labels)
        (loss := loss + RIDGE / 2 * weight.square().sum()).backward()
        return loss

    solver.step(objective)
    return _on_raw(weight, bias, mean, scale)


def least_squares(features: Tensor, targets: Tensor) -> Affine:
    mean, scale = _statistics(features)
    standard = (features - mean) / scale
    gram = standard.T @ standard / len(standard)
    gram.diagonal().add_(10 * RIDGE)
    weight = torch.linalg.solve(gram, standard.T @ targets / len(standard)).T
    return _on_raw(weight, targets.mean(0), mean, scale)


def principal(features: Tensor, count: int) -> Affine:
    """Of [B, ..., C], onto the leading components, scaled together to a mean variance of 1. Each
    place has its own bias, since what all examples share there teaches nothing."""
    centred = (features - (mean := features.mean(0))).flatten(0, -2)
    variances, axes = torch.linalg.eigh(centred.T @ centred / len(centred))
    weight = axes[:, -count:].T / (variances[-count:].mean().sqrt() + 1e-12)
    return weight, -mean @ weight.T
