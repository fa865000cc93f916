"""PrivacyEngine: builds a mechanism, and fits the user's model, optimizer and loader to it."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from ..ops import _checks as check
from ..ops.noise import NoiseStream
from ..runtime import storage
from ..runtime.ranks import Ranks
from .accounting import planning
from .accounting.calculators import check_target
from .accounting.correlation import Plan
from .accounting.ledger import Accountant
from .accounting.statement import statement
from .checks.dynamo import unwrapped
from .errors import PrivacyError
from .fsdp import sharding
from .loader import PrivateLoader, make_sampler, plain_loader
from .mechanism.clipping import AdaptiveClipping, AutomaticClipping, FlatClipping, PerLayerClipping
from .mechanism.correlated import mechanism_for
from .mechanism.gaussian import unsampled_sensitivity
from .mechanism.sampling import PoissonSampler
from .model.forward_wrapper import (
    to_standard_module as to_standard_module,  # named by 0.1.0's pickles
)
from .optimizer import DPOptimizer, is_sharded
from .spending import ledger_for
from .validator import ModuleValidator

_MODES = ("hooks", "functorch", "ew", "ghost", "ghost_fsdp")  # Opacus's; all one engine here
_SAVED = ("optimizer", "noise_scheduler", "grad_clip_scheduler")


class PrivacyEngine:
    """Makes your own training loop differentially private, with Opacus's interface.

    The guarantee is for adding or removing one unit. It assumes that a unit's gradient depends on
    its own rows and on public values alone, which the engine checks, and that you publish only the
    model. The numbers of rows and units count as public.

    Args:
        accountant: "pld", or the looser "rdp".
        secure_mode: Forbids a seeded generator. Noise is cryptographic in any case.
    """

    _delta = 1e-5

    def __init__(self, *, accountant: str = "pld", secure_mode: bool = False) -> None:
        self.accountant = Accountant(accountant)
        self.secure_mode = secure_mode

    @property
    def accountant(self) -> Accountant:
        """The record of all steps so far. A new one that you assign takes over those steps."""
        return vars(self)["accountant"]

    @accountant.setter
    def accountant(self, new: Accountant) -> None:
        if (old := vars(self).get("accountant", new)) is not new:
            new.load_state_dict(old.state_dict())
            for optimizer in list(old.optimizers):
                optimizer._charge_to(new)
        vars(self)["accountant"] = new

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
        units: Any = None,
        rows_per_unit: int = 1,
        other_people: bool = False,
        trust_loop: bool = False,
        wrap_model: bool = True,
        rand_on_empty: bool = False,
        _plan: Plan | None = None,
        **clipping_options: float,
    ) -> tuple[Any, ...]:
        """Returns (module, optimizer, data_loader), to be used in an unchanged training loop.

        The module is the one given, changed in place. After `optimizer.step()`, each `p.grad` is
        the private gradient. With grad_sample_mode="ghost" the criterion comes third, as in Opacus.
        In a process group, all ranks call this together, each with a loader of the whole dataset.

        Args:
            module: The model.
            optimizer: Its optimizer.
            data_loader: A loader of the whole data set.
            noise_multiplier: The noise's standard deviation divided by the clip norm.
            max_grad_norm: The bound on one unit's gradient; a list for "per_layer".
            criterion: Returned as it is, in Opacus's ghost modes.
            batch_first: False if the batch is the second dimension of the model's first input.
            loss_reduction: Whether the loss is the "mean" or the "sum" over the batch's examples.
            poisson_sampling: If False, a step accepts any batch, and ε gets no benefit from
                sampling.
            clipping: "flat", "per_layer", "automatic" or "adaptive".
            noise_generator: A seeded generator, for tests. The run is then not private.
            grad_sample_mode: Accepted for compatibility with Opacus. All modes work alike.
            augmentation_multiplicity: The loader fetches each record this many times in a row, and
                the gradients of those rows are averaged before clipping.
            units: One id for each row of the data set, to protect all of a person's rows together.
                The loader's batch_size then counts units.
            rows_per_unit: The most rows that one unit contributes to a step. They are chosen at
                random. Their gradients are averaged, and clipped once.
            other_people: The module's earlier private steps were on other people's data, so their
                ε does not count.
            trust_loop: Continue where the loop cannot be checked. You declare that no row's loss
                depends on another row, and the privacy statement records that.
            wrap_model: Accepted for compatibility with Opacus, and has no effect.
            rand_on_empty: Must be False, because the private model accepts an empty batch.
            **clipping_options: `stability` for automatic clipping. For adaptive clipping,
                `target_unclipped_quantile`, `clipbound_learning_rate`, `min_clipbound`,
                `max_clipbound` and `unclipped_num_std`.

        Returns:
            The module, the private optimizer and the private loader.

        Raises:
            PrivacyError: The model, the optimizer or the loader would void the guarantee.
        """
        if "noise" in clipping_options:
            raise TypeError(
                "the noise argument needs to know the run's length: use make_private_with_epsilon"
            )
        if rand_on_empty:
            raise ValueError(
                "rand_on_empty is not needed: the private model takes an empty batch. If your own "
                "code cannot, leave out the loss and backward(), and still call optimizer.step()"
            )
        check.one_of("loss_reduction", loss_reduction, ("mean", "sum"))
        check.one_of("grad_sample_mode", grad_sample_mode, _MODES)
        optimizer = _plain(optimizer)
        _check_supported(module, optimizer)
        rule, bound = _clipping(clipping, max_grad_norm, optimizer, clipping_options)
        ranks, inner = Ranks.current(), _unwrapped(module)
        source, device = _source(data_loader, poisson_sampling)
        sampler = make_sampler(
            source,
            poisson=poisson_sampling,
            units=units,
            rows_per_unit=rows_per_unit,
            views=augmentation_multiplicity,
            ranks=ranks,
        )
        root = self._root_stream(noise_generator)
        key, self.accountant.name = ranks.broadcast((root.state_dict(), self.accountant.name))
        root.load_state_dict(key)
        people = sampler.units and (sampler.units.fingerprint(), rows_per_unit)
        ranks.require_same(
            {"dataset size": len(source.dataset), "batch size": sampler.expected, "units": people}  # type: ignore[arg-type]
        )
        mechanism = mechanism_for(
            _plan or Plan(noise_multiplier, sampler.rate, 0),
            sampler,  # type: ignore[arg-type]
            root._child("correlated"),
            source.dataset,
            max_grad_norm=bound,
            clipping=rule,
            accountant=self.accountant,
            stream=root._child("noise"),
        )
        if not is_sharded(inner):
            ranks.copy_first_([*inner.parameters(), *inner.buffers()])
        private = DPOptimizer(
            optimizer,
            inner,
            mechanism,
            other_people=other_people,
            loss_reduction=loss_reduction,
            batch_first=batch_first,
        )
        if trust_loop:
            mechanism.trust()
        streams = root._child("sampling"), root._child(f"augmentation {ranks.rank}")
        loader = PrivateLoader(source, mechanism.sampler, *streams)
        loader.device = device
        if isinstance(data_loader, PrivateLoader):
            data_loader.successor = loader
        if grad_sample_mode.startswith("ghost"):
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
        units: Any = None,
        rows_per_unit: int = 1,
        epsilon_tolerance: float | None = None,
        noise: str = "independent",
        **arguments: Any,
    ) -> tuple[Any, ...]:
        """`make_private`, with the least noise that keeps `epochs` within the target.

        With `units`, an epoch samples each unit once on average.

        Args:
            data_loader: A loader of the whole data set.
            target_epsilon: The budget of the whole run.
            target_delta: Its δ.
            epochs: How many you will train for.
            poisson_sampling: If False, a step accepts any batch, and ε gets no benefit from
                sampling.
            units: One id for each row, to protect all of a person's rows together.
            rows_per_unit: The most rows that a sampled unit gives.
            epsilon_tolerance: Asks for an ε that is closer to the target than 0.1%.
            noise: "independent" is standard DP-SGD. "correlated" cancels most of the earlier steps'
                noise. The loop must then step on every batch, and the data set must keep its order.
                "auto" picks the one with the lower predicted error.
            **arguments: The other arguments of `make_private`.

        Returns:
            As `make_private`.

        Raises:
            PrivacyError: As `make_private`.
        """
        check.positive("epochs", epochs)
        check.one_of("noise", noise, planning.NOISES)
        if noise == "correlated" and not poisson_sampling:
            raise ValueError("correlated noise samples its own batches: leave out poisson_sampling")
        if noise == "auto" and (not poisson_sampling or arguments.get("clipping") == "adaptive"):
            noise = "independent"
        slack = check_target(target_epsilon, target_delta, epsilon_tolerance)
        source = _source(data_loader, poisson_sampling)[0]
        people = {"units": units, "rows_per_unit": rows_per_unit}
        sampler = make_sampler(source, poisson=poisson_sampling, ranks=Ranks.current(), **people)
        steps = sampler.steps if isinstance(sampler, PoissonSampler) else len(source)
        plan = sampler.ranks.on_first(
            lambda: planning.plan(
                noise,
                planning.after(Accountant(self.accountant.mechanism()), target_delta),
                epsilon=target_epsilon,
                delta=target_delta,
                rate=sampler.rate,
                per_epoch=steps,
                steps=math.ceil(epochs * steps),
                slack=slack,
            )
        )
        made = self.make_private(
            data_loader=data_loader,
            _plan=plan if plan.correlation else None,
            noise_multiplier=plan.sigma
            * (1 if poisson_sampling else unsampled_sensitivity(sampler)),
            poisson_sampling=poisson_sampling,
            **people,
            **arguments,
        )
        self._delta = target_delta
        if len(self.accountant):
            warnings.warn(
                "the target covers the coming epochs, not the steps already taken", stacklevel=2
            )
        return made

    def get_epsilon(self, delta: float) -> float:
        """The ε spent so far, at `delta`. It can take a second, so ask once an epoch."""
        return self.accountant.get_epsilon(delta)

    def statement(self, delta: float | None = None) -> str:
        """The guarantee so far in plain words: the unit, ε, δ, what an attacker can achieve, and
        the assumptions. `delta` defaults to the last `target_delta`, or else to 1e-5."""
        return statement(self.accountant, self._delta if delta is None else delta)

    def is_compatible(
        self, *, module: nn.Module, optimizer: Optimizer | None, data_loader: DataLoader | None
    ) -> bool:
        """Whether `validate` passes. Further checks run during the first step."""
        try:
            self.validate(module=module, optimizer=optimizer, data_loader=data_loader)
        except PrivacyError:
            return False
        return True

    def validate(
        self, *, module: nn.Module, optimizer: Optimizer | None, data_loader: DataLoader | None
    ) -> None:
        """Raises PrivacyError for the problems that can be found without running the model."""
        _check_supported(module, _plain(optimizer) or torch.optim.SGD([torch.zeros(())]))

    @classmethod
    def get_compatible_module(cls, module: nn.Module) -> nn.Module:
        """A copy with the unsound layers replaced. Build the optimizer from the copy."""
        return ModuleValidator.fix_and_validate(module)

    def save_checkpoint(
        self,
        *,
        path: storage.Target,
        module: nn.Module,
        optimizer: DPOptimizer | None = None,
        noise_scheduler: Any = None,
        grad_clip_scheduler: Any = None,
        checkpoint_dict: dict[str, Any] | None = None,
        module_state_dict_kwargs: dict[str, Any] | None = None,
    ) -> None:
        """Saves weights, optimizer, schedulers and the accounting, but never the noise key.

        Every rank of a sharded model must call this. The file holds whole tensors.

        Args:
            path: A file's path, or a file object.
            module: The model.
            optimizer: The private optimizer.
            noise_scheduler: A scheduler of the noise, if there is one.
            grad_clip_scheduler: A scheduler of the clip norm, if there is one.
            checkpoint_dict: More to save: tensors, numbers, strings and containers of them.
            module_state_dict_kwargs: Passed to the model's `state_dict`.
        """
        self.accountant.check_models()
        self.accountant.saving()
        state = {
            **(checkpoint_dict or {}),
            "module_state_dict": module.state_dict(**(module_state_dict_kwargs or {})),
            "privacy_accountant_state_dict": ledger_for(self.accountant, _unwrapped(module)),
        }
        parts = _given(optimizer, noise_scheduler, grad_clip_scheduler)
        state |= {name: part.state_dict() for name, part in parts.items()}
        if isinstance(optimizer, DPOptimizer) and isinstance(
            optimizer._mechanism.clipping, AdaptiveClipping
        ):
            state["adapted_max_grad_norm"] = optimizer.max_grad_norm
        storage.save(sharding.lazily(state) if is_sharded(module) else state, path)

    def load_checkpoint(
        self,
        *,
        path: storage.Target,
        module: nn.Module,
        optimizer: DPOptimizer | None = None,
        noise_scheduler: Any = None,
        grad_clip_scheduler: Any = None,
        module_load_dict_kwargs: dict[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Restores what `save_checkpoint` wrote, and returns it, `checkpoint_dict` included.

        Args:
            path: A file's path, or a file object.
            module: The model.
            optimizer: The private optimizer.
            noise_scheduler: A scheduler of the noise, if there is one.
            grad_clip_scheduler: A scheduler of the clip norm, if there is one.
            module_load_dict_kwargs: Passed to the model's `load_state_dict`.

        Raises:
            ValueError: The file is damaged, or is no checkpoint of this kind.
        """
        state: dict[str, Any] = storage.load(path, mapped=is_sharded(module))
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
        for private in self.accountant.optimizers:
            own = private._serves(_unwrapped(module))
            private._resumed(state["privacy_accountant_state_dict"] if own else {})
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
                raise PrivacyError(
                    "secure_mode forbids a seeded noise_generator: leave the generator out"
                )
            warnings.warn("noise_generator is seeded: this run is not private", stacklevel=3)
        # A draw of its own, so that one stream can serve several calls.
        return stream._child(f"engine {int(stream._draw()[4])} {len(self.accountant)}")


