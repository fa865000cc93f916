"""A run as one ONNX file, from raw columns or pixels to the answers of `predict`."""

import itertools
import json
import logging
import unicodedata
import warnings
from collections.abc import Container
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..data.manifest import Manifest, Rule
from ..data.tables import dates, features
from ..data.tables.cells import MISSING
from ..models.pretrained import require
from ..runtime import storage
from ..tasks.supervised import TASKS, names
from ..training import published
from ..training.finished import FinishedRun

OPSET = 20  # the first that can split and match strings
FLOAT, INT64, STRING, DOUBLE = 1, 7, 8, 11
NO_WORD = "\u2400"  # fills a cell up to a fixed number of words


def _spellings(key: str) -> set[str]:
    """What ONNX makes of the texts that `casefold` makes this key of. It lowers only ASCII letters,
    and leaves ß, a final sigma and separate accents as they are."""
    first, *rest = key.split("ss", 4)
    choices = itertools.product(*((f"ss{part}", f"ß{part}") for part in rest))
    texts = {first + "".join(choice) for choice in choices} | {key.upper().lower()}
    cased = {own for t in texts for own in (t, t.upper(), t.title(), t.capitalize())}
    forms = {unicodedata.normalize(form, text) for text in cased for form in ("NFC", "NFD")}
    return {text.encode().lower().decode() for text in forms}


class _Network(nn.Module):
    def __init__(self, run: FinishedRun) -> None:
        super().__init__()
        self.module, self._classifier = run.classifier.module, run.classifier
        self._manifest, self._temperature = run.manifest, run.temperature

    def forward(self, x: Tensor) -> Tensor:
        outputs = self._classifier.call(self.module, self._classifier.inputs(x)) / self._temperature
        return TASKS[self._manifest.task].answers(outputs, self._manifest)


