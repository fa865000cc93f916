"""Opacus's optimizers: constructors of the one mechanism, for a loop that has no engine."""

import warnings
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...dp import PrivacyEngine, PrivacyError
from ...dp import optimizer as core
from ...dp.accounting import Accountant
from ...dp.engine import _check_supported, _clipping, _plain
from ...dp.gradients.units import Gradients
from ...dp.mechanism.gaussian import Mechanism
from ...dp.mechanism.origin import Origin
from ...dp.mechanism.sampling import Draw, Sampler
from ...ops import _checks as check
from ...runtime.ranks import ALONE, Ranks
from .accountants import AccountingHook
from .grad_sample import Samples
from .sampling import Generator, TraceableSampler, root_stream


class _Observed(Sampler):
    """Stands for whichever sampler drew the step's batch, while `expected` stays as declared."""

    source: TraceableSampler | None = None

    def follow(self, source: TraceableSampler | None) -> None:
        self.source, self.amplifies = source, source is not None
        self.rate, self.drawn = (source.rate, source.drawn) if source else (1.0, 0)
        self.waiting = source.waiting if source else deque()
        if source:
            source.trusted = self.trusted

    def check_size(self, draw: Draw | None, rows: int) -> None:
        if self.source:
            self.source.check_size(draw, rows)

    def settle(self, draw: Draw | None, rows: int) -> bool:
        fresh = self.source is not None and self.source.settle(draw, rows)
        self.settled = self.source.settled if self.source else 0
        return fresh

    def next_empty(self) -> Draw | None:
        return self.source.next_empty() if self.source else None

    def take_skipped(self, current: Draw | None, *, stepping: bool) -> bool:
        return self.source is not None and self.source.take_skipped(current, stepping=stepping)


class _LateBound(Mechanism):
    """Learns its sampler from each batch, and shows the gradients to the wrapper module."""

    sampler: _Observed

    def __init__(self, sampler: _Observed, samples: Samples, mean: bool, **settings: Any) -> None:
        super().__init__(sampler, **settings)
        self.samples, self.mean = samples, mean
        self.declared_rate: float | None = None
        self._begun = self._warned = False

    def _declared(self) -> TraceableSampler | None:
        """The sampler to assume for an untracked batch. It then checks the batch's size against its
        draws."""
        return TraceableSampler.latest(self.declared_rate) if self.declared_rate else None

    def _follow(self, source: TraceableSampler | None) -> None:
        if self._begun and source is not self.sampler.source:
            raise PrivacyError(
                "batches from two loaders were accumulated before one step(), which the "
                "accounting does not cover: step after each batch"
            )
        if source and source.ranks != self.sampler.ranks:
            raise PrivacyError(
                "a distributed loader needs a distributed optimizer, and the reverse: use "
                "DistributedDPOptimizer with DPDataLoader(distributed=True)"
            )
        if source and source.seeded:
            self.note("seeded")
        self.sampler.follow(source)
        self._begun = True

    def admit(self, origin: Origin) -> None:
        self.samples.check_unchanged()
        source = TraceableSampler.of(origin.piece.draw) if origin.piece else self._declared()
        self._follow(source if origin.piece or (source and source.waiting) else None)
        super().admit(origin)
        self.samples.admit(origin)

    takes_two_passes = False  # per_sample_gradient_norms wants every entry

    def add(self, gradients: Gradients) -> None:
        self.samples.add(gradients)  # first, since clipping uses the entries up
        super().add(gradients)

    def finish(self, scaled: bool) -> None:
        self.samples.finish(scaled)
        super().finish(scaled)

    def zero_grad(self) -> None:
        self.samples.zero_grad()
        super().zero_grad()

    def reset(self) -> None:
        self._begun = False
        super().reset()

    def check_sound(self) -> None:
        super().check_sound()
        self.samples.check_unchanged()

    def release(self, trainable: list[Tensor], *, mean: bool) -> list[Tensor]:
        if not self._begun:  # noise alone, as for an empty batch
            self._follow(self._declared() or self.sampler.source)
        if not self.sampler.source and not self._warned:
            self._warned = True
            warnings.warn(
                "this step's batch is not known to be Poisson-sampled, so it is charged without "
                "amplification, and an ε computed from a sample rate does not hold. Take the "
                "batches from DPDataLoader, and ε from accountant.get_optimizer_hook_fn.",
                stacklevel=2,
            )
        return super().release(trainable, mean=self.mean)


