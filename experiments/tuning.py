"""Linear scaling against random stopping, at the same total ε, from good and bad first guesses.

Random stopping (Papernot and Steinke, 2022) runs a logarithmic number of trials, five on average,
and here picks among them by the exact test accuracy, which favours it.
"""

import argparse
import dataclasses
import tempfile

import dp_accounting as dp
import numpy as np
from scipy import optimize, stats
from shared import print_table, spread

import privkernels as pk
from privkernels.dp.accounting.composition import calibrate
from privkernels.methods.dpsgd import FACTORS
from privkernels.methods.dpsgd.step import METHOD
from privkernels.methods.registry import prepare
from privkernels.training.private import plan_of

MEAN_TRIALS = 5

parser = argparse.ArgumentParser(description=__doc__)
for name in ("data", "test-data", "model", "feature-cache"):
    parser.add_argument(f"--{name}")
parser.add_argument("--epsilon", type=float, default=3)
parser.add_argument("--seeds", type=int, default=3)
settings = vars(parser.parse_args())
seeds, setup = range(settings.pop("seeds")), prepare(pk.DPSGDConfig(**settings, noise_seed=0))
config, task = setup.config, setup.train
plan = plan_of(config, task)


def accuracy(lr: float, sigma: float, seed: int) -> float:
    own = dataclasses.replace(config, lr=lr, epsilon=None, noise_multiplier=sigma, noise_seed=seed)
    classifier = METHOD.trainer(own, task.twin()).fit().task.classifier
    return dataclasses.replace(setup.held_out["test"], classifier=classifier).accuracy()


def selected(sigma: float, trials: int) -> float:
    step = dp.PoissonSampledDpEvent(plan.rate, dp.GaussianDpEvent(sigma))
    run = dp.SelfComposedDpEvent(step, plan.steps)
    event = dp.dp_event.RepeatAndSelectDpEvent(run, trials, 0) if trials > 1 else run
    return dp.rdp.RdpAccountant().compose(event).get_epsilon(config.delta)


# Against one run by the same accountant, so that RDP's looseness is not held against it.
noisier = calibrate(lambda sigma: selected(sigma, MEAN_TRIALS), selected(plan.sigma, 1))
odds = optimize.brentq(lambda p: stats.logser.mean(p) - MEAN_TRIALS, 0.01, 0.9999)


def stopped(lr: float, seed: int) -> float:
    draws = np.random.default_rng(seed)
    factors = draws.choice(FACTORS, stats.logser.rvs(odds, random_state=draws))
    scale = lr * plan.sigma / noisier
    return max(accuracy(scale * f, noisier, 100 * seed + i) for i, f in enumerate(factors))


def scaled(lr: float, seed: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        own = dataclasses.replace(config, lr=lr, noise_seed=seed, out=f"{folder}/run")
        return pk.tune_dpsgd(own)["test_accuracy"]


ways = {
    "no search": lambda lr, seed: accuracy(lr, plan.sigma, seed),
    "random stopping": stopped,
    "linear scaling": scaled,
}
guesses = (1 / 25, 1, 25)
print_table(
    ["first guess", *(f"default × {guess:g}" for guess in guesses)],
    [
        [name, *(spread([{"": way(config.lr * g, s)} for s in seeds], "") for g in guesses)]
        for name, way in ways.items()
    ],
)
