"""From settings to data, a model and an optimizer, refusing bad input before any writing."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from .. import data, models
from .._deferred import deferring
from .._ranks import ALONE, Ranks
from ..data.datasets import given
from ..data.examples import Examples, Label, class_indices, find_classes
from ..dp import sharding
from ..models.classifier import Classifier, Shape
from ..ops._dispatch import choose_device
from .config import FROM_PYTHON, TrainConfig
from .method import seeded
from .task import BaseTask, Task

TEST_SHARE = 0.2


@dataclass
class Setup:
    config: Any  # with nothing left to choose
    train: Any
    held_out: dict[str, Any]  # "test", and "validation" if there is one
    facts: dict[str, Any]  # about the data, all of them public
    fingerprint: str


def hold_out_test(examples: Examples, seed: int) -> tuple[Examples, Examples]:
    return examples.hold_out(TEST_SHARE, f"test {seed}")


def all_splits(config: Any, train: Any, test: Any) -> dict[str, Any]:
    splits = {"train": train, "test": test}
    if config.validation:
        splits["train"], splits["validation"] = train.hold_out(
            config.validation, f"validation {config.seed}"
        )
    for name, part in splits.items():
        if not len(part):
            raise ValueError(f"the data has too few distinct records: the {name} split is empty")
    return splits


def split(
    config: TrainConfig, own_data: Any = None, own_test_data: Any = None
) -> dict[str, Examples]:
    train, test = (
        data.read(config.data, config) if own_data is None else (given(own_data, "data"), None)
    )
    if own_test_data is not None:
        test = given(own_test_data, "test_data")
    elif config.test_data:
        whole, own_test = data.read(config.test_data, config, columns=train.columns)
        test = own_test or whole
    elif test is None:
        train, test = hold_out_test(train, config.seed)
    splits = all_splits(config, train, test)
    for examples in splits.values():
        check_like(examples, train.x.shape[1:], train.x.dtype.name)
    return splits


def check_like(examples: Examples, shape: tuple[int, ...], dtype: str) -> None:
    if (examples.x.shape[1:], examples.x.dtype.name) != (shape, dtype):
        raise ValueError(
            f"the held-out examples are {examples.x.dtype} of shape {examples.x.shape[1:]}, but "
            f"the training examples {dtype} of shape {shape}"
        )


def build_model(config: Any, shape: Shape, classes: int, seed: int) -> Classifier:
    with seeded(seed):
        classifier = models.build(
            config.model, shape, classes, lora_rank=config.lora_rank, max_tokens=config.max_tokens
        )
    classifier.module.to(config.device)
    return classifier


def make_task(
    classifier: Classifier,
    examples: Examples,
    classes: list[Label],
    config: Any,
    fresh: Callable[[int], Classifier],
) -> Task:
    labels = torch.from_numpy(class_indices(examples, classes))
    texts = examples.x if examples.kind == "text" else None
    x = classifier.encode(examples.x)
    return Task(classifier, x, labels, classes, fresh, texts, bfloat16=config.bfloat16)


def try_out(task: Task, name: str) -> None:
    classes = len(task.classes)
    task.classifier.module.eval()
    try:
        with torch.no_grad():
            shape = task.logits(np.zeros(2, np.int64)).shape
    except (RuntimeError, TypeError, AttributeError, IndexError) as error:
        raise ValueError(
            f"model {name} fails on examples of shape {tuple(task.x.shape[1:])}: {error}"
        ) from error
    if len(shape) != 2 or shape[1] < classes:
        raise ValueError(
            f"model {name} must return logits of shape [B, {classes}], not {list(shape)}"
        )


def _facts(splits: dict[str, Examples], classes: list[Label]) -> dict[str, Any]:
    train = splits["train"]
    names = splits["test"].names | train.names
    return {
        "classes": classes,
        "input_shape": list(train.x.shape[1:]),
        "input_dtype": train.x.dtype.name,
        **({"class_names": [names.get(c, str(c)) for c in classes]} if names else {}),
        **({"columns": train.columns} if train.columns else {}),
    }


def _copier(module: nn.Module) -> Callable[[int], Classifier]:
    """A user's module has no recipe, so other models of its kind start from its own weights."""
    initial = {name: value.to("cpu", copy=True) for name, value in module.state_dict().items()}

    def fresh(seed: int) -> Classifier:
        twin = copy.deepcopy(module)
        twin.load_state_dict(initial)
        return Classifier(twin)

    return fresh


