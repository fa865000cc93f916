"""The one training loop."""

import dataclasses
import math
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from .. import __version__, _storage, report
from ..ops import _dispatch
from ..ops.noise import NoiseStream
from .config import TrainConfig
from .method import Method, steps_per_epoch
from .run_folder import FORMAT_VERSION, RunFolder, weight_file
from .setup import Arrays, Setup, make_optimizer, prepare
from .task import Task

MOST_EVALUATIONS = 20
UNSAVED = ("noise_seed", "out", "resume")  # the first is the key
FREE_ON_RESUME = ("device", "micro_batch_size", "data", "test_data", "privkernels_version")


def train(
    config: TrainConfig,
    *,
    model: nn.Module | None = None,
    data: Arrays | None = None,
    test_data: Arrays | None = None,
    teacher: nn.Module | None = None,
) -> dict[str, Any]:
    """Trains a classifier, writes its run folder, and returns the metrics with the folder as "run".

    `model` is trained in place, and `data` and `test_data` are pairs of arrays (x, y). Each,
    and `teacher`, takes the place of the setting with its name.
    """
    folder = RunFolder(config.out) if config.out else RunFolder.unused(config.method)
    folder.check_available(config.resume)
    setup = prepare(config, model, data, test_data, teacher)
    optimizer = make_optimizer(setup.config, setup.train.classifier.module)
    method = config._method_class()(setup.config, setup.train, optimizer)
    try:
        with folder.claimed(config.resume):
            return _Run(setup, method, folder).finish()
    finally:
        method.close()


def fit(
    config: Any,
    task: Task,
    *,
    kind: Callable[..., Method] | None = None,
    steps: int | None = None,
) -> Method:
    """Trains `task`'s model in memory and in silence: a shadow model, a student, a trial.

    `config` leaves nothing to choose. `kind` replaces its method, and `steps` stops early.
    """
    optimizer = make_optimizer(config, task.classifier.module)
    method = (kind or config._method_class())(config, task, optimizer)
    method.quiet = True
    try:
        for _ in _advance(method, range(min(method.steps, steps or method.steps))):
            pass
    finally:
        method.close()
    return method


def _advance(method: Method, indices: range) -> Iterator[Tensor]:
    """Takes these steps, and yields their losses."""
    method.start_training()
    for index in indices:
        set_learning_rate(method, index)
        yield method.step(index)
    if not all(p.isfinite().all() for p in method.task.classifier.module.parameters()):
        raise ValueError("training diverged, and the weights are not finite: lower lr")


def set_learning_rate(method: Method, step: int) -> None:
    for group in method.optimizer.param_groups:
        group["lr"] = learning_rate(method.config, step, method.steps)


def environment(config: Any) -> list[str]:
    """What rounding depends on."""
    device = torch.device(config.device)
    software = __version__, torch.__version__, _dispatch.describe(device)
    return [*map(str, (*software, device, torch.get_num_threads(), config.micro_batch_size))]


def learning_rate(config: Any, step: int, steps: int) -> float:
    rising = int(config.warmup * steps)
    if step < rising:
        return config.lr * (step + 1) / rising
    done = (step - rising) / (steps - rising)
    shapes = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return config.lr * shapes[config.schedule]


