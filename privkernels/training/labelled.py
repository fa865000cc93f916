"""Labelled data, from its files to its tasks."""

import dataclasses
import functools
import math
from collections.abc import Sequence, Sized
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset

from .. import models
from ..data import overlap, reading
from ..data.augment import resized
from ..data.examples import Examples
from ..data.lazy import Lazy
from ..data.manifest import MOST_CLASSES, Manifest
from ..data.source import Arrays, Options, Source, lacks_target
from ..data.statistics import Statistics
from ..data.tables import features
from ..data.tabular import Tabular
from ..dp.mechanism.records import refuse_repeats
from ..models.classifier import Classifier, Shape
from ..models.probe import NoHead, Probe
from ..models.split import SplitModel
from ..runtime.deferred import deferring
from ..tasks.supervised import Supervised
from .classifiers import (
    MAX_TOKENS,
    build_model,
    choose_layout,
    copier,
    make_task,
    try_out,
    with_link,
)
from .config import (
    FROM_PYTHON,
    LORA_RANK,
    AnyTaskConfig,
    DistillationConfig,
    LanguageConfig,
    StudentConfig,
    TrainConfig,
)
from .preparation import PreparedData
from .run_folder import RunFolder
from .settings import DataSettings, ModelSettings, resolve
from .setup import Given, Reader, data_paths, declared
from .trainer import seeded

Config = TypeVar("Config", bound=TrainConfig)
TEST_SHARE = 0.2
SIDE, PRETRAINED_SIDE = 32, 128  # of a folder's images


def _with_teachers_rules(manifest: Manifest, teacher: Path) -> Manifest:
    """Adopts the teacher's classes and column rules, so that both models read a record alike.

    Learning them again under noise would give other values. The teacher's cost no further ε: like
    its weights, they are public or already charged.
    """
    theirs = PreparedData.published(RunFolder(teacher).read_config()).manifest
    if theirs.task != "classify" or not theirs.version:
        return manifest
    if not manifest.classes:
        manifest = manifest.but(classes=theirs.classes, class_names=theirs.class_names)
    borrowed = frozenset(theirs.columns.keys() - manifest.columns.keys())
    return manifest.but(columns=theirs.columns | manifest.columns, borrowed=borrowed)


def manifest_of(config: TrainConfig) -> Manifest:
    found = stated(config)
    return found.but(task=found.task or (None if config.any_task else "classify"))


def stated(config: TrainConfig) -> Manifest:
    """The manifest that the schema and the settings declare, before any data is read."""
    found = declared(config)
    if isinstance(config, StudentConfig) and config.is_private and config.teacher:
        teacher = Path(config.teacher).expanduser()
        found = _with_teachers_rules(found, teacher) if teacher.is_dir() else found
    label = found.label if found.label and config.label == TrainConfig.label else config.label
    found = found.given(
        label=label, task=config.task, unit=config.unit, decimal=config.decimal, dates=config.dates
    )
    if found.task == "language":
        if not isinstance(config, LanguageConfig):
            raise ValueError("only plain, dpsgd and pdsgd take the task language: use one of them")
    elif not config.any_task and found.task not in (None, "classify"):
        raise ValueError(f"only plain and dpsgd take the task {found.task}: use one of them")
    if found.unit and not config.learns_columns:
        raise ValueError(
            "pdsgd protects single records, so it takes no unit: use dpsgd to protect people"
        )
    return found


