"""Lightning, with differential privacy. See docs/trainers.md."""

import copy
import functools
import itertools
import math
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import Callback, LightningModule, Trainer, callbacks, strategies
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset

from ..dp import PrivacyEngine, PrivacyError, spending
from ..dp.accounting import Accountant
from ..dp.checks.tape.memory import mark_data
from ..dp.checks.tape.reads import Marked
from ..dp.checks.writes import is_data, keeps_data
from ..dp.engine import refuse_optimizer
from ..dp.loader import make_sampler
from ..dp.trees import leaves
from .lightning_checkpoints import refuse_data_in_hyperparameters, with_ledger
from .overlap import refuse_overlap
from .privacy import Privacy
from .steps import PrivateSteps, with_rows

TESTED = "Lightning 2.6"
WHOLE_DRAWS = (
    "each private step needs one whole Poisson batch, which is split into "
    "accumulate_grad_batches parts. Return a loss from every training_step, keep that number "
    "fixed, and make limit_train_batches a multiple of it"
)

PRECISIONS = ("32-true", "64-true", "bf16-mixed", "bf16-true")
# Lightning's own callbacks that act on the weights, the clock or what they are told to monitor.
CALLBACKS = (
    "Callback", "Checkpoint", "ModelCheckpoint", "OnExceptionCheckpoint", "EarlyStopping", "Timer",
    "ProgressBar", "TQDMProgressBar", "RichProgressBar", "ModelSummary", "RichModelSummary",
    "LearningRateMonitor", "DeviceStatsMonitor", "ThroughputMonitor", "LambdaCallback",
    "BasePredictionWriter", "BaseFinetuning", "BackboneFinetuning", "ModelPruning",
    "StochasticWeightAveraging", "WeightAveraging", "EMAWeightAveraging", "SaveConfigCallback",
)  # fmt: skip
PUBLIC = ("epsilon", "epoch", "step")  # of the names that are logged during training
TO_TENSOR = "_LightningModule__to_tensor"


class _Draws:
    """Stands for the training loader, which may not exist until the module has been set up."""

    def __init__(self, callback: "PrivacyCallback", trainer: Trainer, source: Any) -> None:
        self._callback, self._trainer, self.source = callback, trainer, source

    @functools.cached_property
    def steps(self) -> PrivateSteps:
        trainer, loader = self._trainer, self.source.dataloader()
        if not isinstance(loader, DataLoader) or not loader.batch_size:
            raise PrivacyError("the training data must be one DataLoader, with a batch_size")
        with_rows(loader.dataset)
        make_sampler(loader, poisson=True)  # refuses a sampler that would be lost
        batch = loader.batch_size * trainer.accumulate_grad_batches * trainer.world_size
        own = self._callback
        return PrivateSteps(own.privacy, own.privacy_engine, loader, loader.dataset, batch)

    def __len__(self) -> int:
        return self.steps.per_epoch * self._trainer.accumulate_grad_batches

    def __iter__(self) -> Iterator[Any]:
        yield from itertools.islice(self.steps.batches, len(self))


class _ToTensor:
    """Stands for the method by which `self.log` makes a tensor of a number, and keeps its mark."""

    def __init__(self, module: LightningModule) -> None:
        self._module = module

    def __call__(self, value: object, name: str) -> Tensor:
        tensor: Tensor = getattr(LightningModule, TO_TENSOR)(self._module, value, name)
        if isinstance(value, Marked):
            mark_data(tensor)
        return tensor

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module has its class's method."""
        return getattr, (self._module, TO_TENSOR)


