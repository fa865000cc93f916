"""The commands that use finished runs."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from tyro.conf import Positional, arg

from .commands import Dialect


@dataclass(kw_only=True)
class OnRun:
    folder: Annotated[Positional[str], arg(metavar="RUN")]
    """The run folder."""

    def _options(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "folder"}


@dataclass(kw_only=True)
class OnModel(OnRun):
    model: str | None = None
    """MODULE:FUNCTION, for a run whose model was given in Python."""
    trust_code: bool = False
    """Allow importing the model code that the run names, even though this machine has no record of
    training it."""


@dataclass(kw_only=True)
class Eval(OnModel, Dialect):
    """Computes a finished run's exact scores, without noise."""

    data: str | None = None
    """The data to score. If it has a test part, only that is used. By default the run's test
    data."""
    images: str | None = None
    """The folder of the images that a file of captions lists, if it is not beside that file."""
    device: str | None = None
    """cpu, cuda or cuda:N."""

    def run(self) -> dict[str, Any]:
        from ..deploy.evaluation import evaluate

        return evaluate(self.folder, **self._options())


@dataclass(kw_only=True)
class Predict(OnModel, Dialect):
    """Writes a class, tags, a number, a caption or an answer for each example to a CSV file."""

    data: str
    """The data, which needs no labels. If it has a test part, only that is used."""
    out: str | None = None
    """The CSV file to write. By default a new predictions.csv."""
    images: str | None = None
    """The folder of the images that a file lists, if it is not beside that file."""
    max_new_tokens: int | None = None
    """The most tokens that a language model writes. By default 128."""
    temperature: float | None = None
    """The temperature at which a language model samples. Without it, the model always takes the
    likeliest token."""
    seed: int | None = None
    """The seed for sampling with --temperature."""
    device: str | None = None
    """cpu, cuda or cuda:N."""

    def run(self) -> dict[str, Any]:
        from ..deploy.evaluation import predict

        return predict(self.folder, **self._options())


@dataclass(kw_only=True)
class ProbeEncoder(OnRun):
    """Measures a dpcap or vip encoder's linear, few-shot, fine-tuned and zero-shot accuracy."""

    data: str = "scenes"
    """Labelled images, as for a classifier."""
    test_data: str | None = None
    """Held-out images. By default a share of --data."""
    shots: tuple[int, ...] = (1, 2, 5, 10)
    """The numbers of images per class for the few-shot probes."""
    fine_tune: tuple[int, ...] = (10,)
    """The numbers of images per class to fine-tune on."""
    prompt: str | None = None
    """The words before a class's name. By default "this is a photo of a"."""
    seed: int = 0
    """Fixes the random choices."""
    device: str | None = None
    """cpu, cuda or cuda:N."""

    def run(self) -> dict[str, Any]:
        from ..methods.dpcap.probes import probe

        return probe(self.folder, **self._options())


@dataclass(kw_only=True)
class Export(OnModel):
    """Exports a model and its preprocessing to ONNX, a split run's parts, or a timm encoder."""

    out: str | None = None
    """The folder to write. For onnx also a file, and by default RUN/model.onnx."""
    format: Literal["onnx", "torch"] = "torch"
    """`onnx` writes the model with its preprocessing. `torch` writes a split run's parts with
    torch.export, or a dpcap or vip run's encoder."""
    device_number: int = 0
    """Which device's head and classifier to export, if a split run trained several."""

    def run(self) -> dict[str, Any]:
        from ..deploy.export import export_split
        from ..methods.dpcap import finished
        from ..training.run_folder import RunFolder

        if self.format == "onnx":
            from ..deploy.onnx import export_onnx

            if self.device_number:
                raise ValueError(
                    "--format onnx exports the first device's model only. Leave out "
                    "--device-number, or use --format torch"
                )
            return export_onnx(self.folder, self.out, model=self.model, trust_code=self.trust_code)
        if self.out is None:
            raise ValueError("give --out FOLDER, or --format onnx")
        if RunFolder(self.folder).read_config().get("method") in finished.CONFIGS:
            return finished.export_encoder(self.folder, self.out)
        return export_split(
            self.folder,
            self.out,
            device_number=self.device_number,
            model=self.model,
            trust_code=self.trust_code,
        )


@dataclass
class Compare:
    """Plots accuracy against privacy for several runs."""

    folders: Annotated[Positional[list[str]], arg(metavar="RUN...")]
    """The run folders."""
    out: str | None = None
    """The HTML file to write. By default a new comparison.html."""
    audits: bool = False
    """Plot the results of the runs' membership audits too. The page must then not be published."""

    def run(self) -> dict[str, Any]:
        from ..deploy.comparison import compare

        return compare(self.folders, self.out, audits=self.audits)
