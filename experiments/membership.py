"""Every defence against the membership audit: the tables and the plot of docs/membership.md.

python experiments/membership.py LOCATION30.npz CIFAR10.npz OUT
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
from shared import cifar_subset, kept, print_table, spread, trained

import privkernels as pk
from privkernels.bench.measure import peak_bytes
from privkernels.methods.registry import method_of, prepare
from privkernels.report import plots
from privkernels.training.setup import Given

SEEDS = range(3)


def recipes(images: bool) -> dict[str, tuple[Any, dict[str, Any]]]:
    quick = {"batch_size": 128, "epochs": 20} if images else {"batch_size": 128}
    few = {"submodels": 10, "left_out": 4}
    return {
        "plain": (pk.PlainConfig, {"epochs": 20} if images else {}),
        "DP-SGD, ε = 8": (
            pk.DPSGDConfig,
            {"epsilon": 8} | ({"epochs": 20, "model": "cnn"} if images else {}),
        ),
        "PD-SGD": (pk.PDSGDConfig, {"epochs": 20} if images else {}),
        "AdvReg": (pk.AdvRegConfig, quick),
        "SELENA": (pk.SelenaConfig, quick | few),
        "HAMP": (pk.HampConfig, quick),
    }


def measure(config: Any, shadows: int, cache: Path) -> dict[str, Any]:
    metrics: dict[str, Any] = {}
    peak = peak_bytes(lambda: metrics.update(trained(config)), torch.device("cpu")) or 0
    audit = pk.audit_membership(config.out, shadows=shadows, cache=cache)
    rates = {
        key: max(attack[key] for attack in audit["attacks"].values())
        for key in ("tpr_at_1%_fpr", "tpr_at_0.1%_fpr")
    }
    return metrics | audit | rates | {"megabytes": peak / 1e6}


def control(data: str, out: Path) -> dict[str, Any]:
    """A model that saw none of the audited records."""
    with np.load(data) as arrays:
        x, y = torch.from_numpy(arrays["x"]).float(), torch.from_numpy(arrays["y"])

    def train(inputs: torch.Tensor, labels: torch.Tensor) -> torch.nn.Module:
        setup = prepare(pk.PlainConfig(batch_size=128), Given(None, (inputs, labels), (x, y)))
        return method_of(setup.config).trainer(setup.config, setup.train).fit().task.module

    own, some, others = zip(x.chunk(3), y.chunk(3), strict=True)
    return kept(out, lambda: pk.audit_model_membership(train(*own), some, others, train=train))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("location", "cifar", "out"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    sets = {
        "Location-30": (str(args.location), 8),
        "CIFAR-10, 2,500 images": (
            cifar_subset(args.cifar, args.out / "cifar.npz", slice(2500)),
            4,
        ),
    }
    trained(pk.DPSGDConfig(epochs=1, out=str(args.out / "warm-up")))  # imports are not memory
    result = control(str(args.location), args.out / "control.json")
    print("Control: AUC {:.3f} ({:.3f} to {:.3f})".format(result["auc"], *result["auc_interval"]))
    figure, panels = plots.panels(2, 4.6, 3.6)
    for axes, (title, (data, shadows)) in zip(panels, sets.items(), strict=True):
        table = []
        for name, (kind, options) in recipes("CIFAR" in title).items():
            rows = []
            for seed in SEEDS:
                run = args.out / f"{title[:5]}-{kind.method}-{seed}"
                config = kind(data=data, seed=seed, out=str(run), **options)
                job = lambda c=config, n=shadows: measure(c, n, args.out / "shadows")  # noqa: E731
                rows.append(kept(run.with_suffix(".json"), job))
            table.append([
                name, spread(rows, "test_accuracy"), spread(rows, "auc", 1, 3),
                spread(rows, "advantage", 1, 2), spread(rows, "tpr_at_1%_fpr"),
                spread(rows, "tpr_at_0.1%_fpr"), spread(rows, "seconds", 1, 0),
                spread(rows, "megabytes", 1, 0),
            ])  # fmt: skip
            axes.scatter(
                *zip(*[(r["auc"], r["test_accuracy"]) for r in rows], strict=True), label=name
            )
        axes.set(title=title, xlabel="the strongest attack's AUC", ylabel="test accuracy")
        header = [
            title,
            "accuracy %",
            "AUC",
            "advantage",
            "TPR % at 1%",
            "at 0.1%",
            "seconds",
            "MB",
        ]
        print_table(header, table)
    panels[-1].legend(frameon=False, fontsize=8)
    figure.savefig(args.out / "membership.png", dpi=110)


if __name__ == "__main__":
    main()