class PrivacyCallback(Callback):
    """Makes `trainer.fit` differentially private. `privacy_engine` has ε and the statement.

    Each step uses one Poisson-sampled batch, whose expected size is the loader's batch_size times
    accumulate_grad_batches and the devices. `training_step` returns the mean of one loss for each
    row. What it logs has no noise, and is for your own eyes: no checkpoint, early stopping or
    scheduler may monitor it.

    Args:
        privacy: The budget, and what it protects.

    Raises:
        PrivacyError: During `fit`, if a setting of the trainer would void the guarantee.
    """

    def __init__(self, privacy: Privacy) -> None:
        if not isinstance(privacy, Privacy):
            raise TypeError(f"privacy must be a privkernels.Privacy, not {privacy!r:.40}")
        self.privacy, self.privacy_engine = privacy, PrivacyEngine(accountant=privacy.accountant)
        self._draws: Any = None
        self._saved: dict[str, Any] | None = None
        self._running = self._ready = self._passed = self._in_batch = False
        self._logged = set(PUBLIC)
        self._apart: list[Any] = []  # the evaluation loaders that were compared with this fit's

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        _check(trainer, pl_module)
        source = trainer.fit_loop._data_source
        self._draws = source.instance = _Draws(self, trainer, copy.copy(source))
        trainer.fit_loop._combined_loader = None  # an earlier fit's
        self._apart, self._logged = [], set(PUBLIC)
        for each in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(each, callbacks.StochasticWeightAveraging):
                # Or it would end with an epoch that takes BatchNorm's statistics from the data.
                vars(each)["pl_module_contains_batch_norm"] = _never
        connector = trainer._checkpoint_connector
        dump = type(connector).dump_checkpoint.__get__(connector)
        vars(connector)["dump_checkpoint"] = functools.partial(with_ledger, dump, self.state_dict)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        refuse_data_in_hyperparameters(trainer, lambda: len(self._draws.steps.source.dataset))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        ledger, steps = self.privacy_engine.accountant, self._draws.steps
        self._check_apart(trainer.val_dataloaders)
        refuse_optimizer(trainer.optimizers[0])
        root = Path(trainer.default_root_dir).absolute()
        if self._saved:  # the run may have had another root, which only the index knows
            spending.look_up(
                found := Accountant(), pl_module, other_people=self.privacy.other_people
            )
            spending.files.charge(found, self._saved, [root])
            ledger.load_state_dict(found.state_dict())
        if len(ledger) < trainer.global_step:
            raise PrivacyError(
                "the checkpoint's steps were not private, so no ε covers them: start a new run "
                "from public weights"
            )
        if not 0 <= trainer.estimated_stepping_batches < math.inf:
            raise ValueError("a private run needs max_epochs or max_steps")
        _rewind_to_whole_step(trainer)
        pieces = trainer.accumulate_grad_batches
        run = _last_step(trainer), trainer.global_step, self._saved
        steps.begin(trainer.strategy.model, *run, pieces=pieces, scale=1 / pieces)
        self._running, self._saved = True, None
        self._ready = self._passed = self._in_batch = False
        ledger.journal = root if trainer.is_global_zero else None
        for average in (getattr(each, "_average_model", None) for each in trainer.callbacks):  # type: ignore[attr-defined]
            if average is not None:  # a copy from before, whose weights the checkpoints will hold
                spending.attach(ledger, average)
        for results in _results(trainer):
            vars(results)["log"] = functools.partial(self._log, trainer, results.log)
        vars(pl_module)[TO_TENSOR] = _ToTensor(pl_module)

    def _log(
        self,
        trainer: Trainer,
        log: Callable[..., None],
        hook: str,
        name: str,
        value: object,
        *arguments: Any,
        **options: Any,
    ) -> None:
        """Wraps all logging during the fit. Outside validation, any value may come from the
        training data."""
        if name not in self._logged and (not trainer.validating or _is_of_training(value)):
            _refuse_monitors(trainer, name)
            self._logged.add(name)
            warnings.warn(
                f"{name}: what {hook} logs has no noise, and ε does not cover it. Publish no such "
                "log.",
                stacklevel=1,
            )
        log(hook, name, value, *arguments, **options)

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self._draws.steps.begin_micro_batch()
        self._in_batch = True

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._ready or self._passed:
            raise PrivacyError(WHOLE_DRAWS)
        self._ready, self._passed = self._draws.steps.end_micro_batch(trainer.optimizers[0]), True

    def on_before_optimizer_step(self, *_: Any, **__: Any) -> None:
        if not self._ready:
            raise PrivacyError(WHOLE_DRAWS)
        self._ready = False

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if not self._passed:
            raise PrivacyError(WHOLE_DRAWS)
        self._passed = self._in_batch = False

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._in_batch:
            raise PrivacyError(
                "on_train_batch_start ended the epoch after a batch was drawn, and each drawn "
                "batch needs its step: shorten the epoch with limit_train_batches"
            )
        pl_module.log("epsilon", self._draws.steps.epsilon(), prog_bar=True, sync_dist=True)

    def _note_seen(self, trainer: Trainer, *_: Any) -> None:
        ledger = self.privacy_engine.accountant
        ledger.check_models()
        if ledger.journal and self._running:
            spending.note_steps(ledger.journal, ledger)

    on_save_checkpoint = _note_seen  # type: ignore[assignment]

    def _check_apart(self, loaders: Any) -> None:
        for loader in leaves(loaders) if self._draws is not None else ():
            if isinstance(loader, DataLoader) and loader not in self._apart:
                training = self._draws.steps.source.dataset
                refuse_overlap([training], _rows_of(loader), self.privacy.unit)
                self._apart = [*self._apart[-15:], loader]

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._check_apart(trainer.val_dataloaders)
        self._note_seen(trainer)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._check_apart(trainer.test_dataloaders)

    def on_train_end(self, trainer: Trainer, *_: Any) -> None:
        self._note_seen(trainer)
        self._close(trainer)

    def on_exception(self, trainer: Trainer, *_: Any) -> None:  # type: ignore[override]
        self._close(trainer)

    def _close(self, trainer: Trainer) -> None:
        if self._running:
            self._draws.steps.close()
            trainer.fit_loop._data_source = self._draws.source
            for results in _results(trainer):
                del vars(results)["log"]
            del vars(trainer.lightning_module)[TO_TENSOR]
            self.privacy_engine.accountant.journal = None
        self._running = False

    def state_dict(self) -> dict[str, Any]:
        self.privacy_engine.accountant.saving()
        return {"unit": self.privacy.unit, "ledger": self.privacy_engine.accountant.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["unit"] != self.privacy.unit:
            unit = state_dict["unit"] or "row"
            raise PrivacyError(f"the checkpoint protects each {unit}: keep that unit")
        self._saved = state_dict["ledger"]
        self.privacy_engine.accountant.load_state_dict(state_dict["ledger"])


def _rewind_to_whole_step(trainer: Trainer) -> None:
    """A checkpoint lacks the sums of an unfinished step, so that step starts with a new draw."""
    loop: Any = trainer.fit_loop.epoch_loop
    progress = loop.batch_progress
    taken, batches = progress.current.processed, trainer.num_training_batches
    if progress.is_last_batch and taken == batches:
        return
    # The epoch's length may have changed, and Lightning may have begun the next one.
    is_next = progress.is_last_batch and loop.restarted_on_train_batch_end
    progress.is_last_batch, kept = False, 0 if is_next else min(taken, batches - 1)
    extra = taken - kept + kept % trainer.accumulate_grad_batches
    for counts in (progress.current, progress.total):
        vars(counts).update({name: count - extra for name, count in vars(counts).items()})


def _last_step(trainer: Trainer) -> int:
    """Lightning's own estimate takes the epochs before a checkpoint to be as long as today's."""
    loop, pieces = trainer.fit_loop.epoch_loop, trainer.accumulate_grad_batches
    if not trainer.global_step or trainer.max_epochs is None or trainer.max_epochs < 0:
        return int(trainer.estimated_stepping_batches)
    per_epoch = math.ceil(trainer.num_training_batches / pieces)
    left = (trainer.max_epochs - trainer.current_epoch) * per_epoch
    taken: int = loop.batch_progress.current.processed  # type: ignore[attr-defined]
    starts_anew = loop.restarted_on_train_batch_end and taken >= trainer.num_training_batches
    if loop.restarting and not starts_anew:
        left -= taken // pieces
    last = trainer.global_step + max(0, left)
    return last if trainer.max_steps < 0 else min(last, trainer.max_steps)


def _never(_: object) -> bool:
    return False


def _results(trainer: Trainer) -> list[Any]:
    """Where the training loop and its validation log."""
    loop = trainer.fit_loop.epoch_loop
    return [loop._results, loop.val_loop._results]


def _is_of_training(value: object) -> bool:
    """Whether a logged tensor or metric was computed from training batches."""
    if isinstance(value, nn.Module):
        return any(map(keeps_data, value.modules()))
    return is_data(value)


def _rows_of(loader: DataLoader) -> Any:
    """Its data set, or the part of it that its sampler lists."""
    sampler = getattr(loader.sampler, "_sampler", loader.sampler)  # within Lightning's wrapper
    rows = getattr(sampler, "indices", sampler)
    listed = isinstance(rows, list | range | np.ndarray | Tensor)
    return Subset(loader.dataset, rows) if listed else loader.dataset  # type: ignore[arg-type]


def _refuse_monitors(trainer: Any, name: str) -> None:
    """Refuses callbacks and schedulers that monitor the un-noised figure `name`, which Lightning
    also logs as NAME_step and NAME_epoch."""
    uses = [(type(own.scheduler), own.monitor) for own in trainer.lr_scheduler_configs]
    for each in trainer.callbacks:
        in_filename = re.findall(r"\{(.*?)[:}]", str(getattr(each, "filename", "")))
        uses += [(type(each), used) for used in (getattr(each, "monitor", None), *in_filename)]
    for kind, used in uses:
        if used in (name, f"{name}_step", f"{name}_epoch"):
            raise PrivacyError(
                f"{kind.__name__} monitors {used!r}, which is logged during training, or computed "
                "from its batches, and has no noise, so the model or its checkpoint could reveal "
                "the data. Monitor a figure that validation_step logs, on other people's data."
            )


def _check(trainer: Any, module: LightningModule) -> None:
    loop = trainer.fit_loop
    if not (hasattr(loop, "_data_source") and hasattr(loop, "_combined_loader")):
        raise ImportError(f"this Lightning has no way to replace the training loader: use {TESTED}")
    if not any(kind is Trainer for kind in type(trainer).__mro__):
        raise TypeError("PrivacyCallback needs the package lightning, not pytorch_lightning")
    for what in _unsupported(trainer, module):
        raise PrivacyError(f"a private run cannot have {what}")


def _unsupported(trainer: Any, module: LightningModule) -> Iterator[str]:
    """The trainer's settings that would void the guarantee, each with its remedy."""
    strategy, tuners = trainer.strategy, (callbacks.LearningRateFinder, callbacks.BatchSizeFinder)
    if any(isinstance(each, tuners) for each in trainer.callbacks):
        yield "the tuner, which chooses by the exact loss: set the learning rate and batch size"
    if trainer.reload_dataloaders_every_n_epochs:
        yield "reload_dataloaders_every_n_epochs, since ε is planned for one data set: leave it out"
    if type(strategy) not in (strategies.SingleDeviceStrategy, strategies.DDPStrategy):
        yield f"the strategy {type(strategy).__name__}: use one device, or ddp"
    if "MultiProcessing" in type(strategy.launcher).__name__:
        yield "spawned processes, whose ε never reaches this one: use strategy='ddp'"
    if not module.automatic_optimization:
        yield "manual optimization: use PrivacyEngine for a loop of your own"
    if trainer.gradient_clip_val:
        yield "gradient_clip_val: leave it out, and set Privacy's max_grad_norm instead"
    if trainer.precision not in PRECISIONS:
        yield (
            f"the precision {trainer.precision}, which skips or scales steps by the data: use "
            "bf16-mixed"
        )
    if trainer.overfit_batches:
        yield "overfit_batches, which repeats batches: leave it out"
    for kind in (kind for each in trainer.callbacks for kind in type(each).__mro__):
        if kind.__module__.startswith("lightning.pytorch.") and kind.__name__ not in CALLBACKS:
            yield f"{kind.__name__}, which is not known to keep the guarantee: leave it out"