class Labelled(Reader[Config, Supervised]):
    def __init__(self, config: Config, given: Given, earlier: Manifest | None = None) -> None:
        pretrained = given.model is None and models.is_pretrained(config.model or "")
        side = config.image_size or (PRETRAINED_SIDE if pretrained else SIDE)
        self.config = config = dataclasses.replace(
            config,
            image_size=side,
            resolution=config.image_size if config.resolution is None else config.resolution,
        )
        self._given, self._bounded = given, self.privacy.wants_epsilon
        self._data = resolve(DataSettings, config)
        self.exact_size = self._data.exact_hold_out
        if given.teacher is not None and not isinstance(config, DistillationConfig):
            raise ValueError(f"the method {config.method} takes no teacher")
        if given.units is not None and (given.data is None or not config.learns_columns):
            raise ValueError(
                "units goes with data that is given in Python, and not with pdsgd. For a file, "
                "name the column of ids with unit, and to protect people use dpsgd"
            )
        by_unit = config.unit or given.units is not None
        if earlier and by_unit and (config.unit or earlier.unit or "unit") != earlier.unit:
            raise ValueError(f"the run's unit is {earlier.unit or 'the row'}, and cannot change")
        self.is_public = given.data is None and config.data in reading.BUILT_IN
        self._options = Options(
            training=earlier is None,
            strict=self.privacy.has_guarantee and (earlier is None or earlier.revision > 0),
            takes_unit=config.learns_columns,
            image_size=side,
            text_column=config.text_column,
            text_model=config.model == "words" or str(config.model).startswith("hf:"),
        )
        if given.teacher is not None:
            self.config = config = dataclasses.replace(config, teacher=FROM_PYTHON)  # type: ignore[call-arg]
        manifest, self._test = earlier or manifest_of(config), None
        self._asked = manifest  # before the header adds its rules
        if given.data is None:
            self._train, self._test = reading.read(config.data, manifest, self._options)
        elif isinstance(given.data, Source):
            self._train = given.data
        else:
            self._train = reading.given(given.data, "data", manifest, self._options, given.units)
        self.declared = self._train.declared
        if self._bounded and self._train.names_own_columns and not features.used(self.declared):
            raise ValueError(
                f"{self._train.where} has no header, so one record's keys would be published as "
                "the column names: for an ε, declare the columns in --schema"
            )
        if given.units is not None:
            self.declared = self.declared.but(unit=self.declared.unit or "unit")
        if manifest.unit and self._train.ids is None:
            raise ValueError(
                f"the run protects each {manifest.unit}, so it needs those ids again: pass the "
                "same units as when it began"
            )
        if given.test_data is not None or config.test_data:
            self._test = self._test_data(self.declared)
        self.test_share = 0.0 if self._test is not None else TEST_SHARE

    def _test_data(self, manifest: Manifest) -> Source:
        options = Options(image_size=self._options.image_size)
        if self._given.test_data is not None:
            return reading.given(self._given.test_data, "test_data", manifest, options)
        whole, part = reading.read(self.config.test_data or "", manifest, options)
        return whole if part is None else part

    def with_size(self, statistics: Statistics) -> Manifest:
        found = self._train.with_size(self.declared, statistics, 1)
        records = len(self._train) + len(self._train.problems)
        return found.but(size=records, rows=records) if self.exact_size else found

    def questions(self) -> int | None:
        columns = self._train.questions(self.declared)
        return columns if columns or lacks_target(self.declared) else None

    def _width(self) -> int:
        """The number of outputs of a model that was given in Python, or else 2."""
        module, train = self._given.model, self._train
        if module is None or not isinstance(train, Arrays):
            return 2
        classifier = Classifier(module.eval())
        with torch.no_grad(), seeded(self.config.seed):
            return module(classifier.inputs(classifier.made_up(train.x))).shape[-1]

    def learn(self, manifest: Manifest, statistics: Statistics) -> Manifest:
        columns = self.config.learns_columns and not (statistics.noised and not self.questions())
        # A model or a teacher from elsewhere may have an output for each index, used or not.
        foreign = models.is_imported(self.config.model or "") or vars(self.config).get("teacher")
        unknown = (foreign or self._given.teacher is not None) and not statistics.noised
        width = (lambda: MOST_CLASSES) if unknown else self._width
        found = self._train.learn(
            manifest, statistics, columns=columns, test=self._test, spare=width
        )
        if (
            self.config.any_task
            and self._given.model is None
            and self.config.model in (None, "table")
        ):
            ranged = self.declared.columns.items()
            gridded = {
                k: features.with_even_knots(v, found.size or 0) for k, v in ranged if "range" in v
            }
            found = found.but(columns=found.columns | gridded)
        if not self._train.patient:
            self._train.warn(found)
        # The manifest is published. Exact shares, or a class's commonest spelling, would give a
        # replaced record's label away.
        if self._bounded:
            found = found.but(class_names=self.declared.class_names)
        return found if self.config.learns_columns else found.but(class_shares=None)

    def refuse_shared_people(self) -> None:
        assert self._test is not None
        self._train.refuse_shared_people(self._test, self._asked)

    def refuse_shared_records(self, kept: Sequence[Examples], test: Examples) -> None:
        super().refuse_shared_records(kept, test)
        overlap.refuse_rounded_records(kept, test)

    def refuse_copies(self, train: Examples) -> None:
        if train.units is None:
            data = self._given.data
            indexed = isinstance(data, Sized) and not isinstance(data, IterableDataset)
            if indexed and isinstance(data, Dataset):
                refuse_repeats(data, None)
            overlap.refuse_copies(train)

    def split(self, prepared: PreparedData) -> dict[str, Examples]:
        if not self.exact_size:
            return super().split(prepared)
        (train, test), seed = self.parse(prepared.manifest), self.config.seed
        blanks, splits = len(train.problems), {} if test is None else {"test": test}
        records = len(train) + blanks
        for name, share in list(self.shares().items())[1:]:
            count = max(1, round(share * records))
            if count >= len(train):
                raise ValueError("the data has too few usable records: the train split is empty")
            train, splits[name] = train.hold_out_exactly(count, f"{name} {seed}")
        return {"train": train.with_blanks(blanks), **splits}

    def parse(self, manifest: Manifest) -> tuple[Examples, Examples | None]:
        train = self._train.examples(manifest)
        test = None if self._test is None else self._test.examples(manifest)
        self.problems = train.problems + (test.problems if test else [])
        if isinstance(self._train, Tabular) and train.kind != "text":
            self.row_digests = self._train.row_digests(manifest)
        del self._train, self._test
        return sized(train, self.config), test and sized(test, self.config)

    def _finetuning(self, name: str, size: int, redrawn: bool) -> dict[str, Any]:
        """The settings for fine-tuning. `redrawn` means that the data set applies random
        transforms, so its features cannot be cached."""
        config, rank = self.config, self.config.lora_rank
        if not isinstance(config, AnyTaskConfig):
            return {"lora_rank": rank or 0}
        way, pretrained = config.finetune, models.is_pretrained(name)
        if way == "head" and not (pretrained or name == "scattering"):
            raise ValueError("finetune head needs the model hf:NAME, timm:NAME or scattering")
        if not way and rank is None and (pretrained or name == "scattering"):
            usual = config._default_finetune(size)
            if usual and not (redrawn and usual == "head"):
                way = usual if pretrained else "head"  # type: ignore[assignment]
        pooling = config.pooling or ("mean" if way in ("head", "lora") else "own")
        way = way or ("lora" if rank else "full")
        return {
            "finetune": way,
            "pooling": pooling,
            "lora_rank": (rank or LORA_RANK) * (way == "lora"),
        }

    def _settled(self, train: Examples, manifest: Manifest, size: int) -> Config:
        config, given, shape = self.config, self._given, train.x.shape[1:]
        redrawn = isinstance(train.x, Lazy) and train.x.random
        usual = "table" if manifest.columns and shape and config.any_task else None
        own = None if redrawn and config.any_task else config._default_model(shape)
        name = config.model or own or usual or models.default_name(shape)
        name = name if given.model is None else FROM_PYTHON
        small = name in ("mlp", "cnn", "words", "table", "linear") and math.prod(shape) <= 4096
        most = 512 if small else 16 if models.is_pretrained(name) and shape else 64
        others = self._finetuning(name, size, redrawn)
        most = 512 if others.get("finetune") == "head" else most
        if cache := self._data.feature_cache:
            others["feature_cache"] = str(Path(cache).expanduser().absolute())
        resolution = config.resolution
        if resolution is None and models.is_pretrained(name) and len(shape) == 3:
            # timm's models of any size are convolutional. Transformers lose more on few patches.
            resolution = min(224, (4 if name.startswith("timm:") else 6) * max(shape[1:]))
        settled = dataclasses.replace(
            config,
            **data_paths(config, given),
            model=name,
            resolution=resolution or 0,
            max_tokens=config.max_tokens or MAX_TOKENS,
            unit=manifest.unit if given.units is None else None,
            micro_batch_size=config.micro_batch_size
            or (4096 if name == "table" and small else most),
            **others,
        )
        if isinstance(given.model, SplitModel):
            settled = settled._for_split_model(given.model.link_bits)
        return settled._for_examples(shape)

    def _classifier(self, shape: Shape, manifest: Manifest) -> Classifier:
        model, module = self._model, self._given.model
        if module is None:
            with deferring(model.shard):
                place = dataclasses.replace(model, device="cpu") if model.shard else model
                return build_model(place, shape, manifest, model.seed)
        if any(p.is_meta for p in module.parameters()):
            raise ValueError(
                "the model is on the meta device, so it has no weights: name the function that "
                "builds it, as model='MODULE:FUNCTION'. With shard=True, no process then holds "
                "all of it"
            )
        classifier = Classifier(module if model.shard else module.to(model.device))
        return with_link(classifier, shape, model, model.seed)

    def tasks(
        self, splits: dict[str, Examples], prepared: PreparedData, size: int
    ) -> dict[str, Supervised]:
        config, asked = self.config, resolve(ModelSettings, self.config)
        try:
            tasks = self._tasks(splits, prepared, size)
        except NoHead:
            if asked.finetune:
                raise
            self.config = dataclasses.replace(config, finetune="full")  # type: ignore[call-arg]
            tasks = self._tasks(splits, prepared, size)
        self.notices = [] if asked.finetune else _choices(self._model, tasks["train"].classifier)
        return tasks

    def _tasks(
        self, splits: dict[str, Examples], prepared: PreparedData, size: int
    ) -> dict[str, Supervised]:
        manifest, train, given = prepared.manifest, splits["train"], self._given
        shape = train.x.shape[1:]
        for examples in splits.values():
            check_like(examples, shape, train.x.dtype.name)
        if self.config.augment and train.kind != "image":
            raise ValueError("augment applies to images only")
        config = self.config = self._settled(train, manifest, size)
        model = self._model = resolve(ModelSettings, config)
        classifier = self._classifier(shape, manifest)
        if isinstance(classifier, Probe):
            classifier.ranks = self.ranks
        if not any(p.requires_grad for p in classifier.module.parameters()):
            raise ValueError(f"model {config.model} has no trainable parameter")
        fresh = functools.partial(build_model, model, shape, manifest)
        tasks = {
            k: make_task(classifier, part, manifest, self._data, model, fresh)
            for k, part in splits.items()
        }
        if not model.shard or any(map(nn.parameter.is_lazy, classifier.module.parameters())):
            with seeded(config.seed):  # a lazy module draws its weights here
                try_out(tasks["test"], config.model)
        if not model.shard:
            choose_layout(tasks["train"])
        if given.model is not None and not model.shard:
            tasks["train"].fresh = copier(classifier.module)
        if given.teacher is not None:
            tasks["train"].teacher = Classifier(given.teacher.to(config.device))
        return tasks

    def placed(self, tasks: dict[str, Supervised]) -> None:
        if self._model.shard:
            try_out(tasks["test"], self.config.model)

    def facts(self, train: Examples, manifest: Manifest) -> dict[str, Any]:
        optional = {"class_names": manifest.class_names, "columns": features.used(manifest)}
        return {
            "classes": manifest.classes or [],
            "input_shape": list(train.x.shape[1:]),
            "input_dtype": train.x.dtype.name,
            **{name: value for name, value in optional.items() if value},
        }


def _choices(model: ModelSettings, classifier: Classifier) -> list[str]:
    way = model.finetune
    if not way or not (way == "head" or models.is_pretrained(model.model)):
        return []
    trained = {
        "head": "a linear head on the frozen features",
        "lora": "LoRA adapters",
        "full": "all the weights",
    }
    side = f", at {classifier.resolution} pixels" if classifier.resolution else ""
    return [
        f"Training {trained[way]} of {model.model}{side}. "
        "--finetune head, lora or full overrides that."
    ]


def sized(examples: Examples, config: TrainConfig) -> Examples:
    """Resizes images to the run's resolution. A pretrained model resizes its input itself."""
    if (
        not config.resolution
        or examples.kind != "image"
        or models.is_pretrained(config.model or "")
    ):
        return examples
    return dataclasses.replace(examples, x=resized(examples.x, config.resolution))


def check_like(examples: Examples, shape: Shape, dtype: str) -> None:
    if (examples.x.shape[1:], examples.x.dtype.name) != (shape, dtype):
        raise ValueError(
            f"the held-out examples are {examples.x.dtype} of shape {examples.x.shape[1:]}, but "
            f"the training examples are {dtype} of shape {shape}: convert them to match"
        )
