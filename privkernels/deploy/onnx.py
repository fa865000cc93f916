"""A run as one ONNX file, from raw columns or pixels to the answers of `predict`."""

import json
import logging
import warnings
from collections.abc import Container
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..data.legacy import conventions_of
from ..data.manifest import Manifest, Rule
from ..data.tables import dates, features
from ..data.tables.cells import MISSING
from ..data.tables.table import typed
from ..models.pretrained import require
from ..runtime import storage
from ..tasks.supervised import TASKS
from ..training import published
from ..training.finished import FinishedRun
from .onnx_check import check
from .onnx_nodes import DOUBLE, FLOAT, INT64, ISO_DATE, STRING, Graph, number_pattern, pattern
from .predictor import names

OPSET = 20  # the first that can split and match strings
NOTHING = r"\b\B"  # no text matches this
MARKS = ",.;:!?"


class _Network(nn.Module):
    def __init__(self, run: FinishedRun) -> None:
        super().__init__()
        self.module, self._classifier = run.classifier.module, run.classifier
        self._manifest, self._temperature = run.manifest, run.temperature

    def forward(self, x: Tensor) -> Tensor:
        outputs = self._classifier.call(self.module, self._classifier.inputs(x)) / self._temperature
        return TASKS[self._manifest.task].answers(outputs, self._manifest)


def _scale_free(g: Graph, x: str) -> str:
    size, sign = g.column(g.Abs(x)), g.column(g.Sign(x))
    phases = g.Mul(g.Log(g.Max(size, 1e-30)), features.FREQUENCIES)
    waves = [g.Mul(g.Sin(g.Add(phases, turn)), features.AMPLITUDES) for turn in (0.0, np.pi / 2)]
    slow = g.Log(g.Add(g.Log(g.Add(size, 1.0)), 1.0))
    return g.Mul(sign, g.Concat(g.Tanh(size), slow, *waves, axis=1))


def _ramps(g: Graph, x: str, ramps: features.Ramps) -> str:
    risen = g.Clip(g.Div(g.Sub(g.column(x), ramps.knots[:-1]), np.diff(ramps.knots)), 0.0, 1.0)
    return g.Mul(g.Sub(risen, (-ramps.starts).clip(0, 1)), ramps.height)


def _first_only(keys: list[str], patterns: list[str]) -> list[str]:
    """Disables the patterns of repeated and of empty keys, so that a text matches at most one."""
    first = {key: place for place, key in reversed([*enumerate(keys)]) if key}
    return [own if first.get(keys[i]) == i else NOTHING for i, own in enumerate(patterns)]


def _category_patterns(names: list[Any], manifest: Manifest) -> list[str]:
    cells = conventions_of(manifest).cells(typed(names))
    keys = features.category_keys(cells, manifest.decimal).take(cells.codes).to_pylist()
    spelled = cells.keys.take(cells.codes).to_pylist()
    forms = (
        {number_pattern(key, manifest.decimal), pattern(own)}
        for key, own in zip(keys, spelled, strict=True)
    )
    return _first_only(keys, ["|".join(sorted(own)) for own in forms])


def _word_patterns(names: list[Any]) -> list[str]:
    """Patterns that match as `Cells.words` does, which strips one punctuation mark from a word's
    end. A known word that still ends in one must have had two."""
    keys, mark = [str(name).casefold() for name in names], f"(?:{'|'.join(map(pattern, MARKS))})"
    return _first_only(keys, [pattern(k) + mark + "?" * (k[-1:] not in MARKS) for k in keys])


def _block(g: Graph, name: str, rule: Rule, manifest: Manifest) -> tuple[int, str, str]:
    """The input's type, the flag for a missing cell, and the rest, as in features.py."""
    if rule == "number" or "range" in rule:
        missing = g.Or(g.IsNaN(name), g.IsInf(name))
        x = g.Where(missing, 0.0, name)
        rest = g.scaled(x, *rule["range"]) if isinstance(rule, dict) else _scale_free(g, x)
        if ramps := features.Ramps.of(rule):
            rest = g.Concat(rest, _ramps(g, x, ramps), axis=1)
        return DOUBLE, missing, rest
    if not isinstance(rule, dict):
        raise ValueError(
            f"column {name} is read by hashing (the rule {rule}), which ONNX lacks. Give it a "
            'range or categories in --schema, or "ignore" it, and train again'
        )
    missing = g.matches(name, [*map(pattern, MISSING), "###.*"])
    ((kind, known),) = rule.items()
    if kind == "dates":
        valid = g.RegexFullMatch(name, pattern=ISO_DATE)
        # What predict might read as a date must not pass for a missing one.
        other = g.And(g.Not(g.Or(valid, missing)), g.matches(name, [r".*\d.*"]))
        days = g.unless(other, g.days(name, valid), f"{name} takes dates as YYYY-MM-DD")
        return STRING, g.Not(valid), g.scaled(days, *map(dates.days, known))
    if kind == "categories":
        places = g.lookup(name, _category_patterns(known, manifest))
        return STRING, missing, g.counts(g.Unsqueeze(places, [1]), len(known))
    counts = g.counts(g.lookup(g.words(name), _word_patterns(known)), len(known))
    return STRING, missing, g.Div(counts, g.Sqrt(g.Max(g.ReduceSum(counts, [1]), 1.0)))


