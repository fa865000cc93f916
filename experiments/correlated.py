"""Independent against correlated noise at the same ε, on a validation split, at several rates."""

import argparse
import dataclasses

from shared import print_table, spread

import privkernels as pk
from privkernels.methods.dpsgd.step import METHOD
from privkernels.methods.registry import prepare
from privkernels.training.private import plan_of

parser = argparse.ArgumentParser(description=__doc__)
for name in ("data", "model", "feature-cache"):
    parser.add_argument(f"--{name}")
parser.add_argument("--epsilon", type=float, default=8)
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--batch-size", type=int)
parser.add_argument(
    "--factors", type=float, nargs="+", default=[0.5, 1, 2], help="of the default rate"
)
parser.add_argument("--seeds", type=int, default=3)
settings = vars(parser.parse_args())
factors, seeds = settings.pop("factors"), settings.pop("seeds")

setup = prepare(pk.DPSGDConfig(**settings, validation=0.15, noise_seed=0))
task, held_out, rows = setup.train, setup.held_out["validation"], []
for noise in ("independent", "correlated"):
    config = METHOD.complete(dataclasses.replace(setup.config, noise=noise, lr=None), task)
    rows.append([noise, f"{plan_of(config, task).error():.2f}"])
    for factor in factors:
        runs = []
        for seed in range(seeds):
            own = dataclasses.replace(config, lr=factor * config.lr, noise_seed=seed)
            learner = METHOD.trainer(own, task.twin()).fit().task
            scored = dataclasses.replace(held_out, classifier=learner.classifier)
            runs.append({"accuracy": scored.accuracy()})
        rows[-1].append(spread(runs, "accuracy"))
print_table(["noise", "predicted error", *(f"rate × {factor:g}" for factor in factors)], rows)
