"""Whom PD-SGD rejects: the figures of docs/pdsgd.md.

python experiments/rejections.py LOCATION30.npz OUT
"""

import dataclasses
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tyro
from scipy import stats
from shared import kept, print_table, spread, trained

import privkernels as pk
from privkernels.methods.pdsgd.step import METHOD, PlausiblyDeniable
from privkernels.methods.registry import prepare

TAINT = 0.2


def flipped(data: str, seed: int) -> dict[str, Any]:
    """From a third of the run on, each batch has a fifth of its labels changed with chance 0.1."""
    outcomes: dict[bool, list[bool]] = {True: [], False: []}
    draws = np.random.default_rng(seed)

    class Poisoned(PlausiblyDeniable):
        def step(self, index: int, objective: Any) -> Any:
            if index < self.steps // 3:
                return super().step(index, objective)
            honest, labels, tainted = self.batch_loss(index, objective), self.task.y, {}

            def loss(rows: Any) -> Any:
                self.task.y = labels.clone()
                if tainted.setdefault(int(rows[0]), draws.random() < 0.1):
                    some = rows[: round(TAINT * len(rows))]
                    self.task.y[some] = (labels[some] + 1) % len(self.task.classes)
                yield from honest(rows)
                self.task.y = labels

            attempt = self.wrapper._attempt(loss, self.stream._child(f"attempt {index}"))
            outcomes[tainted[int(attempt.seed_rows[0])]].append(not attempt)
            return attempt.loss

    setup = prepare(pk.PDSGDConfig(data=data, seed=seed, noise_seed=seed, group=1))
    dataclasses.replace(METHOD, rule=Poisoned).trainer(setup.config, setup.train).fit()
    return {"flipped": np.mean(outcomes[True]), "clean": np.mean(outcomes[False])}


def exposure(data: str, seed: int, out: Path) -> dict[str, Any]:
    """Each record's rejection rate, beside its score in the audit of a plain run."""
    plain, deniable = (out / f"{method}-{seed}" for method in ("plain", "pdsgd"))
    trained(pk.PlainConfig(data=data, seed=seed, out=str(plain)))
    # With the plain run's split, so that a row's number means the same in both.
    trained(pk.PDSGDConfig(data=data, seed=seed, hold_out="by-chance", out=str(deniable)))
    pk.audit_membership(plain, shadows=4, cache=out / "shadows")
    _, seeded, rejected = np.loadtxt(
        deniable / "private/rejections.csv", delimiter=",", skiprows=1
    ).T
    exposed = np.loadtxt(plain / "private/membership/exposed.csv", delimiter=",", skiprows=1)
    rates = (rejected / seeded.clip(1))[exposed[:, 0].astype(int)]
    tenth = len(rates) // 10
    overlap = (np.argsort(-rates)[:tenth] < tenth).mean()
    return {"correlation": stats.spearmanr(rates, exposed[:, 2]).statistic, "overlap": overlap}


def main(data: str, out: Path, /) -> None:
    rows = [
        kept(out / f"flipped-{seed}.json", partial(flipped, data, seed))
        | kept(out / f"exposure-{seed}.json", partial(exposure, data, seed, out))
        for seed in range(3)
    ]
    lines = [
        ["flipped seed batches rejected, %", spread(rows, "flipped")],
        ["clean seed batches rejected, %", spread(rows, "clean")],
        ["rank correlation of rejection and exposure", spread(rows, "correlation", 1, 2)],
        ["most rejected tenth that is in the most exposed tenth, %", spread(rows, "overlap")],
    ]
    print_table(["", "three seeds"], lines)


if __name__ == "__main__":
    tyro.cli(main)
