"""Images with captions, from their files to their tasks."""

import copy
import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from .. import models
from ..data import overlap, pairs, people, reading
from ..data.manifest import Manifest
from ..data.pairs import Pairs
from ..data.pairs.batches import Loader
from ..data.statistics import Statistics
from ..dp.fsdp import sharding
from ..models import imported, language, own_encoder, tokenizers
from ..models.bridged import PROMPT, BridgedCaptioner
from ..models.probe import Probe
from ..models.vision import SIZES, Captioner, CrossAutoencoder, MaskedAutoencoder
from ..ops._dispatch import choose_device
from ..runtime.deferred import deferring
from ..runtime.ranks import ALONE, Ranks
from ..tasks import caption_tests
from ..tasks.bridged import BridgedCaptioning
from ..tasks.caption import Captioning
from ..tasks.vision import MOST_SCORED, Reconstruction, VisionTask
from .config import FROM_PYTHON, VisionConfig
from .preparation import PreparedData
from .run_folder import RunFolder
from .settings import ModelSettings, resolve
from .setup import Given, Reader, data_paths, declared
from .trainer import seeded

Config = TypeVar("Config", bound=VisionConfig)
SMALL = ("micro", "mini")
MICRO_BATCHES = {"micro": 128, "mini": 64, "bridged": 32}
ENCODER, LANGUAGE_MODEL = "hf:facebook/dinov2-small", "hf:distilbert/distilgpt2"


def _bridge_settings(asked: ModelSettings) -> dict[str, Any]:
    cache = asked.feature_cache
    return {
        "encoder": asked.encoder or ENCODER,
        "language_model": asked.language_model or LANGUAGE_MODEL,
        "init": "random",
        "resolution": asked.resolution or 224,
        "max_tokens": asked.max_tokens or 40,
        "feature_cache": cache and str(Path(cache).expanduser().absolute()),
    }


