"""A finished dpcap, vip or synthetic run, opened again."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...data.pairs import Pairs
from ...data.pairs.generated import Textures
from ...models.vision import MEAN, STD
from ...training.config import FROM_PYTHON
from ...training.finished import OpenedRun
from ...training.run_folder import RunFolder, weight_file
from . import DPCapConfig, SyntheticConfig, ViPConfig, scoring, setup
from .tasks import Captioning

CONFIGS = {kind.method: kind for kind in (DPCapConfig, ViPConfig, SyntheticConfig)}


class VisionRun(OpenedRun):
    def __init__(self, path: str | Path, *, device: str | None = None) -> None:
        super().__init__(path, device=device)
        if self.settings.method not in CONFIGS:
            raise ValueError(f"{path} is a {self.settings.method} run, not dpcap, vip or synthetic")
        self.recipe: Any = self.config(CONFIGS[self.settings.method])
        self.task = setup.make_task(self.recipe, Textures(0))
        self.folder.load_weights(self.task.model)
        self.task.model.to(self.settings.device).eval()

    def _images(self, data: str, images: str | None, captioned: bool | None = None) -> Pairs:
        self.recipe.images = images
        return setup.read(data, self.recipe, captioned=captioned)

    def evaluate(self, data: str | None, images: str | None) -> dict[str, Any]:
        recipe, most = self.recipe, self.recipe.micro_batch_size
        if data is None and (recipe.test_data or recipe.data) == FROM_PYTHON:
            raise ValueError("the run's data was given in Python: name it with --data")
        pairs = self._images(data, images) if data else setup.split(recipe)["test"]
        task = setup.on_images(self.task, pairs, recipe)
        unusable = pairs.problems(isinstance(task, Captioning))
        if len(unusable) == len(pairs):
            raise ValueError(f"no image of {data} can be used; {': '.join(unusable[0])}")
        if isinstance(task, Captioning):
            scores = scoring.caption_tests(task, most, None)
        else:
            scores = {task.score_name: task.mean_loss(most)}
        return {**scores, "test_examples": len(pairs), "unusable_examples": len(unusable)}

    def captions(self, data: str, images: str | None) -> Iterator[list[str]]:
        """Rows of an image's name, its caption, and a remark."""
        if not isinstance(self.task, Captioning):
            raise ValueError(
                f"a {self.recipe.method} run predicts nothing: see `privkernels probe`"
            )
        task = setup.on_images(self.task, self._images(data, images, False), self.recipe)
        for batch in task.batches(self.recipe.micro_batch_size):
            written = scoring.write_captions(task, batch.pixels)
            for name, caption, readable in zip(batch.names, written, batch.readable, strict=True):
                yield [name, caption, ""] if readable else [name, "", "unreadable"]


def export_encoder(run: str | Path, out: str | Path) -> dict[str, Any]:
    """Writes a dpcap, vip or synthetic run's encoder as a timm model, for "local-dir:OUT"."""
    model, folder = VisionRun(run, device="cpu").task.model, RunFolder(out)
    if folder.path.exists() and any(folder.path.iterdir()):
        raise ValueError(f"{out} is not empty: choose another --out")
    size, stack = model.size, model.size.encoder
    shape = {"embed_dim": stack.width, "depth": stack.depth, "num_heads": stack.heads}
    settings = {
        "architecture": "vit_base_patch16_224",
        "num_classes": 0,
        "model_args": {"img_size": size.side, "patch_size": size.patch, **shape},
        "pretrained_cfg": {"input_size": [3, size.side, size.side], "mean": MEAN, "std": STD},
    }
    folder.path.mkdir(parents=True, exist_ok=True)
    folder.write("model.safetensors", weight_file(model.encoder.state_dict()))
    folder.write_json("config.json", settings)
    return {"encoder": str(folder.path), "model": f"timm:local-dir:{folder.path}"}