class _AnyPrivate(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        """What make_private returns is a DPOptimizer too."""
        if cls is DPOptimizer:
            return isinstance(instance, core.DPOptimizer)
        return super().__instancecheck__(instance)


class DPOptimizer(core.DPOptimizer, metaclass=_AnyPrivate):
    """Clips and noises the gradients of the GradSampleModule that holds `optimizer`'s parameters.

    It keeps its own ledger. A step earns amplification if its batch is a fresh draw of a
    DPDataLoader or a UniformWithReplacementSampler.

    Args:
        expected_batch_size: a public number, which divides the noised sum of a "mean" loss.
        generator: for tests; a seeded one protects nothing, and `secure_mode` forbids it.
        trust_loop: as in `make_private`. A UniformWithReplacementSampler's batches need it.
    """

    _CLIPPING, _DISTRIBUTED = "flat", False
    _mechanism: _LateBound

    def __init_subclass__(cls) -> None:
        for name in ("clip_and_accumulate", "add_noise", "scale_grad", "pre_step"):
            if hasattr(cls, name):
                raise TypeError(
                    f"{cls.__name__}.{name} would never be called: one mechanism clips, adds the "
                    "noise and charges for it, and the accounting holds for no other"
                )

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        noise_multiplier: float,
        max_grad_norm: float | Sequence[float],
        expected_batch_size: float | None,
        loss_reduction: str = "mean",
        generator: Generator = None,
        secure_mode: bool = False,
        trust_loop: bool = False,
        **clipping_options: float,
    ) -> None:
        check.one_of("loss_reduction", loss_reduction, ("mean", "sum"))
        if expected_batch_size is None:
            if loss_reduction == "mean" or self._CLIPPING == "adaptive":
                raise ValueError("a mean loss and adaptive clipping need expected_batch_size")
            expected_batch_size = 1
        check.positive("expected_batch_size", expected_batch_size)
        optimizer = _plain(optimizer)
        samples = Samples.of([p for group in optimizer.param_groups for p in group["params"]])
        module, ranks = samples.module, Ranks.current() if self._DISTRIBUTED else ALONE
        _check_supported(module, optimizer)
        rule, bound = _clipping(self._CLIPPING, max_grad_norm, optimizer, clipping_options)
        if samples.declared_bound not in (None, bound):
            raise ValueError("the module and the optimizer must have the same max_grad_norm")
        ranks.require_same({"expected_batch_size": expected_batch_size})
        ledger = Accountant()
        ledger.name = ranks.broadcast(ledger.name)
        mechanism = _LateBound(
            _Observed(expected_batch_size * ranks.size, ranks=ranks),
            samples,
            loss_reduction == "mean",
            noise_multiplier=noise_multiplier,
            max_grad_norm=bound,
            clipping=rule,
            accountant=ledger,
            stream=root_stream(generator, ranks, secure_mode=secure_mode)._child("noise"),
        )
        if trust_loop:
            mechanism.trust()
        if not core.is_sharded(module):
            ranks.copy_first_([*module.parameters(), *module.buffers()])
        super().__init__(optimizer, module, mechanism, **samples.options)
        self.loss_reduction, self.secure_mode = loss_reduction, secure_mode
        samples.model = self._model
        self.zero_grad()  # what was there is not private

    @property
    def expected_batch_size(self) -> float:
        """For each rank."""
        return self._mechanism.sampler.expected / self._mechanism.sampler.ranks.size

    @expected_batch_size.setter
    def expected_batch_size(self, value: float) -> None:
        self._mechanism.sampler.expected = value * self._mechanism.sampler.ranks.size

    @property
    def params(self) -> list[Any]:
        return [p for group in self.param_groups for p in group["params"] if p.requires_grad]

    @property
    def grad_samples(self) -> list[Tensor]:
        """For each of `params`, over all the backward passes since the last step()."""
        found = [getattr(p, "grad_sample", None) for p in self.params]
        if any(each is None for each in found):
            raise ValueError("grad_samples exist only between backward() and step()")
        return [torch.cat(each) if isinstance(each, list) else each for each in found]  # type: ignore[misc]

    def attach_step_hook(self, fn: Callable[[Any], Any]) -> None:
        """Replaces the last hook, but never an accountant's, whose ε would stand still."""
        kept = [hook for hook in self._step_hooks if isinstance(hook, AccountingHook)]
        self._step_hooks = list(dict.fromkeys([*kept, fn]))
        if isinstance(fn, AccountingHook):
            self._mechanism.declared_rate = fn.sample_rate
            fn.accountant.follow(self)

    @property
    def step_hook(self) -> Callable[[Any], Any] | None:
        return self._step_hooks[-1] if self._step_hooks else None

    @step_hook.setter
    def step_hook(self, fn: Callable[[Any], Any]) -> None:
        self.attach_step_hook(fn)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        try:
            return super().step(closure)
        finally:  # or torch.save(model) would publish the examples' gradients
            self._mechanism.samples.zero_grad()


class DPPerLayerOptimizer(DPOptimizer):
    """`max_grad_norm` has one bound for each trainable parameter."""

    _CLIPPING = "per_layer"


class AdaClipDPOptimizer(DPOptimizer):
    """Takes the options of make_private's adaptive clipping."""

    _CLIPPING = "adaptive"


class DistributedDPOptimizer(DPOptimizer):
    """All ranks build it together. `expected_batch_size` is that of one rank."""

    _DISTRIBUTED = True


class SimpleDistributedPerLayerOptimizer(DPPerLayerOptimizer, DistributedDPOptimizer):
    """One bound for each parameter, over all ranks."""


def get_optimizer_class(
    clipping: str, distributed: bool, grad_sample_mode: str | None = None
) -> type[DPOptimizer]:
    kinds: dict[tuple[str, bool], type[DPOptimizer]] = {
        (kind._CLIPPING, kind._DISTRIBUTED): kind
        for kind in (
            DPOptimizer,
            DPPerLayerOptimizer,
            AdaClipDPOptimizer,
            DistributedDPOptimizer,
            SimpleDistributedPerLayerOptimizer,
        )
    }
    if (clipping, distributed) not in kinds:
        raise ValueError(f"no class has {clipping=} and {distributed=}: use make_private")
    return kinds[clipping, distributed]


class PrivacyEngineAdaptiveClipping(PrivacyEngine):
    """An engine with adaptive clipping, and Opacus's defaults for its options."""

    def make_private(self, **arguments: Any) -> tuple[Any, ...]:  # type: ignore[override]
        loader = getattr(arguments["data_loader"], "source", arguments["data_loader"])
        defaults: dict[str, Any] = {
            "clipping": "adaptive",
            "target_unclipped_quantile": 0.5,
            "clipbound_learning_rate": 0.2,
            "min_clipbound": 1.0,
            "max_clipbound": 1e8,
            # Of the expected batch: the real one's size is a secret.
            "unclipped_num_std": (loader.batch_size or len(loader.dataset) / len(loader)) / 20,
        }
        return super().make_private(**defaults | arguments)
