"""One node's process in test_two_nodes.py. Its working folder is a disk that no other node has."""

import json
import os
import shutil
import time
from pathlib import Path
from unittest import mock

import numpy as np
from memory import Allocations

import privkernels as pk
from privkernels.dp.fsdp import sharding
from privkernels.methods import registry
from privkernels.training.checkpoints import Checkpoints
from privkernels.training.trainer import Trainer

STALLS_AT = 5  # of six steps, with a checkpoint after each third
found = {"steps": [], "peaks": {}}


def train(out, key=None, **changes):
    """The run is not seeded: `key` is what the system's generator happens to give."""
    labels = np.arange(12) % 2
    data = np.random.default_rng(0).normal(size=(12, 4)) + labels[:, None], labels
    settings = {"model": "mlp-9", "batch_size": 4, "epochs": 2, "shard": True, "resume": True}
    Path("schema.json").write_text('{"manifest": 1, "size": 12}')
    settings["schema"] = "schema.json"
    config = pk.DPSGDConfig(**settings | changes, noise_multiplier=1.0, accountant="rdp", out=out)
    urandom = os.urandom
    with mock.patch("os.urandom", lambda size: key * size if key and size == 32 else urandom(size)):
        return pk.train(config, data=data, test_data=(data[0] + 0.1, labels))


def measure(owner, name):
    def measured(*args, **kwargs):
        with Allocations() as allocations:
            result = function(*args, **kwargs)
        found["peaks"][name] = max(allocations.peak, found["peaks"].get(name, 0))
        return result

    function = getattr(owner, name)
    setattr(owner, name, measured)


def step(self, index, step=Trainer.step):
    found["steps"].append(index)
    if index == STALLS_AT and first_try and node == "1":
        Path("pid.part").write_text(str(os.getpid()))
        Path("pid.part").rename("pid")
        time.sleep(500)
    return step(self, index)


def refusal(out, **changes):
    try:
        train(out, **changes)
    except ValueError as error:
        return str(error)
    return "accepted"


node, first_try = Path.cwd().name, not Path("run").exists()
Trainer.step = step
mock.patch("privkernels.report.Page.figure").start()  # slow, and the first rank's alone
if first_try:
    train("run", key=b"k")
    raise AssertionError("the job was not broken")
for copy in ("elsewhere", "lost", "slower"):
    shutil.copytree("run", copy)
for owner, name in ((registry, "prepare"), (Checkpoints, "restore")):
    measure(owner, name)
measure(sharding, "write_on_first")
found["resumed"] = train("run")
found["redone"] = found["steps"].copy()
found["unbroken"] = train("unbroken", key=b"k")

if node == "0":
    shutil.rmtree("lost")
    shutil.move("elsewhere", "../1/moved")
found["unannounced"] = refusal("lost", resume=False)
shutil.rmtree("lost" if node == "0" else "elsewhere", ignore_errors=True)
found["moved"] = refusal("moved")
found["lost"] = train("lost")
with mock.patch("torch.get_num_threads", return_value=1 + int(node)):
    found["slower"] = train("slower")
Path("found.json").write_text(json.dumps(found))
