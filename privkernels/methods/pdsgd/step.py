import contextlib
import dataclasses
import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import models, report
from ...data import spill
from ...data.lazy import Lazy
from ...dp.errors import PrivacyError
from ...ops.noise import NoiseStream
from ...runtime import memory, torch_internals
from ...runtime.snapshot import unchanged
from ...tasks.language import Language
from ...tasks.supervised import Classify
from ...tasks.task import Batch
from ...training import inheritance
from ...training.config import FROM_PYTHON, usual_delta
from ...training.private import check_delta
from ...training.settings import resolve
from ...training.trainer import Method, Objective, Rule
from . import PDSGDConfig
from .gradients import BatchGradients, BatchLoss
from .optimizer import EARLY, PDSGD, SPENT_BEFORE, Attempt

RECORD = "deniability.jsonl"
MEANINGFUL_GAMMA = 5  # beyond which the seed can be over 98% likely among three batches
Loss = Objective[PDSGDConfig, Classify | Language]


@dataclasses.dataclass(frozen=True)
class BoundSettings:
    sigma: float
    delta: float


class PlausiblyDeniable(Rule[PDSGDConfig, Classify | Language]):
    def __init__(
        self, config: PDSGDConfig, task: Classify | Language, optimizer: torch.optim.Optimizer
    ) -> None:
        super().__init__(config, task, optimizer)
        if config.record and config.sketch_rank:
            raise ValueError(
                "a run that tests sketches cannot be audited for deniability: give record or "
                "sketch_rank, not both"
            )
        if isinstance(task, Language):
            if config.record or config.group != 1:
                raise ValueError("record and group do not apply to the task language")
        elif config.group != 1 and isinstance(task.x, Lazy) and not task.x.random:
            task.x = torch.from_numpy(spill.concatenate([task.x]))  # vmap can index only a tensor
        self.stream, self.is_replayed = NoiseStream(config.noise_seed), config.record
        self.bound = resolve(BoundSettings, config)
        shared = (
            "batch_size sigma gamma threshold counting candidates threshold_epsilon ceiling group "
            "sketch_rank target_rejection"
        )
        self.wrapper = PDSGD(
            optimizer,
            task.module,
            records=len(task),
            attempts=self.steps,
            stream=NoiseStream(config.seed),  # only the sketch's public columns come from it
            other_people=True,  # the run makes the look-up, which knows of resuming
            **{name: getattr(config, name) for name in shared.split()},
        )
        self.wrapper._ranks = self.ranks
        name = self.settings.model.model
        self.wrapper._distrusts_model = (
            name == FROM_PYTHON or models.is_imported(name) or models.is_pretrained(name)
        )
        self.seeded, self.rejected = np.zeros((2, len(task)), np.int64)  # times, for each record
        self.record: list[str] = []
        self.largest_gamma = 0.0  # of an accepted step
        self._bound: dict[str, Any] = {}
        try:
            self._bound = self.wrapper.privacy(self.bound.delta)
        except PrivacyError as error:
            self._no_bound = error.args[0]
        if self._bound and config.hold_out == "by-chance":
            self._bound = {}
            self._no_bound = (
                "with hold_out by-chance, replacing a record can change the training size"
            )

        if self._bound:
            check_delta(config, task)
            if inheritance.look_up(config, task).has_spent():
                raise PrivacyError(f"{SPENT_BEFORE}. {inheritance.REMEDY}")
            self.ledger = self.wrapper._ledger

    def start(self) -> None:
        self.task.freeze_statistics()

    def notices(self) -> list[str]:
        notices = super().notices()
        if not self._bound and (self.config.threshold_epsilon or self.config.ceiling < 1):
            notices.append(f"This run will have no ε: {self._no_bound}.")
        return notices

    def batch_loss(self, index: int, objective: Loss) -> BatchLoss:
        config, task, seeds = self.config, self.task, None
        if config.augment or task.takes_seeds:
            seeds = self.stream._child(f"augmentation {index}")._words(
                self.settings.batches.batch_size
            )

        def parts(rows: Any) -> Iterator[Tensor]:
            rows = np.asarray(rows) if isinstance(task, Language) else rows
            for piece in task.pieces(rows, task.micro_batch_size):
                batch = Batch(rows[piece], None if seeds is None else seeds[piece], piece)
                yield next(objective.losses([batch])) * (len(piece) / len(rows))

        return parts

    def attempt(self, index: int, objective: Loss) -> Attempt:
        stream = self.stream._child(f"attempt {index}")
        replayable = self.config.record and self.config.device != "cpu"
        with _deterministic() if replayable else contextlib.nullcontext():
            return self.wrapper._attempt(self.batch_loss(index, objective), stream)

    def step(self, index: int, objective: Loss) -> Tensor:
        attempt = self.attempt(index, objective)
        if attempt.loss is not None:
            self.seeded[attempt.seed_rows] += 1
            self.rejected[attempt.seed_rows] += not attempt.accepted
        if attempt.accepted:
            self.largest_gamma = max(self.largest_gamma, attempt.gamma)
            if self.config.record:
                self.record.append(json.dumps(entry(index, attempt)))
        if index + 1 == min(EARLY, self.steps) and (advice := self.wrapper._advice()):
            self.findings.append(advice)
        missing = torch.full((), torch.nan, device=self.config.device)
        return missing if attempt.loss is None else attempt.loss

    def observed(self) -> dict[str, float]:
        return {"rejection_rate": self.wrapper.rejection_rate, "gamma": self.wrapper.gamma}

    def metrics(self, test: Classify | Language) -> dict[str, Any]:
        advice = self.wrapper._advice()
        return {
            "private": bool(self._bound) and not self.stream.seeded,
            "rejection_rate": self.wrapper.rejection_rate,
            "accepted_steps": self.wrapper.accepted,
            "largest_gamma": self.largest_gamma,
            **self._bound,
            **({"advice": advice} if advice else {}),
        }

    def guarantee(self) -> str:
        config = self.config
        if self.stream.seeded:
            return (
                "None. This run is not private: its noise came from --noise-seed, and whoever "
                "knows the seed can remove it."
            )
        if self._bound:
            epsilon = math.ceil(self._bound["epsilon"] * 1000) / 1000
            return (
                f"Differential privacy with ε = {epsilon}, δ = {config.delta:g} over all "
                f"{self.steps} attempts, for replacing one record by another. "
                + ("A bound this large protects nothing in practice. " if epsilon > 20 else "")
                + (
                    "The number of records and the set of labels count as public. Empty rows, "
                    "comments, repeated headers and files that are not images do not count as "
                    "records. The guarantee does not cover separate test data (--test-data, or "
                    "the data's own test part), error messages, which may quote your data, or "
                    "the run's timing. Each further run on the same data spends its own ε."
                )
            )
        text = f"No differential privacy: {self._no_bound}."
        if config.threshold == 1 or config.threshold_epsilon or config.sketch_rank:
            return text
        empty = (
            " A factor this large is meaningless, so this run has no deniability either. Any "
            "protection is empirical."
        )
        return (
            f"{text} Each update could also have come from {config.threshold - 1} other batches, "
            f"with likelihoods within a factor of exp({self.largest_gamma:.4g})."
            + (empty if self.largest_gamma > MEANINGFUL_GAMMA else "")
            + " Measure what leaks with `privkernels audit membership`."
        )

    def state_dict(self) -> dict[str, Any]:
        own = [self.seeded, self.rejected, self.record, self.largest_gamma]
        return {"wrapper": self.wrapper._spent(), "own": own}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.wrapper._add_spent(state["wrapper"])  # the run has checked that the settings agree
        self.seeded, self.rejected, self.record, self.largest_gamma = state["own"]

    def illustrate(self, public: report.Page, private: report.Page) -> None:
        from ...report import plots

        rates = self.rejected[self.seeded > 0] / self.seeded[self.seeded > 0]
        private.figure(
            "How often each record's batch was rejected",
            plots.histogram(rates, "share of attempts"),
        )

    def private_files(self) -> dict[str, str | bytes]:
        rows = zip(range(len(self.task)), self.seeded.tolist(), self.rejected.tolist(), strict=True)
        files: dict[str, str | bytes] = {
            "rejections.csv": report.csv(["training_row", "in_seed_batch", "rejected"], rows)
        }
        if self.config.record:
            files[RECORD] = "".join(f"{line}\n" for line in self.record)
        return files


