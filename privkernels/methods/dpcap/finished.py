"""A finished dpcap, vip or synthetic run, opened again."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn

from ...data import pairs
from ...data.manifest import Manifest
from ...data.pairs.generated import Textures
from ...data.statistics import EXACT
from ...dp import spending
from ...models import imported
from ...models.vision import MEAN, SIZES, STD, Size
from ...tasks import caption_tests
from ...tasks.caption import Captioning
from ...tasks.vision import VisionTask
from ...training import captioned, trust
from ...training.config import FROM_PYTHON, VisionConfig
from ...training.finished import OpenedRun
from ...training.run_folder import RunFolder, weight_file
from ...training.settings import ModelSettings, resolve
from ...training.setup import Given
from . import DPCapConfig, SyntheticConfig, ViPConfig

CONFIGS = {kind.method: kind for kind in (DPCapConfig, ViPConfig, SyntheticConfig)}


def model_settings(run: OpenedRun) -> ModelSettings:
    if (method := run.settings.method) not in CONFIGS:
        raise ValueError(f"{run.folder.path} is a {method} run, not dpcap, vip or synthetic")
    return resolve(ModelSettings, run.config(CONFIGS[method]))


def require_trained_encoder(model: ModelSettings) -> None:
    if model.is_bridged:
        raise ValueError(f"this run left its encoder as it was: use {model.encoder} itself")


class VisionRun(OpenedRun):
    def __init__(
        self,
        path: str | Path,
        *,
        model: str | nn.Module | None = None,
        device: str | None = None,
        trust_code: bool = False,
    ) -> None:
        """`model` stands for an encoder of the user's own."""
        super().__init__(path, device=device)
        self.model_settings = model_settings(self)
        self.recipe: VisionConfig = self.config(CONFIGS[self.settings.method])
        if self.model_settings.is_bridged:
            vars(self.recipe)["feature_cache"] = None  # which may be another machine's
        if model is not None and not self.model_settings.has_own_encoder:
            raise ValueError(f"{path} builds its encoder by itself: give no model")
        if isinstance(model, str):
            vars(self.recipe)["encoder"] = model
        module = copy.deepcopy(model) if isinstance(model, nn.Module) else None
        with imported.importing_from(self.folder.code_folders() if model is None else []):
            if model is None and not trust_code:
                trust.check(self.folder.path, self.folder.read_config(), ["encoder"])
            self.task = captioned.make_task(self.recipe, Textures(0), module)
        self.folder.load_weights(self.task.model)
        self.task.model.to(self.settings.device).eval()

    def _on(
        self, data: str, images: str | None, dialect: dict[str, Any], *, needs_captions: bool
    ) -> VisionTask:
        manifest = Manifest(
            images=images,
            sheet=dialect["sheet"],
            encoding=dialect["encoding"],
            header=self.manifest.header,
        )
        manifest, workers = manifest.with_header(dialect["columns"]), self.recipe.workers or 0
        found = pairs.read(data, manifest, workers, captioned=needs_captions)
        return captioned.on_images(self.task, found, self.recipe)

    def evaluate(
        self, data: str | None, images: str | None, dialect: dict[str, Any]
    ) -> dict[str, Any]:
        recipe = self.recipe
        if data is None and (recipe.test_data or recipe.data) == FROM_PYTHON:
            raise ValueError("the run's data was given in Python: name it with --data")
        if data or recipe.data == FROM_PYTHON:
            source = data or recipe.test_data or ""
            task = self._on(source, images, dialect, needs_captions=self.task.captioned)
        else:
            reader = captioned.Captioned(recipe, Given())
            task = captioned.on_images(self.task, reader.split(self.with_secret())["test"], recipe)
        if len(unusable := task.loader.pairs.problems(task.captioned)) == len(task):
            source = data or recipe.test_data or recipe.data
            raise ValueError(f"no image of {source} can be used; {': '.join(unusable[0])}")
        scores = task.scores(task.outputs(), EXACT).figures
        return {**scores, "test_examples": len(task), "unusable_examples": len(unusable)}

    def captions(
        self, data: str, images: str | None, dialect: dict[str, Any]
    ) -> Iterator[list[str]]:
        """Rows of an image's name, its caption, and a remark."""
        if not isinstance(self.task, Captioning):
            raise ValueError(
                f"a {self.recipe.method} run predicts nothing: see `privkernels probe`"
            )
        task: Any = self._on(data, images, dialect, needs_captions=False)
        for batch in task.batches():
            written = caption_tests.write_captions(task, batch)
            for name, caption, readable in zip(batch.names, written, batch.readable, strict=True):
                yield [name, caption, ""] if readable else [name, "", "unreadable"]


def _timm_settings(size: Size) -> dict[str, Any]:
    stack = size.encoder
    shape = {"embed_dim": stack.width, "depth": stack.depth, "num_heads": stack.heads}
    return {
        "architecture": "vit_base_patch16_224",
        "num_classes": 0,
        "model_args": {"img_size": size.side, "patch_size": size.patch, **shape},
        "pretrained_cfg": {"input_size": [3, size.side, size.side], "mean": MEAN, "std": STD},
    }


def export_encoder(run: str | Path, out: str | Path) -> dict[str, Any]:
    """Writes a dpcap, vip or synthetic run's encoder as a timm model, for "local-dir:OUT".

    For an encoder of your own it writes the `state_dict()` alone, as model.safetensors.

    Args:
        run: The run folder.
        out: An empty folder.

    Returns:
        The folder as `encoder`, and as `model` the name to train a timm model by.

    Raises:
        ValueError: The folder is not a finished run of a suitable kind, or its data has changed.
    """
    opened, folder = OpenedRun(run, device="cpu"), RunFolder(out)
    settings = model_settings(opened)
    require_trained_encoder(settings)
    if folder.path.exists() and any(folder.path.iterdir()):
        raise ValueError(f"{out} is not empty: choose another --out")
    weights = {
        name.removeprefix("encoder."): value
        for name, value in opened.folder.read_weights().items()
        if name.startswith("encoder.")
    }
    folder.path.mkdir(parents=True, exist_ok=True)
    if (ledger := opened.ledger()) is not None:
        spending.files.announce(folder.path, ledger)
    folder.write("model.safetensors", weight_file(weights))
    found = {"encoder": str(folder.path)}
    if not settings.has_own_encoder:
        folder.write_json("config.json", _timm_settings(SIZES[settings.model]))
        found["model"] = f"timm:local-dir:{folder.path}"
    if ledger is not None:
        spending.write_record(folder.path, ledger)
    return found
