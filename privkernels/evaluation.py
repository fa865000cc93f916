"""A finished run's accuracy."""

from pathlib import Path
from typing import Any

from .methods import CONFIGS
from .training.finished import FinishedRun
from .training.setup import FROM_PYTHON, hold_out_test, read


def evaluate(
    run: str | Path, data: str | None = None, *, model: str | None = None, device: str | None = None
) -> dict[str, Any]:
    """The run's accuracy on `data`: on its test part if it has one, otherwise on all of it.

    Without `data`, on the run's own test data. `model` names the architecture if the run cannot.
    """
    finished = FinishedRun(run, model=model, device=device)
    settings = finished.settings
    if (source := data or settings.test_data or settings.data) == FROM_PYTHON:
        raise ValueError("the run's data was given in Python: name it with --data")
    whole, examples = read(source, settings)
    if examples is None:
        examples = whole if data or settings.test_data else hold_out_test(whole, settings.seed)[1]
    config = finished.config(CONFIGS[settings.method])
    accuracy = config._method_class().accuracy(config, finished.task(examples))
    return {"test_accuracy": accuracy, "test_examples": len(examples)}
