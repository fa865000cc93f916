from torch import Tensor

from .._checks import class_indices


def _deviations(x: Tensor) -> Tensor:
    shifted = x.double() - x[0]  # or a large mean's rounding would swamp them
    return shifted - shifted.mean(0)


def covariance(a: Tensor, b: Tensor) -> Tensor:
    return (_deviations(a) * _deviations(b)).sum() / len(a)


def centred(x: Tensor, grad: Tensor, out: Tensor) -> None:
    out.copy_(_deviations(x) * (grad.double() / len(x)))


def label_covariance(logits: Tensor, labels: Tensor) -> Tensor:
    labels = class_indices(labels, logits.shape[1])
    present, sizes = labels.unique(return_counts=True)
    gaps = logits.double().gather(1, labels[:, None]) - logits[:, present]
    return (gaps @ sizes.double()).sum() / len(labels) ** 2
