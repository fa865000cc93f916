"""The nodes that lead to one loss, and the units behind its rows."""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np
from torch import Tensor

from ...errors import PrivacyError
from ...gradients.divisors import DIVISIONS
from ...gradients.passes import Pass
from ...mechanism.origin import Origin
from .nodes import MIXED, Node, ancestors, recorded


class Trace:
    def __init__(self, losses: list[Tensor], seeds: Any) -> None:
        self.losses, self.seeds = losses, seeds
        self.refs = [getattr(loss, "_ref", None) for loss in losses]
        roots = [ref.node for ref in self.refs if ref]
        self.nodes = ancestors(roots)
        self.calls = [node for node in self.nodes if node.call]
        self.data = any(root.data for root in roots)
        tapes = {root.tape for root in roots if root.data} or {roots[0].tape}
        self.tape = tapes.pop()
        if tapes or self.tape is MIXED:
            raise PrivacyError(
                "the loss uses two Poisson batches, or something kept from an earlier one, such as "
                "a running mean or a memory bank. A step may depend on its own batch alone: take "
                "such values from public data, and for larger batches raise batch_size and use "
                "BatchMemoryManager."
            )
        if any(node.spent and node.loop for node in self.nodes):
            raise PrivacyError(
                "backward() ran twice on one forward pass, which would count each example twice, "
                "or long after it: add the losses, and call it once"
            )
        if len({node.loop for node in self.calls}) > 1:
            raise PrivacyError(
                "the loss uses two private models, whose gradients must be clipped together: put "
                "both in one nn.ModuleDict, and make that private"
            )

    @property
    def passes(self) -> list[Pass]:
        return [node.call for node in self.calls if node.call]

    @property
    def half_precision(self) -> bool:
        """Whether anything on the way to the loss ran under autocast or in a 16-bit type."""
        return any(
            node.half_precision or (node.call and node.autocast) for node in self.nodes
        ) or any(
            call.half_precision or (call.recorder and call.recorder.half_precision)
            for call in self.passes
        )

    def signature(self) -> frozenset[Hashable]:
        """The same for the same code, at any size."""
        operations = (operation for call in self.passes for operation in call.operations())
        records = self.tape.piece and self.tape.piece.records
        revision = records.revision if records and not records.collates_by_row else 0
        keys = (node.key for node in self.nodes)
        return frozenset([*keys, *operations, self.half_precision, ("collator", revision)])

    def operations(self) -> set[tuple[str, ...]]:
        """The names of the loop's calls, and of each two of the model's that followed another."""
        in_model = (pair for call in self.passes for pair in call.operations())
        return {*((node.name,) for node in self.nodes if node.func), *in_model}

    def origin(self, identify: Any, views: int) -> Origin:
        """`identify(rows)` gives the piece of a batch that has lost its own."""
        sizes = [0 if call.collector.void else call.collector.rows for call in self.passes]
        plain = {size for node, size in zip(self.calls, sizes, strict=True) if node.rows is None}
        if len(plain) > 1:
            raise PrivacyError(
                f"the calls of the model in this loss took {' and '.join(map(str, sorted(plain)))} "
                "rows, so it is not clear which belong together. Give every call one row for each "
                "row of the batch (made-up inputs too), or pick its rows from the batch by index."
            )
        count = min(plain) if plain else self.tape.rows
        piece = self.tape.piece or identify(count)
        whole = piece is not None and len(piece.rows) == count
        places = [
            np.arange(size) if node.rows is None else node.rows.cpu().numpy()
            for node, size in zip(self.calls, sizes, strict=True)
        ]
        unpicked = [own for node, own in zip(self.calls, places, strict=True) if node.rows is None]
        rows = unpicked[0] if unpicked else np.unique(np.concatenate(places))
        picked = (
            own for node, own in zip(self.calls, places, strict=True) if node.rows is not None
        )
        if count % views or any(len(own) and own.max() >= count for own in picked):
            raise PrivacyError(
                f"{count} rows are not whole examples of {views} views each: pass the model every "
                "row that the loader gave"
            )
        counts = piece.counts if piece and whole else np.full(count // views, views)
        ungrouped = len(counts) == len(rows) == count
        owners = rows if ungrouped else np.arange(len(counts)).repeat(counts)
        filtered = any(node.filtered for node in self.calls)
        carried = any(node.anchored for node in self.calls)
        return Origin(piece, whole, places, owners, filtered, carried, rows, counts)

    def extent(self, rows: int, but: set[Hashable]) -> dict[Hashable, Any]:
        """What else may differ from batch to batch: padded lengths, and counts from the data."""
        found: dict[Hashable, Any] = {}
        rows = max(1, rows)
        for node in self.nodes:
            if node.key in but:
                continue
            if node.func is None:
                found |= {i: {_but(rows, s)} for i, s in enumerate(node.shapes) if i not in but}
            elif node.call:
                found[node.key] = {tuple(slot.shape for slot in node.call.slots)}
            elif node.statistics:
                value = node.statistics[0].item()
                found[node.key] = {value, (value / rows,)}
            elif node.name in ("__getitem__", "masked_select") and len(node.parents) > 1:
                found[node.key] = {_but(rows, node.shapes[0]), (np.prod(node.shapes[0]) / rows, 0)}
        return found

    def lengths(self) -> dict[Hashable, float]:
        """How many values a row has in each of the model's inputs that has rows."""
        return {
            (node.key, place): math.prod(slot.shape)
            for node in self.calls
            for place, slot in enumerate(node.call.slots if node.call else ())
            if slot.layout
        }

    def averages(self) -> bool:
        """Whether the rows' losses seem to meet in a mean, a division or the model."""
        return any(
            node.call or node.name == "mean" or node.func in DIVISIONS or reduction == "mean"
            for node in self.nodes
            for reduction in [(node.kwargs or {}).get("reduction")]
            if node.loop and not node.single and () in _result_shapes(node)
        )

    def takes_activations(self) -> bool:
        """Whether the loss reaches into the model, through a hook or an attribute."""
        return any(isinstance(o.ref.place, tuple) for node in self.nodes for o in recorded(node))

    def outputs_in_use(self) -> set[tuple[Pass, int]]:
        refs = [*filter(None, self.refs), *(o.ref for node in self.nodes for o in recorded(node))]
        return {(r.node.call, r.place) for r in refs if r.node.call and isinstance(r.place, int)}

    def spend(self) -> None:
        for node in self.nodes:
            if node.loop:
                node.spend()


def _result_shapes(node: Node) -> list[tuple[int, ...]]:
    shapes = node.shapes.values() if isinstance(node.shapes, dict) else node.shapes
    return [tuple(shape) for shape in shapes]


def _but(rows: int, shape: Any) -> tuple[int, ...]:
    sizes = list(shape)
    if rows in sizes:
        sizes.remove(rows)
    return tuple(sizes)