def _free_names(graph: Any, columns: Container[str]) -> None:
    """Renames the graph's values that clash with a column's name. The exporter uses plain names
    such as div and linear."""

    def renamed(name: str) -> str:
        return f"privkernels/{name}" if name in columns else name

    for node in graph.node:
        node.input[:] = [*map(renamed, node.input)]
        node.output[:] = [*map(renamed, node.output)]
    for value in (*graph.initializer, *graph.value_info):
        value.name = renamed(value.name)


def _with_columns(onnx: Any, graph: Any, manifest: Manifest) -> None:
    """Puts one input for each column before the network's own."""
    _free_names(graph, features.used(manifest))
    g, blocks, inputs = Graph(onnx, "columns"), [], []
    for name, rule in features.used(manifest).items():
        kind, missing, rest = _block(g, name, rule, manifest)
        blocks += [flag := g.column(missing), g.Mul(rest, g.Sub(1.0, flag))]
        inputs.append(onnx.helper.make_tensor_value_info(name, kind, ["rows"]))
    g.Cast(g.Concat(*blocks, axis=1), to=FLOAT)
    g.nodes[-1].output[0] = graph.input[0].name
    nodes = [*g.nodes, *graph.node]
    del graph.node[:], graph.input[:]
    graph.node.extend(nodes)
    graph.input.extend(inputs)


def _with_prediction(onnx: Any, graph: Any, manifest: Manifest) -> None:
    g, classes = Graph(onnx, "classes"), np.array(names(manifest))
    whole = classes.dtype.kind == "i"
    g.Gather(
        classes if whole else classes.astype(object), g.ArgMax("probabilities", axis=1, keepdims=0)
    )
    g.nodes[-1].output[0] = "prediction"
    graph.node.extend(g.nodes)
    graph.output.append(
        onnx.helper.make_tensor_value_info("prediction", INT64 if whole else STRING, ["rows"])
    )


def _drop_notes(message: Any) -> None:
    """Removes the exporter's stack traces at any depth, since they hold local paths."""
    for field, value in message.ListFields():
        if field.name in ("metadata_props", "doc_string"):
            message.ClearField(field.name)
        elif field.message_type:
            for part in [value] if hasattr(value, "ListFields") else value:
                _drop_notes(part)


def export_onnx(
    run: str | Path,
    out: str | Path | None = None,
    *,
    model: str | nn.Module | None = None,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Writes a model with its preprocessing, which onnxruntime serves without this package.

    The run's guarantee covers the file. It is written only if onnxruntime answers made-up rows as
    `predict` does.

    Args:
        run: The run folder.
        out: A file that ends in .onnx, or a folder for model.onnx. By default the run's own.
        model: The run's architecture, if its model was given in Python: MODULE:FUNCTION, or a
            module, whose copy gets the run's weights.
        trust_code: Allow importing the model code that the run names, even though this machine has
            no record of training it.

    Returns:
        The file's path, and its inputs and outputs.

    Raises:
        ValueError: The run has a text model or hashed columns, or answers at random, or the two
            disagree.
    """
    onnx, _ = require("onnx", "onnx"), require("onnxscript", "onnx")
    finished = FinishedRun(run, model=model, trust_code=trust_code, device="cpu")
    finished.use_float32()
    manifest, settings = finished.manifest, finished.settings
    if not finished.shape:
        raise ValueError(
            "a text model is not exported, since ONNX has no tokenizer for it: serve it with "
            "pk.load"
        )
    defended = finished.model_settings.defence != "none" or finished.model_settings.link_bits
    if defended or settings.method == "hamp":
        raise ValueError(
            f"this {settings.method} run changes its outputs at random as a defence, which ONNX "
            "would leave out: serve it with pk.load"
        )
    if manifest.columns and not manifest.version:
        raise ValueError("this run reads its table by hashing, which ONNX lacks: train it again")
    if taken := sorted(features.used(manifest).keys() & {"prediction", "probabilities"}):
        raise ValueError(
            f"{taken[0]} is the name of an output: rename that column, and train again"
        )
    path = Path(out or finished.folder.path).expanduser()
    if path.suffix.lower() != ".onnx":
        path.mkdir(parents=True, exist_ok=True)
        path /= "model.onnx"
    path = storage.new_file(path, "")
    example = torch.from_numpy(np.zeros((2, *finished.shape), settings.input_dtype))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program: Any = torch.onnx.export(
            _Network(finished).eval(),
            (example,),
            input_names=["privkernels/features" if manifest.columns else "x"],
            output_names=["prediction" if manifest.task == "regress" else "probabilities"],
            dynamic_shapes=({0: "rows"},),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    proto = program.model_proto
    if manifest.columns:
        _with_columns(onnx, proto.graph, manifest)
    if manifest.task == "classify":
        _with_prediction(onnx, proto.graph, manifest)
    _drop_notes(proto)
    guarantee = published.guarantee(vars(settings), finished.folder.read_json("metrics.json"))
    onnx.helper.set_model_props(
        proto, {"classes": json.dumps(names(manifest)), "guarantee": guarantee}
    )
    onnx.checker.check_model(proto)
    check(finished, proto)
    storage.write_atomically(path, proto.SerializeToString())
    graph = proto.graph
    return {
        "model": str(path),
        "inputs": [v.name for v in graph.input],
        "outputs": [v.name for v in graph.output],
    }
