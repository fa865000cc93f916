"""Wraps an optimizer so that it steps on the noised sum of clipped gradients."""

import warnings
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._ranks import ALONE, Ranks
from ..ops import _checks as check
from ..ops.noise import NoiseStream, noise_and_scale_
from .accounting import Accountant
from .clipping import AutomaticClipping, FlatClipping, add_clipped
from .errors import PrivacyError
from .heap import keep_freed_memory
from .per_example.divisors import settle
from .per_example.passes import Gradients
from .per_example.private_model import PrivateModel
from .sampling import Draws


def is_sharded(module: nn.Module) -> bool:
    """Asked without importing FSDP, which takes a second."""
    return any(type(part).__name__.startswith("FSDP") for part in module.modules())


class _Batch:
    """What has been gathered since the last step."""

    def __init__(self) -> None:
        self.sums: dict[Tensor, Tensor] = {}
        self.examples = 0
        self.bound = 0.0  # the largest that any of its examples was clipped to
        self.draw: int | None = None
        self.doubts: list[tuple[Tensor, str]] = []
        self.scaling_doubt: str | None = None
        self.refusal: PrivacyError | None = None


class DPOptimizer(Optimizer):
    """`noise_multiplier` and `max_grad_norm` may be changed between steps."""

    _step_supports_amp_scaling = True  # GradScaler must neither unscale nor skip

    def __init__(
        self,
        optimizer: Optimizer,
        module: nn.Module,
        *,
        noise_multiplier: float,
        max_grad_norm: float,
        expected_batch_size: float,
        clipping: FlatClipping,
        accountant: Accountant,
        stream: NoiseStream,
        draws: Draws | None,
        ranks: Ranks = ALONE,
        **model_options: Any,
    ) -> None:
        self.original_optimizer = optimizer
        self.noise_multiplier, self.max_grad_norm = noise_multiplier, max_grad_norm
        self.expected_batch_size = expected_batch_size
        self._clipping, self._accountant, self._stream, self._draws = (
            clipping,
            accountant,
            stream,
            draws,
        )
        self._batch = _Batch()
        self._skips: deque[bool] = deque()
        self._mid_batch = False
        self._check_settings()
        if any(p.is_cpu for p in module.parameters()):
            keep_freed_memory()
        self._ranks, self._sharded = ranks, None
        if is_sharded(module):
            from .sharded import ShardedModel

            if type(clipping) not in (FlatClipping, AutomaticClipping):
                raise PrivacyError("a sharded model takes flat or automatic clipping only")
            self._sharded = ShardedModel(module, self._accumulate, ranks, **model_options)
        self._check_parameters(list(module.parameters()))
        self._model = self._sharded or PrivateModel(module, self._accumulate, **model_options)

    def __getattr__(self, name: str) -> Any:
        """param_groups, state, defaults and the hook tables are the wrapped optimizer's."""
        if name == "original_optimizer":
            raise AttributeError(name)
        return getattr(self.original_optimizer, name)

    def __repr__(self) -> str:
        return f"Private{self.original_optimizer!r}"

    def __reduce__(self) -> Any:
        raise TypeError("a private optimizer holds the noise key: save its state_dict() instead")

    def state_dict(self) -> dict[str, Any]:
        return self.original_optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.original_optimizer.load_state_dict(state_dict)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.original_optimizer.add_param_group(param_group)

    def signal_skip_step(self, do_skip: bool = True) -> None:
        """Makes a coming step() only end a micro-batch."""
        self._skips.append(do_skip)

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not self._mid_batch:
            self._reset()
        self.original_optimizer.zero_grad(set_to_none)

    def _reset(self) -> None:
        self._batch, self._mid_batch = _Batch(), False
        self._clipping.reset()

    def _abandon_batch(self) -> None:
        self._skips.clear()
        self._reset()

    def _check_settings(self) -> None:
        check.positive("max_grad_norm", check.number("max_grad_norm", self.max_grad_norm))
        check.non_negative(
            "noise_multiplier", check.number("noise_multiplier", self.noise_multiplier)
        )
        self._clipping.gradient_noise(self.noise_multiplier)

    def _check_parameters(self, in_module: list[Any]) -> None:
        known = set(map(id, in_module))
        if any(id(p) not in known for group in self.param_groups for p in group["params"]):
            raise PrivacyError(
                "the optimizer holds parameters that are not the module's: build it after "
                "replacing layers (as ModuleValidator.fix does), from module.parameters()"
            )

    def _accumulate(self, gradients: Gradients) -> None:
        batch = self._batch
        try:
            self._check_settings()
            self._check_draw(gradients.examples)
            settle([doubt for doubt in gradients.doubts if doubt[0].is_cpu])
        except PrivacyError as refusal:
            batch.refusal = refusal  # catching it must not let the step through
            raise
        batch.doubts += [doubt for doubt in gradients.doubts if not doubt[0].is_cpu]
        batch.examples += gradients.examples
        batch.bound = max(batch.bound, self.max_grad_norm)
        add = self._sharded.add_clipped if self._sharded else add_clipped
        add(batch.sums, gradients, self._clipping, self.max_grad_norm)
        if gradients.scaling_doubt:
            batch.scaling_doubt = gradients.scaling_doubt
            # GradScaler insists on having seen some gradient.
            held = (p for group in self.param_groups for p in group["params"] if p.requires_grad)
            smallest = min(held, key=Tensor.numel)
            smallest.grad = torch.zeros_like(smallest)

    def _check_draw(self, examples: int) -> None:
        if self._draws is None:
            return
        batch = self._batch
        if batch.draw not in (None, self._draws.count) and not self._mid_batch:
            raise PrivacyError(
                "two Poisson batches were accumulated before one step(), which the accounting does "
                "not cover: raise batch_size and use BatchMemoryManager"
            )
        batch.draw = self._draws.count
        if self._draws.sizes and batch.examples + examples > max(self._draws.sizes):
            raise self._wrong_size(batch.examples + examples)

    def _wrong_size(self, examples: int) -> PrivacyError:
        assert self._draws is not None
        return PrivacyError(
            f"the model saw {examples} examples in this step, but the Poisson batch had "
            f"{self._draws.sizes[-1]}. Pass each drawn example through the model exactly once, as "
            "one row (see BatchMemoryManager, batch_first and augmentation_multiplicity)."
        )

    def _was_drawn(self) -> bool:
        """Whether the examples are a Poisson batch that no step has used yet."""
        examples, draws = self._batch.examples, self._draws
        if draws and (examples in draws.sizes or not examples):
            if examples in draws.sizes:
                draws.sizes.remove(examples)
            return True
        if draws and draws.sizes:
            raise self._wrong_size(examples)
        if draws:
            warnings.warn(
                "this step's batch was not freshly drawn from the private data loader, so it is "
                "charged without amplification by sampling",
                stacklevel=3,
            )
        return False

    def _charge(self, drawn: bool) -> None:
        if drawn and self._draws:
            sigma, rate = self.noise_multiplier, self._draws.sample_rate
        else:
            # In a batch of fixed size one record replaces another, which doubles the sensitivity,
            # and nothing keeps a record from being in every rank's batch.
            sigma, rate = self.noise_multiplier / (2 * self._ranks.size), 1.0
        self._accountant.step(noise_multiplier=sigma, sample_rate=rate)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if self._batch.scaling_doubt and "found_inf" not in vars(self):
            self._batch.refusal = PrivacyError(self._batch.scaling_doubt)
        if self._skips and self._skips.popleft():
            self._mid_batch = True
            return loss
        try:
            self._privatise()
        finally:
            self._reset()
        self.original_optimizer.step()
        return loss

    @torch.no_grad()
    def _privatise(self) -> None:
        batch, everything = self._batch, self._model.survey()
        if batch.refusal:
            raise batch.refusal
        settle(batch.doubts)
        self._check_settings()
        self._check_parameters(everything)
        trainable = [p for p in everything if p.requires_grad]
        votes = self._ranks.table(
            self._was_drawn(),
            batch.bound,
            self._clipping.tally(batch.examples),
            self.noise_multiplier,
            self.max_grad_norm,
            len(trainable),
            self._draws.count if self._draws else 0,
        )
        if (votes[:, 3:] != votes[0, 3:]).any():
            raise PrivacyError(
                "the ranks differ in noise_multiplier, max_grad_norm, trainable parameters or "
                "the number of batches drawn: every rank must run the same loop"
            )
        self._charge(bool(votes[:, 0].all()))
        bound = float(votes[:, 1].max()) or self.max_grad_norm
        std = self._clipping.gradient_noise(self.noise_multiplier) * bound
        scale = 1 / self.expected_batch_size if self._model.loss_reduction == "mean" else 1.0
        noised = self._sharded.noised if self._sharded else partial(self._noised, trainable)
        grads = noised(batch.sums, std, scale, self._stream)
        for p in everything:
            p.grad = None
        for p, grad in zip(trainable, grads, strict=True):
            fits = (grad.dtype, grad.stride()) == (p.dtype, p.stride())
            p.grad = grad if fits else torch.empty_like(p).copy_(grad)
        self.max_grad_norm = self._clipping.next_bound(
            self.max_grad_norm, float(votes[:, 2].sum()), self.expected_batch_size, self._stream
        )

    def _noised(
        self,
        trainable: list[Tensor],
        sums: dict[Tensor, Tensor],
        std: float,
        scale: float,
        stream: NoiseStream,
    ) -> list[Tensor]:
        totals = [  # unused parameters get noise too
            sums[p] if p in sums else torch.zeros_like(p, dtype=check.compute_dtype(p))
            for p in trainable
        ]
        self._ranks.sum_(totals)
        # The ranks share the key, so each adds the one draw of noise to its copy of the one sum.
        noise_and_scale_(totals, std, scale, stream)
        return totals