def _source(loader: DataLoader, poisson: bool) -> tuple[DataLoader, torch.device | None]:
    """Without Poisson sampling, Accelerate's dealing of the batches stays."""
    return plain_loader(loader) if poisson or isinstance(loader, PrivateLoader) else (loader, None)


def _given(*parts: Any) -> dict[str, Any]:
    named = zip(_SAVED, parts, strict=True)
    return {f"{name}_state_dict": part for name, part in named if part is not None}


def _plain(optimizer: Any) -> Any:
    return getattr(optimizer, "original_optimizer", optimizer)


def _unwrapped(module: nn.Module) -> nn.Module:
    module = unwrapped(module)
    if not isinstance(module, nn.parallel.DistributedDataParallel):
        return module
    # The optimizer exchanges the clipped sums, so the wrapper has nothing left to do.
    module.require_backward_grad_sync = module.require_forward_param_sync = False
    module.broadcast_buffers = module.find_unused_parameters = module.static_graph = False
    return _unwrapped(module.module)


def refuse_optimizer(optimizer: Optimizer) -> None:
    if isinstance(optimizer, torch.optim.LBFGS | torch.optim.SparseAdam):
        raise PrivacyError(
            f"{type(optimizer).__name__} cannot step on one dense noised gradient: use SGD or Adam"
        )


def _check_supported(module: nn.Module, optimizer: Optimizer) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be an nn.Module, not {type(module).__name__}")
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a torch optimizer, not {type(optimizer).__name__}")
    refuse_optimizer(optimizer)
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
