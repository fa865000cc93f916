"""InfoScissors and its baselines under attack: the table and plot of docs/infoscissors.md.

python experiments/infoscissors.py CIFAR10-TRAIN.npz CIFAR10-TEST.npz OUT
"""

import statistics
from functools import partial
from pathlib import Path
from typing import Any

from shared import kept, network, print_table, small_cifar, spread, trained

import privkernels as pk
from privkernels.report import plots


def scissors(d: float, label: float, **more: Any) -> tuple[Any, dict[str, Any]]:
    return pk.InfoScissorsConfig, {"lambda_d": d, "lambda_l": label, **more}


def baseline(defence: str, *strengths: float) -> list[tuple[Any, dict[str, Any]]]:
    return [(pk.SplitConfig, {"defence": defence, "strength": value}) for value in strengths]


FAMILIES = {
    "undefended": [(pk.SplitConfig, {})],
    "λd alone": [scissors(0.4, 0), scissors(0.8, 0), scissors(0.05, 0, reduction="sum")],
    "λl alone": [scissors(0, 0.1), scissors(0, 0.3)],
    "both": [scissors(0.3, 0.1)],
    "deeper, undefended": [(pk.SplitConfig, {"head_end": end}) for end in "12"],
    "deeper, both": [scissors(0.3, 0.1, head_end=end) for end in "12"],
    "noise": baseline("noise", 0.5, 2),
    "clipped Laplace": baseline("laplace", 0.5, 2),
    "compression": baseline("compression", 0.9, 0.99),
    "PPDL": baseline("ppdl", 0.7, 0.95),
    "MID": baseline("mid", 0.1, 3),
}
AXES = {
    "ssim_40": "SSIM, 40 samples",
    "ssim": "SSIM, strongest",
    "completion_accuracy_40": "completion, 40 labels",
    "completion_accuracy": "completion, strongest",
}


def main() -> None:
    out, data = small_cifar(__doc__, 4000)
    recipe = data | {"model": network("deep"), "epochs": 6, "batch_size": 64, "lr": 1e-2}

    def measure(kind: Any, options: dict[str, Any], run: Path, seed: int) -> dict[str, Any]:
        trained(kind(**recipe, **options, seed=seed, out=str(run)))
        # The active attacker costs a second training, so it meets only the label defence.
        active = not options or (options.get("lambda_l") and "head_end" not in options)
        return pk.audit_inversion(
            run, steps=150, victims=32, samples=[2000], passive_only=not active
        )

    figure, panels = plots.panels(len(AXES), 3.1, 3.6)
    table = []
    for number, (family, settings) in enumerate(FAMILIES.items()):
        means = []
        for kind, options in settings:
            runs = [out / "-".join(map(str, [kind.method, *options.values(), s])) for s in range(2)]
            rows = [
                kept(Path(f"{run}.json"), partial(measure, kind, options, run, seed))
                for seed, run in enumerate(runs)
            ]
            means.append({k: statistics.mean(r[k] for r in rows) for k in ("test_accuracy", *AXES)})
            name = ", ".join(f"{k} {v}" for k, v in options.items() if k != "defence" and v)
            cells = [spread(rows, key, *(1, 2) if "ssim" in key else (100, 0)) for key in AXES]
            table.append([family, name, spread(rows, "test_accuracy"), *cells])
        for axes, (key, label) in zip(panels, AXES.items(), strict=True):
            points = [(mean[key], mean["test_accuracy"]) for mean in means]
            axes.plot(*zip(*points, strict=True), marker="*oooss^^^^^"[number], label=family)
            axes.set(xlabel=label)
    panels[0].set(ylabel="test accuracy")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(out / "infoscissors.png", dpi=100)
    print_table(["", "setting", "accuracy %", *AXES.values()], table)


if __name__ == "__main__":
    main()
