"""Lightning, with differential privacy. See docs/trainers.md."""

import copy
import functools
import itertools
import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer, callbacks, strategies
from torch.utils.data import DataLoader

from ..dp import PrivacyEngine, PrivacyError
from ..dp.loader import make_sampler
from ..dp.per_example.trees import leaves
from . import records
from .privacy import Privacy
from .steps import PrivateSteps, note_overlap, with_rows

TESTED = "Lightning 2.6"
WHOLE_DRAWS = (
    "each step takes one whole draw, of accumulate_grad_batches batches. Return a loss from every "
    "training_step, keep that number fixed, and make limit_train_batches a multiple of it"
)


class _Draws:
    """Stands for the training loader, which may not exist until the module has been set up."""

    def __init__(self, callback: "PrivacyCallback", trainer: Trainer, source: Any) -> None:
        self._callback, self._trainer, self.source = callback, trainer, source

    @functools.cached_property
    def steps(self) -> PrivateSteps:
        trainer, loader = self._trainer, self.source.dataloader()
        if not isinstance(loader, DataLoader) or not (
            with_rows(loader.dataset) and loader.batch_size
        ):
            raise PrivacyError(
                "the training data must be one DataLoader, with a batch_size",
                section="other-trainers",
            )
        make_sampler(loader, poisson=True)  # refuses a sampler that would be lost
        batch = loader.batch_size * trainer.accumulate_grad_batches * trainer.world_size
        own = self._callback
        return PrivateSteps(own.privacy, own.privacy_engine, loader, loader.dataset, batch)

    def __len__(self) -> int:
        return self.steps.per_epoch * self._trainer.accumulate_grad_batches

    def __iter__(self) -> Iterator[Any]:
        yield from itertools.islice(self.steps.batches, len(self))


class PrivacyCallback(Callback):
    """Makes `trainer.fit` differentially private. `privacy_engine` has ε and the statement.

    Each step is one Poisson draw, whose expected size is the loader's batch_size times
    accumulate_grad_batches and the devices. `training_step` returns the mean of one loss for each
    row. Whatever it logs has no noise, and is not covered.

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
        self._running = self._ready = self._passed = False
        self._logged = {"epsilon"}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        _check(trainer, pl_module)
        source = trainer.fit_loop._data_source
        self._draws = source.instance = _Draws(self, trainer, copy.copy(source))
        trainer.fit_loop._combined_loader = None  # an earlier fit's

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        ledger, steps = self.privacy_engine.accountant, self._draws.steps
        if self._saved:
            records.resume(ledger, self._saved, [Path(trainer.default_root_dir)])
            ledger.load_state_dict(trainer.strategy.broadcast(ledger.state_dict()))
        if len(ledger) < trainer.global_step:
            raise PrivacyError(
                "the checkpoint's steps were not private, so no ε covers them", section="budget"
            )
        total, pieces = trainer.estimated_stepping_batches, trainer.accumulate_grad_batches
        if not 0 <= total < math.inf:
            raise ValueError("a private run needs max_epochs or max_steps")
        run = int(total), trainer.global_step, self._saved
        steps.begin(trainer.strategy.model, *run, pieces=pieces, scale=1 / pieces)
        self._running, self._ready, self._saved = True, False, None

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._ready:
            raise PrivacyError(WHOLE_DRAWS, section="other-trainers")
        self._ready, self._passed = self._draws.steps.end_micro_batch(), True

    def on_before_optimizer_step(self, *_: Any, **__: Any) -> None:
        if not self._ready:
            raise PrivacyError(WHOLE_DRAWS, section="other-trainers")
        self._ready = False

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if not self._passed:
            raise PrivacyError(WHOLE_DRAWS, section="other-trainers")
        self._passed = False
        if names := sorted(
            {key.partition(".")[2] for key in trainer._results or ()} - self._logged
        ):
            self._logged.update(names)
            warnings.warn(
                f"{', '.join(names)}: what training_step logs has no noise, and ε does not cover "
                "it. Publish no such log, and choose nothing by it.",
                stacklevel=1,
            )

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        pl_module.log("epsilon", self._draws.steps.epsilon(), prog_bar=True, sync_dist=True)

    def _note_seen(self, trainer: Trainer, *_: Any) -> None:
        self.privacy_engine.accountant.check_models()
        if trainer.is_global_zero and self._running:
            records.note_seen(Path(trainer.default_root_dir), self.privacy_engine.accountant)

    on_save_checkpoint = _note_seen  # type: ignore[assignment]

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for loader in leaves(trainer.val_dataloaders) if self._running else ():
            training, held = [self._draws.steps.source.dataset], getattr(loader, "dataset", None)
            note_overlap(self.privacy_engine, self.privacy.unit, training, held)
        self._note_seen(trainer)

    def on_train_end(self, trainer: Trainer, *_: Any) -> None:
        self._note_seen(trainer)
        self._close(trainer)

    def on_exception(self, trainer: Trainer, *_: Any) -> None:  # type: ignore[override]
        self._close(trainer)

    def _close(self, trainer: Trainer) -> None:
        if self._running:
            self._draws.steps.close()
            trainer.fit_loop._data_source = self._draws.source
        self._running = False

    def state_dict(self) -> dict[str, Any]:
        self.privacy_engine.accountant.saving()
        return {"unit": self.privacy.unit, "ledger": self.privacy_engine.accountant.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["unit"] != self.privacy.unit:
            unit = state_dict["unit"] or "row"
            raise PrivacyError(
                f"the checkpoint protects each {unit}: keep that unit", section="budget"
            )
        self._saved = state_dict["ledger"]
        self.privacy_engine.accountant.load_state_dict(state_dict["ledger"])


def _check(trainer: Any, module: LightningModule) -> None:
    loop, strategy = trainer.fit_loop, trainer.strategy
    if not (hasattr(loop, "_data_source") and hasattr(loop, "_combined_loader")):
        raise ImportError(f"this Lightning has no way to replace the training loader: use {TESTED}")
    if not any(kind is Trainer for kind in type(trainer).__mro__):
        raise TypeError("PrivacyCallback needs the package lightning, not pytorch_lightning")
    tuners = callbacks.LearningRateFinder, callbacks.BatchSizeFinder
    refused = {
        "the tuner, which chooses by the exact loss": any(
            isinstance(each, tuners) for each in trainer.callbacks
        ),
        "reload_dataloaders_every_n_epochs": trainer.reload_dataloaders_every_n_epochs,
        f"the strategy {type(strategy).__name__}: use one device, or ddp": type(strategy)
        not in (strategies.SingleDeviceStrategy, strategies.DDPStrategy),
        "spawned processes, whose ε never reaches this one: use strategy='ddp'": "MultiProcessing"
        in type(strategy.launcher).__name__,
        "manual optimization: use PrivacyEngine there": not module.automatic_optimization,
        "gradient_clip_val: the bound is Privacy's max_grad_norm": trainer.gradient_clip_val,
        "16-mixed, which skips steps by the data: use bf16-mixed": trainer.precision == "16-mixed",
        "overfit_batches, which repeats batches": trainer.overfit_batches,
    }
    for what in (what for what, found in refused.items() if found):
        raise PrivacyError(f"a private run cannot have {what}", section="other-trainers")
