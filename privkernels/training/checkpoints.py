"""Saving and restoring a run, such that no noise serves twice and no released step is free."""

import json
from typing import Any

import torch

from .. import __version__, _storage
from ..dp import sharding
from ..ops import _dispatch
from ..ops.noise import NoiseStream
from .method import Method
from .run_folder import RunFolder

RELEASED = "private/released.json"
FREE_ON_RESUME = {
    "device", "micro_batch_size", "data", "test_data", "schema", "privkernels_version",
    "checkpoint_minutes", "tensorboard", "shard", "workers", "images", "class_names",
}  # fmt: skip


def environment(config: Any, ranks: int = 1) -> list[str]:
    """What rounding depends on."""
    device = torch.device(config.device)
    software = __version__, torch.__version__, _dispatch.describe(device)
    facts = [*software, device, torch.get_num_threads(), config.micro_batch_size]
    if ranks > 1:
        facts.append(f"{ranks} ranks{', sharded' if getattr(config, 'shard', False) else ''}")
    return [*map(str, facts)]


class Checkpoints:
    """Keeps the latest two, and a note of how far the run has got that outlives them."""

    def __init__(
        self, folder: RunFolder, method: Method, settings: dict[str, Any], fingerprint: str
    ) -> None:
        self._folder, self._method, self._ranks = folder, method, method.ranks
        self._identity = {"settings": settings, "data": fingerprint}
        self._environment = environment(method.config, self._ranks.size)
        self._latest = folder.checkpoint
        self._previous = self._latest.with_stem("checkpoint-previous")

    def save(self, step: int, progress: dict[str, Any]) -> None:
        method, module = self._method, self._method.task.module
        weights = module.state_dict()
        frozen = {name for name, p in module.named_parameters() if not p.requires_grad}
        state = {
            **self._identity,
            **progress,
            "environment": self._environment,
            "step": step,
            "model": sharding.whole({k: v for k, v in weights.items() if k not in frozen}),
            "optimizer": sharding.whole(method.optimizer.state_dict()),
            "stream": method.stream.state_dict(),
            "method": method.state_dict(),
        }
        self._ranks.on_first(lambda: self._write(state))

    def _write(self, state: dict[str, Any]) -> None:
        fresh = self._latest.with_stem("checkpoint-next")
        try:
            _storage.save(state, fresh)
            if self._latest.exists():
                self._latest.replace(self._previous)
            fresh.replace(self._latest)
            self._folder.write_json(RELEASED, {**self._identity, "step": state["step"]})
        except OSError as error:
            raise OSError(
                f"{error}. Any earlier checkpoint is kept: mend that, and go on with --resume"
            ) from error

    def tidy(self) -> None:
        self._previous.unlink(missing_ok=True)

    def _read(self) -> tuple[dict[str, Any] | None, dict[str, Any] | None]:
        noted = (self._folder.path / RELEASED).exists()
        released = self._folder.read_json(RELEASED) if noted else None
        path = next((path for path in (self._latest, self._previous) if path.exists()), None)
        try:
            return _storage.load(path) if path else None, released
        except ValueError as error:
            spare = path == self._latest and self._previous.exists()
            start = f"the one before, {self._previous.name}" if spare else "the beginning"
            raise ValueError(f"{error}. Delete it, and --resume goes on from {start}") from error

    def _check_same(self, saved: dict[str, Any]) -> None:
        refusal = f"cannot resume {self._folder.path}"
        before, settings = json.loads(json.dumps([saved["settings"], self._identity["settings"]]))
        if saved["data"] != self._identity["data"]:
            raise ValueError(f"{refusal}: the training data has changed")
        for name, value in before.items():
            if name not in FREE_ON_RESUME and settings.get(name) != value:
                raise ValueError(f"{refusal}: {name} was {value}, not {settings.get(name)}")

    def restore(self) -> tuple[int, int, dict[str, Any]]:
        """The step to go on from, the steps that were lost before it, and the saved progress."""
        method, (state, released) = self._method, self._ranks.on_first(self._read)
        for saved in filter(None, (state, released)):
            self._check_same(saved)
        if state:
            self._load(state)
        step = state["step"] if state else 0
        if method.stream.seeded:
            if state:
                method.stream.load_state_dict(state["stream"])
            return step, 0, state or {}
        # Steps beyond the checkpoint whose figures were shown have spent their share of the budget.
        lost = max(0, released["step"] - step) if released else 0
        # The same noise on gradients that were rounded otherwise would not be one release, and a
        # GPU's rounding varies from run to run.
        repeatable = state and state["environment"] == self._environment
        replay = repeatable and not lost and method.config.device == "cpu"
        key = state["stream"] if state and replay else NoiseStream().state_dict()
        method.stream.load_state_dict(self._ranks.broadcast(key))
        return step + lost, lost, state or {}

    def _load(self, state: dict[str, Any]) -> None:
        method = self._method
        if state["stream"]["seeded"] != method.stream.seeded:
            raise ValueError(
                f"cannot resume {self._folder.path}: noise_seed must be given both times or neither"
            )
        try:
            sharding.load_weights(method.task.module, state["model"])
        except RuntimeError as error:
            raise ValueError(
                f"cannot resume {self._folder.path} with this model: {error}"
            ) from error
        method.load_state_dict(state["method"])  # first, since it may add parameters
        sharding.load_optimizer(method.optimizer, state["optimizer"])
