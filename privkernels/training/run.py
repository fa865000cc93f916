"""A training run from settings to its folder: evaluations, checkpoints and results."""

import contextlib
import dataclasses
import importlib.util
import math
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Generic

import torch
from torch import Tensor
from tqdm import tqdm

from .. import report
from ..dp.fsdp import sharding
from ..ops._dispatch import choose_device
from ..runtime.loss_log import LossLog
from ..runtime.ranks import Ranks
from ..runtime.snapshot import unchanged
from ..tasks.task import Scores
from . import noiseless, published, results, trust
from .checkpoints import FREE_ON_RESUME, SEEDED_ONCE, Checkpoints
from .config import VisionConfig
from .finished import saved_values
from .preparation import PreparedData
from .results import Results
from .run_folder import PREPARED, RunFolder
from .settings import DataSettings, PrivacySettings, resolve
from .setup import Setup
from .signals import Signals
from .trainer import C, Method, T, Trainer

MOST_EVALUATIONS = 20
QUIET_SECONDS = 30  # the longest that a run goes without a line of progress
FEWEST_STEPS = 10  # between two evaluations of a run that goes by steps


def run(
    method: Method[C, T], config: C, prepare: Callable[[C, Ranks, PreparedData | None], Setup[C, T]]
) -> dict[str, Any]:
    if config.tensorboard and not importlib.util.find_spec("tensorboard"):
        raise ValueError("tensorboard is not installed: pip install 'privkernels[tensorboard]'")
    ranks = Ranks.join(choose_device(config.device))
    folder = RunFolder(config.out or ranks.on_first(lambda: RunFolder.unused(config.method).path))
    ranks.on_first(lambda: folder.check_available(config.resume))
    _check_caches(resolve(DataSettings, config), folder)
    with ranks.contact(), contextlib.ExitStack() as stack:
        config, earlier = _begun(config, folder, ranks) if config.resume else (config, None)
        setup = prepare(config, ranks, earlier)
        if earlier and earlier.manifest.version:
            _check_terms(setup, folder)
        trainer = method.trainer(setup.config, setup.train)
        stack.callback(trainer.rule.close)
        private = trainer.rule.ledger is not None
        if private and not config.resume:
            ranks.on_each(lambda: noiseless.refuse(setup))
        stack.enter_context(noiseless.noted(setup, private=private))
        running = _RunInProgress(method, trainer, setup, folder)
        ranks.on_first(lambda: stack.enter_context(folder.claimed(config.resume)))
        return running.finish()


def _check_caches(data: DataSettings, folder: RunFolder) -> None:
    caches = {"feature_cache": data.feature_cache, "teacher_cache": data.teacher_cache}
    for name, cache in caches.items():
        if cache:
            within = Path(cache).expanduser().resolve().is_relative_to
            if within(folder.path.resolve()) and not within(folder.private.resolve()):
                raise ValueError(
                    f"{name} is as confidential as the data: put it outside the run folder, which "
                    "is for publishing, or under its private/"
                )


def _begun(config: C, folder: RunFolder, ranks: Ranks) -> tuple[C, PreparedData | None]:
    """Loads the settings and the prepared data of the run to resume. Preparing the data again would
    release new statistics that ε does not count."""

    settings = ranks.on_first(
        lambda: folder.read_optional_json("config.json") and folder.read_config()
    )
    kept = next(filter(None, ranks.on_each(lambda: folder.read_optional_json(PREPARED))), None)
    if not settings:
        return config, kept and PreparedData.of(kept)
    if settings.get("method") != config.method:
        raise ValueError(
            f"{folder.path} holds a {settings.get('method')} run: resume it with that method, or "
            "choose another --out"
        )
    if settings.get("preparation") and not kept:
        raise ValueError(
            f"cannot resume {folder.path} without {PREPARED}, which says who was held out: "
            "restore that file"
        )
    open_ = {k for k, v in vars(config).items() if v is None and k not in FREE_ON_RESUME}
    if not config.trust_code:
        taken = open_.intersection(trust.NAMING_CODE)
        ranks.on_first(lambda: trust.check(folder.path, settings, taken))
    choices = {k: v for k, v in saved_values(type(config), settings).items() if k in open_}
    prepared = PreparedData.of(kept) if kept else PreparedData.published(settings)
    return dataclasses.replace(config, **choices), prepared


def _check_terms(setup: Setup[C, T], folder: RunFolder) -> None:
    """A run with no checkpoint yet may take other settings, but not those of its preparation."""
    privacy, prepared = resolve(PrivacySettings, setup.config), setup.prepared
    private = privacy.is_private and not setup.is_public
    if private != (prepared.cost is not None):
        how = "without" if private else "with"
        raise ValueError(f"cannot resume {folder.path}: its data was prepared {how} privacy")
    seeded = prepared.search["seeded"] if prepared.search else prepared.seeded
    if (private or prepared.search) and seeded != (privacy.noise_seed is not None):
        raise ValueError(f"cannot resume {folder.path}: {SEEDED_ONCE}")