class Captioned(Reader[Config, VisionTask]):
    """Reads images with captions. With several ranks as `holders`, the model is sharded over them,
    and all run the same batches."""

    def __init__(
        self, config: Config, given: Given, ranks: Ranks = ALONE, holders: Ranks = ALONE
    ) -> None:
        if given.teacher is not None or given.units is not None:
            raise ValueError(f"{config.method} takes no teacher and no units")
        if given.model is not None and config.method != "dpcap":
            raise ValueError(
                f"{config.method} builds its own model: see the settings model and init"
            )
        if given.model is not None:
            config = dataclasses.replace(config, encoder=FROM_PYTHON)  # type: ignore[call-arg]
        cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        busy = torch.get_num_threads() if choose_device(config.device).type == "cpu" else 1
        workers = min(8, max(0, cores - busy)) if config.workers is None else config.workers
        self.config, self._given = dataclasses.replace(config, workers=workers), given
        self.declared = declared(config).given(images=reading.absolute(config.images))
        self._holders, self._captioned = holders, config.method == "dpcap"

        def read(own: Any, name: str, source: str) -> Pairs:
            if own is not None:
                return pairs.given(own, name, workers)
            return pairs.read(
                source, self.declared, workers, captioned=self._captioned, ranks=ranks
            )

        self._train, self._test = read(given.data, "data", config.data), None
        if given.test_data is not None or config.test_data:
            test = read(given.test_data, "test_data", config.test_data or "")
            self._test = type(test)(len(test), "test") if test.generated else test  # type: ignore[call-arg]
        self.test_share = config.test_share if self._test is None else 0.0
        self.is_public = self._train.generated

    def with_size(self, statistics: Statistics) -> Manifest:
        count = len(self._train)
        if statistics.noised:
            count = max(2, round(statistics.total(np.ones((count, 1), bool), None, 1, 1)[0]))
        return self.declared.but(size=count, rows=count)

    def learn(self, manifest: Manifest, statistics: Statistics) -> Manifest:
        if statistics.noised:
            names = people.undecided(self._train.id_columns, manifest.columns)
            people.refuse_undecided(self.config.data, names, takes_unit=False)
        # Its draws would follow the public seed, and one more image would shift the others'.
        if statistics.noised and self._given.data is not None and self._train.is_random():
            raise ValueError(
                "data gives other pixels or captions each time that it is read, and the random "
                "numbers behind them are not secret. Leave out its random transforms and pass "
                "augment=True, and give each image with all its captions"
            )
        return manifest

    def refuse_shared_people(self) -> None:
        assert self._test is not None
        theirs = self._test.id_columns
        people.refuse_shared(self._train.id_columns, theirs, self.declared.columns)

    def refuse_shared_records(self, kept: Sequence[Pairs], test: Pairs) -> None:
        *ours, theirs = (part.seeds(np.arange(len(part))) for part in (*kept, test))
        overlap.refuse_shared_records(np.concatenate(ours), theirs, images=True)

    def parse(self, manifest: Manifest) -> tuple[Pairs, Pairs | None]:
        return self._train, self._test

    def _settled(self, size: int) -> Config:
        config, given = self.config, self._given
        small = self.is_public or size < 200_000
        name: str = config.model or ("micro" if small else "mini" if size < 2_000_000 else "tiny")
        more: dict[str, Any] = {"model": name}
        asked = resolve(ModelSettings, config)
        if asked.is_bridged:
            name, more = "bridged", _bridge_settings(asked)
        elif self._captioned:
            tokenizer = asked.tokenizer or ("bytes" if name in SMALL else "bert")
            more["tokenizer"] = (
                tokenizer if tokenizer in ("bytes", "bert") else reading.absolute(tokenizer)
            )
            more["max_tokens"] = asked.max_tokens or (65 if tokenizer == "bytes" else 40)
        if asked.has_own_encoder:
            more["init"] = "random"  # the synthetic pre-training is for our own ViT
        elif asked.resolution and not asked.is_bridged:
            raise ValueError("resolution needs encoder or language_model")
        if asked.init not in ("synthetic", "random"):
            more["init"] = reading.absolute(asked.init)
        return dataclasses.replace(
            config,
            micro_batch_size=config.micro_batch_size or MICRO_BATCHES.get(name, 16),
            images=self.declared.images,
            **data_paths(config, given, _located),
            **more,
        )

    def tasks(
        self, splits: dict[str, Pairs], prepared: PreparedData, size: int
    ) -> dict[str, VisionTask]:
        for name, part in splits.items():
            if len(problems := part.problems(self._captioned)) == len(part):
                raise ValueError(f"no {name} image can be used; {': '.join(problems[0])}")
        config = self.config = self._settled(size)
        sharded = resolve(ModelSettings, config).shard
        encoder = self._given.model
        if sharded:
            train = make_task(config, splits["train"], deferred=True)
        else:
            train = placed_task(config, splits["train"], self._holders, encoder)
        initial = None if encoder is None else copy.deepcopy(encoder).cpu()
        if train.probe:
            train.probe.ranks = self.ranks
            train = train.on(train.loader)
        if self._captioned and not self.is_public and not caption_tests.has_cider():
            self.notices = ["There will be no CIDEr score: pip install 'privkernels[captions]'."]
        tasks = {"train": train}
        for name, part in list(splits.items())[1:]:
            if noised := prepared.cost is not None and name in self.shares():
                # Taking the first ones would let one more image displace another.
                share = MOST_SCORED / ((prepared.manifest.size or 1) * self.shares()[name])
                part = part.hold_out(share, f"scored {prepared.split}")[1]
            tasks[name] = on_images(train, part, config)
            tasks[name].most_scored = None if noised else MOST_SCORED

        def untrained(test: VisionTask) -> VisionTask:
            holders = train.ranks if sharded else ALONE
            fresh = placed_task(config, test.loader.pairs, holders, initial)
            return dataclasses.replace(test, model=fresh.model)

        tasks["test"].untrained = untrained
        return tasks


