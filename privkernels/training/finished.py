"""A finished run, opened again: its model, its recipe and its data."""

import copy
import dataclasses
import functools
import sys
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

from torch import nn

from .. import models
from ..data import reading
from ..data.examples import BLANK, Examples
from ..data.manifest import Manifest
from ..data.source import Options, Source
from ..data.tabular import Tabular
from ..dp import spending
from ..dp.accounting import Accountant
from ..dp.accounting.run_ledger import ledger_of
from ..models import imported, language
from ..models.chat_format import ChatFormat
from ..models.classifier import Classifier
from ..ops._dispatch import choose_device
from ..runtime import storage
from ..tasks.language import ADAPTER, MODEL
from ..tasks.supervised import Classify, Supervised
from . import trust
from .classifiers import build_model, make_task, with_link
from .config import FROM_PYTHON, AnyTaskConfig, RunConfig, TrainConfig
from .labelled import SIDE, Labelled, check_like, sized
from .preparation import PreparedData
from .run_folder import PREPARED, RunFolder
from .settings import DataSettings, ModelSettings, resolve
from .setup import Given, Reader
from .written import Written

Config = TypeVar("Config", bound=RunConfig)

OF_ONE_FILE = dict.fromkeys(("sheet", "encoding", "multiline"))  # reset when other data is read


def saved_values(kind: type[RunConfig], settings: Mapping[str, Any]) -> dict[str, Any]:
    """The values in a run's config.json for the fields of the config class `kind`.

    A setting that was added after the run was stored gets the value that reproduces the old
    behaviour, or else is left to its default.
    """
    finetune = "lora" if settings.get("lora_rank") else "full"
    header = (settings.get("manifest") or {}).get("header")
    settings = {
        "noise": "independent",
        "average": 0.0,
        "resolution": 0,
        "pooling": "own",
        "finetune": finetune,
        "variant": "paper",
        "link_bits": 0,
        "lambda_s": 0.0,
        "hint_weight": 0.0,
        "hint_share": 1.0,
        "kd_weight": 1.0,
        "heads": "zeros",
        "pairing": "cka",
        "hold_out": "by-chance",
        **settings,
        "columns": header and ",".join(header),  # config.json has the columns' rules by that name
    }
    names = {field.name for field in dataclasses.fields(kind)}
    return {k: tuple(v) if isinstance(v, list) else v for k, v in settings.items() if k in names}


def saved_config(kind: type[Config], settings: Mapping[str, Any]) -> Config:
    return kind(**saved_values(kind, settings))


class OpenedRun:
    trust_code = False  # set by the user; it also applies to a teacher's run

    def __init__(self, path: str | Path, *, device: str | None = None) -> None:
        self.folder = RunFolder(path)
        self.settings: Any = SimpleNamespace(**self.folder.read_config())
        if not self.folder.finished:
            raise ValueError(f"{self.folder.path} is unfinished: finish it with --resume")
        self.settings.device = str(choose_device(device))
        self.prepared = PreparedData.published(vars(self.settings))
        self.manifest = self.prepared.manifest
        self._exact_hold_out = vars(self.settings).get("hold_out") == "exact"

    def with_secret(self) -> PreparedData:
        """The prepared data, with the secret key that decides which records were held out."""
        if self.prepared.cost is None:
            return self.prepared
        if not (self.folder.path / PREPARED).exists():
            raise ValueError(
                f"only {self.folder.path / PREPARED} says who was held out, and it is gone: "
                "restore that file, or give other data"
            )
        return PreparedData.of(self.folder.read_json(PREPARED))

    def config(self, kind: type[Config]) -> Config:
        return saved_config(kind, vars(self.settings) | {"trust_code": self.trust_code})

    def ledger(self) -> Accountant | None:
        """What its weights have spent, if it has an ε."""
        if (state := ledger_of(self.folder.path)) is None:
            return None
        (ledger := Accountant(state["mechanism"])).load_state_dict(state)
        return ledger

    def attach_ledger(self, module: nn.Module) -> None:
        """Marks the module with this run's ε, so that any further training adds to it."""
        if (ledger := self.ledger()) is not None:
            spending.attach(ledger, module, looks_up=False)

    def checkpoint(self) -> dict[str, Any]:
        return storage.load(self.folder.checkpoint)

    def _reader(self) -> Reader:
        raise NotImplementedError

    def splits(self, *, checked: bool = True, blanks: bool = False) -> dict[str, Examples]:
        """The run's data, split as it was for training.

        `checked` refuses training data that has changed. `blanks` keeps a placeholder for each
        unusable record, as PD-SGD's training set has.
        """
        if FROM_PYTHON in (self.settings.data, self.settings.test_data):
            raise ValueError("the run's data was given in Python, so it cannot be read again")
        splits = self._reader().split(self.with_secret())
        if checked and not self.folder.checkpoint.exists():
            print("The run has no checkpoint to check the data against.", file=sys.stderr)
        elif checked and splits["train"].fingerprint() != self.checkpoint()["data"]:
            raise ValueError(
                f"{self.settings.data} has changed since {self.folder.path} was trained"
            )
        if self._exact_hold_out and not blanks:
            splits["train"] = splits["train"][splits["train"].y != BLANK]
        return splits


