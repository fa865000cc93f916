"""What `private` puts in front of a Trainer. The loop and the optimizer stay the library's."""

import contextlib
import copy
import functools
import itertools
import math
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import Trainer, TrainerCallback

from ...dp import PrivacyEngine, PrivacyError, spending
from ...dp.accounting import advice
from ...dp.cuda_graphs.graphs import users_code
from ...dp.fsdp.sharding import local
from ...dp.spending import files, publishing
from ...models import quantized
from ...runtime import storage
from ...runtime.loss_log import LossLog
from ..overlap import refuse_overlap
from ..privacy import Privacy
from ..steps import PrivateSteps, with_rows
from . import checkpoints, settings
from .losses import items, own_step_reason
from .packing import Packer, generates_text

HOOKS = (
    "get_batch_samples", "get_resumed_dataloader", "training_step", "floating_point_ops",
    "_push_from_checkpoint",
)  # fmt: skip
PUBLIC = ("learning_rate", "epoch")  # the only training figures that may be logged
_Base: Any = Trainer if TYPE_CHECKING else object


class _Turns:
    """Replaces the training loader, and yields a placeholder for each accumulation turn. A step's
    last turn draws the Poisson batch and runs all its micro-batches."""

    def __init__(self, dataset: Any, steps: int, each: int, has_ended: Callable[[], bool]) -> None:
        self.dataset, self._steps, self._each, self._has_ended = dataset, steps, each, has_ended

    def __len__(self) -> int:
        return self._steps * self._each

    def __iter__(self) -> Iterator[dict[str, bool]]:
        turns = 0 if self._has_ended() else len(self)  # the Trainer would resume for one more step
        return ({"last": not (turn + 1) % self._each} for turn in range(turns))


class _Events(TrainerCallback):
    def __init__(self, trainer: "PrivateTrainer") -> None:
        self._trainer = trainer

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        """By now the model is wrapped or sharded, and a checkpoint is loaded."""
        self._trainer._begin()

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        """By now TRL and any subclass have added their figures, and no logger has seen them."""
        self._trainer._keep_public(logs)

    def on_push_begin(self, *_: Any, **__: Any) -> None:
        """By now it is certain that the checkpoint in `_offered`, if any, will be pushed."""
        self._trainer._bring_statement()


