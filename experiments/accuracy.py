"""Accuracy against ε with the defaults, beside Opacus and the run without privacy.

    python experiments/accuracy.py OUT --data TRAIN [--test-data TEST] [--model NAME] [--rows N]

Opacus gets its tutorials' settings. With a pretrained model it trains the last layer on the same
frozen features, and otherwise its MNIST example's network.
"""

import argparse
import dataclasses
import warnings
from pathlib import Path
from typing import Any

import opacus
import torch
import torch.nn.functional as F
from shared import cifar_subset, kept, print_table, spread, trained
from torch.utils.data import DataLoader, TensorDataset

import privkernels as pk
from privkernels.methods.registry import prepare

# The optimizer, its rate, the clip norm, the batch and the epochs.
TUTORIALS = {
    "mnist": (torch.optim.SGD, 0.1, 1.0, 64, 14),
    "images": (torch.optim.RMSprop, 1e-3, 1.2, 512, 20),
    "texts": (torch.optim.AdamW, 5e-4, 0.1, 32, 3),
}


def mnist_network() -> torch.nn.Module:
    nn = torch.nn
    first = nn.Conv2d(1, 16, 8, 2, 3), nn.ReLU(), nn.MaxPool2d(2, 1)
    second = nn.Conv2d(16, 32, 4, 2), nn.ReLU(), nn.MaxPool2d(2, 1)
    head = nn.Flatten(), nn.Linear(512, 32), nn.ReLU(), nn.Linear(32, 10)
    return nn.Sequential(*first, *second, *head)


def with_opacus(settings: dict[str, Any], epsilon: float, seed: int) -> dict[str, float]:
    frozen = {"finetune": "head"} if settings["model"] else {"model": "cnn"}
    setup: Any = prepare(pk.PlainConfig(**settings | frozen))
    train, test = setup.train, setup.held_out["test"]
    kind = "mnist" if not settings["model"] else "images" if train.texts is None else "texts"
    optimizer, lr, bound, batch, epochs = TUTORIALS[kind]
    torch.manual_seed(seed)
    model = (
        torch.nn.Linear(train.x.shape[1], len(train.classes)) if train.probe else mnist_network()
    )
    private, steps, loader = opacus.PrivacyEngine().make_private_with_epsilon(
        module=model,
        optimizer=optimizer(model.parameters(), lr),
        data_loader=DataLoader(TensorDataset(train.classifier.inputs(train.x), train.y), batch),
        target_epsilon=epsilon,
        target_delta=1e-5,
        epochs=epochs,
        max_grad_norm=bound,
    )
    for x, y in (batch for _ in range(epochs) for batch in loader):
        steps.zero_grad()
        F.cross_entropy(private(x), y).backward()
        steps.step()
    with torch.no_grad():
        return {"test_accuracy": test.score(model.eval()(test.classifier.inputs(test.x)))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    for name in ("data", "test-data", "model", "feature-cache"):
        parser.add_argument(f"--{name}")
    parser.add_argument("--rows", type=int, help="only the first of an .npz file")
    parser.add_argument("--bfloat16", action="store_true")
    parser.add_argument("--epsilons", type=float, nargs="+", default=[1, 3, 8])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--opacus", type=float, nargs="*", help="its ε, if not all of them")
    parser.add_argument("--opacus-seeds", type=int, default=3)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    if args.rows:
        args.data = cifar_subset(Path(args.data), args.out / "train.npz", slice(args.rows))
    settings = {k: getattr(args, k) for k in ("data", "test_data", "model", "bfloat16")}
    settings["feature_cache"] = args.feature_cache or str(args.out / "features")

    def over_seeds(config: Any, name: str, seeds: int) -> str:
        own = (
            dataclasses.replace(config, seed=s, out=f"{args.out}/{name}-{s}") for s in range(seeds)
        )
        return spread([*map(trained, own)], "test_accuracy")

    ours = [
        over_seeds(pk.DPSGDConfig(**settings, epsilon=e), f"{e:g}", args.seeds)
        for e in args.epsilons
    ]
    theirs = {
        e: [
            kept(args.out / f"opacus-{e:g}-{s}.json", lambda e=e, s=s: with_opacus(settings, e, s))
            for s in range(args.opacus_seeds)
        ]
        for e in (args.epsilons if args.opacus is None else args.opacus)
    }
    head = pk.PlainConfig(**settings | {"model": args.model or "scattering"}, finetune="head")
    peer = [spread(theirs[e], "test_accuracy") if e in theirs else "" for e in args.epsilons]
    print_table(
        ["", *(f"ε = {e:g}" for e in args.epsilons), "the same head, no privacy"],
        [["privkernels", *ours, over_seeds(head, "plain", 1)], ["Opacus", *peer, ""]],
    )


if __name__ == "__main__":
    main()