class _Graph:
    """Builds nodes: `graph.Add(a, 1.0)` returns the name of the result."""

    def __init__(self, onnx: Any) -> None:
        self._onnx, self._count = onnx, itertools.count()
        self.nodes: list[Any] = []

    def __getattr__(self, op: str) -> Any:
        def add(*inputs: Any, results: int = 1, **attributes: Any) -> str:
            given = [self._name(value) for value in inputs]
            outputs = [f"privkernels/{next(self._count)}" for _ in range(results)]
            self.nodes.append(self._onnx.helper.make_node(op, given, outputs, **attributes))
            return outputs[0]

        return add

    def _name(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        return self.Constant(value=self._onnx.numpy_helper.from_array(np.asarray(value)))

    def lookup(self, texts: str, places: dict[str, int]) -> str:
        """-1 for another text."""
        table = {own: place for key, place in places.items() for own in _spellings(key)} | places
        return self.LabelEncoder(
            texts, domain="ai.onnx.ml", keys_strings=[*table], values_int64s=[*table.values()]
        )

    def first_words(self, texts: str, count: int) -> str:
        """With one space between them. ONNX can neither trim a text nor join a list."""
        padded = self.StringConcat(texts, np.array([f" {NO_WORD}" * count], object))
        words = self.StringSplit(padded, results=2, maxsplit=count)
        joined = self.Gather(words, 0, axis=1)
        for place in range(1, count):
            spaced = self.StringConcat(joined, np.array([" "], object))
            joined = self.StringConcat(spaced, self.Gather(words, place, axis=1))
        return joined

    def lookup_cells(self, texts: str, places: dict[str, int]) -> str:
        """Whatever spaces stand around and between their words."""
        count = 1 + max(len(key.split()) for key in places)
        padded = {" ".join([*k.split(), *[NO_WORD] * count][:count]): v for k, v in places.items()}
        return self.lookup(self.first_words(texts, count), padded)

    def one_hot(self, places: str, size: int) -> str:
        return self.Cast(self.Equal(self.Unsqueeze(places, [-1]), np.arange(size)), to=DOUBLE)

    def column(self, values: str) -> str:
        return self.Unsqueeze(self.Cast(values, to=DOUBLE), [1])

    def scaled(self, values: str, low: float, high: float) -> str:
        share = self.Div(
            self.Sub(self.Clip(values, float(low), float(high)), float(low)), float(high - low)
        )
        return self.column(self.Sub(self.Mul(share, 2.0 * features.REACH), float(features.REACH)))


def _days(g: _Graph, texts: str) -> str:
    """From YYYY-MM-DD, by a year that begins in March."""
    parts = g.Cast(g.StringSplit(texts, delimiter="-", results=2), to=INT64)
    year, month, day = (g.Gather(parts, place, axis=1) for place in range(3))
    year = g.Sub(year, g.Cast(g.Less(month, 3), to=INT64))
    within = g.Add(g.Div(g.Add(g.Mul(g.Mod(g.Add(month, 9), 12), 153), 2), 5), day)
    leaps = g.Add(g.Sub(g.Div(year, 4), g.Div(year, 100)), g.Div(year, 400))
    return g.Cast(g.Add(g.Add(g.Mul(year, 365), leaps), g.Sub(within, 719_469)), to=DOUBLE)


def _scale_free(g: _Graph, x: str) -> str:
    size, sign = g.column(g.Abs(x)), g.column(g.Sign(x))
    phases = g.Mul(g.Log(g.Max(size, 1e-30)), features.FREQUENCIES)
    waves = [g.Mul(g.Sin(g.Add(phases, turn)), features.AMPLITUDES) for turn in (0.0, np.pi / 2)]
    slow = g.Log(g.Add(g.Log(g.Add(size, 1.0)), 1.0))
    return g.Mul(sign, g.Concat(g.Tanh(size), slow, *waves, axis=1))


def _block(g: _Graph, name: str, rule: Rule) -> tuple[int, str, str]:
    """The input's type, the flag for a missing cell, and the rest, as in features.py."""
    if rule == "number" or "range" in rule:
        missing = g.Or(g.IsNaN(name), g.IsInf(name))
        x = g.Where(missing, 0.0, name)
        return (
            DOUBLE,
            missing,
            g.scaled(x, *rule["range"]) if isinstance(rule, dict) else _scale_free(g, x),
        )
    if not isinstance(rule, dict):
        raise ValueError(
            f"column {name} is read by hashing (the rule {rule}), which ONNX lacks. Give it a "
            'range or categories in --schema, or "ignore" it, and train again'
        )
    lower = g.StringNormalizer(name, case_change_action="LOWER", is_case_sensitive=1, locale="C")
    missing = g.Equal(g.lookup_cells(lower, dict.fromkeys(MISSING, 0)), 0)
    ((kind, known),) = rule.items()
    if kind == "dates":
        day = g.first_words(name, 1)
        valid = g.RegexFullMatch(name, pattern=r" *\d{4}-\d\d-\d\d *")
        days = _days(g, g.Where(valid, day, np.array(["1970-01-01"], object)))
        return STRING, g.Not(valid), g.scaled(days, *map(dates.days, known))
    places = {str(text).casefold(): place for place, text in enumerate(known)}
    if kind == "categories":
        return STRING, missing, g.one_hot(g.lookup_cells(lower, places), len(known))
    places = {
        word + mark: place
        for mark in [*",.;:!?", ""]
        for word, place in places.items()
        if word + mark
    }
    words = g.StringSplit(g.StringConcat(lower, np.array([" ."], object)), results=2)  # never none
    counts = g.ReduceSum(g.one_hot(g.lookup(words, places), len(known)), [1], keepdims=0)
    return STRING, missing, g.Div(counts, g.Sqrt(g.Max(g.ReduceSum(counts, [1]), 1.0)))


def _free_names(graph: Any, columns: Container[str]) -> None:
    """The exporter calls the network's values div, linear and so on, as columns may be called."""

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
    g, blocks, inputs = _Graph(onnx), [], []
    for name, rule in features.used(manifest).items():
        kind, missing, rest = _block(g, name, rule)
        blocks += [flag := g.column(missing), g.Mul(rest, g.Sub(1.0, flag))]
        inputs.append(onnx.helper.make_tensor_value_info(name, kind, ["rows"]))
    g.Cast(g.Concat(*blocks, axis=1), to=FLOAT)
    g.nodes[-1].output[0] = graph.input[0].name
    nodes = [*g.nodes, *graph.node]
    del graph.node[:], graph.input[:]
    graph.node.extend(nodes)
    graph.input.extend(inputs)


def _with_prediction(onnx: Any, graph: Any, manifest: Manifest) -> None:
    g, classes = _Graph(onnx), np.array(names(manifest))
    g._count = itertools.count(10**9)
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
    """The exporter's stack traces, at any depth, name the files of this machine."""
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
    model: str | None = None,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Writes a model with its preprocessing, which onnxruntime serves without this package.

    docs/tables.md lists its inputs. The run's guarantee covers the file.

    Args:
        run: The run folder.
        out: A file that ends in .onnx, or a folder for model.onnx. By default the run's own.
        model: The run's architecture, as MODULE:FUNCTION, if its model was given in Python.
        trust_code: Import the model that the run names, though this machine has no record of
            training it.

    Returns:
        The file's path, and its inputs and outputs.

    Raises:
        ValueError: The run has a text model or hashed columns, or answers at random.
    """
    onnx, _ = require("onnx", "onnx"), require("onnxscript", "onnx")
    finished = FinishedRun(run, model=model, trust_code=trust_code, device="cpu")
    manifest, settings = finished.manifest, finished.settings
    if not finished.shape:
        raise ValueError("a text model is not exported, since ONNX has no tokenizer for it")
    defended = getattr(settings, "defence", "none") != "none" or getattr(settings, "link_bits", 0)
    if defended or settings.method == "hamp":
        raise ValueError(
            f"this {settings.method} run defends its answers at random, as ONNX would not"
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
        proto.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 2))
    if manifest.task == "classify":
        _with_prediction(onnx, proto.graph, manifest)
    _drop_notes(proto)
    guarantee = published.guarantee(vars(settings), finished.folder.read_json("metrics.json"))
    onnx.helper.set_model_props(
        proto, {"classes": json.dumps(names(manifest)), "guarantee": guarantee}
    )
    onnx.checker.check_model(proto)
    storage.write_atomically(path, proto.SerializeToString())
    graph = proto.graph
    return {
        "model": str(path),
        "inputs": [v.name for v in graph.input],
        "outputs": [v.name for v in graph.output],
    }
