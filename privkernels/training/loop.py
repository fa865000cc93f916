"""The one training loop."""

import dataclasses
import math
import sys
import time
from typing import Any

import torch
from torch import nn
from tqdm import tqdm

from .. import __version__, _storage, report
from ..ops import _dispatch
from ..ops.noise import NoiseStream
from .config import TrainConfig
from .method import Method, steps_per_epoch
from .run_folder import FORMAT_VERSION, RunFolder
from .setup import Arrays, Setup, make_optimizer, prepare

MOST_EVALUATIONS = 20
UNSAVED = ("noise_seed", "out", "resume")  # the first is the key
FREE_ON_RESUME = ("device", "micro_batch_size", "data", "test_data", "privkernels_version")


def train(
    config: TrainConfig,
    *,
    model: nn.Module | None = None,
    data: Arrays | None = None,
    test_data: Arrays | None = None,
) -> dict[str, Any]:
    """Trains a classifier, writes its run folder, and returns the metrics with the folder as "run".

    `model` is trained in place, and `data` and `test_data` are pairs of arrays (x, y). Each takes
    the place of the setting with its name.
    """
    folder = RunFolder(config.out) if config.out else RunFolder.unused(config.method)
    folder.check_available(config.resume)
    setup = prepare(config, model, data, test_data)
    optimizer = make_optimizer(setup.config, setup.train.classifier.module)
    method = config._method_class()(setup.config, setup.train, optimizer)
    try:
        with folder.claimed(config.resume):
            return _Run(setup, method, folder).finish()
    finally:
        method.close()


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
            "classes": setup.classes,
            "input_shape": list(setup.input_shape),
            "input_dtype": setup.input_dtype,
        }

    def finish(self) -> dict[str, Any]:
        if self.folder.checkpoint.exists():
            self._restore()
        self.folder.write_json("config.json", self.settings)
        self._train()
        self.method.close()
        held_out = self.setup.held_out
        metrics = {
            "method": self.config.method,
            **{
                f"{name}_accuracy": task.accuracy(self.config.micro_batch_size)
                for name, task in held_out.items()
            },
            "train_examples": len(self.setup.train),
            **{f"{name}_examples": len(task) for name, task in held_out.items()},
            "steps": self.method.steps,
            **self.method.metrics(),
            "guarantee": self.method.guarantee(),
        }
        self.folder.write_weights(self.setup.train.classifier.plain(self.module))
        self.folder.write_json("private/history.json", self.private_curve)
        self.folder.write("report.html", report.run_page(self.settings, metrics, self.curve))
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
                self.method.start_training()
                losses = []
                for index in range(self.step, stop):
                    for group in self.method.optimizer.param_groups:
                        group["lr"] = learning_rate(self.config, index, steps)
                    losses.append(self.method.step(index))
                    bar.update()
                self.step = stop
                point = {"epoch": stop / per_epoch}
                loss = torch.stack(losses).nanmean().item()
                seconds = time.perf_counter() - start
                self.private_curve.append(
                    {**point, "loss": loss if math.isfinite(loss) else None, "seconds": seconds}
                )
                self._check_finite()
                name = "validation" if "validation" in self.setup.held_out else "test"
                accuracy = self.setup.held_out[name].accuracy(self.config.micro_batch_size)
                self.curve.append({**point, f"{name}_accuracy": accuracy, **figures})
                self._save()  # before anything is shown, so that no step that was seen is redone
                bar.write(_format(self.curve[-1], "="), file=sys.stderr)

    def _check_finite(self) -> None:
        if not all(p.isfinite().all() for p in self.module.parameters()):
            raise ValueError("training diverged, and the weights are not finite: lower lr")

    def _environment(self) -> list[str]:
        """What rounding depends on."""
        device = torch.device(self.config.device)
        software = __version__, torch.__version__, _dispatch.describe(device)
        return [
            *map(str, (*software, device, torch.get_num_threads(), self.config.micro_batch_size))
        ]

    def _save(self) -> None:
        frozen = {name for name, p in self.module.named_parameters() if not p.requires_grad}
        state = {
            "settings": self.settings,
            "data": self.setup.fingerprint,
            "environment": self._environment(),
            "step": self.step,
            "curves": [self.curve, self.private_curve],
            "model": {k: v for k, v in self.module.state_dict().items() if k not in frozen},
            "optimizer": self.method.optimizer.state_dict(),
            "stream": self.method.stream.state_dict(),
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
        self.method.optimizer.load_state_dict(state["optimizer"])
        self.step, (self.curve, self.private_curve) = state["step"], state["curves"]
        # The same noise on gradients that were rounded otherwise would not be one release.
        if state["environment"] == self._environment() or state["stream"]["seeded"]:
            self.method.stream.load_state_dict(state["stream"])
        else:
            self.method.stream = NoiseStream()


def _format(figures: dict[str, float], relation: str) -> str:
    names = {"epsilon": f"ε {relation}"}
    return ", ".join(f"{names.get(k, k.replace('_', ' '))} {v:.4g}" for k, v in figures.items())
