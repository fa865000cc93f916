"""From settings to images, a model and its task."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import torch

from ... import data
from ..._deferred import deferring
from ..._ranks import ALONE, Ranks
from ...data import pairs
from ...data.pairs.batches import Loader
from ...dp import sharding
from ...models import tokenizers
from ...models.vision import SIZES, Captioner, CrossAutoencoder, MaskedAutoencoder
from ...ops._dispatch import choose_device
from ...training.config import FROM_PYTHON
from ...training.method import seeded
from ...training.setup import Setup, all_splits, spread
from . import DPCapConfig
from .tasks import Captioning, Reconstruction, VisionTask

SMALL = ("micro", "mini")


def read(
    source: str, config: Any, *, captioned: bool | None = None, ranks: Ranks = ALONE
) -> pairs.Pairs:
    captioned = isinstance(config, DPCapConfig) if captioned is None else captioned
    return pairs.read(source, config.images, config.workers or 0, captioned=captioned, ranks=ranks)


def split(
    config: Any, own_data: Any = None, own_test_data: Any = None, ranks: Ranks = ALONE
) -> dict[str, pairs.Pairs]:
    workers = config.workers or 0
    train = (
        read(config.data, config, ranks=ranks)
        if own_data is None
        else pairs.given(own_data, "data", workers)
    )
    if own_test_data is not None:
        test = pairs.given(own_test_data, "test_data", workers)
    elif config.test_data:
        test = read(config.test_data, config, ranks=ranks)
        test = type(test)(len(test), "test") if test.generated else test  # type: ignore[call-arg]
    else:
        train, test = train.hold_out(config.test_share, f"test {config.seed}")
    splits = all_splits(config, train, test)
    for name, part in splits.items():
        problems = part.problems(isinstance(config, DPCapConfig))
        if len(problems) == len(part):
            raise ValueError(f"no {name} image can be used; {': '.join(problems[0])}")
    return splits


def make_task(config: Any, images: pairs.Pairs, *, deferred: bool = False) -> VisionTask:
    """With an untrained model, on the CPU unless it is `deferred`, to be sharded."""
    size = SIZES[config.model]
    loader = Loader(images, size.side, config.workers or 0, config.augment)
    with seeded(config.seed), deferring(deferred):
        if config.method == "dpcap":
            tokenizer = tokenizers.load(config.tokenizer, config.max_tokens)
            model = Captioner(size, tokenizer.size, config.max_tokens)
            return Captioning(model, loader, tokenizer, bfloat16=config.bfloat16)
        kind = CrossAutoencoder if getattr(config, "decoder", "") == "dpcap" else MaskedAutoencoder
        return Reconstruction(kind(size), loader, bfloat16=config.bfloat16)


def unshared_task(config: Any, images: pairs.Pairs, holders: Ranks = ALONE) -> VisionTask:
    """On the device, for one process. Several `holders` shard the model, and all do that work."""
    task = make_task(config, images, deferred=holders.size > 1)
    if holders.size > 1:
        sharding.shard(task.model, torch.device(config.device), holders)
    else:
        task.model.to(config.device)
    return task


def on_images(task: VisionTask, images: pairs.Pairs, config: Any) -> Any:
    loader = Loader(images, task.model.size.side, config.workers or 0, augment=False)
    return dataclasses.replace(task, loader=loader, ranks=ALONE)


def _located(source: str | None) -> str | None:
    """A pattern of shards is a path too, though it does not exist."""
    if source is None or source.partition(":")[0] in pairs.GENERATED:
        return source
    return str(Path(source).expanduser().resolve())


def _filled(config: Any, records: int, generated: bool) -> Any:
    name = config.model or (
        "micro" if generated or records < 200_000 else "mini" if records < 2_000_000 else "tiny"
    )
    chosen: dict[str, Any] = {
        "model": name,
        "batch_size": config.batch_size and min(config.batch_size, records),
        "micro_batch_size": config.micro_batch_size or {"micro": 128, "mini": 64}.get(name, 16),
    }
    if isinstance(config, DPCapConfig):
        tokenizer = config.tokenizer or ("bytes" if name in SMALL else "bert")
        chosen["tokenizer"] = (
            tokenizer if tokenizer in ("bytes", "bert") else data.absolute(tokenizer)
        )
        chosen["max_tokens"] = config.max_tokens or (65 if tokenizer == "bytes" else 40)
    if getattr(config, "init", "random") not in ("synthetic", "random"):
        chosen["init"] = data.absolute(config.init)
    return dataclasses.replace(config, **chosen)


def prepare(
    config: Any,
    module: Any = None,
    own_data: Any = None,
    own_test_data: Any = None,
    teacher: Any = None,
    *,
    ranks: Ranks = ALONE,
    holders: Ranks = ALONE,
) -> Setup:
    if module is not None or teacher is not None:
        raise ValueError(f"{config.method} builds its own model: see the settings model and init")
    device = choose_device(config.device)
    cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    free = min(8, max(0, cores - (torch.get_num_threads() if device.type == "cpu" else 1)))
    config = dataclasses.replace(config, workers=free if config.workers is None else config.workers)
    splits = split(config, own_data, own_test_data, ranks)
    train = splits.pop("train")
    config = dataclasses.replace(
        _filled(config, len(train), train.generated),
        data=FROM_PYTHON if own_data is not None else _located(config.data),
        test_data=FROM_PYTHON if own_test_data is not None else _located(config.test_data),
        images=data.absolute(config.images),
        device=str(device),
    )
    config = config._method_class().complete(config, len(train), False)
    if getattr(config, "shard", False):
        task = make_task(config, train, deferred=True)
    else:
        task = unshared_task(config, train, holders)
    held_out = {name: on_images(task, part, config) for name, part in splits.items()}
    spread(task, config, ranks)
    return Setup(config, task, held_out, {}, train.fingerprint())
