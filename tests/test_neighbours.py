"""One hostile unit changes no published byte, and moves no release by more than it was charged.

`neighbours/harness.py` says how. For a longer search, give a range of seeds:

    NEIGHBOUR_SEEDS=1:20 pytest tests/test_neighbours.py -k hostile
"""

import os
import random

import numpy as np
import pytest
from neighbours import jobs
from neighbours.harness import Leak, Original, Replay
from neighbours.hostile import Hostile

import privkernels as pk
from privkernels.data.examples import Examples
from privkernels.data.source import Source
from privkernels.dp.mechanism.clipping import FlatClipping
from privkernels.dp.mechanism.statistics import NoisedStatistics
from privkernels.training.private import Private

pytestmark = [pytest.mark.usefixtures("scratch"), pytest.mark.filterwarnings("ignore")]
SEEDS = range(*map(int, os.environ.get("NEIGHBOUR_SEEDS", "0:1").split(":")))
TRIES = 12


def compare(job, seed):
    """The job without a hostile unit, then with a usable one in each part, and with an odd one."""
    name = f"{job.__name__} {seed}"
    first = random.Random(f"{name} place").random() < 0.5
    original = Original(seed, first, stand_ins=job.stand_ins)
    original.run(job, jobs.Dice(name, first), None)
    original.check_draws()

    def replay(number, part, usable):
        """Tries units until one is not refused and, if it is usable, has moved its part."""
        place = first if job.stand_ins else first ^ bool(number % 2)
        wanted, refusal = "score" if part in ("test", "validation") else part, None
        for attempt in range(TRIES):
            hostile = Hostile(random.Random(f"{name} {number} {attempt}"), place, usable)
            run = Replay(seed, place, original=original, part=part)
            try:
                run.run(job, jobs.Dice(name, first), hostile)
            except (ValueError, pk.PrivacyError) as error:  # which only the data's owner sees
                refusal = error
                continue
            if wanted in run.check() or not usable:
                return
        assert not usable, f"no hostile unit got as far as {part}; the last refusal: {refusal}"

    for number, part in enumerate(job.parts):
        replay(number, part, usable=True)
    replay(len(job.parts), job.parts[0], usable=False)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", jobs.JOBS)
def test_a_hostile_unit_changes_nothing_that_was_not_paid_for(name, seed):
    compare(jobs.JOBS[name], seed)


def _after(real, change):
    return lambda *args, **kwargs: change(real(*args, **kwargs), *args)


# Each is a job, a method, a change to its result given its arguments, and what the harness says.
FAULTS = {
    "an exact count is published": (
        jobs.arrays, Private, "metrics",
        lambda found, rule, test: found | {"rows": len(rule.task)},
        "changed run/metrics.json",
    ),
    "an exact count sets the plan": (
        jobs.arrays, Source, "with_size",
        lambda found, source, *_: found.but(size=len(source)),
        "changed the noise",
    ),
    "a gradient has twice its bound": (
        jobs.lightning_trainer, FlatClipping, "factors",
        lambda found, *_: 2 * found,
        "moved by 2 times",
    ),
    "a step has half its noise": (
        jobs.lightning_trainer, FlatClipping, "gradient_noise",
        lambda found, *_: found / 2,
        "moved by 2 times",
    ),
    "a person counts as rows": (
        jobs.described, NoisedStatistics, "_weights",
        lambda found, *_: np.ones_like(found),
        "moved by",
    ),
    "the split goes by position": (
        jobs.arrays, Examples, "hashes",
        lambda found, *_: np.random.default_rng(len(found)).random(len(found)),
        "fewer rows|moved by",
    ),
    "a step is not charged": (
        jobs.arrays, Private, "metrics",
        lambda found, rule, test: found | {"epsilon": rule.epsilon(rule.steps - 1)},
        "ε is",
    ),
}  # fmt: skip


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found(fault, monkeypatch):
    job, owner, name, change, message = FAULTS[fault]
    monkeypatch.setattr(owner, name, _after(getattr(owner, name), change))
    with pytest.raises(Leak, match=message):
        compare(job, 0)