class FinishedRun(OpenedRun):
    """A finished run of a model that was trained on labels."""

    def __init__(
        self,
        path: str | Path,
        *,
        model: str | nn.Module | None = None,
        device: str | None = None,
        trust_code: bool = False,
    ) -> None:
        super().__init__(path, device=device)
        if "classes" not in vars(self.settings):
            kind = "language" if self.manifest.task == "language" else self.settings.method
            raise ValueError(f"{path} is a {kind} run, but this needs a classifier")
        usual = vars(TrainConfig(image_size=SIDE, resolution=0))
        self.settings = SimpleNamespace(**usual | vars(self.settings))
        self.shape, self.trust_code = tuple(self.settings.input_shape), trust_code
        self._module = model if isinstance(model, nn.Module) else None
        # A model that the user names is never sought in a folder that the run names.
        self._code_folders = self.folder.code_folders() if model is None else []
        if model is None and self.settings.model == FROM_PYTHON:
            raise ValueError(
                "the run's model was given in Python: pass such a module as model=, or name its "
                "function with --model"
            )
        if self._module is not None and models.is_pretrained(self.settings.model):
            raise ValueError(f"{path} builds {self.settings.model} by itself: give no module")
        if not trust_code:
            taken = [name for name in trust.NAMING_CODE if name != "model" or model is None]
            with imported.importing_from(self.folder.code_folders()):
                trust.check(self.folder.path, self.folder.read_config(), taken)
        if isinstance(model, str):
            self.settings.model = model
        self._recipe = self.config(AnyTaskConfig)
        self.model_settings = resolve(ModelSettings, self.settings)
        self.temperature = self.folder.read_json("metrics.json").get("calibration_temperature", 1.0)

    def read(
        self, data: Any, *, labelled: bool = True, whole: bool = False, **dialect: str | None
    ) -> tuple[Source, Manifest]:
        """Opens `data`, and returns it with the manifest to parse it by.

        If it has a test part, only that is read, unless `whole` is set. The columns follow the
        training data's rules. The file's format (encoding, decimal mark, dates) comes from
        `dialect`, or is inferred from its cells.
        """
        manifest, recipe = self.manifest, self._recipe
        options = Options(labelled=labelled, image_size=recipe.image_size or SIDE)
        own = isinstance(data, str) and reading.absolute(data) in (recipe.data, recipe.test_data)
        if not own:
            manifest = manifest.but(**OF_ONE_FILE, decimal=None, dates=None)
        multiline = dialect.pop("multiline", None)
        manifest = manifest.with_header(dialect.pop("columns", None)).given(
            **dialect, multiline=multiline and multiline == "yes"
        )
        if isinstance(data, str):
            first, part = reading.read(data, manifest, options)
            source = first if part is None or whole else part
        else:
            source = reading.given(data, "data", manifest, options)
        if isinstance(source, Tabular) and not own:
            return source, source.as_new_data(manifest, self.manifest)
        usual = self.manifest
        manifest = manifest.but(
            decimal=manifest.decimal or usual.decimal, dates=manifest.dates or usual.dates
        )
        return source, manifest

    def examples(self, data: Any, **options: Any) -> Examples:
        source, manifest = self.read(data, **options)
        return source.examples(manifest, lenient=self.prepared.cost is not None)

    def use_float32(self) -> None:
        """Computes in float32, even if the run was trained in bfloat16."""
        self.model_settings = dataclasses.replace(self.model_settings, bfloat16=False)

    def fresh(self, seed: int) -> Classifier:
        """The untrained model."""
        model = dataclasses.replace(self.model_settings, out=str(self.folder.path))
        return self._built(model, seed)

    def _built(self, model: ModelSettings, seed: int) -> Classifier:
        if self._module is None:
            with imported.importing_from(self._code_folders):
                return build_model(model, self.shape, self.manifest, seed)
        classifier = Classifier(copy.deepcopy(self._module).to(model.device))
        return with_link(classifier, self.shape, model, seed)

    @functools.cached_property
    def classifier(self) -> Classifier:
        merged = dataclasses.replace(self.model_settings, lora_rank=0, finetune="full")
        classifier = self._built(merged, 0)
        self.attach_ledger(classifier.module)  # first, so that it sees which weights were trained
        self.folder.load_weights(classifier.module)
        classifier.module.eval()
        return classifier

    def task(self, examples: Examples, classifier: Classifier | None = None) -> Supervised:
        examples = sized(examples, self._recipe)
        check_like(examples, self.shape, self.settings.input_dtype)
        classifier = classifier or self.classifier
        data = resolve(DataSettings, self._recipe)
        return make_task(classifier, examples, self.manifest, data, self.model_settings, self.fresh)

    def classification(self, examples: Examples, classifier: Classifier | None = None) -> Classify:
        if not isinstance(task := self.task(examples, classifier), Classify):
            raise ValueError(f"this needs a classifier, but the run's task is {self.manifest.task}")
        return task

    def _reader(self) -> Reader:
        reader = Labelled(self._recipe, Given(), self.manifest)
        reader.exact_size = self._exact_hold_out
        return reader