class _RunInProgress(Generic[C, T]):
    """Every rank takes each step and evaluates. Only the first writes files and prints."""

    def __init__(
        self, method: Method[C, T], trainer: Trainer[C, T], setup: Setup[C, T], folder: RunFolder
    ) -> None:
        self.method, self.trainer, self.setup, self.folder = method, trainer, setup, folder
        self.config, self.rule, self.ranks = setup.config, trainer.rule, setup.train.ranks
        self.step = self.lost = 0
        # PD-SGD's ε does not cover scores, so those on records that it protects stay private.
        bounded = self.config.method == "pdsgd" and self.rule.ledger is not None
        self.withheld = setup.cut if bounded and not setup.is_public else ()
        self.curve: list[dict[str, float]] = []  # what may be published
        self.private_curve: list[dict[str, Any]] = []
        self.importance: dict[str, float] = {}
        self.losses: list[Tensor] = []  # since the last evaluation
        self.notices = [*setup.notices, *(n for part in trainer.parts for n in part.notices())]
        settings = setup.content()
        # Another node may have the model's files elsewhere.
        self.settings = self.ranks.broadcast(published.located(settings))
        fixed = {k: v for k, v in published.public(settings).items() if k not in FREE_ON_RESUME}
        self.ranks.require_same(
            {
                "training data": setup.fingerprint,
                "held-out data": [len(task) for task in setup.held_out.values()],
                "micro_batch_size": self.config.micro_batch_size,
                "micro_batch_tokens": trainer.settings.model.micro_batch_tokens,
                "noise_seed": trainer.settings.privacy.noise_seed,
                **fixed,
            }
        )
        self.checkpoints = Checkpoints(folder, trainer, self.settings, setup.fingerprint)

    def _keep_preparation(self) -> None:
        """Saves the prepared data on every rank's disk, before any of its figures is shown."""
        if self.setup.prepared.cost is not None or self.setup.prepared.search:
            self.ranks.on_each(lambda: self.folder.keep(PREPARED, self.setup.prepared.content()))

    def finish(self) -> dict[str, Any]:
        trainer, setup = self.trainer, self.setup
        for part in trainer.parts:
            part.quiet = False
        self._restore()
        self._keep_preparation()
        if setup.prepared.search and not self.step:
            self._save()  # with the whitening that the search was paid on
        self.ranks.on_first(self._begin)
        self._train()
        if self.checkpoints.may_hold_key:  # the last steps were lost, or an older version took them
            self._save()
        self.rule.close()
        with unchanged(setup.train.module.eval()):  # a captioner's scores run it again
            public, exact = results.score(self.method, trainer, setup)
            self.importance = setup.train.importance()
        self._keep_preparation()
        public.scores |= {name: Scores({}) for name in self.withheld}
        metrics = {
            "method": self.config.method,
            **public.metrics(setup.held_out | {"train": setup.train}, setup.prepared),
            "steps": trainer.steps,
            **({"lost_steps": self.lost} if self.lost else {}),
        }
        for part in trainer.parts:
            metrics |= part.metrics(setup.held_out["test"])
        metrics["guarantee"] = trainer.objective.guarantee() or self.rule.guarantee()
        weights = setup.train.published_weights()  # which first notes what they have spent
        sharding.write_on_first(self.ranks, weights, partial(self._write, metrics, public, exact))
        self.checkpoints.tidy()
        return {**self.ranks.broadcast(metrics), "run": str(self.folder.path)}

    def _remember(self) -> None:
        try:
            self.folder.remember()
        except OSError as error:
            self.rule.say(
                f"This machine can keep no record of the run ({error}). Opening the run will need "
                "its private/ folder, and --trust-code for a model of your own. To keep such "
                "records, set XDG_STATE_HOME to a writable folder."
            )

    def _begin(self) -> None:
        self.folder.write_config(self.settings)
        self._remember()
        if probe := self.setup.train.probe:
            probe.keep(probe.cache if self.settings["feature_cache"] else self.folder.features)
        if problems := self.setup.problems:
            rows = (problem[:2] for problem in problems)
            self.folder.write("private/unusable.csv", report.csv(["record", "cause"], rows))
            self.notices.append(
                f"{len(problems)} records are unreadable or unusable, and add no gradient "
                f"({'; '.join(map(str, problems[:3]))}). private/unusable.csv lists them."
            )
        for notice in self.notices:
            self.rule.say(notice)

    def _write(
        self, metrics: dict[str, Any], public: Results, exact: Results, weights: dict[str, Any]
    ) -> None:
        from ..report import page, runs

        folder, test = self.folder, self.setup.held_out["test"]
        folder.write_weights(weights)
        test.export(folder.path / "model.safetensors", self.rule.ledger)
        folder.write_json("private/history.json", self.private_curve)
        noised = [name for name, task in self.setup.held_out.items() if task.public]
        settings = published.public(self.settings)
        shown, hidden = runs.public(settings, metrics, page.today()), runs.private(settings)
        if "test" not in self.withheld:
            runs.scores(shown, {name: vars(own) for name, own in public.scores.items()}, noised)
        if noised or self.withheld:
            folder.write_json("private/scores.json", exact.metrics(self.setup.held_out))
            self.rule.say(results.for_the_owner(exact, self.setup.held_out))
            runs.scores(hidden, {name: vars(own) for name, own in exact.scores.items()}, [])
        runs.importance(shown, self.importance)
        runs.trained(shown, settings, metrics, (self.config.__doc__ or "").splitlines()[0])
        runs.details(shown, metrics, public.scores["test"].figures)
        if search := self.setup.prepared.search:
            runs.search(shown, search)
        runs.curves(shown, self.curve)
        runs.curves(hidden, self.private_curve)
        test.illustrate(shown, hidden)
        for part in self.trainer.parts:
            part.illustrate(shown, hidden)
            for name, content in part.private_files().items():
                folder.write(f"private/{name}", content)
        runs.settings(shown, settings)
        folder.write("report.html", shown.html())
        folder.write("private/report.html", hidden.html())
        self.checkpoints.keep_only_last()  # first, so that no finished run ever holds a key
        folder.write_json("metrics.json", metrics)
        self._remember()

    def _restore(self) -> None:
        self.step, lost, saved = self.checkpoints.restore()
        self.curve, self.private_curve = saved.get("curves", ([], []))
        self.losses = [loss.to(self.config.device) for loss in saved.get("losses", ())]
        self.lost = saved.get("lost", 0) + lost
        if lost:
            self.rule.say(
                f"{lost} steps were lost with a checkpoint. Their results may have been seen, so "
                "ε still counts them, and the model trains for that many fewer steps."
            )

    def _save(self) -> None:
        losses: Any = torch.stack(self.losses) if self.losses else []
        progress = {"curves": [self.curve, self.private_curve], "losses": losses, "lost": self.lost}
        self.checkpoints.save(self.step, progress)
        self._saved_at = time.monotonic()
        # Only now, so that no step that was seen is ever taken again.
        while self.rule.findings:
            self.rule.say(self.rule.findings.pop(0))

    def _pause(self, signals: Signals, log: LossLog, *, saved: bool) -> None:
        """Between steps: checkpoints if it is time, and stops if any rank was told to."""
        late = time.monotonic() - self._saved_at >= 60 * self.config.checkpoint_minutes
        signal_number, any_late = self.ranks.table(signals.received, late).max(0)
        if not saved and (signal_number or any_late or self.rule.findings):
            self._save()
        if signal_number:
            log.flush()
            self.rule.say(f"Stopped and saved at step {self.step} in {self.folder.path}.")
            signals.obey(int(signal_number))

    def _train(self) -> None:
        trainer, steps = self.trainer, self.trainer.steps
        per_epoch = trainer.settings.batches.steps_per_epoch(self.setup.train.size)
        stride = math.ceil(steps / MOST_EVALUATIONS)
        if isinstance(self.config, VisionConfig):
            stride = max(stride, FEWEST_STEPS)
        else:  # classifiers' epochs are short, and PKD goes by them
            stride = per_epoch * math.ceil(stride / per_epoch)
        trainer.start()  # may train a teacher, which a signal need not wait for
        self._saved_at = self._told_at = time.monotonic()
        log = LossLog(self.folder.private / "losses.csv" if self.ranks.first else None)
        hidden = None if self.ranks.first else True
        bar = tqdm(
            total=steps, initial=self.step, desc=self.config.method, unit="step", disable=hidden
        )
        with bar, Signals() as signals:
            while self.step < steps:
                stop, start = min((self.step // stride + 1) * stride, steps), time.perf_counter()
                figures = self.rule.progress(stop)
                bar.set_postfix_str(_format(figures, "≤"))
                for loss in trainer.advance(range(self.step, stop)):
                    self.step += 1
                    self.losses.append(loss)
                    log.add(self.step, loss)
                    self._advance(bar, log)
                    if self.step < stop:
                        self._pause(signals, log, saved=False)
                self._evaluate(stop / per_epoch, figures, time.perf_counter() - start)
                log.show()
                self._pause(signals, log, saved=True)

    def _advance(self, bar: tqdm, log: LossLog) -> None:
        bar.update()
        if time.monotonic() - self._told_at > QUIET_SECONDS:
            self._told_at = time.monotonic()
            if bar.disable:  # as in a notebook or a redirected log
                self.rule.say(f"step {self.step} of {self.trainer.steps}")
            log.show()

    def _evaluate(self, epoch: float, figures: dict[str, float], seconds: float) -> None:
        loss, self.losses = torch.stack(self.losses).nanmean().item(), []
        self.private_curve.append(
            {"epoch": epoch, "loss": loss if math.isfinite(loss) else None, "seconds": seconds}
        )
        name = "validation" if "validation" in self.setup.held_out else "test"
        task = self.setup.held_out[name]
        with self.rule.scoring():
            scores = task.named(name, task.headline(self.method.outputs(self.config, task)))
        secret = task.public or name in self.withheld
        self.curve.append(
            {"epoch": epoch, **({} if secret else scores), **figures, **self.rule.observed()}
        )
        if secret:
            self.private_curve[-1] |= {
                k: v if math.isfinite(v) else None for k, v in scores.items()
            }
        self._save()
        self._told_at = time.monotonic()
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
