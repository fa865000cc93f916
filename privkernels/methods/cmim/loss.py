"""CMIM's loss, for any training loop."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...ops import _checks as check
from ...ops import power_cmi
from ...runtime.transfer import sent

PIECE = 2**22  # probabilities formed at once while updating centroids


class _Precomputed(torch.autograd.Function):
    """Takes the gradient now, so that the centroids may move before backward runs."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, term: Any) -> Tensor:
        with torch.enable_grad():
            value = term(leaf := logits.detach().requires_grad_())
        ctx.save_for_backward(*torch.autograd.grad(value, leaf))
        return value.detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.saved_tensors[0], None


class CMIMLoss(nn.Module):
    """Cross-entropy plus `weight` times `ops.power_cmi` at the powers β/N, 2β/N, ..., β.

    In training mode each call also moves the centroids, after the loss. They are buffers, so move
    and save this module with the model.

    Args:
        classes: C, the number of logits.
        weight: λ.
        beta: β, the largest power, or inverse temperature.
        powers: N.
        omega: ω, the sharpness of the maximum over the powers.
        momentum: The momentum of the centroids' moving average.

    Raises:
        ValueError: A setting is out of range.
    """

    log_centroids: Tensor
    seen: Tensor

    def __init__(
        self,
        classes: int,
        *,
        weight: float = 3.0,
        beta: float = 1.0,
        powers: int = 50,
        omega: float = 25.0,
        momentum: float = 0.9,
    ) -> None:
        super().__init__()
        check.non_negative("weight", weight)
        check.positive("classes", classes)
        check.positive("beta", beta)
        check.positive("powers", powers)
        check.positive("omega", omega)
        if not 0 <= momentum <= 1:
            raise ValueError(f"momentum must be from 0 to 1, not {momentum}")
        self.weight, self.omega, self.momentum = weight, omega, momentum
        self._powers = (
            torch.arange(1, powers + 1, dtype=torch.float64, device="cpu") * beta / powers
        )
        uniform = torch.zeros(classes).log_softmax(0).expand(classes, powers, classes)
        self.register_buffer("log_centroids", uniform.clone())
        self.register_buffer("seen", torch.zeros(classes, dtype=torch.bool))

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The scalar loss of `logits` [B, C] and `labels` [B]."""
        labels = self._checked(logits, labels)
        if self.training and (new := ~self.seen[labels]).any():
            self.update(logits[new], labels[new])

        def term(z: Tensor) -> Tensor:
            centroids = self.log_centroids
            return power_cmi(z, labels, self._powers, omega=self.omega, log_centroids=centroids)

        needs_gradient = torch.is_grad_enabled() and logits.requires_grad
        cmi = _Precomputed.apply(logits, term) if needs_gradient else term(logits)
        if self.training and self.momentum < 1:
            self.update(logits, labels, self.momentum)
        return F.cross_entropy(logits.to(cmi.dtype), labels) + self.weight * cmi

    @torch.no_grad()
    def update(self, logits: Tensor, labels: Tensor, momentum: float = 0.0) -> None:
        """Moves these classes' centroids towards these examples' means; by default all the way."""
        labels = self._checked(logits, labels)
        centroids = self.log_centroids
        # Finding the distinct labels would wait for a GPU. A class that comes twice moves alike.
        few = len(centroids) <= len(labels)
        present = torch.arange(len(centroids), device=labels.device) if few else labels
        members = present[:, None] == labels
        shares = (members / members.sum(1, keepdim=True)).to(centroids.dtype)
        kept = (momentum * self.seen[present]).to(centroids.dtype)[:, None, None]
        logits, powers = logits.to(centroids.dtype)[:, None], sent(self._powers, logits.device)
        powers = powers.to(centroids.dtype)[:, None]
        # An overflowed batch, which a gradient scaler skips, must not spoil the centroids.
        moves = logits.amax(2).isfinite().all() & members.any(1)
        width = max(1, PIECE // logits.numel())
        with torch.autocast(logits.device.type, enabled=False):
            for start in range(0, len(powers), width):
                part = slice(start, start + width)
                means = torch.tensordot(shares, (powers[part] * logits).softmax(2), 1)
                old = centroids[present, part]
                moved = means.lerp_(old.exp(), kept).clamp_(min=1e-37).log_()
                centroids[present, part] = moved.where(moves[:, None, None], old)
        self.seen[present] |= moves

    def _checked(self, logits: Tensor, labels: Tensor) -> Tensor:
        classes = len(self.seen)
        if logits.ndim != 2 or logits.shape[1] != classes or not len(logits):
            raise ValueError(f"logits must have shape [B, {classes}], not {list(logits.shape)}")
        if logits.device != self.seen.device:
            raise ValueError(f"logits is on {logits.device}: move the loss there with .to()")
        check.labels(labels, logits)
        return check.kernel_indices(labels, classes)
