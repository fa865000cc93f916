"""Chats and texts, from their files to their tasks."""

import dataclasses
import itertools
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from ..data import corpus, overlap, reading
from ..data.corpus import Corpus, Framed
from ..data.examples import Examples, UnitCodes
from ..data.ids import number_units
from ..data.manifest import Manifest
from ..data.source import Options
from ..data.statistics import Statistics
from ..data.tables import files
from ..data.tables.cells import normal
from ..dp.packed import PackedModel
from ..models import language
from ..models.chat_format import ChatFormat
from ..runtime.deferred import deferring
from ..runtime.ranks import ALONE, Ranks
from ..tasks.language import Language
from .config import LORA_RANK, AnyTaskConfig, LanguageConfig, TrainConfig
from .labelled import TEST_SHARE, stated
from .preparation import PreparedData
from .settings import ModelSettings, PrivacySettings, resolve
from .setup import Given, Reader, data_paths
from .trainer import seeded

Config = TypeVar("Config", bound=LanguageConfig)
FOR_CLASSIFIERS = ("augment", "class_weights", "label_smoothing")


def _is_labelled(framed: Framed, manifest: Manifest) -> bool:
    """Whether the records have labels. Without a header most units must agree, and a share between
    the two answers is refused, so that no single unit can change the task."""
    if framed.header is not None:
        return TrainConfig.label in framed.header
    has, owners = [TrainConfig.label in own for own in framed.fields], np.arange(len(framed.fields))
    if manifest.unit and has:
        owners = UnitCodes.of(
            number_units(own.get(normal(manifest.unit)) for own in framed.fields)
        ).codes
    share = (np.bincount(owners, has) / np.bincount(owners)).mean() if has else 0
    if 0.25 <= share <= 0.5:
        raise ValueError(f"{framed.where}: some records have a label and some none: give --task")
    return share > 0.5


def is_language(config: TrainConfig, given: Given, earlier: Manifest | None) -> bool:
    """Whether to train a language model: the task says so, or a causal model gets unlabelled
    data."""
    manifest = earlier or stated(config)
    if manifest.task or manifest.classes or manifest.target_range:
        return manifest.task == "language"
    if manifest.label != TrainConfig.label or not str(config.model).startswith("hf:"):
        return False
    if given.data is None:
        path = Path(config.data).expanduser()
        tables = reading.table_files(path) if path.is_dir() else [path] * path.exists()
        records = bool(tables) and files.suffix(tables[0]) in files.SUFFIXES
    else:  # a list of dicts or a datasets.Dataset, but no pairs of inputs and labels
        dicts = isinstance(given.data, list) and any(isinstance(own, dict) for own in given.data)
        records = dicts or reading.is_table(given.data) or hasattr(given.data, "column_names")
    if not records or given.model is not None or not language.is_causal(str(config.model)):
        return False
    data = config.data if given.data is None else given.data
    options = Options(text_column=config.text_column)
    framed = corpus.frame(data, "data", manifest, options, [TrainConfig.label])[0]
    return not _is_labelled(framed, manifest)


