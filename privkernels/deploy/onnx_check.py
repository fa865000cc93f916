"""Compares an ONNX model with `predict`, on rows that are made up from the manifest alone."""

import unicodedata
from typing import Any

import numpy as np

from ..data.manifest import Rule
from ..data.tables import dates, features
from ..models.pretrained import require
from ..training.finished import FinishedRun
from .onnx_nodes import DOUBLE
from .predictor import Predictor, decisions

ROWS, ARRAYS = 200, 3
TOLERANCE = 1e-3  # of a probability, or of a regression's range


def _respelled(name: str) -> list[str]:
    spaced = name.replace(" ", " \xa0")
    cased = [own for own in (name.upper(), name.title()) if own.lower() == name.lower()]
    return [name, *cased, f" {spaced} ", unicodedata.normalize("NFD", name)]


def _numbers(rule: Rule, rng: np.random.Generator) -> np.ndarray:
    """Test values between the rule's knots and ends, far beyond them, and missing."""
    marks = (
        np.sort(rule["range"] + rule.get("knots", []))
        if isinstance(rule, dict)
        else [-100.0, 0.0, 100.0]
    )
    between = np.interp(rng.uniform(0, len(marks) - 1, ROWS), range(len(marks)), marks)
    odd = [np.nan, np.inf, 0.0, -1e12, 1e12, 1e-6, marks[0], marks[-1]]
    return rng.permutation(np.r_[odd, between][:ROWS])


def _texts(rule: Rule, rng: np.random.Generator) -> np.ndarray:
    assert isinstance(rule, dict)
    if "dates" in rule:
        days = [*map(dates.days, rule["dates"])]
        times = "", " 08:30", "T23:59:59.5Z", " 17:05:09+05:30", "T00:10:00-08:00"
        found = [
            dates.iso(day) + rng.choice(times) for day in rng.uniform(min(days), max(days), ROWS)
        ]
    else:
        names = rule.get("categories") or rule["words"]
        found = [form for name in names for form in _respelled(str(name))]
        found = [found[i] for i in rng.integers(len(found), size=ROWS)]
    if "words" in rule:
        found = [f"{word}, {found[i - 1]}\n{found[i - 2]} {word}." for i, word in enumerate(found)]
    return rng.permutation(np.array(["", " N/A ", "?", "something else", *found][:ROWS], object))


def _made_up(run: FinishedRun, graph: Any) -> dict[str, np.ndarray]:
    rng, rules = np.random.default_rng(0), features.used(run.manifest)
    if not run.manifest.columns:  # values below 1 are valid as indices too
        top = 256 if run.settings.input_dtype == "uint8" else 0.99
        return {"x": rng.uniform(0, top, (ARRAYS, *run.shape)).astype(run.settings.input_dtype)}
    numeric = {value.name: value.type.tensor_type.elem_type == DOUBLE for value in graph.input}
    return {name: (_numbers if numeric[name] else _texts)(rules[name], rng) for name in numeric}


def check(run: FinishedRun, proto: Any) -> None:
    """Raises ValueError unless onnxruntime loads the model and answers as `predict` does."""
    runtime, manifest = require("onnxruntime", "onnx"), run.manifest
    feed, options = _made_up(run, proto.graph), runtime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        content = proto.SerializeToString()
        session = runtime.InferenceSession(content, options, ["CPUExecutionProvider"])
        served, *classes = session.run(None, feed)
    except Exception as error:  # onnxruntime's own have no narrower common class
        raise ValueError(
            f"onnxruntime cannot run the model, so none is written: {error}"
        ) from error
    expected = Predictor(run)._whole(feed if manifest.columns else feed["x"])
    scale = np.ptp(manifest.target_range) if manifest.task == "regress" else 1  # type: ignore[arg-type]
    gap = np.abs(served - expected).max() / scale
    if not gap <= TOLERANCE or (classes and (classes[0] != decisions(served, manifest)).any()):
        raise ValueError(
            f"the ONNX model's answers differ from predict's by {gap:.2g} on made-up rows, so none "
            "is written. A model that uses randomness or keeps state cannot be exported"
        )
