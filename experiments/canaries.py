"""What the canaries show of sound runs, and of the same with half the noise: docs/membership.md.

python experiments/canaries.py OUT
"""

from pathlib import Path
from typing import Any
from unittest import mock

import tyro
from shared import kept, name_of, print_table, spread, trained

import privkernels as pk
from privkernels.ops.noise import noise_and_scale_

RUNS: dict[str, dict[str, Any]] = {
    "full batch": {"epsilon": 3, "batch_size": 2000, "epochs": 5},
    "the defaults": {"epsilon": 3},
    "a small budget": {"epsilon": 0.5, "epochs": 5},
    "a large budget": {"epsilon": 8, "epochs": 5},
    "small batches": {"epsilon": 3, "batch_size": 16, "epochs": 2},
    "correlated noise": {"epsilon": 3, "batch_size": 64, "epochs": 3, "noise": "correlated"},
}


def audited(run: Path, seed: int, noise: float) -> dict[str, Any]:
    def scaled(sums: Any, std: float, *rest: Any) -> None:
        noise_and_scale_(sums, noise * std, *rest)

    def audit() -> dict[str, Any]:
        with mock.patch("privkernels.dp.mechanism.sums.noise_and_scale_", scaled):
            return pk.audit_membership(run, shadows=0, seed=seed)

    return kept(run / "private" / f"{name_of(seed=seed, noise=noise)}.json", audit)


def main(out: Path, /, seeds: int = 5) -> None:
    rows = []
    for name, settings in RUNS.items():
        run = out / name_of(**settings)
        metrics = trained(pk.DPSGDConfig(**settings, out=str(run)))
        row = [name, f"{metrics['sample_rate']:.3g}", str(metrics["steps"])]
        row.append(f"{metrics['epsilon']:.2f}")
        for noise in (1, 0.5):
            audits = [audited(run, seed, noise) for seed in range(seeds)]
            accused = sum("claim is false" in audit["verdict"] for audit in audits)
            row += [spread(audits, "epsilon_lower_bound", 1, 2), f"{accused} of {seeds}"]
        rows.append(row)
    header = [
        "run",
        "rate",
        "steps",
        "claims",
        "shows",
        "accused",
        "with half the noise",
        "accused",
    ]
    print_table(header, rows)


if __name__ == "__main__":
    tyro.cli(main)