def prepare(
    config: Any,
    module: nn.Module | None = None,
    own_data: Any = None,
    own_test_data: Any = None,
    teacher: nn.Module | None = None,
    *,
    ranks: Ranks = ALONE,
) -> Setup:
    device = choose_device(config.device)
    splits = split(config, own_data, own_test_data)
    train, classes = splits["train"], find_classes(*splits.values())
    shape = train.x.shape[1:]
    if config.augment and train.kind != "image":
        raise ValueError("augment applies to images only")
    if teacher is not None and not hasattr(config, "teacher"):
        raise ValueError(f"the method {config.method} takes no teacher")
    name = config.model or config._default_model(shape) or models.default_name(shape)
    name = name if module is None else FROM_PYTHON
    pretrained = models.is_pretrained(name)
    small = name in ("mlp", "cnn", "words") and math.prod(shape) <= 4096
    if config.schema and not train.columns:
        raise ValueError("schema applies to tables only")
    taught: dict[str, Any] = {} if teacher is None else {"teacher": FROM_PYTHON}
    config = dataclasses.replace(
        config,
        data=FROM_PYTHON if own_data is not None else data.absolute(config.data) or "",
        test_data=FROM_PYTHON if own_test_data is not None else data.absolute(config.test_data),
        schema=data.absolute(config.schema),
        model=name,
        device=str(device),
        batch_size=config.batch_size and min(config.batch_size, len(train)),
        micro_batch_size=config.micro_batch_size
        or (512 if small else 16 if pretrained and shape else 64),
        **taught,
    )
    fresh: Callable[[int], Classifier] = functools.partial(build_model, config, shape, len(classes))
    sharded = getattr(config, "shard", False)
    if module is None and sharded:
        with deferring():
            on_host = dataclasses.replace(config, device="cpu")
            classifier = build_model(on_host, shape, len(classes), config.seed)
    elif module is None:
        classifier = fresh(config.seed)
    elif any(p.is_meta for p in module.parameters()):
        raise ValueError(
            "the model is on the meta device, so it has no weights: name the function that builds "
            "it, as model='MODULE:FUNCTION', and shard will keep it from ever being whole"
        )
    else:
        classifier = Classifier(module if sharded else module.to(device))
    if not any(p.requires_grad for p in classifier.module.parameters()):
        raise ValueError(f"model {name} has no trainable parameter")
    tasks = {
        key: make_task(classifier, part, classes, config, fresh) for key, part in splits.items()
    }
    if not sharded or any(map(nn.parameter.is_lazy, classifier.module.parameters())):
        with seeded(config.seed):  # a lazy module draws its weights here
            try_out(tasks["test"], name)
    task = tasks.pop("train")
    if module is not None and not sharded:
        task.fresh = _copier(module)
    task.teacher = None if teacher is None else Classifier(teacher.to(device))
    config = config._method_class().complete(config, len(train), pretrained)
    spread(task, config, ranks)
    if sharded:
        try_out(tasks["test"], name)
    return Setup(config, task, tasks, _facts(splits, classes), train.fingerprint())


def spread(task: BaseTask, config: Any, ranks: Ranks) -> None:
    """Has the ranks train on `task` together, from the first one's weights."""
    task.ranks = ranks
    ranks.require_same({"model": [p.shape for p in task.module.parameters()]})
    if getattr(config, "shard", False):
        sharding.shard(task.module, torch.device(config.device), ranks)
    else:
        ranks.copy_first_([*task.module.parameters(), *task.module.buffers()])


def make_optimizer(config: Any, module: nn.Module) -> torch.optim.Optimizer:
    parameters = [p for p in module.parameters() if p.requires_grad]
    if config.optimizer == "sgd":
        return torch.optim.SGD(
            parameters, config.lr, config.momentum, weight_decay=config.weight_decay
        )
    return torch.optim.AdamW(
        parameters,
        config.lr,
        (config.momentum, config.beta2),
        weight_decay=config.weight_decay,
        fused=True,
    )
