"""Opacus's wrapper modules: a private model whose consumer shows each example's gradient."""

import copy
import warnings
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ...dp import ModuleValidator, PrivacyError
from ...dp.engine import _Criterion, _unwrapped
from ...dp.gradients.divisors import settle
from ...dp.gradients.units import Gradients
from ...dp.mechanism.clipping import FlatClipping
from ...dp.mechanism.consumer import GradientConsumer
from ...dp.mechanism.origin import Origin
from ...dp.model.forward_wrapper import private_models, to_standard_module
from ...dp.model.private_model import PrivateModel
from ...dp.optimizer import is_sharded
from ...ops import _checks as check

T = TypeVar("T")

_SAMPLES: "weakref.WeakSet[Samples]" = weakref.WeakSet()


class Samples(GradientConsumer):
    """Keeps the examples' norms and, if `whole`, puts their gradients in `p.grad_sample`.

    It is the module's consumer until a DPOptimizer takes over, and shows it what passes through.
    """

    norms: Tensor | None
    _shown: list[tuple[Tensor, int]]  # with their versions
    _norms: list[tuple[Tensor, Tensor]]  # of this backward pass so far, with their places
    _grads: dict[Tensor, Tensor]

    def __init__(self, module: nn.Module, *, whole: bool, **options: Any) -> None:
        self.module, self.whole, self.options = module, whole, options
        self.parameters: list[Any] = list(module.parameters())
        self.may_accumulate = True
        self.declared_bound: float | None = None
        self.zero_grad()
        # A sharded model needs the mechanism's ranks, so it waits for its optimizer.
        self.model = None if is_sharded(module) else PrivateModel(module, self, **options)
        _SAMPLES.add(self)

    @property
    def released(self) -> bool:
        return self.model is not None and self.model.released

    @staticmethod
    def of(parameters: list[Tensor]) -> "Samples":
        """The Samples of the GradSampleModule that holds these parameters."""
        wanted = set(map(id, parameters))
        for samples in list(_SAMPLES):
            if not samples.released and wanted & set(map(id, samples.module.parameters())):
                return samples
        raise PrivacyError(
            "the optimizer's parameters are in no GradSampleModule, so nothing would clip their "
            "gradients: wrap the model first, or use PrivacyEngine.make_private"
        )

    def admit(self, origin: Origin) -> None:
        if self._shown and not self.may_accumulate:
            raise PrivacyError("gradient accumulation is forbidden: step after every backward()")
        self._units = np.unique(origin.owners[origin.rows])
        self._norms, self._grads = [], {}

    @torch.no_grad()
    def add(self, gradients: Gradients) -> None:
        if self.model and self.model.consumer is self:  # a mechanism settles its own
            settle(gradients.doubts)
        if not gradients.entries:
            return
        norms = FlatClipping().norms(gradients.entries)[0] * gradients.scale
        places = torch.from_numpy(self._units.searchsorted(gradients.units)).to(norms.device)
        self._norms.append((places, norms))
        scale = torch.as_tensor(gradients.scale, dtype=torch.float64, device=norms.device)
        for p, rows, term in gradients.entries if self.whole else ():
            if p not in self._grads:
                self._grads[p] = p.new_zeros(len(self._units), *p.shape)
            into = self._grads[p] if rows is None else self._grads[p][:, rows.start : rows.stop]
            dense = term.dense().reshape(len(places), -1)
            scaled = dense * scale.to(dense.dtype).view(-1, 1)
            into.index_add_(0, places, scaled.to(p.dtype).view(len(places), *into.shape[1:]))

    @torch.no_grad()
    def finish(self, scaled: bool) -> None:
        assert self.model is not None
        trained, count = self.model.parameters, len(self._units)
        self.norms = trained[0].new_zeros(count, dtype=check.compute_dtype(trained[0]))
        for places, norms in self._norms:
            self.norms[places] = norms.to(self.norms.dtype)
        for p in trained if self.whole else ():
            grads = self._grads.pop(p) if p in self._grads else p.new_zeros(count, *p.shape)
            before = getattr(p, "grad_sample", None)
            earlier = [before] if isinstance(before, Tensor) else before
            p.grad_sample = [*earlier, grads] if earlier else grads  # type: ignore[attr-defined]
            # Under a DPOptimizer, p.grad is only ever the private gradient.
            if self.model.consumer is self:
                mean = self.model.loss_reduction == "mean"
                total = grads.sum(0) / (max(1, count) if mean else 1)
                p.grad = total if p.grad is None else p.grad.add_(total)
        self.parameters = list(dict.fromkeys([*self.parameters, *trained]))
        self._shown = self._now()

    def distrust(self, refusal: PrivacyError) -> None:
        warnings.warn(
            "this loss also trains parameters outside the GradSampleModule, so the module got no "
            "gradient from it: wrap all that is trained, or detach the module's inputs",
            stacklevel=2,
        )

    def _now(self) -> list[tuple[Tensor, int]]:
        found = [getattr(p, "grad_sample", None) for p in self.parameters]
        lists = [each if isinstance(each, list) else [each] for each in found if each is not None]
        return [(grads, grads._version) for each in lists for grads in each]

    def check_unchanged(self) -> None:
        """The mechanism has already clipped what is shown, so an edit would be lost in silence."""
        now, shown = ([(id(t), v) for t, v in each] for each in (self._now(), self._shown))
        if now != shown:
            raise PrivacyError(
                "p.grad_sample was changed, but it is only a copy, which step() does not read. "
                "To drop a batch call zero_grad(); to average augmentations use make_private's "
                "augmentation_multiplicity; to reweight examples, weight their losses."
            )

    def zero_grad(self) -> None:
        self.norms, self._shown, self._norms, self._grads = None, [], [], {}
        for p in self.parameters:
            p.grad_sample = None

    def release(self) -> None:
        _SAMPLES.discard(self)
        self.zero_grad()
        for p in self.parameters:
            del p.grad_sample


