"""Saves and restores a run, so that no noise is used twice and every released step is charged."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .._version import __version__
from ..dp.fsdp import sharding
from ..ops import _dispatch
from ..ops.noise import NoiseStream
from ..runtime import paths, storage
from ..runtime.ranks import ALONE, Ranks
from . import published
from .run_folder import PREPARED, RELEASED, RunFolder
from .settings import ModelSettings
from .trainer import Trainer

FREE_ON_RESUME = {
    "device", "micro_batch_size", "data", "test_data", "schema", "privkernels_version",
    "checkpoint_minutes", "tensorboard", "shard", "workers", "images", "class_names",
    "encoding", "micro_batch_tokens", "feature_cache", "teacher_cache",
}  # fmt: skip
SEEDED_ONCE = "noise_seed must be given both times or neither, at the start and on resuming"


def environment(model: ModelSettings, ranks: Ranks = ALONE) -> list[str]:
    """What rounding depends on, on every rank: a node may come back as another machine."""
    device = torch.device(model.device)
    software = __version__, torch.__version__, _dispatch.describe(device)
    facts = [*map(str, [*software, device, torch.get_num_threads(), model.micro_batch_size])]
    if model.micro_batch_tokens:
        facts.append(f"{model.micro_batch_tokens} tokens")
    if ranks.size == 1:
        return facts
    first, *rest = ranks.gather(facts)
    others = [f"rank {rank}: {own}" for rank, own in enumerate(rest, 1) if own != first]
    layout = f"{ranks.size} ranks{', sharded' if model.shard else ''}"
    return [*first, layout, *others]


def _has_moved(before: str | None, now: str | None) -> bool:
    if not before or not now or paths.exists(before):
        return False
    return paths.without_folders(before) == paths.without_folders(now)


class Checkpoints:
    """Keeps the latest two, and a note of how far the run has got that outlives them.

    The checkpoints are on the first rank's disk, and the note is on every rank's.
    """

    def __init__(
        self, folder: RunFolder, trainer: Trainer, settings: dict[str, Any], fingerprint: str
    ) -> None:
        self._folder, self._trainer, self._ranks = folder, trainer, trainer.task.ranks
        self._identity = {"settings": settings, "data": fingerprint}
        self._environment = environment(trainer.settings.model, self._ranks)
        self._sharded = trainer.settings.model.shard
        self._latest = folder.checkpoint
        self._previous = self._latest.with_stem("checkpoint-previous")
        self._next = self._latest.with_stem("checkpoint-next")
        self.may_hold_key = True  # whether the latest checkpoint may hold the secret key

    def save(self, step: int, progress: dict[str, Any]) -> None:
        trainer, module = self._trainer, self._trainer.task.module
        weights = module.state_dict()
        # A tied weight has several names, and a quantised one keeps its scales under its own.
        named = module.named_parameters(remove_duplicate=False)
        frozen = {name for name, p in named if not p.requires_grad}
        frozen |= {name for name in weights if name.rpartition(".weight.")[0] + ".weight" in frozen}
        keyed = step < trainer.steps or trainer.rule.is_replayed
        stream = trainer.rule.stream
        state = {
            **self._identity,
            **progress,
            "environment": self._environment,
            "step": step,
            "model": {k: v for k, v in weights.items() if k not in frozen},
            "optimizer": trainer.optimizer.state_dict(),
            "stream": stream.state_dict() if keyed else {"seeded": stream.seeded},
            "method": trainer.state_dict() | (trainer.rule.secrets() if keyed else {}),
        }
        sharding.write_on_first(self._ranks, state, self._write)
        self._ranks.on_each(lambda: self._note(step))
        self.may_hold_key = step < trainer.steps

    def _note(self, step: int) -> None:
        """Records the step on this node's disk too, so that the run's steps stay charged if the
        first rank's disk is lost."""
        note = json.loads(json.dumps({**self._identity, "step": step}))
        if self._noted() != note:
            self._folder.keep(RELEASED, note)

    def _noted(self) -> dict[str, Any] | None:
        return self._folder.read_optional_json(RELEASED)

    def _write(self, state: dict[str, Any]) -> None:
        try:
            storage.save(state, self._next)
            if self._latest.exists():
                self._latest.replace(self._previous)
            self._next.replace(self._latest)
            self._folder.write_json(RELEASED, {**self._identity, "step": state["step"]})
        except OSError as error:
            raise OSError(
                f"{error}. Any earlier checkpoint is kept: fix the cause, and continue with "
                "--resume"
            ) from error

    def keep_only_last(self) -> None:
        """The checkpoint of the last step needs no key, but those before it hold one."""
        for path in (self._previous, self._next):
            path.unlink(missing_ok=True)

    def tidy(self) -> None:
        """Deletes the other nodes' notes after a finished run, or they would be charged to the next
        run in this folder."""
        if not self._ranks.first and not self._folder.private.joinpath("lock").exists():
            for name in (RELEASED, PREPARED):
                (self._folder.path / name).unlink(missing_ok=True)

    def _path(self) -> Path | None:
        return next((path for path in (self._latest, self._previous) if path.exists()), None)

    def _survey(self) -> dict[str, Any] | None:
        """The furthest note on any rank's disk."""
        paths = self._ranks.on_each(self._path)
        if not paths[0] and any(paths):
            holder = next(rank for rank, path in enumerate(paths) if path)
            raise ValueError(
                f"the checkpoints of {self._folder.path} are on the disk of rank {holder}, which "
                "the first rank does not share. Make that node the first, or put --out on a shared "
                "disk"
            )
        notes = [note for note in self._ranks.on_each(self._noted) if note]
        if notes and not self._trainer.config.resume:
            raise ValueError(
                f"{self._folder.path} holds an unfinished run on another node: pass --resume, or "
                "another --out"
            )
        for note in notes:
            self._ranks.on_first(partial(self._check_same, note))
        return max(notes, key=lambda note: note["step"], default=None)

    def _read(self) -> dict[str, Any] | None:
        path = self._path()
        try:
            return storage.load(path, mapped=self._sharded) if path else None
        except ValueError as error:
            spare = path == self._latest and self._previous.exists()
            start = f"the one before, {self._previous.name}" if spare else "the beginning"
            raise ValueError(f"{error}. Delete it, and --resume continues from {start}") from error

    def _check_same(self, saved: dict[str, Any]) -> None:
        refusal = f"cannot resume {self._folder.path}"
        both = [published.located(saved["settings"]), self._identity["settings"]]
        before, settings = json.loads(json.dumps(both))
        if saved["data"] != self._identity["data"]:
            raise ValueError(f"{refusal}: the training data has changed")
        for name, value in before.items():
            now = settings.get(name)
            if name in ("manifest", "preparation") and value and now:
                now = {key: now.get(key) for key in value}  # a later version may hold more
            moved = name in published.PATHS and _has_moved(value, now)
            if name not in FREE_ON_RESUME and now != value and not moved:
                raise ValueError(f"{refusal}: {name} was {value}, not {now}")

    def restore(self) -> tuple[int, int, dict[str, Any]]:
        """The step to go on from, the steps that were lost before it, and the saved progress."""
        trainer, released = self._trainer, self._survey()
        if self._sharded:
            device = torch.device(trainer.config.device)
            state = sharding.read_on_first(self._ranks, self._read, device)
            for name in [name for name in state or () if name not in ("model", "optimizer")]:
                state[name] = sharding.fetched(state[name])
        else:
            state = self._ranks.on_first(self._read)
        if state:
            self._ranks.on_first(partial(self._check_same, state))
            self._load(state)
        step = state["step"] if state else 0
        if state and "key" not in state["stream"]:  # no step is left to take
            return step, 0, state
        if trainer.rule.stream.seeded:
            if state:
                trainer.rule.stream.load_state_dict(state["stream"])
            return step, 0, state or {}
        # Steps beyond the checkpoint whose figures were shown have spent their share of the budget.
        lost = max(0, released["step"] - step) if released else 0
        if lost and not state and trainer.rule.needs_checkpoint:
            raise ValueError(
                f"cannot resume {self._folder.path} without a checkpoint, which holds the state "
                "of its correlated noise or the whitening of its features: start another run, "
                "whose ε adds to what this one has spent"
            )
        # Reusing noise is safe only on bit-identical gradients, since the difference of the two
        # results would have none. A GPU's rounding varies from run to run.
        repeatable = state and state["environment"] == self._environment
        replay = repeatable and not lost and trainer.config.device == "cpu"
        key = state["stream"] if state and replay else NoiseStream().state_dict()
        trainer.rule.stream.load_state_dict(self._ranks.broadcast(key))
        return step + lost, lost, state or {}

    def _load(self, state: dict[str, Any]) -> None:
        trainer = self._trainer
        if state["stream"]["seeded"] != trainer.rule.stream.seeded:
            raise ValueError(f"cannot resume {self._folder.path}: {SEEDED_ONCE}")
        try:
            sharding.load_weights(trainer.task.module, state["model"])
        except RuntimeError as error:
            raise ValueError(
                f"cannot resume {self._folder.path} with this model: {error}"
            ) from error
        trainer.load_state_dict(state["method"])  # first, since it may add parameters
        sharding.load_optimizer(trainer.optimizer, state["optimizer"])
