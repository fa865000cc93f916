"""The definitions of CKA's estimators and of CMI, for float64."""

import math

import torch

FORMS = [(kernel, unbiased) for kernel in ("linear", "rbf") for unbiased in (True, False)]


def hsic(k, other, unbiased):
    """The estimators in their trace forms, which centre nothing."""
    n = len(k)
    if not unbiased:
        h = torch.eye(n, dtype=torch.float64) - 1 / torch.tensor(n, dtype=torch.float64)
        return (k @ h @ other @ h).trace()
    k, other = k - k.diag().diag(), other - other.diag().diag()
    cross = k.sum() * other.sum() / ((n - 1) * (n - 2)) - 2 * (k @ other).sum() / (n - 2)
    return ((k @ other).trace() + cross) / (n * (n - 3))


def cmi(logits, labels, powers, omega, log_centroids=None):
    total = 0
    for y in labels.unique():
        rows, means = logits[labels == y], []
        for i, power in enumerate(powers.double()):
            log_p = (power * rows).log_softmax(1)
            own = log_p.logsumexp(0) - math.log(len(rows))
            log_q = own if log_centroids is None else log_centroids[y, i].double()
            means.append((log_p.exp() * (log_p - log_q)).sum(1).mean())
        smooth_max = ((omega * torch.stack(means)).logsumexp(0) - math.log(len(powers))) / omega
        total = total + smooth_max * len(rows) / len(labels)
    return total
