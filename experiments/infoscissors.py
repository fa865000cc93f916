"""InfoScissors and its baselines under attack: the tables and pictures of docs/infoscissors.md.

python experiments/infoscissors.py CIFAR10-TRAIN.npz CIFAR10-TEST.npz OUT [--parts main paper]
"""

from functools import partial
from pathlib import Path
from typing import Any

import tyro
from shared import kept, name_of, print_table, spread, trained

import privkernels as pk

Scissors, Split = pk.InfoScissorsConfig, pk.SplitConfig
PRETRAINED = {"model": "timm:resnet18.a1_in1k", "resolution": 64, "head_end": "layer3.1"}
# torchvision's ResNet-18, cut after its first convolution and before its last block.
PUBLISHED = {
    "model": "torchvision.models:resnet18", "head_end": "conv1", "encoder_end": "layer4.0",
    "optimizer": "sgd", "lr": 0.01, "batch_size": 32, "epochs": 3,
}  # fmt: skip
AS_PUBLISHED = {"variant": "paper", "bound": "sampled", "unclamped": True, "unstandardised": True}
PARTS: dict[str, dict[str, tuple[Any, dict[str, Any], int]]] = {  # with the number of seeds
    "main": {"link (the default)": (Scissors, {}, 3), "undefended": (Split, {}, 3)},
    "others": {
        "link, 1,024 bits": (Scissors, {"link_bits": 1024}, 3),
        "link, nothing sent": (Scissors, {"link_bits": 1e-6, "epochs": 1}, 1),
        "link, no adversary": (Scissors, {"lambda_s": 0}, 1),
        "link, pretrained encoder": (Scissors, PRETRAINED | {"variant": "link", "lambda_s": 0}, 1),
        "paper": (Scissors, {"variant": "paper", "lambda_d": 0.3, "lambda_l": 0.1}, 1),
        "MID": (Split, {"defence": "mid", "strength": 3}, 1),
        "compression": (Split, {"defence": "compression", "strength": 0.99}, 1),
    },
    "paper": {
        "defended": (Scissors, PUBLISHED | AS_PUBLISHED | {"lambda_d": 0.4, "lambda_l": 0}, 1),
        "undefended": (Split, PUBLISHED, 1),
    },
}
COLUMNS = {
    "test_accuracy": (), "ssim": (1, 2), "ssim_40": (1, 2), "ssim_published_attacker": (1, 2),
    "ssim_floor": (1, 2), "completion_accuracy_40": (100, 0), "completion_accuracy": (100, 0),
}  # fmt: skip


def main(train: str, test: str, out: Path, /, parts: tuple[str, ...] = tuple(PARTS)) -> None:
    recipe = {"data": train, "test_data": test, "bfloat16": True, "micro_batch_size": 128}
    for part in parts:
        table = []
        for name, (kind, options, seeds) in PARTS[part].items():
            runs, audits, default = [], [], kind is Scissors and not options
            for seed in range(seeds):
                run = out / name_of(kind.method, seed, **options)
                runs.append(trained(kind(**recipe, **options, seed=seed, out=str(run))))
                if seed and not default:
                    continue
                # Only the default meets the dearest parts of the audit. Other heads fall sooner.
                quick = not default or seed > 0
                steps = 500 if runs[-1].get("link_bits") else 200
                audit = partial(
                    pk.audit_inversion, run, steps=steps, victims=128, samples=[6250], seed=seed,
                    passive_only=quick, no_device_only=quick,
                )  # fmt: skip
                audits.append(kept(Path(f"{run}.json"), audit))
            if default:
                print("The device alone:", audits[0]["device_only"], runs[0]["device_flops"])
            audited = (spread(audits, key, *style) for key, style in list(COLUMNS.items())[1:])
            table.append([name, spread(runs, "test_accuracy"), *audited])
            print_table(["", *COLUMNS], table[-1:])


if __name__ == "__main__":
    tyro.cli(main)
