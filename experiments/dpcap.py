"""The tables of docs/dpcap.md.

python experiments/dpcap.py FLICKR-TRAIN FLICKR-TEST CIFAR-TRAIN.npz CIFAR-TEST.npz OUT
"""

import argparse
import json
from pathlib import Path

from shared import cifar_subset, kept, print_table, spread, trained

import privkernels as pk
from privkernels.runtime import storage

SEEDS = range(3)


def flickr(args: argparse.Namespace) -> None:
    out = args.out
    data = {"data": str(args.train), "test_data": str(args.test)}
    cifar = [
        cifar_subset(args.cifar_train, out / "cifar-train.npz", slice(5000)),
        cifar_subset(args.cifar_test, out / "cifar-test.npz", slice(2500)),
    ]
    start = {}
    for decoder in ("dpcap", "vip"):
        start[decoder] = str(out / f"synthetic-{decoder}")
        trained(
            pk.SyntheticConfig(
                data="textures:16000", decoder=decoder, steps=1000, out=start[decoder]
            )
        )
    private = {**data, "epsilon": 8, "batch_size": 256, "steps": 150}
    search = kept(
        out / "search.json",
        lambda: pk.tune_dpcap(
            pk.DPCapConfig(**private, init=start["dpcap"]), lrs=(5e-3, 1e-2, 2e-2)
        ),
    )
    print(json.dumps(search["trials"]))
    private["lr"] = search["best"]["lr"]

    def vip_trial(lr: float) -> float:
        trial = {"lr": lr, "init": start["vip"], "simulate": 8, "validation": 0.1}
        metrics = trained(pk.ViPConfig(**private | trial, out=str(out / f"vip-trial-{lr}")))
        return metrics["validation_reconstruction_loss"]

    vip_lr = min((1e-4, 3e-4, 1e-3, 3e-3, 1e-2), key=vip_trial)
    print(f"Learning rates: DP-Cap {private['lr']}, ViP {vip_lr}")
    recipes = {
        "DP-Cap, defaults": (pk.DPCapConfig, {**data, "epsilon": 8}),
        "DP-Cap, longer pre-training": (pk.DPCapConfig, {**private, "init": start["dpcap"]}),
        "DP-Cap, random start": (pk.DPCapConfig, {**private, "init": "random"}),
        "not private": (
            pk.DPCapConfig,
            {**data, "no_privacy": True, "init": start["dpcap"]},
        ),
        "ViP": (pk.ViPConfig, {**private, "lr": vip_lr, "init": start["vip"]}),
    }

    def probed(run: str) -> dict[str, float]:
        found = kept(
            Path(run, "probe.json"), lambda: pk.probe(run, *cifar, shots=(10,), fine_tune=())
        )
        return {**found, "ten": found["few_shot"]["10"]}

    columns = {
        "caption_loss": (1, 3), "mismatched_caption_loss": (1, 3), "untrained_caption_loss": (1, 2),
        "order_accuracy": (), "linear_probe": (), "ten": (),
    }  # fmt: skip
    runs = {"synthetic start alone": [probed(start["dpcap"])]}
    for seed in SEEDS:
        for number, (name, (kind, settings)) in enumerate(recipes.items()):
            metrics = trained(kind(**settings, seed=seed, out=str(out / f"flickr-{number}-{seed}")))
            runs.setdefault(name, []).append(metrics | probed(metrics["run"]))
        print_table(
            ["", *columns],
            [
                [
                    name,
                    *(
                        spread(rows, k, *style) if k in rows[0] else ""
                        for k, style in columns.items()
                    ),
                ]
                for name, rows in runs.items()
            ],
        )


def scenes(out: Path) -> None:
    def runs(name: str, **settings: float) -> list[dict]:
        return [
            trained(pk.DPCapConfig(**settings, seed=s, out=str(out / f"{name}-{s}"))) for s in SEEDS
        ]

    def curve(run: dict) -> dict[int, float]:
        points = storage.load(Path(run["run"], "private/checkpoint.safetensors"))["curves"][0]
        return {10 * number: point["caption_loss"] for number, point in enumerate(points, 1)}

    full, simulated = runs("scenes"), runs("simulated", simulate=8)
    scores = ["zero_shot_by_loss", "zero_shot_by_tree", "zero_shot_chance", "order_accuracy"]
    print_table(scores, [[spread(full, name) for name in scores]])
    steps = [10, 20, 30, 50, 80, 150]
    print_table(
        ["step", *map(str, steps), "CPU seconds"],
        [
            [
                name,
                *(spread([*map(curve, rows)], step, 1, 3) for step in steps),
                spread(rows, "seconds", 1, 0),
            ]
            for name, rows in (("private", full), ("simulated", simulated))
        ],
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for argument in ("train", "test", "cifar_train", "cifar_test", "out"):
        parser.add_argument(argument, type=Path)
    arguments = parser.parse_args()
    flickr(arguments)
    scenes(arguments.out)