@contextlib.contextmanager
def _deterministic() -> Iterator[None]:
    """A record is audited by replaying its run to the bit, and a GPU's fastest kernels add in any
    order. torch refuses an operation that has no other."""
    strict = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    tuning = torch_internals.get_cudnn_benchmark()
    try:
        torch_internals.set_deterministic(True, warn_only=False)
        torch_internals.set_cudnn_benchmark(False)
        yield
    finally:
        torch_internals.set_deterministic(strict, warn_only=warn_only)
        torch_internals.set_cudnn_benchmark(tuning)


def entry(index: int, attempt: Attempt) -> dict[str, Any]:
    return {
        "attempt": index,
        "needed": int(attempt.needed),
        "gamma": attempt.gamma,
        "offset": attempt.offset,
        "seed": attempt.seed_rows.tolist(),
        "alternatives": [rows.tolist() for rows, _ in attempt.alternatives],
        "log_ratios": [ratio for _, ratio in attempt.alternatives],
    }


def _takes_vmap(task: Classify) -> bool:
    """Tried on made-up rows, since the group's size is published."""
    blank = dataclasses.replace(task, x=task.classifier.made_up(task.x), y=task.y.new_zeros(2))
    trained: list[Tensor] = [p for p in task.module.parameters() if p.requires_grad]

    def loss(rows: Any) -> Tensor:
        return next(blank.losses([Batch(rows)]))

    with unchanged(task.module):
        task.module.train()
        task.freeze_statistics()
        try:
            BatchGradients(task.module, trained, loss, 0).together(torch.arange(2).repeat(2, 1))
        except ValueError:
            return False
    return True


