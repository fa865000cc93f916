"""Trains a finished DP-SGD run's recipe again with Opacus, and prints its time and accuracy.

python bench/opacus_recipe.py RUN
"""

import json
import sys
import time

import opacus
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

from privkernels import DPSGDConfig
from privkernels.methods.registry import prepare
from privkernels.training.optimizers import make_optimizer
from privkernels.training.run_folder import RunFolder
from privkernels.training.settings import OptimizerSettings, resolve


def main(run: str) -> None:
    saved = RunFolder(run).read_config()
    fields = DPSGDConfig.__dataclass_fields__.keys() - {"method"}
    config = DPSGDConfig(**{name: saved[name] for name in fields & saved.keys()})
    setup = prepare(config)
    if setup.train.probe:
        sys.exit("Opacus has no whitening: train the run with --model cnn or --finetune full")
    task, start = setup.train, time.perf_counter()
    examples = TensorDataset(task.classifier.inputs(task.x), task.y)
    for layer in task.classifier.module.modules():
        if isinstance(layer, torch.nn.Conv2d):  # Opacus misreads channels-last inputs
            layer.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
    model, optimizer, loader = opacus.PrivacyEngine().make_private_with_epsilon(
        module=task.classifier.module.train(),
        optimizer=make_optimizer(resolve(OptimizerSettings, config), task.classifier.module),
        data_loader=DataLoader(examples, batch_size=config.batch_size),
        target_epsilon=config.epsilon,
        target_delta=config.delta,
        epochs=config.epochs,
        max_grad_norm=config.max_grad_norm,
    )
    steps = saved["epochs"] * len(loader)
    batches = (batch for _ in range(saved["epochs"]) for batch in loader)
    for step, (x, y) in enumerate(batches):
        optimizer.param_groups[0]["lr"] = resolve(OptimizerSettings, config).learning_rate(
            step, steps
        )
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    accuracy = setup.held_out["test"].accuracy(512)
    print(json.dumps({"test_accuracy": accuracy, "seconds": time.perf_counter() - start}))


if __name__ == "__main__":
    torch.manual_seed(0)
    main(sys.argv[1])
