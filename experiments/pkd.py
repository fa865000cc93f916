"""PKD beside no teacher, KD, DKD and OFA-KD: the table of docs/pkd.md.

python experiments/pkd.py CIFAR10-TRAIN.npz CIFAR10-TEST.npz OUT
"""

from typing import Any

from shared import network, print_table, small_cifar, spread, trained

import privkernels as pk

GUIDED = {"guidance": 1, "cka_weight": 10, "min_selected": 4, "order": "simultaneous"}
RECIPES: dict[str, tuple[Any, dict[str, Any]]] = {
    "no teacher": (pk.PlainConfig, {}),
    "KD": (pk.KDConfig, {}),
    "DKD": (pk.KDConfig, {"loss": "dkd"}),
    "OFA-KD": (pk.KDConfig, {"loss": "ofa"}),
    "PKD": (pk.PKDConfig, {}),
    "PKD, guided": (pk.PKDConfig, GUIDED),
    "KD, twice the epochs": (pk.KDConfig, {"epochs": 40}),
}


def main() -> None:
    out, everything = small_cifar(__doc__, 12_500)
    shared: dict[str, Any] = {"batch_size": 128, "lr": 1e-2}
    teacher = pk.PlainConfig(
        **everything,
        **shared,
        model=network("large"),
        epochs=12,
        augment=True,
        out=f"{out}/teacher",
    )
    print(f"The teacher's accuracy is {trained(teacher)['test_accuracy']:.1%}.")
    shared |= small_cifar(__doc__, 4000)[1] | {"epochs": 20}
    table = []
    for number, (name, (kind, options)) in enumerate(RECIPES.items()):
        if kind is not pk.PlainConfig:
            options = options | {"teacher": teacher.out}
        cells = [name]
        for student in ("small", "transformer"):
            own = shared | options | {"model": network(student)}
            rows = [
                trained(kind(**own, seed=s, out=f"{out}/{student}-{number}-{s}")) for s in range(3)
            ]
            cells += [spread(rows, "test_accuracy"), spread(rows, "seconds", 1, 0)]
        table.append(cells)
    print_table(["", "CNN → CNN, %", "seconds", "CNN → ViT, %", "seconds"], table)


if __name__ == "__main__":
    main()
