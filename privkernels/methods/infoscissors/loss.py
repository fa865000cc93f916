"""InfoScissors' loss, for any training loop."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...models.blocks import evaluating
from ...models.split import SplitModel
from ...ops import _checks as check
from ...ops import club_categorical, club_gaussian
from ...ops._gpu.capture import step_within_loss
from .variational import Adversary, Generator, LabelGuesser

USUAL_FAN_IN = 720
Negatives = tuple[Tensor, Tensor] | None


def _frozen(module: nn.Module, *inputs: Tensor) -> Tensor:
    weights = {name: p.detach() for name, p in module.named_parameters()}
    return torch.func.functional_call(module, weights, inputs)


class InfoScissorsLoss(nn.Module):
    """Runs a split model on a batch, fits the variational models to it, and returns a loss.

    Its backward gives the classifier the gradient of cross-entropy; the encoder that of (1 - λd -
    λl) · cross-entropy + λl · label bound; and the head that plus λd · input bound + λs · SSIM. The
    variational models have their own optimizer, whose state is in `state_dict()`. It is an
    empirical defence.

    Args:
        split: The model.
        lambda_d: λd, the weight of the bound on what the head's output tells of the input.
        lambda_l: λl, likewise for the encoder's output and the label.
        lambda_s: λs, our addition: the weight of the SSIM that a convolutional decoder reaches.
        reduction: "mean" or "sum" of the input bound over the pixels.
        steps: Updates of the variational models on each batch.
        lr: The learning rate of the variational models.
        clamp: Count a negative estimate as zero.
        standardise: Have the variational models standardise what they see.

    Raises:
        ValueError: A weight is negative, or λd + λl is 1 or more.
    """

    def __init__(
        self,
        split: SplitModel,
        *,
        lambda_d: float,
        lambda_l: float,
        lambda_s: float = 0.0,
        reduction: str = "mean",
        steps: int = 1,
        lr: float = 3e-3,
        clamp: bool = True,
        standardise: bool = True,
    ) -> None:
        super().__init__()
        check.non_negative("lambda_d", lambda_d)
        check.non_negative("lambda_l", lambda_l)
        check.non_negative("lambda_s", lambda_s)
        if lambda_d + lambda_l >= 1:
            raise ValueError(f"lambda_d + lambda_l must be under 1, not {lambda_d + lambda_l:g}")
        check.one_of("reduction", reduction, ("mean", "sum"))
        check.positive("steps", steps)
        self._split = (split,)  # in a tuple, so that its weights are not this module's
        self.lambda_d, self.lambda_l, self._steps, self._clamp = lambda_d, lambda_l, steps, clamp
        self._together: Any = lambda *rows: rows  # replaced to gather all ranks' rows
        x, r, z = split._crossing()
        with evaluating(split), torch.no_grad():
            classes = split.classifier(z.clone()).shape[1]
        self._scale = 1 / x[0].numel() if reduction == "mean" else 1.0
        self.generator, self.guesser = Generator(r, x).to(r), LabelGuesser(z, classes).to(z)
        # A decoder that lags is merely fooled. Adam moves its output in proportion to
        # its fan-in, so a narrow one needs, and bears, a higher rate.
        fan_in = next(self.generator.parameters())[0].numel()
        groups: list[dict[str, Any]] = [
            {"params": self.generator.parameters(), "lr": lr * USUAL_FAN_IN / fan_in},
            {"params": self.guesser.parameters()},
        ]
        self.lambda_s, self.adversary = lambda_s, None
        if lambda_s:
            if x.ndim != 4:
                raise ValueError("lambda_s weighs SSIM, which needs images")
            self.adversary = Adversary(r, x).to(r)
            groups.append({"params": self.adversary.parameters()})
        for attacker in () if standardise else self.children():
            attacker.standardised = lambda features: features  # type: ignore[assignment]
        self._optimizer = torch.optim.Adam(groups, lr, fused=True)

    def forward(self, x: Tensor, labels: Tensor, negatives: Negatives = None) -> Tensor:
        """The scalar loss of inputs `x` [B, ...] and `labels` [B].

        `negatives` are inputs and labels that are sampled independently of the batch, one for each
        example. Without them, all pairs of the batch serve.
        """
        if negatives and (negatives[0].shape, negatives[1].shape) != (x.shape, labels.shape):
            raise ValueError("negatives must have the shapes of x and labels")
        (split,) = self._split
        r = split.head(x.clone())
        z = split.encoder(r.clone())
        if self.training and torch.is_grad_enabled():
            self._fit(x.detach(), r.detach(), z.detach(), labels)
        passed = z.clone()
        if passed.requires_grad:  # the classifier keeps the full gradient
            passed.register_hook(lambda grad: grad * (1 - self.lambda_d - self.lambda_l))
        loss = F.cross_entropy(split.classifier(passed).to(x.dtype), labels)
        if self.lambda_d:
            bound = self._input_bound(_frozen(self.generator, r), x.detach(), negatives)
            loss = loss + self.lambda_d * self._clamped(self._scale * bound)
        if self.lambda_l:
            bound = self._label_bound(_frozen(self.guesser, z), labels, negatives)
            loss = loss + self.lambda_l * self._clamped(bound)
        if self.adversary:
            loss = loss + self.lambda_s * _frozen(self.adversary, r, x.detach()).mean()
        return loss

    def _fit(self, x: Tensor, r: Tensor, z: Tensor, labels: Tensor) -> None:
        for _ in range(self._steps if self.lambda_d or self.lambda_l or self.lambda_s else 0):
            self._optimizer.zero_grad()
            if self.lambda_d:
                misfit = (self.generator(r) - x).square().sum() / (2 * len(x))
                (self._scale * misfit).backward()
            if self.lambda_l:
                F.cross_entropy(self.guesser(z), labels).backward()
            if self.adversary:
                (-self.adversary(r, x).mean()).backward()
            step_within_loss(self._optimizer)
            torch.clear_autocast_cache()  # it holds the weights from before the step

    def _clamped(self, bound: Tensor) -> Tensor:
        """Mutual information is never negative: such an estimate only shows that q is fooled."""
        return bound.clamp(min=0) if self._clamp else bound

    def _input_bound(self, means: Tensor, x: Tensor, negatives: Negatives) -> Tensor:
        if negatives is None:
            return club_gaussian(*self._together(means, x))
        terms = (x - negatives[0]) * (means - (x + negatives[0]) / 2)
        return self._together(terms.flatten(1).sum(1))[0].mean()

    def _label_bound(self, logits: Tensor, y: Tensor, negatives: Negatives) -> Tensor:
        if negatives is None:
            return club_categorical(*self._together(logits, y))
        terms = logits.gather(1, y[:, None]) - logits.gather(1, negatives[1][:, None])
        return self._together(terms)[0].mean()

    def get_extra_state(self) -> Any:
        return self._optimizer.state_dict()

    def set_extra_state(self, state: Any) -> None:
        self._optimizer.load_state_dict(state)
