from torch import Tensor

from .._checks import class_indices
from .._native import run


def covariance(a: Tensor, b: Tensor) -> float:
    return run("covariance", a, b)


def centred(x: Tensor, grad: Tensor, out: Tensor) -> None:
    run("centred", x, grad.item() / x.shape[0], out)


def label_covariance(logits: Tensor, labels: Tensor) -> float:
    return run("label_covariance", logits, class_indices(labels, logits.shape[1]))
