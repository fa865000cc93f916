"""The tables of docs/dpcap.md. Finished runs are kept under OUT, and an interrupted one goes on.

python experiments/dpcap.py flickr TRAIN.tar TEST.tar OUT
python experiments/dpcap.py scenes OUT
"""

from functools import partial
from pathlib import Path
from typing import Any

import tyro
from shared import kept, name_of, print_table, spread, trained

import privkernels as pk

SEEDS = range(2)
SIZES = [(20_000, 16), (20_000, 64), (20_000, 256), (2000, 64), (200, 64)]  # images, batch
PROBES = {"linear_probe": "linear", "ten": "10-shot", "zero_shot_by_loss": "zero-shot"}


def flickr(train: str, test: str, out: Path, /) -> None:
    """A bridge from DINOv2-small to distilgpt2, at ε = 8."""
    recipe: dict[str, Any] = {
        "data": train, "test_data": test, "encoder": "hf:facebook/dinov2-small", "resolution": 112,
        "bfloat16": True, "feature_cache": str(out / "features"),
    }  # fmt: skip
    columns = {
        "untrained_caption_loss": (1, 2), "caption_loss": (1, 3), "mismatched_caption_loss": (1, 3),
        "retrieval_accuracy": (), "cider": (1, 3), "order_accuracy": (), "seconds": (1, 0),
    }  # fmt: skip
    variants = {"defaults": ({}, SEEDS), "LoRA": ({"lora_rank": 4}, [0])}
    for name, (options, seeds) in variants.items():
        configs = [
            pk.DPCapConfig(**recipe, **options, seed=seed, out=str(out / name_of(name, seed)))
            for seed in seeds
        ]
        rows = [trained(config) for config in configs]
        print_table(["", *columns], [[name, *(spread(rows, k, *v) for k, v in columns.items())]])


def scenes(out: Path, /) -> None:
    """How the encoder's probes grow with the data and the batch, in 400 steps at ε = 8."""

    def probed(config: Any) -> dict[str, float]:
        trained(config)
        probe = partial(pk.probe, config.out, shots=(10,), fine_tune=())
        found = kept(Path(config.out, "private/probe.json"), probe)
        return found | {"ten": found["few_shot"]["10"]}

    def cells(rows: list[dict[str, float]]) -> list[str]:
        return [spread(rows, key) if rows[0].get(key) else "" for key in PROBES]

    methods = {"dpcap": (pk.DPCapConfig, 1e-2), "vip": (pk.ViPConfig, 1e-2)}
    starts = {
        name: pk.SyntheticConfig(data="textures:4800", decoder=name, steps=300, out=f"{out}/{name}")
        for name in methods
    }
    table = [["synthetic start", "", *(c for own in starts.values() for c in cells([probed(own)]))]]
    for images, batch in SIZES:
        table.append([f"{images:,}", str(batch)])
        for name, (kind, lr) in methods.items():
            recipe = {"data": f"scenes:{images}", "test_data": "scenes:32", "batch_size": batch}
            recipe |= {"steps": 400, "lr": lr, "init": starts[name].out}
            runs = [str(out / name_of(name, images, batch, seed)) for seed in SEEDS]
            table[-1] += cells([probed(kind(**recipe, seed=s, out=runs[s])) for s in SEEDS])
    header = [f"{name}, {probe} %" for name in ("DP-Cap", "ViP") for probe in PROBES.values()]
    print_table(["images", "batch", *header], table)


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"flickr": flickr, "scenes": scenes})
