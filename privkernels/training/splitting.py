"""What the methods that train a split model share."""

import dataclasses
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..models.split import SplitModel
from .method import seeded
from .run_folder import weight_file
from .shuffled import Shuffled
from .task import Task


def split_of(config: Any, task: Task) -> SplitModel:
    if task.texts is not None:
        raise ValueError("split models take images or vectors, not text")
    example, classifier = task.inputs(np.zeros(2, np.int64)), task.classifier
    ends = (getattr(config, name, None) for name in ("head_end", "encoder_end"))
    return SplitModel(classifier.module, example, *ends, call=classifier.call)


class Split(Shuffled):
    """Each device has its own head, classifier and share of the records, and they take turns."""

    def __init__(self, config: Any, task: Task, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(config, task, optimizer)
        if config.devices > len(task):
            raise ValueError(f"{len(task)} records are too few for {config.devices} devices")
        first = self.deployed(config, task)
        self.splits = [first, *(first.another_device() for _ in range(config.devices - 1))]
        self._others = nn.ModuleList(split.on_device() for split in self.splits[1:])
        if extra := [p for p in self._others.parameters() if p.requires_grad]:
            optimizer.add_param_group({"params": extra})
        self.companions["other devices"] = self._others
        order = self.stream._child("devices")._words(len(task)).argsort()
        self.shares = np.array_split(order, config.devices)
        self.turn = 0

    @classmethod
    def deployed(cls, config: Any, task: Task) -> SplitModel:
        """With whatever the device does to its representation before sending it."""
        return split_of(config, task)

    @classmethod
    def answers(cls, config: Any, task: Task) -> Tensor:
        return cls._through(cls.deployed(config, task), config, task)

    @staticmethod
    def _through(split: SplitModel, config: Any, task: Task) -> Tensor:
        classifier = dataclasses.replace(
            task.classifier, module=split, call=lambda model, x: model(x)
        )
        with seeded(config.seed):
            return task.with_model(classifier).outputs(config.micro_batch_size)

    def start_training(self) -> None:
        super().start_training()
        for split in self.splits:
            split.train()

    def batch(self, index: int) -> np.ndarray:
        if len(self.splits) == 1:
            return super().batch(index)
        visit, self.turn = divmod(index, len(self.splits))
        own = self.shares[self.turn]
        count = -(-len(own) // self.config.batch_size)
        order = self.stream._child(f"order {self.turn} {visit // count}")._words(len(own)).argsort()
        return np.array_split(own[order], count)[visit % count]

    def metrics(self, test: Task) -> dict[str, Any]:
        first = self.splits[0]
        metrics = {"private": False, "head_end": first.head_end, "encoder_end": first.encoder_end}
        if len(self.splits) > 1:
            metrics["device_accuracies"] = [
                test.score(self._through(split, self.config, test)) for split in self.splits
            ]
        return metrics | first.costs()

    def guarantee(self) -> str:
        return (
            "None. Any defence of the split is empirical: the server may still recover inputs and "
            "predictions. Measure that with `privkernels audit inversion`. The weights in this "
            "folder include the device's, so it is not for the server."
        )

    def private_files(self) -> dict[str, Any]:
        return {
            f"device-{i}.safetensors": weight_file(own.state_dict())
            for i, own in enumerate(self._others, 1)
        }
