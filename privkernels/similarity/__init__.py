"""Compares the layers of two networks."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..models.blocks import evaluating, find_blocks
from ..ops import _checks as check
from .batches import LayerReader, call
from .boundaries import partition, usual_threshold
from .streaming import similarities

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass
class LayerComparison:
    """`cka` has a row for each of `layers_a` and a column for each of `layers_b`. The modules
    group each model's layers by their likeness to one another."""

    cka: Tensor
    layers_a: list[str]
    layers_b: list[str]
    modules_a: list[list[str]]
    modules_b: list[list[str]]

    def figure(self, name_a: str = "model a", name_b: str = "model b") -> "Figure":
        """The heat map, with the modules' boundaries."""
        from ..report import plots

        return plots.heat_map(self.cka, (name_a, self.modules_a), (name_b, self.modules_b))

    def save(self, path: str | Path) -> None:
        """The heat map, in the format that the suffix names."""
        self.figure().savefig(path)


def grouped(names: Sequence[str], ends: Sequence[int]) -> list[list[str]]:
    return [list(names[start + 1 : end + 1]) for start, end in zip([-1, *ends], ends, strict=False)]


def compare_layers(
    model_a: nn.Module,
    model_b: nn.Module,
    loader: Iterable[Any],
    *,
    layers_a: Sequence[str] | None = None,
    layers_b: Sequence[str] | None = None,
    threshold: float | None = None,
    kernel: str = "linear",
) -> LayerComparison:
    """Unbiased CKA between two models' blocks, in one pass over the data.

    Args:
        model_a: The first model.
        model_b: The second.
        loader: Batches: the input, a sequence that starts with it, or a mapping of keyword
            arguments, with the samples first. A layer may have them on any dimension.
        layers_a: Names of layers, in place of the blocks that are found.
        layers_b: The same for the second model.
        threshold: The 1 - CKA that opens a new module. By default one that gives about four.
        kernel: "linear" or "rbf".

    Returns:
        The matrix `cka` [layers of a, layers of b], the layers' names and modules, and `save` for a
        heat map.

    Raises:
        ValueError: A name is unknown, or a layer is constant or not finite.
    """
    if threshold is not None:
        check.positive("threshold", threshold)
    batches = iter(loader)
    if (first := next(batches, None)) is None:
        raise ValueError("loader has no batch")

    def chosen(model: nn.Module, given: Sequence[str] | None) -> list[str]:
        if given is None:
            return find_blocks(model, lambda: call(model, first))
        if not given:
            raise ValueError("layers_a and layers_b must each name a layer, or be None")
        return [given] if isinstance(given, str) else list(given)

    rows, columns = chosen(model_a, layers_a), chosen(model_b, layers_b)

    read_a, read_b = LayerReader(model_a, rows), LayerReader(model_b, columns)

    def read(batch: Any) -> list[Tensor]:
        a, b = read_a(batch), read_b(batch)
        return [layer.to(a[0].device) for layer in a + b]

    def stream() -> Iterator[list[Tensor]]:
        yield read(first)
        yield from map(read, batches)

    names = [f"{name} of model_a" for name in rows] + [f"{name} of model_b" for name in columns]
    with evaluating(model_a), evaluating(model_b), torch.no_grad():
        cka, n = similarities(stream(), names, kernel), len(rows)
    modules = [
        grouped(layers, partition(own, threshold or usual_threshold(own)))
        for layers, own in ((rows, cka[:n, :n]), (columns, cka[n:, n:]))
    ]
    return LayerComparison(cka[:n, n:], rows, columns, *modules)
