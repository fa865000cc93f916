"""CMIM and its rivals against the distillation audit: the tables of docs/cmim.md.

python experiments/cmim.py CIFAR10-TRAIN.npz CIFAR10-TEST.npz OUT
"""

from functools import partial
from typing import Any

from shared import kept, network, print_table, small_cifar, spread, trained

import privkernels as pk

TEACHERS: dict[str, tuple[Any, dict[str, Any], str]] = {
    "plain": (pk.PlainConfig, {}, "none"),
    "CMIM": (pk.CMIMConfig, {}, "none"),
    "label smoothing": (pk.PlainConfig, {"label_smoothing": 0.3}, "none"),
    "Nasty Teacher": (pk.NastyConfig, {"divergence_weight": 0.04}, "none"),
    "Stingy Teacher": (pk.PlainConfig, {}, "stingy"),
    "reverse sigmoid": (pk.PlainConfig, {}, "reverse-sigmoid"),
}
CHANGES: list[dict[str, Any]] = [
    {"beta": 0.5},
    {"beta": 2},
    {"powers": 2},
    {"omega": 1},
    {"omega": 1000},
]


def main() -> None:
    out, data = small_cifar(__doc__, 12_500)
    recipe = data | {"model": network("large"), "epochs": 6, "batch_size": 128, "lr": 1e-2}
    student = {"student": network("small"), "epochs": 12, "batch_size": 64}
    student["queries"] = small_cifar(__doc__, 1500)[1]["data"]

    def teachers(kind: Any, options: dict[str, Any], seeds: int) -> list[dict[str, Any]]:
        name = "-".join([kind.method, *(f"{k}={v}" for k, v in options.items())])
        configs = [kind(**recipe, **options, seed=s, out=f"{out}/{name}-{s}") for s in range(seeds)]
        for config in configs:
            if kind is pk.NastyConfig:
                config.teacher = f"{out}/plain-{config.seed}"
        return [trained(config) for config in configs]

    def margin(run: str, defence: str, attacks: tuple[str, ...] = ()) -> list[str]:
        audit = partial(pk.audit_distillation, run, defence=defence, attacks=attacks, **student)
        result = kept(out / f"{run.rpartition('/')[2]}-{defence}-{len(attacks)}.json", audit)
        gap = f"{100 * result['margin']:+.1f} ± {100 * result['margin_std']:.1f}"
        return [gap, result["best_attack"], result["verdict"]]

    table = []
    for name, (kind, options, defence) in TEACHERS.items():
        rows = teachers(kind, options, 3)
        own = [
            spread(rows, "test_accuracy"),
            spread(rows, "cmi", 1, 3) if defence == "none" else "",
        ]
        table.append([name, *own, *margin(rows[0]["run"], defence)])
    print_table(["teacher", "accuracy %", "cmi", "margin", "best attack", "verdict"], table)
    table = []
    for options in [{}, *CHANGES]:
        rows = teachers(pk.CMIMConfig, options, 3)
        name = ", ".join(f"{k} {v}" for k, v in options.items()) or "defaults"
        own = [spread(rows, "test_accuracy"), spread(rows, "cmi", 1, 3)]
        table.append([name, *own, margin(rows[0]["run"], "none", ("dist",))[0]])
    print_table(["CMIM", "accuracy %", "cmi", "DIST's margin"], table)


if __name__ == "__main__":
    main()