def _usual_group(
    config: PDSGDConfig, task: Classify | Language, batch: int, candidates: int
) -> int:
    """On a GPU, this rank's share of the candidates, as far as it fits. On a CPU only an MLP gains.
    vmap can neither index a Dataset nor trim texts, and a sketch is meant to save memory."""
    if isinstance(task, Language):
        return 1
    device = task.classifier.device
    if device.type == "cpu":
        return 4 if config.model == "mlp" and not task.takes_seeds else 1
    if isinstance(task.x, Lazy) or task.texts is not None or config.sketch_rank:
        return 1
    gradient = sum(p.nbytes for p in task.module.parameters() if p.requires_grad)
    # A plain step holds half of what rows_that_fit allows for, and the gradients get the rest.
    room = memory.bytes_for_activations(task.module, device) // 2
    fitting = min(task.rows_that_fit() // batch, room // gradient) if _takes_vmap(task) else 1
    return max(1, int(task.ranks.table(min(fitting, -(-candidates // task.ranks.size))).min()))


def _complete(config: PDSGDConfig, task: Classify | Language) -> PDSGDConfig:
    records, pretrained = len(task), task.pretrained
    batch = config.batch_size or max(1, min(32 if pretrained else 128, records // 16))
    sigma = config.sigma or (0.001 if pretrained else 0.02)
    optimizer = config.optimizer or ("adamw" if pretrained else "sgd")
    candidates = config.candidates or min(records // batch, 3 * config.threshold - 1)
    return dataclasses.replace(
        config,
        batch_size=batch,
        delta=config.delta or usual_delta(records),
        hold_out="by-chance" if isinstance(task, Language) else config.hold_out or "exact",
        epochs=config.epochs or (3 if pretrained else 10 if records > 10_000 else 30),
        optimizer=optimizer,
        lr=config.lr or (0.03 if optimizer == "sgd" else 1e-3),
        sigma=sigma,
        gamma=config.gamma or 1 / (batch * sigma**2),
        target_rejection=config.target_rejection or (None if config.gamma else 0.3),
        candidates=candidates,
        group=config.group or _usual_group(config, task, batch, candidates),
    )


METHOD = Method(PlausiblyDeniable, _complete)
