"""A training run from settings to its folder: evaluations, checkpoints and results."""

import contextlib
import dataclasses
import importlib.util
import math
import sys
import time
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from .. import __version__
from .._ranks import Ranks
from ..dp import sharding
from ..ops._dispatch import choose_device
from .checkpoints import FREE_ON_RESUME, Checkpoints
from .config import RunConfig
from .loop import advance
from .method import Method, steps_per_epoch
from .run_folder import FORMAT_VERSION, RunFolder
from .setup import Setup, make_optimizer
from .signals import Signals

MOST_EVALUATIONS = 20
FEWEST_STEPS = 10  # between two evaluations of a run that goes by steps
UNSAVED = ("noise_seed", "out", "resume")  # the first is the key


def train(
    config: RunConfig,
    *,
    model: nn.Module | None = None,
    data: Any = None,
    test_data: Any = None,
    teacher: nn.Module | None = None,
) -> dict[str, Any]:
    """Trains a model, writes its run folder, and returns the metrics with the folder as "run".

    `model` is trained in place. `data` and `test_data` are each a tuple of arrays (x, y), or a
    Dataset of such pairs. Each, and `teacher`, takes the place of the setting with its name.
    Under torchrun, every rank makes the same call.
    """
    if config.tensorboard and not importlib.util.find_spec("tensorboard"):
        raise ValueError("tensorboard is not installed: install privkernels[tensorboard]")
    ranks = Ranks.join(choose_device(config.device))
    folder = RunFolder(config.out or ranks.on_first(lambda: RunFolder.unused(config.method).path))
    ranks.on_first(lambda: folder.check_available(config.resume))
    with ranks.contact(), contextlib.ExitStack() as stack:
        setup = config._prepare(ranks, model, data, test_data, teacher)
        optimizer = make_optimizer(setup.config, setup.train.module)
        method = config._method_class()(setup.config, setup.train, optimizer)
        stack.callback(method.close)
        run = _Run(setup, method, folder)
        ranks.on_first(lambda: stack.enter_context(folder.claimed(config.resume)))
        return run.finish()