class Written(Reader[Config, Language]):
    def __init__(
        self, config: Config, given: Given, earlier: Manifest | None = None, ranks: Ranks = ALONE
    ) -> None:
        if given.model is not None or not str(config.model).startswith("hf:"):
            raise ValueError("the task language needs --model hf:NAME, or hf:FOLDER for your own")
        if given.teacher is not None or given.units is not None:
            raise ValueError(
                "the task language takes no teacher and no units argument: name the column of "
                "ids with unit"
            )
        if unsuited := [name for name in FOR_CLASSIFIERS if vars(config).get(name)]:
            raise ValueError(f"{unsuited[0]} does not apply to the task language")
        if resolve(PrivacySettings, config).wants_epsilon:
            raise ValueError(
                "pdsgd gives a language model no ε: leave out threshold_epsilon, or train dpsgd"
            )
        if earlier and config.unit and config.unit != earlier.unit:
            raise ValueError(f"the run's unit is {earlier.unit or 'the row'}, and cannot change")
        self.config, self._given, self._ranks = config, given, ranks
        self.declared = manifest = earlier or stated(config).but(task="language", label=None)
        self._format = language.chat_format(str(config.model), config.max_tokens)
        self._format.cuts_texts = manifest.revision > 0
        apart = Options(text_column=config.text_column)
        strict = self.privacy.is_private and manifest.revision > 0
        own = dataclasses.replace(apart, training=True, strict=strict)
        data = config.data if given.data is None else given.data
        train, test = corpus.frame(data, "data", manifest, own)
        if (data := config.test_data if given.test_data is None else given.test_data) is not None:
            whole, part = corpus.frame(data, "test_data", manifest, apart)
            test = part or whole
        self._train = Corpus.of(train, manifest, own, self._format.example)
        self._test = (
            None if test is None else Corpus.of(test, manifest, apart, self._format.example)
        )
        self.test_share = TEST_SHARE if test is None else 0.0

    def with_size(self, statistics: Statistics) -> Manifest:
        return self._train.with_size(self.declared, statistics, 1)

    def refuse_shared_people(self) -> None:
        assert self._test is not None
        self._train.refuse_shared_people(self._test, self.declared)

    def refuse_copies(self, train: Examples) -> None:
        if train.units is None:
            overlap.refuse_copies(train)

    def parse(self, manifest: Manifest) -> tuple[Examples, Examples | None]:
        train = self._train.examples(manifest)
        test = None if self._test is None else self._test.examples(manifest)
        self.problems = train.problems + (test.problems if test else [])
        self._train.warn(manifest)
        return train, test

    def tasks(
        self, splits: dict[str, Examples], prepared: PreparedData, size: int
    ) -> dict[str, Language]:
        config, given = self.config, self._given
        asked = resolve(ModelSettings, config)
        sharded, device = asked.shard, torch.device(asked.device)
        if asked.finetune == "head":
            raise ValueError("a language model has no new head to train: use finetune lora or full")
        usual = 0 if sharded or asked.finetune == "full" else LORA_RANK
        rank = usual if config.lora_rank is None else config.lora_rank
        if asked.quantize and not rank:
            raise ValueError("quantized weights are frozen: leave out quantize, or train LoRA")
        with seeded(config.seed), deferring(sharded):
            model = language.load(asked.model, rank, asked.quantize, asked.device, asked.bfloat16)
        if not asked.quantize and hasattr(model.config, "quantization_config"):
            raise ValueError(
                f"model {asked.model} is stored quantized: pass --quantize nf4 if it is "
                "bitsandbytes' 4 bits, or else name the original model"
            )
        model = model if sharded else model.to(device)
        fitting = language.tokens_that_fit(model, device, self._ranks.size if sharded else 1)
        if isinstance(config, AnyTaskConfig):
            config = dataclasses.replace(config, finetune="lora" if rank else "full")
        self.config = config = dataclasses.replace(
            config,
            task="language",
            **data_paths(config, given),
            unit=prepared.manifest.unit,
            lora_rank=rank,
            max_tokens=self._format.max_tokens,
            micro_batch_size=config.micro_batch_size or (32 if device.type == "cpu" else 256),
            micro_batch_tokens=config.micro_batch_tokens or int(self._ranks.table(fitting).min()),
        )
        packer = None if sharded else packer_for(model, config)
        return {
            name: make_task(model, self._format, part, config, packer)
            for name, part in splits.items()
        }

    def placed(self, tasks: dict[str, Language]) -> None:
        if (packer := tasks["test"].packer) and (obstacle := packer.obstacle()):
            self.notices = [f"The model's rows stay padded, since {obstacle}."]
        tasks["test"].untrained = tasks["test"].outputs()


def packer_for(model: Any, config: LanguageConfig) -> PackedModel:
    settings = resolve(ModelSettings, config)
    sizes = settings.micro_batch_tokens, settings.max_tokens
    return PackedModel(model, *sizes, bfloat16=settings.bfloat16)


def make_task(
    model: Any,
    form: ChatFormat,
    examples: Examples,
    config: LanguageConfig,
    packer: PackedModel | None = None,
) -> Language:
    settings = resolve(ModelSettings, config)
    pieces = [form.pieces(example) for example in examples.x]
    records = np.arange(len(pieces)).repeat([*map(len, pieces)])
    return Language(
        model,
        form,
        np.fromiter(itertools.chain.from_iterable(pieces), object, len(records)),
        settings.micro_batch_tokens,
        bfloat16=settings.bfloat16,
        micro_batch_size=settings.micro_batch_size,
        units=None if examples.units is None else UnitCodes.of(examples.units).codes[records],
        records=records if len(records) > len(pieces) else None,
        pretrained=True,
        packer=packer,
    )