class LanguageRun(OpenedRun):
    def __init__(self, path: str | Path, *, device: str | None = None) -> None:
        super().__init__(path, device=device)
        if self.manifest.task != "language":
            raise ValueError(f"{path} holds no language model, which this needs")
        self._recipe = recipe = self.config(AnyTaskConfig)
        if not (self.folder.path / (own := ADAPTER if recipe.quantize else MODEL)).is_dir():
            raise ValueError(f"cannot load {path} without its folder {own}")
        self.saved_model = (
            str(recipe.model) if recipe.quantize else f"hf:{self.folder.path / MODEL}"
        )

    def load(self) -> Any:
        """The trained model. A quantized one is its base, quantized anew, with the adapter."""
        recipe, device = self._recipe, self.settings.device
        model = language.load(self.saved_model, 0, recipe.quantize, device, recipe.bfloat16)
        if recipe.quantize:
            model = language.with_adapter(model, self.folder.path / ADAPTER)
        return model.to(device).eval()

    @functools.cached_property
    def format(self) -> ChatFormat:
        return language.chat_format(self.saved_model, self._recipe.max_tokens)

    def recipe_for(self, model: Any) -> AnyTaskConfig:
        """The run's config, with a micro-batch size that fits this machine."""
        fitting = language.tokens_that_fit(model, model.device)
        tokens = min(fitting, self._recipe.micro_batch_tokens or fitting)
        return dataclasses.replace(self._recipe, micro_batch_tokens=tokens)

    def dialect(
        self,
        data: Any,
        encoding: str | None = None,
        multiline: str | None = None,
        columns: str | None = None,
        sheet: str | None = None,
        **_: Any,
    ) -> Manifest:
        """The manifest to parse `data` by. The run's sheet, encoding and line breaks apply only to
        the run's own files."""
        files = self._recipe.data, self._recipe.test_data
        own = isinstance(data, str) and reading.absolute(data) in files
        manifest = self.manifest if own else self.manifest.but(**OF_ONE_FILE)
        return manifest.with_header(columns).given(
            sheet=sheet, encoding=encoding, multiline=multiline and multiline == "yes"
        )

    def _reader(self) -> Reader:
        return Written(
            dataclasses.replace(self._recipe, model=self.saved_model), Given(), self.manifest
        )


def holds_language(run: str | Path) -> bool:
    return RunFolder(run).read_config().get("task") == "language"