class GradSampleModule(nn.Module):
    """After backward(), `p.grad_sample` is [examples, *p.shape]: the gradient of each one's loss.

    Further backward passes before zero_grad() make it a list. It is not private by itself: see
    DPOptimizer. With `strict=False`, unsound layers are refused only once they run.
    `force_functorch` changes nothing.
    """

    _WHOLE = True

    def __init__(
        self,
        m: nn.Module,
        *,
        batch_first: bool = True,
        loss_reduction: str = "mean",
        strict: bool = True,
        force_functorch: bool = False,
    ) -> None:
        super().__init__()
        check.one_of("loss_reduction", loss_reduction, ("mean", "sum"))
        self.validate(m, strict=strict)
        self._modules["_module"] = m
        self.batch_first, self.loss_reduction = batch_first, loss_reduction
        self.add_hooks()

    @property
    def _module(self) -> Any:
        return self._modules["_module"]

    _orig_mod = _module  # under which the engine looks inside a wrapper

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._samples.released and self._samples.norms is not None:
            self._samples.release()  # make_private has taken over, and would leave them for good
        return self._module(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """The wrapped module's layers are this one's too."""
        inner = vars(self).get("_modules", {}).get("_module")
        if inner is not None and name in inner._modules:
            return inner._modules[name]
        return super().__getattr__(name)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._module!r})"

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_samples": not self._samples.released}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy has hooks of its own, and no optimizer."""
        super().__setstate__(state)
        self.add_hooks()
        if not state["_samples"]:
            self.remove_hooks()

    @classmethod
    def validate(cls, module: nn.Module, *, strict: bool = False) -> list[Exception]:
        return ModuleValidator.validate(module, strict=strict)

    def add_hooks(self) -> None:
        if private_models(self):
            raise ValueError(
                "the module is already wrapped or private: call its to_standard_module() first"
            )
        self._samples = Samples(
            _unwrapped(self._module),
            whole=self._WHOLE,
            loss_reduction=self.loss_reduction,
            batch_first=self.batch_first,
        )

    def remove_hooks(self) -> None:
        to_standard_module(self)
        self._samples.release()

    cleanup = remove_hooks

    def to_standard_module(self) -> nn.Module:
        self.remove_hooks()
        return self._module

    @property
    def hooks_enabled(self) -> bool:
        return any(not model.paused for model in private_models(self))

    def disable_hooks(self) -> None:
        """Until enable_hooks(), backward() gives ordinary gradients, which DPOptimizer ignores."""
        for model in private_models(self):
            model.paused = True

    def enable_hooks(self) -> None:
        for model in private_models(self):
            model.paused = False

    def forbid_grad_accumulation(self) -> None:
        self._samples.may_accumulate = False

    def allow_grad_accumulation(self) -> None:
        """A DPOptimizer still refuses two Poisson batches in one step."""
        self._samples.may_accumulate = True

    def set_grad_sample_to_none(self) -> None:
        for model in private_models(self):
            model.consumer.zero_grad()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.set_grad_sample_to_none()
        super().zero_grad(set_to_none)

    def get_norm_sample(self) -> Tensor:
        """The norm of each example's gradient in the last backward pass. It is not private."""
        if self._samples.norms is None:
            raise RuntimeError("the norms exist only from backward() until step() or zero_grad()")
        return self._samples.norms

    @property
    def per_sample_gradient_norms(self) -> Tensor:
        return self.get_norm_sample()


class GradSampleModuleFastGradientClipping(GradSampleModule):
    """Keeps the norms alone, which saves the memory of `p.grad_sample`.

    The optimizer's `max_grad_norm` sets both the clipping and the noise, so one given here must
    equal it. Each layer takes its cheapest path, whatever `use_ghost_clipping` says.
    """

    _WHOLE = False

    def __init__(
        self,
        m: nn.Module,
        *,
        max_grad_norm: float | None = None,
        use_ghost_clipping: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(m, **options)
        self._samples.declared_bound = max_grad_norm


class DPLossFastGradientClipping(_Criterion):
    """The criterion itself, since one backward pass does the clipping."""

    def __init__(
        self, module: nn.Module, optimizer: Any, criterion: Any, loss_reduction: str = "mean"
    ) -> None:
        declared = {getattr(part, "loss_reduction", loss_reduction) for part in (module, optimizer)}
        if declared | {getattr(criterion, "reduction", loss_reduction)} != {loss_reduction}:
            raise ValueError(
                f"the module, the optimizer and the criterion must all reduce by {loss_reduction!r}"
            )
        super().__init__(criterion)


def register_grad_sampler(target_class_or_classes: Any) -> Callable[[T], T]:
    """Leaves the function unused, and says so: every layer's gradients come from its forward()."""

    def decorator(function: T) -> T:
        warnings.warn(
            "this sampler will not be called: each example's exact gradient is derived from the "
            "layer's forward(). privkernels.register_rule can make an operation faster.",
            stacklevel=2,
        )
        return function

    return decorator


def make_functional(
    mod: nn.Module, disable_autograd_tracking: bool = False
) -> tuple[Callable[..., Any], tuple[Tensor, ...]]:
    """A plain function of (parameters, *inputs) for torch.func, and the parameters."""
    named, plain = dict(mod.named_parameters()), to_standard_module(copy.deepcopy(mod))

    def call(parameters: Any, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(named, parameters, strict=True))
        return torch.func.functional_call(plain, given, args, kwargs)

    return call, tuple(p.detach() if disable_autograd_tracking else p for p in named.values())
