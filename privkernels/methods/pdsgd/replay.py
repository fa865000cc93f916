"""Replays a run, and checks its deniability record against fresh arithmetic."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...ops.plausibility.reference import count_similar
from ...training.checkpoints import environment
from ...training.finished import FinishedRun
from ...training.run_folder import RunFolder
from ...training.trainer import Trainer
from . import PDSGDConfig
from .gradients import BatchGradients
from .step import METHOD, RECORD, PlausiblyDeniable

SLACK = 1e-3  # of gamma, for gradients that are summed in another order


class _Mismatch(Exception):
    pass


def _read(path: Path) -> dict[int, dict[str, Any]]:
    if not path.exists():
        raise ValueError(f"{path} is missing: train with --record")
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
        entries = [json.loads(line) for line in lines if line.strip()]
        return {
            int(entry["attempt"]): {
                "batches": torch.tensor([entry["seed"], *entry["alternatives"]], dtype=torch.int64),
                "claim": (int(entry["needed"]), float(entry["offset"]), float(entry["gamma"])),
                "ratios": torch.tensor(entry["log_ratios"], dtype=torch.float64),
            }
            for entry in entries
        }
    except (ValueError, KeyError, TypeError, RuntimeError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from error


class _Replay:
    def __init__(self, trainer: Trainer, record: dict[int, dict[str, Any]]) -> None:
        assert isinstance(trainer.rule, PlausiblyDeniable)
        self.trainer, self.rule, self.record, self.index = trainer, trainer.rule, record, 0
        trainer.optimizer.register_step_pre_hook(self._check_batches)

    def run(self) -> None:
        self.trainer.start()
        unseen = set(self.record)
        for self.index in range(self.trainer.steps):  # noqa: B020
            self.trainer.set_learning_rate(self.index)
            if attempt := self.rule.attempt(self.index, self.trainer.objective):
                entry = self.record[self.index]
                unseen.remove(self.index)
                same_claim = entry["claim"] == (attempt.needed, attempt.offset, attempt.gamma)
                if not same_claim or not torch.equal(entry["batches"][0], attempt.seed_rows):
                    raise _Mismatch(
                        f"attempt {self.index} had another seed, threshold, offset or gamma"
                    )
        if unseen:
            raise _Mismatch(f"attempt {min(unseen)} is in the record, but was not accepted")

    def _check_batches(self, *_: Any) -> None:
        """Runs when `p.grad` is the released gradient and the weights have not yet moved."""
        rule, config, name = self.rule, self.rule.config, f"attempt {self.index}"
        if self.index not in self.record:
            raise _Mismatch(f"{name} was accepted, but is not in the record")
        entry, parameters = self.record[self.index], rule.wrapper._parameters
        batches, (needed, offset, gamma) = entry["batches"], entry["claim"]
        rows = batches.unique()
        if batches.shape[1:] != (config.batch_size,) or len(rows) < batches.numel():
            raise _Mismatch(f"the batches of {name} overlap, or have the wrong size")
        if rows[0] < 0 or rows[-1] >= len(rule.task):
            raise _Mismatch(f"{name} names rows that the data does not have")
        released: list[Any] = [p.grad for p in parameters]
        rule.optimizer.zero_grad()
        seed = int(rule.stream._child(f"attempt {self.index}")._words(5)[4])
        gradients = BatchGradients(
            rule.task.module, parameters, rule.batch_loss(self.index, self.trainer.objective), seed
        )

        def distance(batch: Tensor) -> float:
            pairs = zip(released, gradients.single(batch[None])[0], strict=True)
            return sum((y.double() - g[0].double()).square().sum().item() for y, g in pairs)

        distances = torch.tensor([distance(batch) for batch in batches], dtype=torch.float64)
        ratios = (distances[1:] - distances[0]) / (2 * rule.bound.sigma**2)
        if ratios.shape != entry["ratios"].shape or not torch.allclose(
            ratios, entry["ratios"], rtol=0, atol=SLACK * max(1, gamma)
        ):
            raise _Mismatch(f"the alternatives of {name} do not have the recorded log ratios")
        if count_similar(entry["ratios"], gamma, config.counting, offset) < needed:
            raise _Mismatch(f"{name} names too few similar batches")
        for parameter, gradient in zip(parameters, released, strict=True):
            parameter.grad = gradient


def audit_deniability(
    run: str | Path, *, model: str | None = None, trust_code: bool = False
) -> dict[str, Any]:
    """Whether each accepted step's named batches explain it, and the steps give the run's weights.

    It needs the run's private folder, data and device, and the same arithmetic on it.

    Args:
        run: The run folder.
        model: The run's architecture, as MODULE:FUNCTION, if its model was given in Python.
        trust_code: Allow importing the model code that the run names, even though this machine has
            no record of training it.

    Returns:
        `verified`, and otherwise what did not match.

    Raises:
        ValueError: The folder is not a finished run of a suitable kind, or its data has changed.
    """
    device = RunFolder(run).read_config().get("device")
    finished = FinishedRun(run, model=model, device=device, trust_code=trust_code)
    if finished.settings.method != PDSGDConfig.method:
        raise ValueError(f"{run} is a {finished.settings.method} run, not a pdsgd one")
    record = _read(finished.folder.private / RECORD)
    config, state = finished.config(PDSGDConfig), finished.checkpoint()
    task = finished.classification(
        finished.splits(blanks=True)["train"], finished.fresh(config.seed)
    )
    trainer = METHOD.trainer(config, task)
    trainer.rule.stream.load_state_dict(state["stream"])
    problem = None
    try:
        _Replay(trainer, record).run()
        replayed = task.classifier.plain(task.classifier.module).state_dict()
        published = finished.classifier.module.state_dict()
        if not all(torch.equal(replayed[name], value) for name, value in published.items()):
            raise _Mismatch("the accepted steps do not lead to the run's weights")
    except _Mismatch as mismatch:
        problem = str(mismatch)
        if state["environment"] != environment(trainer.settings.model):
            problem += (
                "; floating-point rounding may differ here, since the run was trained on "
                f"{', '.join(state['environment'])}"
            )
    return {
        "verified": problem is None,
        "problem": problem,
        "attempts": trainer.steps,
        "accepted_steps": len(record),
        "fewest_alternatives": min((len(entry["ratios"]) for entry in record.values()), default=0),
    }