def _own_encoder(settings: ModelSettings, side: int, given: nn.Module | None) -> nn.Module:
    if given is not None:
        return given
    if settings.encoder == FROM_PYTHON:
        raise ValueError(
            "the run's encoder was given in Python: pass such a module as model=, or name its "
            "function with --model"
        )
    return imported.build(settings.encoder, (3, side, side), 0)


def make_task(
    config: VisionConfig, images: Pairs, encoder: nn.Module | None = None, *, deferred: bool = False
) -> VisionTask:
    """A task with an untrained model, on the CPU, or without values yet if `deferred` for sharding.
    `encoder` is a module that was given in Python."""
    model = resolve(ModelSettings, config)
    shared: dict[str, Any] = {
        "bfloat16": model.bfloat16,
        "micro_batch_size": model.micro_batch_size,
    }
    if model.is_bridged:
        return _bridged_task(model, images, config.workers or 0, shared, encoder)
    size = SIZES[model.model]
    size = dataclasses.replace(size, side=model.resolution or size.side)
    loader = Loader(images, size.side, config.workers or 0, config.augment)
    with seeded(config.seed), deferring(deferred):
        if config.method == "dpcap":
            tokenizer = tokenizers.load(model.tokenizer, model.max_tokens)
            sizes, build = (size, tokenizer.size, tokenizer.limit), own_encoder.OwnCaptioner
            captioner = (
                build(_own_encoder(model, size.side, encoder), *sizes)
                if model.has_own_encoder
                else Captioner(*sizes)
            )
            return Captioning(captioner, loader, tokenizer, **shared)
        kind = CrossAutoencoder if model.decoder == "dpcap" else MaskedAutoencoder
        return Reconstruction(kind(size), loader, **shared)


def _bridged_task(
    settings: ModelSettings,
    images: Pairs,
    workers: int,
    shared: dict[str, Any],
    given: nn.Module | None,
) -> BridgedCaptioning:
    name, side = settings.language_model, settings.resolution
    if not language.is_causal(name):
        raise ValueError(f"language_model must be one that writes, as GPT-2 does, not {name}")
    tokenizer = tokenizers.load(name, settings.max_tokens, " ")
    own = RunFolder(settings.out).features if settings.out else None
    with seeded(settings.seed):
        if settings.has_own_encoder:
            body = own_encoder.frozen_body(_own_encoder(settings, side, given), side)
        else:
            body = models.build(settings.encoder, (3, side, side), 2, resolution=side)
        body.module.to(settings.device)
        cache = Path(settings.feature_cache) if settings.feature_cache else own
        encoder = Probe.on(body, bfloat16=settings.bfloat16, cache=cache)
        writer = language.load(name, settings.lora_rank)
    if not settings.lora_rank:
        writer.requires_grad_(False)
    prompt = [tokenizer.start, *tokenizer.encode([PROMPT])[0]]
    if (most := language.context(writer.config)) and len(prompt) + tokenizer.limit > most:
        raise ValueError(f"max_tokens must be at most {most - len(prompt)} for {name}")
    if max(tokenizer.start, tokenizer.end) >= writer.config.get_text_config().vocab_size:
        raise ValueError(f"{name} has no token that ends a text")
    model = BridgedCaptioner(encoder, writer, prompt)
    if settings.bfloat16:
        model.narrow_frozen()
    loader = Loader(images, encoder.resolution, workers, augment=False)
    return BridgedCaptioning(model, loader, tokenizer, encoder, **shared)


def placed_task(
    config: VisionConfig, images: Pairs, holders: Ranks, encoder: nn.Module | None = None
) -> VisionTask:
    task = make_task(config, images, encoder, deferred=holders.size > 1)
    if holders.size > 1:
        sharding.shard(task.model, choose_device(config.device), holders)
    else:
        task.model.to(config.device)
    return task


def on_images(task: VisionTask, images: Pairs, config: VisionConfig) -> VisionTask:
    return task.on(Loader(images, task.side, config.workers or 0, augment=False))


def _located(source: str) -> str:
    """A pattern of shards is a path too, though it does not exist."""
    generated = source.partition(":")[0] in pairs.GENERATED
    return source if generated else str(Path(source).expanduser().resolve())
