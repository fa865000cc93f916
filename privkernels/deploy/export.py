"""A finished run as separate programs for the device and the server."""

from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from ..data.examples import Examples
from ..methods.splitting import deployed
from ..training.config import SplitModelConfig
from ..training.finished import FinishedRun
from .predictor import config_class

NO_NOISE = (
    "link_bits holds only if the server cannot predict the noise. head.pt2 takes its noise from "
    "torch's generator, which is not secure. signal.pt2 adds none: never send its output as it "
    "is, but pass it through ops.add_noise_(signal, 1.0), which is secure."
)


def export_split(
    run: str | Path,
    out: str | Path,
    *,
    device_number: int = 0,
    model: str | nn.Module | None = None,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Writes the parts of an infoscissors or split run, with torch.export.

    Args:
        run: The run folder.
        out: The folder for device/ and server/.
        device_number: Whose head and classifier, if the run trained several devices.
        model: The run's architecture, if its model was given in Python: MODULE:FUNCTION, or a
            module, whose copy gets the run's weights.
        trust_code: Allow importing the model code that the run names, even though this machine has
            no record of training it.

    Returns:
        Each part's path, and each side's costs.

    Raises:
        ValueError: The folder is not a finished run of a suitable kind, or its data has changed.
    """
    finished = FinishedRun(run, model=model, trust_code=trust_code, device="cpu")
    settings = finished.settings
    config = finished.config(config_class(settings.method, run))
    if not isinstance(config, SplitModelConfig):
        raise ValueError(
            f"{run} is a {settings.method} run: only split models are exported in parts; see "
            "--format onnx"
        )
    if not 0 <= device_number < settings.devices:
        raise ValueError(f"device_number must be under the run's {settings.devices} devices")
    blank = Examples(np.zeros((1, *finished.shape), settings.input_dtype), np.zeros(1, np.int64))
    split = deployed(config, finished.classification(blank))
    if device_number:
        finished.folder.load_weights(
            split.on_device(), f"private/device-{device_number}.safetensors"
        )
    note = {"note": NO_NOISE} if split.link_bits else {}
    return {**split.export(Path(out).expanduser()), **split.costs(), **note}
