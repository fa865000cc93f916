"""What the methods that train a split model share."""

import dataclasses
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ..models.split import SplitModel
from ..tasks.supervised import Classify
from ..training.config import SplitModelConfig
from ..training.run_folder import weight_file
from ..training.settings import ModelSettings, resolve
from ..training.trainer import Objective, seeded
from .split.channels import Channel

Config = TypeVar("Config", bound=SplitModelConfig)


def deployed(config: SplitModelConfig, task: Classify) -> SplitModel:
    """The split model as it is deployed, with any defence that the device applies before
    sending."""
    if task.texts is not None:
        raise ValueError("split models take images or vectors, not text")
    model = resolve(ModelSettings, config)
    if isinstance(task.module, SplitModel):
        if model.defence != "none":
            raise ValueError("a defence needs the whole model, and not a SplitModel")
        return task.module
    example, classifier = task.inputs(np.zeros(2, np.int64)), task.classifier
    ends = config.head_end, config.encoder_end
    split = SplitModel(classifier.module, example, *ends, call=classifier.call)
    if model.defence != "none":
        split.head = nn.Sequential(split.head, Channel(model.defence, model.strength))
    return split


def _through(split: SplitModel, seed: int, task: Classify) -> Tensor:
    classifier = dataclasses.replace(task.classifier, module=split, call=lambda model, x: model(x))
    with seeded(seed):
        return task.with_model(classifier).outputs()


def outputs(config: SplitModelConfig, task: Classify) -> Tensor:
    return _through(deployed(config, task), config.seed, task)


class Split(Objective[Config, Classify]):
    """Each device has its own head, classifier and share of the records, and they take turns."""

    def __init__(self, config: Config, task: Classify, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(config, task, optimizer)
        if config.devices > len(task):
            raise ValueError(f"{len(task)} records are too few for {config.devices} devices")
        first = deployed(config, task)
        self.splits = [first, *(first.another_device() for _ in range(config.devices - 1))]
        self._others = nn.ModuleList(split.on_device() for split in self.splits[1:])
        if extra := [p for p in self._others.parameters() if p.requires_grad]:
            optimizer.add_param_group({"params": extra})
        self.saved["other devices"] = self._others
        order = self.stream._child("devices")._words(len(task)).argsort()
        self.shares = np.array_split(order, config.devices)
        self.turn = 0

    def start(self) -> None:
        for split in self.splits:
            split.train()

    def rows(self, index: int) -> np.ndarray | None:
        if len(self.splits) == 1:
            return None
        visit, self.turn = divmod(index, len(self.splits))
        own = self.shares[self.turn]
        count = -(-len(own) // self.settings.batches.batch_size)
        order = self.stream._child(f"order {self.turn} {visit // count}")._words(len(own)).argsort()
        return np.array_split(own[order], count)[visit % count]

    def phase(self) -> int:
        return self.turn

    def metrics(self, test: Classify) -> dict[str, Any]:
        first = self.splits[0]
        metrics: dict[str, Any] = {"head_end": first.head_end, "encoder_end": first.encoder_end}
        if len(self.splits) > 1:
            metrics["device_accuracies"] = [
                test.score(_through(split, self.config.seed, test)) for split in self.splits
            ]
        return metrics | first.costs()

    def guarantee(self) -> str:
        text = "None. Any defence of the split is empirical: "
        if bits := self.splits[0].link_bits:
            text = (
                f"None for the training data. In use, one message tells the server at most "
                f"{bits:g} bits about its image on average, if the server cannot predict the "
                "noise; messages about the same image add up. That does not say which bits: "
            )
        return text + (
            "the server may still recover inputs and predictions. Measure that with `privkernels "
            "audit inversion`. The weights in this folder include the device's, so it is not for "
            "the server."
        )

    def private_files(self) -> dict[str, str | bytes]:
        return {
            f"device-{i}.safetensors": weight_file(own.state_dict())
            for i, own in enumerate(self._others, 1)
        }