class _Run:
    """Every rank takes each step and evaluates; the first one writes and speaks."""

    def __init__(self, setup: Setup, method: Method, folder: RunFolder) -> None:
        self.setup, self.config, self.method, self.folder = setup, setup.config, method, folder
        self.ranks = method.ranks
        self.step = self.lost = 0
        self.curve: list[dict[str, float]] = []  # what may be published
        self.private_curve: list[dict[str, Any]] = []
        self.losses: list[Tensor] = []  # since the last evaluation
        settings = {k: v for k, v in dataclasses.asdict(self.config).items() if k not in UNSAVED}
        self.settings = {
            "format_version": FORMAT_VERSION,
            "privkernels_version": __version__,
            "method": self.config.method,
            **settings,
            **setup.facts,
        }
        fixed = {k: v for k, v in self.settings.items() if k not in FREE_ON_RESUME}
        self.ranks.require_same(
            {
                "training data": setup.fingerprint,
                "held-out data": [len(task) for task in setup.held_out.values()],
                "micro_batch_size": self.config.micro_batch_size,
                "noise_seed": getattr(self.config, "noise_seed", None),
                **fixed,
            }
        )
        self.checkpoints = Checkpoints(folder, method, self.settings, setup.fingerprint)

    def finish(self) -> dict[str, Any]:
        method, held_out = self.method, self.setup.held_out
        self._restore()
        self.ranks.on_first(lambda: self.folder.write_json("config.json", self.settings))
        for notice in method.notices():
            method.say(notice)
        self._train()
        method.close()
        metrics: dict[str, Any] = {"method": self.config.method}
        for name, task in held_out.items():
            metrics |= method.scores(name, task)
        metrics |= {
            "train_examples": len(self.setup.train),
            **{f"{name}_examples": len(task) for name, task in held_out.items()},
            "steps": method.steps,
            **({"lost_steps": self.lost} if self.lost else {}),
            **method.metrics(held_out["test"]),
            "guarantee": method.guarantee(),
        }
        weights = self.setup.train.published().state_dict()
        sharding.write_on_first(self.ranks, weights, lambda whole: self._write(metrics, whole))
        self.checkpoints.tidy()
        return {**self.ranks.broadcast(metrics), "run": str(self.folder.path)}

    def _write(self, metrics: dict[str, Any], weights: dict[str, Any]) -> None:
        from ..report import runs

        folder, method = self.folder, self.method
        folder.write_weights(weights)
        folder.write_json("private/history.json", self.private_curve)
        for name, content in method.private_files().items():
            folder.write(f"private/{name}", content)
        summary = self.config.__doc__.splitlines()[0]
        page = runs.public(self.settings, summary, metrics, self.curve, method.illustrate)
        folder.write("report.html", page)
        page = runs.private(self.settings, self.private_curve, method.illustrate_privately)
        folder.write("private/report.html", page)
        folder.write_json("metrics.json", metrics)

    def _restore(self) -> None:
        self.step, lost, saved = self.checkpoints.restore()
        self.curve, self.private_curve = saved.get("curves", ([], []))
        self.losses = [loss.to(self.config.device) for loss in saved.get("losses", ())]
        self.lost = saved.get("lost", 0) + lost
        if lost:
            self.method.say(
                f"{lost} steps were lost with a checkpoint. Their results may have been seen, so "
                "they stay charged, and the run will learn from that many fewer."
            )

    def _save(self) -> None:
        losses: Any = torch.stack(self.losses) if self.losses else []
        progress = {"curves": [self.curve, self.private_curve], "losses": losses, "lost": self.lost}
        self.checkpoints.save(self.step, progress)
        self._saved_at = time.monotonic()
        # Only now, so that no step that was seen is ever taken again.
        while self.method.findings:
            self.method.say(self.method.findings.pop(0))

    def _pause(self, signals: Signals, *, saved: bool) -> None:
        """Between steps: checkpoints if it is time, and stops if any rank was told to."""
        late = time.monotonic() - self._saved_at >= 60 * self.config.checkpoint_minutes
        number, due = self.ranks.table(signals.received, late).max(0)
        if not saved and (number or due or self.method.findings):
            self._save()
        if number:
            self.method.say(f"Stopped and saved at step {self.step} in {self.folder.path}.")
            signals.obey(int(number))

    def _train(self) -> None:
        method, steps = self.method, self.method.steps
        per_epoch = steps_per_epoch(self.config, len(self.setup.train))
        stride = math.ceil(steps / MOST_EVALUATIONS)
        if hasattr(self.config, "steps"):
            stride = max(stride, FEWEST_STEPS)
        else:  # classifiers' epochs are short, and PKD goes by them
            stride = per_epoch * math.ceil(stride / per_epoch)
        method.start_training()  # may train a teacher, which a signal need not wait for
        self._saved_at = time.monotonic()
        hidden = None if self.ranks.first else True
        bar = tqdm(
            total=steps, initial=self.step, desc=self.config.method, unit="step", disable=hidden
        )
        with bar, Signals() as signals:
            while self.step < steps:
                stop, start = min((self.step // stride + 1) * stride, steps), time.perf_counter()
                figures = method.progress(stop)
                bar.set_postfix_str(_format(figures, "≤"))
                for loss in advance(method, range(self.step, stop)):
                    self.step += 1
                    self.losses.append(loss)
                    bar.update()
                    if self.step < stop:
                        self._pause(signals, saved=False)
                self._evaluate(stop / per_epoch, figures, time.perf_counter() - start)
                self._pause(signals, saved=True)

    def _evaluate(self, epoch: float, figures: dict[str, float], seconds: float) -> None:
        loss, self.losses = torch.stack(self.losses).nanmean().item(), []
        self.private_curve.append(
            {"epoch": epoch, "loss": loss if math.isfinite(loss) else None, "seconds": seconds}
        )
        name = "validation" if "validation" in self.setup.held_out else "test"
        scores = self.method.scores(name, self.setup.held_out[name])
        self.curve.append({"epoch": epoch, **scores, **figures, **self.method.observed()})
        self._save()
        if self.ranks.first:
            tqdm.write(_format(self.curve[-1], "="), file=sys.stderr)
            if self.config.tensorboard:
                self._log(self.curve[-1] | self.private_curve[-1])

    def _log(self, figures: dict[str, Any]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        with SummaryWriter(self.folder.private / "tensorboard") as writer:
            for name, value in figures.items():
                if value is not None:
                    writer.add_scalar(name, value, self.step)


def _format(figures: dict[str, float], relation: str) -> str:
    names = {"epsilon": f"ε {relation}"}
    return ", ".join(f"{names.get(k, k.replace('_', ' '))} {v:.4g}" for k, v in figures.items())
