"""Uses a finished run."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

from .. import models
from ..ops._dispatch import choose_device
from .run_folder import RunFolder
from .setup import FROM_PYTHON, check_like, hold_out_test, make_task, read


def evaluate(
    run: str | Path, data: str | None = None, *, model: str | None = None, device: str | None = None
) -> dict[str, Any]:
    """The run's accuracy on `data`: on its test part if it has one, otherwise on all of it.

    Without `data`, on the run's own test data. `model` names the architecture if the run cannot.
    """
    folder = RunFolder(run)
    config = SimpleNamespace(**folder.read_config())
    source, name = data or config.test_data or config.data, model or config.model
    for given, flag in ((source, "data"), (name, "model")):
        if given == FROM_PYTHON:
            raise ValueError(f"the run's {flag} was given in Python: name it with --{flag}")
    whole, examples = read(source, config)
    if examples is None:
        examples = whole if data or config.test_data else hold_out_test(whole, config.seed)[1]
    shape = tuple(config.input_shape)
    check_like(examples, shape, config.input_dtype)
    classifier = models.build(name, shape, len(config.classes), max_tokens=config.max_tokens)
    folder.load_weights(classifier.module)
    classifier.module.to(choose_device(device))
    task = make_task(classifier, examples, config.classes, config.bfloat16)
    return {"test_accuracy": task.accuracy(config.micro_batch_size), "test_examples": len(task)}