class PrivateTrainer(_Base):
    def __init__(self, *arguments: Any, privacy: Privacy, **options: Any) -> None:
        if not isinstance(privacy, Privacy):
            raise TypeError(f"privacy must be a privkernels.Privacy, not {privacy!r:.40}")
        given = (*arguments, *options.values())
        for args in (value for value in given if hasattr(value, "per_device_train_batch_size")):
            settings.check_arguments(args)  # before any data is packed
        self.privacy, self.privacy_engine = privacy, PrivacyEngine(accountant=privacy.accountant)
        self._steps: PrivateSteps | None = None
        self._evaluating = self._running = self._pushing = False
        self._passed: set[str] = set()  # the names that the latest `log` let through
        self._offered: Path | None = None  # a checkpoint, while it may be pushed
        super().__init__(*arguments, **options)
        # Each unit is clipped already, and clipping the noised mean would only shorten the step.
        self.args: Any = copy.copy(self.args)
        self.args.max_grad_norm = 0.0
        settings.hide_paths(self.args)
        settings.check_trainer(self)
        if self.model is not None:
            quantized.keep_trainable(self.model)
        self.callback_handler.callbacks.insert(0, _Events(self))
        self._given = options.get("train_dataset")  # as it was before TRL prepared it
        self._prepared = self.train_dataset
        self._apart: list[tuple[Any, Any]] = []  # training and evaluation data that were compared
        self._check_apart(options.get("eval_dataset"))
        self._trained: Any = None
        self._losses = LossLog(None)
        self._saved: Any = None  # the ledger of the checkpoint that it goes on from
        self._look_up()

    def _look_up(self) -> None:
        ledger = self.privacy_engine.accountant
        ledger.protect("person" if self.privacy.unit else "row", self.privacy.unit)
        # DPO learns from its reference's answers too.
        for model in (self.model, getattr(self, "ref_model", None)):
            if model is not None:
                spending.look_up(ledger, model, other_people=self.privacy.other_people)

    def _checksums(self) -> dict[Any, float]:
        trained = ((name, p) for name, p in self.model.named_parameters() if p.requires_grad)
        return {(name, p.dtype, p.device): local(p.detach()).sum().item() for name, p in trained}

    def get_train_dataloader(self) -> Any:
        args, dataset = self.args, self.train_dataset
        if dataset is None:
            raise ValueError("training needs a train_dataset")
        with_rows(dataset)
        turns = args.gradient_accumulation_steps
        batch = args.per_device_train_batch_size * turns * args.world_size
        loader = self._with_collator(super().get_train_dataloader())
        steps = PrivateSteps(self.privacy, self.privacy_engine, loader, dataset, batch)
        if dataset is self._prepared:  # TRL's preparation gives each copy memory of its own
            steps.refuse_repeats(self._given)
        self._steps = self._steps if self._running else steps
        return _Turns(dataset, steps.per_epoch, turns, self._has_ended)

    def _has_ended(self) -> bool:
        return self._running and self.state.global_step >= self.state.max_steps

    def _with_collator(self, loader: Any) -> Any:
        own = getattr(loader, "base_dataloader", loader)
        own.collate_fn = getattr(self, "by_record", lambda collate: collate)(own.collate_fn)
        return own

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Draws are independent, so none is skipped."""
        return itertools.islice(dataloader, num_batches, None)

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, *_: Any) -> Any:
        """Unlike the library's, it counts no tokens, since no example's loss may depend on that
        count."""
        return [*itertools.islice(epoch_iterator, num_batches)], None

    def floating_point_ops(self, inputs: Any) -> int:
        return 0

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        """Its `training_loss` is NaN: that figure would have no noise."""
        settings.check_trainer(self)
        checkpoint, output = resume_from_checkpoint, Path(self.args.output_dir)
        if checkpoint is True:
            checkpoint = checkpoints.last_whole(output)
        if checkpoint:
            checkpoints.check_whole(folder := Path(checkpoint))
            self._saved = files.read_record(folder)["ledger"]
            journals = folder.parent, output
            files.charge(self.privacy_engine.accountant, self._saved, journals)
        self._check_apart(self.eval_dataset)
        self._check_weights()
        try:
            result = super().train(checkpoint and str(checkpoint), *arguments, **options)
        finally:
            if self._running and self._steps:
                self._steps.close()
                self._losses.flush()
                self._trained = self._checksums()
                self._follow_modes(spending.innermost(self.optimizer))
            self._running, self.privacy_engine.accountant.journal = False, None
        return result._replace(training_loss=math.nan)

    def _follow_modes(self, optimizer: Any) -> None:
        """A schedule-free optimizer moves the weights between two points of its own noised path."""

        def switch(method: Callable[[], object]) -> None:
            self._check_weights()
            method()
            self._trained = self._checksums()

        for name in ("train", "eval"):
            if callable(method := getattr(type(optimizer), name, None)):
                setattr(optimizer, name, functools.partial(switch, method.__get__(optimizer)))

    def _begin(self) -> None:
        assert self._steps is not None
        steps, most = self.state.max_steps, self.args.per_device_train_batch_size
        obstacle = own_step_reason(self) or users_code(self.model)  # before its forward is wrapped
        run = steps, self.state.global_step, self._saved
        self._steps.begin(self.model_wrapped, *run, loss=self._library_loss, most=most)
        self._running, self._packer = True, Packer(self, self._steps.mechanism)
        self._packer.begin_step()
        self._steps.step.try_graphs(obstacle or self._packer.graph_obstacle())
        if self.args.should_save:
            self.privacy_engine.accountant.journal = Path(self.args.output_dir).absolute()
        if self.is_world_process_zero():
            self._introduce()

    def _introduce(self) -> None:
        """Says where the loss goes, and whether the run is likely to learn."""
        assert self._steps is not None
        name = f"{Path(self.args.output_dir).name}-{self.privacy_engine.accountant.name}.csv"
        self._losses = LossLog(storage.state_folder() / "losses" / name)
        print(f"The training loss has no noise, and goes to {self._losses.path}.", file=sys.stderr)
        lr = None
        if "adam" in self.args.optim and generates_text(self.model):
            lr = advice.language_lr(adapters=hasattr(self.model, "peft_config"))
        if text := advice.about_noise(self._steps.plan, self._steps.units, lr):
            print(
                f"{text} The batch size is per_device_train_batch_size × "
                "gradient_accumulation_steps × the ranks.",
                file=sys.stderr,
            )

    def training_step(self, model: nn.Module, inputs: Any, *_: Any, **__: Any) -> Tensor:
        if not (self._running and self._steps):
            raise PrivacyError("a private trainer samples its own batches: call train()")
        if inputs["last"]:
            self._take_step(model, self._steps)
        return torch.zeros((), device=self.args.device)

    def _take_step(self, model: nn.Module, steps: PrivateSteps) -> None:
        self.current_gradient_accumulation_steps = 1  # the engine takes each micro-batch's mean
        model.train()
        if train := getattr(self.optimizer, "train", None):  # schedule-free optimizers have modes
            train()
        self._packer.begin_step()
        step, packer, own_step = steps.step, self._packer, own_step_reason(self)
        for batch in steps.batches:
            steps.begin_micro_batch()
            if packer.takes(batch):
                pass  # until the draw's last
            elif own_step:  # which cannot be run again, and so is followed on the tape
                loss = super().training_step(model, batch, items(dict(batch)))
                step.count_loss(loss, len(steps.piece.rows))
            else:
                step.add_batch(batch)
            if steps.piece.last:
                packer.add_to(step)
            if steps.end_micro_batch(self.optimizer):
                return self._losses.add(self.state.global_step + 1, step.mean_loss())

    def _library_loss(self, batch: Any) -> Tensor:
        inputs = self._prepare_inputs(batch)
        with self.compute_loss_context_manager():
            return self.compute_loss(self.model_wrapped, inputs, num_items_in_batch=items(inputs))

    def log(self, logs: dict[str, float], *arguments: Any, **options: Any) -> None:
        """Drops all figures about the training data, even timings, and adds ε."""
        for name in () if self._evaluating else logs.keys() - PUBLIC:
            del logs[name]
        if self._running and self._steps:
            logs["epsilon"] = self._steps.epsilon()
            self._losses.show()
        self._passed = {*logs}
        super().log(logs, *arguments, **options)

    def _keep_public(self, logs: dict[str, float]) -> None:
        """What was added since `log` may be of the training data, unless it is named as the
        evaluation's figures are."""
        prefixes = (name.removesuffix("runtime") for name in self._passed if "_runtime" in name)
        evaluated = ("eval", *prefixes) if self._evaluating else ()
        for name in logs.keys() - {*self._passed, *PUBLIC}:
            if not name.startswith(evaluated):
                del logs[name], self.state.log_history[-1][name]

    def _check_apart(self, held: Any) -> None:
        held = self.eval_dataset[held] if isinstance(held, str) else held
        for dataset in held.values() if isinstance(held, dict) else [held]:
            if not any(a is self.train_dataset and b is dataset for a, b in self._apart):
                given = [self._given] * (self._given is not self.train_dataset)
                refuse_overlap([*given, self.train_dataset], dataset, self.privacy.unit)
                self._apart = [*self._apart[-15:], (self.train_dataset, dataset)]

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """A subclass's `evaluate` may hand its parent other data than it was given."""
        self._check_apart(self.eval_dataset if eval_dataset is None else eval_dataset)
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        self._check_apart(test_dataset)
        return super().get_test_dataloader(test_dataset)

    def predict(self, *arguments: Any, **options: Any) -> Any:
        self._note_seen()
        try:
            return super().predict(*arguments, **options)
        finally:
            for figures in getattr(self, "_metrics", {}).values():
                figures.clear()  # or TRL would add them to its next log

    def evaluate(self, eval_dataset: Any = None, *arguments: Any, **options: Any) -> Any:
        self._check_apart(self.eval_dataset if eval_dataset is None else eval_dataset)
        self._note_seen()
        with self._evaluation():
            return super().evaluate(eval_dataset, *arguments, **options)

    @contextlib.contextmanager
    def _evaluation(self) -> Iterator[None]:
        before, self._evaluating = self._evaluating, True
        try:
            yield
        finally:
            self._evaluating = before

    def _note_seen(self) -> None:
        if self.args.should_save and self.privacy_engine.accountant.has_spent():
            spending.note_steps(Path(self.args.output_dir), self.privacy_engine.accountant)

    def _check_weights(self) -> None:
        self.privacy_engine.accountant.check_models()
        now = self._checksums() if self._trained and not self._running else {}
        if any(
            abs(self._trained.get(key, own) - own) > 1e-6 * abs(own) for key, own in now.items()
        ):
            raise PrivacyError(
                "the weights have changed since this trainer's last step, so its ε may not cover "
                "them: use a new trainer, or save them with the model's save_pretrained"
            )

    def save_model(self, output_dir: Any = None, _internal_call: bool = False) -> None:
        """Also writes privacy.json, and that statement into the model card."""
        self._check_weights()
        self._note_seen()
        ledger, folder = self.privacy_engine.accountant, Path(output_dir or self.args.output_dir)
        ledger.saving()
        if has_statement := self.args.should_save and ledger.has_spent():
            files.announce(folder, ledger)
        super().save_model(output_dir, _internal_call=True)
        if has_statement:
            publishing.write_statement(folder, ledger, self.privacy.published())
        self._hide_paths(folder)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def create_model_card(self, *arguments: Any, **options: Any) -> None:
        super().create_model_card(*arguments, **options)
        if self.args.should_save:
            publishing.add_to_card(Path(self.args.output_dir))
        self._hide_paths(Path(self.args.output_dir))

    def _hide_paths(self, folder: Path) -> None:
        pushed = self.args.push_to_hub or self._pushing
        if self.args.should_save:
            publishing.hide_paths(
                folder, self.model, publishing.PUSHED if pushed else (publishing.CARD,)
            )

    def push_to_hub(self, *arguments: Any, **options: Any) -> Any:
        self._pushing = True
        try:
            return super().push_to_hub(*arguments, **options)
        finally:
            self._pushing = False

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        self._offered = Path(checkpoint_folder)
        try:
            super()._push_from_checkpoint(checkpoint_folder)
        finally:
            self._offered = None

    def _bring_statement(self) -> None:
        """Transformers is about to copy a checkpoint's weights to `output_dir`, and push that."""
        if self._offered:
            shutil.copy(self._offered / files.STATEMENT, self.args.output_dir)
            publishing.add_to_card(Path(self.args.output_dir))
