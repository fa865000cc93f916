"""Private PKD beside private KD and DP-SGD on the same network: the table of docs/pkd.md.

python experiments/private_pkd.py CIFAR10-TRAIN.npz CIFAR10-TEST.npz OUT
"""

from functools import partial
from pathlib import Path
from typing import Any

import tyro
from shared import cifar_subset, in_memory, kept, name_of, print_table, spread, trained

import privkernels as pk

HALF, SEEDS, EPSILON = 6250, range(3), 3
TEACHER: dict[str, Any] = {"model": "convnet", "epochs": 12, "lr": 1e-2, "augment": True}


def main(train: Path, test: Path, out: Path, /) -> None:
    public = cifar_subset(train, out / "public.npz", slice(HALF))
    shared: dict[str, Any] = {
        "data": cifar_subset(train, out / "private.npz", slice(HALF, None)),
        "test_data": cifar_subset(test, out / "test.npz", slice(2500)),
        "model": "cnn",
        "epsilon": EPSILON,
    }
    teacher = trained(
        pk.PlainConfig(
            **TEACHER, data=public, test_data=shared["test_data"], out=str(out / "teacher")
        )
    )
    taught: dict[str, Any] = {"teacher": teacher["run"], "public_teacher": True}
    methods = {
        "PKD": partial(pk.PKDConfig, **taught),
        "KD": partial(pk.KDConfig, **taught),
        "DP-SGD": pk.DPSGDConfig,
    }
    rows = [["the teacher", spread([teacher], "test_accuracy")]]
    for name, kind in methods.items():
        runs = [
            kept(out / name_of(name, seed=seed), partial(in_memory, kind(**shared, seed=seed)))
            for seed in SEEDS
        ]
        rows.append([name, spread(runs, "test_accuracy")])
    print_table(["method", "accuracy %"], rows)


if __name__ == "__main__":
    tyro.cli(main)
