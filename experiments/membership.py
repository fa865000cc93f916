"""Every defence against the membership audit: the tables and the plot of docs/membership.md, and
the table of γ in docs/pdsgd.md.

python experiments/membership.py LOCATION30.npz OUT
python experiments/membership.py CIFAR10.npz OUT --images 2500
"""

import statistics
from functools import partial
from pathlib import Path
from typing import Any

import tyro
from shared import cifar_subset, in_memory, kept, name_of, print_table, spread, trained

import privkernels as pk
from privkernels.report import plots

TPR = "tpr_at_1%_fpr"
Families = dict[str, tuple[Any, list[dict[str, Any]]]]


def each(name: str, *values: Any, **shared: Any) -> list[dict[str, Any]]:
    return [shared | {name: value} for value in values]


# Each defence is swept over the setting that trades its accuracy for its protection.
FOR_VECTORS: Families = {
    "early stopping": (pk.PlainConfig, each("epochs", 30, 8, 4, 2, batch_size=128)),
    "DP-SGD": (pk.DPSGDConfig, each("epsilon", 8, 3)),
    "PD-SGD": (pk.PDSGDConfig, each("sigma", 0.02, 0.04)),
    "its noise alone": (
        pk.PDSGDConfig,
        [*each("sigma", 0.02, 0.04, threshold=1), {"sigma": 0.02, "threshold": 1, "epochs": 21}],
    ),
    "AdvReg": (pk.AdvRegConfig, each("adversary_weight", 3, 10, batch_size=128)),
    "SELENA": (pk.SelenaConfig, each("epochs", 20, 6, submodels=10, left_out=4, batch_size=128)),
    "HAMP": (pk.HampConfig, each("epochs", 30, 6, batch_size=128)),
}
FOR_IMAGES: Families = {
    "early stopping": (pk.PlainConfig, each("epochs", 15, 4)),
    "DP-SGD": (pk.DPSGDConfig, each("epsilon", 8, 3)),
    "PD-SGD": (pk.PDSGDConfig, [{"epochs": 20}]),
    "its noise alone": (pk.PDSGDConfig, [{"epochs": 14, "threshold": 1}]),
}


def measure(config: Any, cache: Path) -> dict[str, Any]:
    return trained(config) | pk.audit_membership(config.out, shadows=4, canaries=0, cache=cache)


def gammas(data: str, out: Path) -> None:
    """What a γ that means something costs, on a validation split."""
    table = []
    for batch, sigma, lr in (
        (128, 0.02, 0.03),
        (400, 0.04, 0.05),
        (400, 0.15, 0.01),
        (400, 0.15, 0.03),
    ):
        settings = {"batch_size": batch, "sigma": sigma, "lr": lr}
        config = pk.PDSGDConfig(data=data, validation=0.2, **settings)
        row = kept(out / f"{name_of('gamma', **settings)}.json", partial(in_memory, config))
        cells = f"{row['gamma']:.3g}", spread([row], "validation_accuracy")
        table.append([*map(str, settings.values()), *cells])
    print_table(["batch", "σ", "rate", "last γ", "validation accuracy %"], table)


def main(path: Path, out: Path, /, images: int = 0, seeds: int = 3) -> None:
    data = cifar_subset(path, out / "images.npz", slice(images)) if images else str(path)
    (figure, (axes,)), table = plots.panels(1, 6.4, 4), []
    for family, (kind, settings) in (FOR_IMAGES if images else FOR_VECTORS).items():
        points = []
        for options in settings:
            rows = []
            for seed in range(seeds):
                run = out / name_of(kind.method, seed, **options)
                config = kind(data=data, seed=seed, out=str(run), **options)
                row = kept(Path(f"{run}.json"), partial(measure, config, out / "shadows"))
                # A private run publishes noised scores, so all are taken afresh.
                rows.append(row | kept(Path(f"{run}-exact.json"), partial(pk.evaluate, run)))
            lira, reference = ([row["attacks"][k] for row in rows] for k in ("lira", "reference"))
            table.append([
                family, name_of(**options), spread(rows, "test_accuracy"), spread(rows, TPR),
                *(spread(own, "auc", 1, 3) for own in (rows, lira, reference)),
            ])  # fmt: skip
            points.append(
                [100 * statistics.mean(r[k] for r in rows) for k in (TPR, "test_accuracy")]
            )
        marker = "s" if family == "PD-SGD" else "o"
        axes.plot(*zip(*sorted(points), strict=True), marker=marker, label=family)
    axes.set(xscale="log", xlabel="members found at 1% false positives, %", ylabel="accuracy, %")
    ticks = [2, 5, 10, 20, 50]
    axes.set_xticks(ticks, list(map(str, ticks)))
    axes.minorticks_off()
    axes.legend(frameon=False, fontsize=8)
    figure.savefig(out / "membership.png", dpi=110)
    print_table(["", "setting", "accuracy %", "TPR %", "AUC", "LiRA's", "reference's"], table)
    if not images:
        gammas(data, out)


if __name__ == "__main__":
    tyro.cli(main)
