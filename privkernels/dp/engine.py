"""PrivacyEngine: binds the sampler, the clipping, the noise and the accountant together."""

import functools
import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from .. import _storage
from .._ranks import Ranks
from ..ops import _checks as check
from ..ops.noise import NoiseStream
from . import sharding
from .accounting import Accountant, get_noise_multiplier
from .clipping import AdaptiveClipping, AutomaticClipping, FlatClipping, PerLayerClipping
from .errors import PrivacyError
from .optimizer import DPOptimizer, is_sharded
from .per_example.private_model import PrivateModel
from .sampling import private_loader
from .validator import ModuleValidator

_MODES = ("hooks", "functorch", "ew", "ghost")  # Opacus's; all are the same engine here
_SAVED = ("optimizer", "noise_scheduler", "grad_clip_scheduler")


class PrivacyEngine:
    """`accountant` is "pld" or "rdp". Noise is always secure, so `secure_mode` changes nothing."""

    def __init__(self, *, accountant: str = "pld", secure_mode: bool = False) -> None:
        self.accountant = Accountant(accountant)
        self.secure_mode = secure_mode
        self._optimizers: list[DPOptimizer] = []

    def make_private(
        self,
        *,
        module: nn.Module,
        optimizer: Optimizer,
        data_loader: DataLoader,
        noise_multiplier: float,
        max_grad_norm: float | Sequence[float],
        criterion: Any = None,
        batch_first: bool = True,
        loss_reduction: str = "mean",
        poisson_sampling: bool = True,
        clipping: str = "flat",
        noise_generator: NoiseStream | torch.Generator | None = None,
        grad_sample_mode: str = "hooks",
        augmentation_multiplicity: int = 1,
        **clipping_options: float,
    ) -> tuple[Any, ...]:
        """Returns (module, optimizer, data_loader), to be used in an unchanged training loop.

        The module is the one given, changed in place. After `optimizer.step()`, each `p.grad` is
        the private gradient. With grad_sample_mode="ghost" the criterion comes third, as in Opacus.
        In a process group, all ranks call this together, each with a loader of the whole dataset.

        Args:
            max_grad_norm: the bound on one example's gradient; a list for "per_layer".
            batch_first: False if the batch is the second dimension of the model's first input.
            loss_reduction: whether the loss is the "mean" or the "sum" over the batch's examples.
            poisson_sampling: if False, steps take any batch and ε claims no amplification.
            clipping: "flat", "per_layer", "automatic" or "adaptive".
            noise_generator: for tests; a seeded one protects nothing.
            augmentation_multiplicity: the loader fetches each record this many times in a row, and
                the gradients of those rows are averaged before clipping.
        """
        check.one_of("loss_reduction", loss_reduction, ("mean", "sum"))
        check.one_of("grad_sample_mode", grad_sample_mode, _MODES)
        if not isinstance(augmentation_multiplicity, int) or augmentation_multiplicity < 1:
            raise ValueError("augmentation_multiplicity must be a positive integer")
        optimizer = getattr(optimizer, "original_optimizer", optimizer)
        _check_supported(module, optimizer)
        rule, bound = _clipping(clipping, max_grad_norm, optimizer, clipping_options)
        ranks, root = Ranks.current(), self._root_stream(noise_generator)
        root.load_state_dict(ranks.broadcast(root.state_dict()))
        loader = private_loader(
            data_loader,
            root._child("sampling"),
            poisson=poisson_sampling,
            views=augmentation_multiplicity,
            ranks=ranks,
        )
        expected = len(loader.dataset) / len(loader)  # type: ignore[arg-type]
        if not poisson_sampling:  # every rank brings a batch of its own
            expected = (loader.source.batch_size or expected) * ranks.size
        inner = to_standard_module(_unwrapped(module))
        ranks.require_same({"dataset size": len(loader.dataset), "batch size": expected})  # type: ignore[arg-type]
        if not is_sharded(inner):
            ranks.copy_first_([*inner.parameters(), *inner.buffers()])
        private = DPOptimizer(
            optimizer,
            inner,
            noise_multiplier=noise_multiplier,
            max_grad_norm=bound,
            expected_batch_size=expected,
            clipping=rule,
            accountant=self.accountant,
            stream=root._child("noise"),
            draws=loader._draws,
            ranks=ranks,
            loss_reduction=loss_reduction,
            batch_first=batch_first,
            views=augmentation_multiplicity,
        )
        self._optimizers.append(private)
        release = functools.partial(to_standard_module, inner)
        vars(inner).update(_module=inner, to_standard_module=release, remove_hooks=release)
        if grad_sample_mode == "ghost":
            criterion = criterion or nn.CrossEntropyLoss(reduction=loss_reduction)
            return module, private, _Criterion(criterion), loader
        return module, private, loader

    def make_private_with_epsilon(
        self,
        *,
        data_loader: DataLoader,
        target_epsilon: float,
        target_delta: float,
        epochs: int,
        poisson_sampling: bool = True,
        **arguments: Any,
    ) -> tuple[Any, ...]:
        """`make_private`, with the least noise that keeps `epochs` within the target."""
        check.positive("epochs", epochs)
        steps = len(private_loader(data_loader, NoiseStream(), poisson=poisson_sampling, views=1))
        if len(self.accountant):
            warnings.warn(
                "the target covers the coming epochs, not the steps already taken", stacklevel=2
            )
        noise_multiplier = get_noise_multiplier(
            target_epsilon=target_epsilon,
            target_delta=target_delta,
            sample_rate=1 / steps if poisson_sampling else 1,
            steps=math.ceil(epochs * steps),
            accountant=self.accountant.mechanism(),
        )
        return self.make_private(
            data_loader=data_loader,
            noise_multiplier=noise_multiplier
            * (1 if poisson_sampling else 2 * Ranks.current().size),
            poisson_sampling=poisson_sampling,
            **arguments,
        )

    def get_epsilon(self, delta: float) -> float:
        """ε spent so far. It can take a second, so ask once an epoch."""
        return self.accountant.get_epsilon(delta)

    def save_checkpoint(
        self,
        *,
        path: _storage.Target,
        module: nn.Module,
        optimizer: DPOptimizer | None = None,
        noise_scheduler: Any = None,
        grad_clip_scheduler: Any = None,
        checkpoint_dict: dict[str, Any] | None = None,
        module_state_dict_kwargs: dict[str, Any] | None = None,
    ) -> None:
        """Saves weights, optimizer, schedulers and the accounting, but never the noise key.

        Every rank of a sharded model must call this. The file holds whole tensors.
        """
        state = {
            **(checkpoint_dict or {}),
            "module_state_dict": module.state_dict(**(module_state_dict_kwargs or {})),
            "privacy_accountant_state_dict": self.accountant.state_dict(),
        }
        parts = _given(optimizer, noise_scheduler, grad_clip_scheduler)
        state |= {name: part.state_dict() for name, part in parts.items()}
        if isinstance(getattr(optimizer, "_clipping", None), AdaptiveClipping):
            state["adapted_max_grad_norm"] = optimizer and optimizer.max_grad_norm
        _storage.save(sharding.whole(state) if is_sharded(module) else state, path)

    def load_checkpoint(
        self,
        *,
        path: _storage.Target,
        module: nn.Module,
        optimizer: DPOptimizer | None = None,
        noise_scheduler: Any = None,
        grad_clip_scheduler: Any = None,
        module_load_dict_kwargs: dict[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Restores what `save_checkpoint` wrote, and returns it, `checkpoint_dict` included."""
        state: dict[str, Any] = _storage.load(path)
        wanted = _given(optimizer, noise_scheduler, grad_clip_scheduler)
        wanted["privacy_accountant_state_dict"] = self.accountant
        if missing := {"module_state_dict", *wanted} - state.keys():
            raise ValueError(f"{path} was saved without {', '.join(sorted(missing))}")
        weights = sharding.fitted(state["module_state_dict"], module)
        module.load_state_dict(weights, **(module_load_dict_kwargs or {}))
        for name, part in wanted.items():
            if isinstance(part, DPOptimizer):
                sharding.load_optimizer(part, state[name])
            else:
                part.load_state_dict(state[name])
        if isinstance(optimizer, DPOptimizer) and "adapted_max_grad_norm" in state:
            optimizer.max_grad_norm = state["adapted_max_grad_norm"]
        for private in self._optimizers:  # even a seeded run must not replay its first steps' noise
            private._stream = private._stream._child(f"resumed at {len(self.accountant)}")
        return state

    def _root_stream(self, generator: NoiseStream | torch.Generator | None) -> NoiseStream:
        if isinstance(generator, torch.Generator):
            generator = NoiseStream(
                int(torch.randint(2**62, (), generator=generator, device=generator.device))
            )
        if generator is not None and not isinstance(generator, NoiseStream):
            raise TypeError("noise_generator must be a NoiseStream, a torch.Generator or None")
        stream = generator or NoiseStream()
        if stream.seeded:
            if self.secure_mode:
                raise PrivacyError("secure_mode forbids a seeded noise_generator")
            warnings.warn("noise_generator is seeded: this run is not private", stacklevel=3)
        # A draw of its own, so that one stream can serve several calls.
        return stream._child(f"engine {int(stream._draw()[4])} {len(self.accountant)}")


def _given(*parts: Any) -> dict[str, Any]:
    named = zip(_SAVED, parts, strict=True)
    return {f"{name}_state_dict": part for name, part in named if part is not None}


def to_standard_module(module: nn.Module) -> nn.Module:
    """Undoes make_private."""
    for stand_in in [value for value in vars(module).values() if isinstance(value, PrivateModel)]:
        stand_in.release()
    if vars(module).get("_module") is module:
        for name in ("_module", "to_standard_module", "remove_hooks"):
            del vars(module)[name]
    return module


def _unwrapped(module: nn.Module) -> nn.Module:
    module = getattr(module, "_orig_mod", module)
    if not isinstance(module, nn.parallel.DistributedDataParallel):
        return module
    # The optimizer exchanges the clipped sums, so the wrapper has nothing left to do.
    module.require_backward_grad_sync = module.require_forward_param_sync = False
    module.broadcast_buffers = module.find_unused_parameters = False
    return _unwrapped(module.module)


def _check_supported(module: nn.Module, optimizer: Optimizer) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be an nn.Module, not {type(module).__name__}")
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a torch optimizer, not {type(optimizer).__name__}")
    if isinstance(optimizer, torch.optim.LBFGS | torch.optim.SparseAdam):
        raise PrivacyError(
            f"{type(optimizer).__name__} cannot step on one dense noised gradient: use SGD or Adam"
        )
    parallel = nn.DataParallel | nn.parallel.DistributedDataParallel
    if any(isinstance(part, parallel) for part in _unwrapped(module).modules()):
        raise PrivacyError(
            "DataParallel is not supported, nor DistributedDataParallel around a submodule: "
            "pass the plain module, and start one process for each device with torchrun"
        )
    ModuleValidator.validate(module, strict=True)


def _clipping(
    name: str, bound: Any, optimizer: Optimizer, options: dict[str, Any]
) -> tuple[FlatClipping, float]:
    check.one_of("clipping", name, ("flat", "per_layer", "automatic", "adaptive"))
    if options and name in ("flat", "per_layer"):
        raise TypeError(f"make_private got unexpected arguments: {', '.join(options)}")
    if isinstance(bound, Sequence) != (name == "per_layer"):
        raise ValueError(
            "max_grad_norm must be a list for per_layer clipping, and otherwise a number"
        )
    if name == "per_layer":
        held = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
        return PerLayerClipping(held, bound), math.hypot(*bound)
    kinds: dict[str, Any] = {
        "flat": FlatClipping,
        "automatic": AutomaticClipping,
        "adaptive": AdaptiveClipping,
    }
    return kinds[name](**options), bound


class _Criterion(nn.Module):
    """The user's criterion. Given the logits' `shape`, it divides by each sequence's length."""

    def __init__(self, criterion: Any) -> None:
        super().__init__()
        self.criterion = criterion

    def forward(self, *args: Any, shape: Sequence[int] | None = None, **kwargs: Any) -> Any:
        reduction = getattr(self.criterion, "reduction", None)
        if shape is None or reduction != "mean":
            return self.criterion(*args, **kwargs)
        self.criterion.reduction = "none"
        try:
            losses = self.criterion(*args, **kwargs).view(shape[0], shape[1])
        finally:
            self.criterion.reduction = reduction
        counted = args[1].view_as(losses) != getattr(self.criterion, "ignore_index", math.nan)
        return (losses.sum(1) / counted.sum(1).clamp(min=1)).mean()