class _Run:
    def __init__(self, setup: Setup, method: Method, folder: RunFolder) -> None:
        self.setup, self.config, self.method, self.folder = setup, setup.config, method, folder
        self.module = setup.train.classifier.module
        self.step = 0
        self.curve: list[dict[str, float]] = []  # what may be published
        self.private_curve: list[dict[str, float | None]] = []
        settings = {k: v for k, v in dataclasses.asdict(self.config).items() if k not in UNSAVED}
        self.settings = {
            "format_version": FORMAT_VERSION,
            "privkernels_version": __version__,
            "method": self.config.method,
            **settings,
            "classes": setup.train.classes,
            "input_shape": list(setup.train.shape),
            "input_dtype": setup.input_dtype,
        }

    def finish(self) -> dict[str, Any]:
        if self.folder.checkpoint.exists():
            self._restore()
        self.folder.write_json("config.json", self.settings)
        for notice in self.method.notices():
            self.method.say(notice)
        self._train()
        self.method.close()
        held_out = self.setup.held_out
        metrics = {
            "method": self.config.method,
            **{
                f"{name}_accuracy": self.method.accuracy(self.config, task)
                for name, task in held_out.items()
            },
            "train_examples": len(self.setup.train),
            **{f"{name}_examples": len(task) for name, task in held_out.items()},
            "steps": self.method.steps,
            **self.method.metrics(held_out["test"]),
            "guarantee": self.method.guarantee(),
        }
        weights = weight_file(self.setup.train.classifier.plain(self.module))
        self.folder.write("model.safetensors", weights)
        self.folder.write_json("private/history.json", self.private_curve)
        for name, content in self.method.private_files().items():
            self.folder.write(f"private/{name}", content)
        page = report.run_page(self.settings, metrics, self.curve, self.method.illustrate)
        self.folder.write("report.html", page)
        self.folder.write_json("metrics.json", metrics)
        return {**metrics, "run": str(self.folder.path)}

    def _train(self) -> None:
        steps, per_epoch = self.method.steps, steps_per_epoch(self.config, len(self.setup.train))
        stride = per_epoch * math.ceil(self.config.epochs / MOST_EVALUATIONS)
        bar = tqdm(
            total=steps, initial=self.step, desc=self.config.method, unit="step", disable=None
        )
        with bar:
            while self.step < steps:
                stop, start = min(self.step + stride, steps), time.perf_counter()
                figures = self.method.progress(stop)
                bar.set_postfix_str(_format(figures, "≤"))
                losses = []
                for batch_loss in _advance(self.method, range(self.step, stop)):
                    losses.append(batch_loss)
                    bar.update()
                self.step = stop
                point = {"epoch": stop / per_epoch}
                loss = torch.stack(losses).nanmean().item()
                seconds = time.perf_counter() - start
                self.private_curve.append(
                    {**point, "loss": loss if math.isfinite(loss) else None, "seconds": seconds}
                )
                figures |= self.method.observed()
                name = "validation" if "validation" in self.setup.held_out else "test"
                accuracy = self.method.accuracy(self.config, self.setup.held_out[name])
                self.curve.append({**point, f"{name}_accuracy": accuracy, **figures})
                self._save()  # before anything is shown, so that no step that was seen is redone
                bar.write(_format(self.curve[-1], "="), file=sys.stderr)

    def _save(self) -> None:
        frozen = {name for name, p in self.module.named_parameters() if not p.requires_grad}
        state = {
            "settings": self.settings,
            "data": self.setup.fingerprint,
            "environment": environment(self.config),
            "step": self.step,
            "curves": [self.curve, self.private_curve],
            "model": {k: v for k, v in self.module.state_dict().items() if k not in frozen},
            "optimizer": self.method.optimizer.state_dict(),
            "stream": self.method.stream.state_dict(),
            "method": self.method.state_dict(),
        }
        _storage.save(state, self.folder.checkpoint)

    def _restore(self) -> None:
        state = _storage.load(self.folder.checkpoint)
        if state["data"] != self.setup.fingerprint:
            raise ValueError(f"cannot resume {self.folder.path}: the training data has changed")
        for name, value in state["settings"].items():
            if name not in FREE_ON_RESUME and self.settings.get(name) != value:
                raise ValueError(
                    f"cannot resume {self.folder.path}: {name} was {value}, "
                    f"not {self.settings.get(name)}"
                )
        if state["stream"]["seeded"] != self.method.stream.seeded:
            raise ValueError(
                f"cannot resume {self.folder.path}: noise_seed must be given both times or neither"
            )
        self.module.load_state_dict(state["model"], strict=False)
        self.method.load_state_dict(state["method"])  # first, since it may add parameters
        self.method.optimizer.load_state_dict(state["optimizer"])
        self.step, (self.curve, self.private_curve) = state["step"], state["curves"]
        # The same noise on gradients that were rounded otherwise would not be one release.
        if state["environment"] == environment(self.config) or state["stream"]["seeded"]:
            self.method.stream.load_state_dict(state["stream"])
        else:
            self.method.stream = NoiseStream()


def _format(figures: dict[str, float], relation: str) -> str:
    names = {"epsilon": f"ε {relation}"}
    return ", ".join(f"{names.get(k, k.replace('_', ' '))} {v:.4g}" for k, v in figures.items())
