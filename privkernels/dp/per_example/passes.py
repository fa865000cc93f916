"""One forward pass of a private model, and the backward pass that belongs to it."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from ...ops._dispatch import full_precision
from ..errors import PrivacyError
from .interceptor import undispatched
from .layout import Layout, Slot
from .ledger import Entry, Ledger
from .plan import Plan, Unplanned
from .recorder import Recorder
from .terms import Dense
from .trees import leaves, map_leaves, tensors, with_tensors

if TYPE_CHECKING:
    from .private_model import PrivateModel


@dataclass
class Gradients:
    """Some examples' gradients: each is its part of the entries, times `scale`."""

    entries: list[Entry]
    examples: int
    scale: float
    doubts: list[tuple[Tensor, str]] = field(default_factory=list)
    scaling_doubt: str | None = None  # a refusal, unless a GradScaler takes the step


class Pass:
    """Used as it is for an empty batch, which has no gradients."""

    def __init__(self, model: "PrivateModel", ledger: Ledger) -> None:
        self.model, self.ledger, self.loss_reduction = model, ledger, model.loss_reduction
        self.scaling_doubt: str | None = None
        self._edges: dict[int, tuple[GradientEdge, Layout]] = {}
        self._spent = False

    def note_output(self, index: int, output: Tensor, slot: Slot | None) -> None:
        if slot and slot.layout:
            self._edges[index] = get_gradient_edge(output), slot.layout

    def backward(self, losses: list[Tensor], seeds: Any, loss_scale: float) -> None:
        if self._spent:
            raise PrivacyError(
                "backward() ran twice on one forward pass, which would count each example twice: "
                "add the losses and call it once"
            )
        self._spent, self._edges = True, {}
        views = self.ledger.views
        per_row = self.ledger.rows if self.loss_reduction == "mean" else 1
        scale = per_row / views / loss_scale
        for entries, examples in self._run_backward(losses, seeds):
            with full_precision():
                self.model.sink(
                    Gradients(entries, examples, scale, self.ledger.doubts, self.scaling_doubt)
                )

    def _run_backward(self, losses: list[Tensor], seeds: Any) -> Iterator[tuple[list[Entry], int]]:
        yield [], 0

    def check_separable(
        self, loss: Tensor, used: frozenset[int], signature: frozenset[str]
    ) -> None:
        """Once per kind of loss: its second derivative must not link one example to another."""
        found = [self._edges[index] for index in used if index in self._edges]
        rows, views = self.ledger.rows, self.ledger.views
        if signature in self.model.checked_losses or not found or rows <= views:
            return
        edges, layouts = zip(*found, strict=True)
        generator = torch.Generator(loss.device).manual_seed(0)
        # A loss that has no second derivative cannot be checked this way.
        with contextlib.suppress(RuntimeError), torch.enable_grad():
            grads = torch.autograd.grad(loss, edges, create_graph=True, materialize_grads=False)
            firsts = [layout.split(g, rows)[0] for g, layout in zip(grads, layouts, strict=True)]
            nudges = [torch.empty_like(first).normal_(generator=generator) for first in firsts]
            responses = torch.autograd.grad(
                firsts, edges, nudges, retain_graph=True, allow_unused=True
            )
            for response, layout in zip(responses, layouts, strict=True):
                if (
                    response is not None
                    and layout.split(response, rows)[views:].nan_to_num(0, 0, 0).any()
                ):
                    raise PrivacyError(
                        "the loss mixes examples (as a contrastive loss or a function of its "
                        "mean does), so clipping cannot bound one example's effect: use a mean or "
                        "a sum of per-example losses"
                    )
        self.model.checked_losses.add(signature)


class BatchedPass(Pass):
    """The whole batch at once, under the recorder."""

    def __init__(self, model: "PrivateModel", ledger: Ledger, plan: Plan) -> None:
        super().__init__(model, ledger)
        self._recorder: Recorder | None = Recorder(plan, ledger)

    def forward(self, args: Any, kwargs: Any) -> Any:
        assert self._recorder is not None
        with self._recorder:
            return self.model.inner(*args, **kwargs)

    def _run_backward(self, losses: list[Tensor], seeds: Any) -> Iterator[tuple[list[Entry], int]]:
        recorder, self._recorder = self._recorder, None
        assert recorder is not None
        self.ledger.open = True
        try:
            with recorder:  # checkpointed blocks run again in here
                undispatched(torch.autograd.backward)(losses, seeds)
        except Unplanned as reason:
            raise PrivacyError(
                f"a reentrant checkpoint cannot be recorded ({reason}): use_reentrant=False can"
            ) from None
        finally:
            self.ledger.open = False
        with self.model.ordinary_gradients(), torch.no_grad(), full_precision():
            entries = self.ledger.entries()
        yield ([], 0) if self.ledger.void else (entries, self.ledger.rows // self.ledger.views)


def run_alone(forward: Callable[..., Any], call: Any, slots: list[Slot], rows: int) -> list[Any]:
    """The model's result for each row by itself."""
    columns = [
        slot.layout.split(tensor, rows).unbind() if slot.layout else [tensor] * rows
        for tensor, slot in zip(tensors(call), slots, strict=True)
    ]
    calls = [with_tensors(call, list(row)) for row in zip(*columns, strict=True)]
    return [forward(*args, **kwargs) for args, kwargs in calls]


def assemble(parts: list[Tensor], slot: Slot | None, reduction: str) -> Tensor:
    """The batch's output from each row's: joined, or reduced if it has no batch axis."""
    if slot is None or any(part.shape != parts[0].shape for part in parts):
        raise PrivacyError(
            "the model must run one example at a time, but the shape of its output depends on the "
            "data: pad it to a fixed size"
        )
    stacked = torch.stack(parts)
    if slot.layout:
        # A model that squeezes its output loses the batch axis at one example.
        return slot.layout.join(stacked.reshape(len(parts), *slot.shape))
    return getattr(stacked, reduction)(0) if stacked.is_floating_point() else parts[0]


class LoopPass(Pass):
    """One example at a time with ordinary autograd: slow, and exact for any model."""

    def __init__(self, model: "PrivateModel", ledger: Ledger, plan: Plan) -> None:
        super().__init__(model, ledger)
        self._plan = plan

    def forward(self, args: Any, kwargs: Any) -> Any:
        results = run_alone(self.model.inner, (args, kwargs), self._plan.inputs, self.ledger.rows)
        self._outputs = [tensors(result) for result in results]
        self._cuts = [
            [t.detach().requires_grad_(t.requires_grad) for t in row] for row in self._outputs
        ]
        columns = zip(zip(*self._cuts, strict=True), self._plan.outputs, strict=True)
        joined = [assemble(list(parts), slot, self.loss_reduction) for parts, slot in columns]
        # Objects such as key-value caches cannot be joined, and one example's would mislead.
        plain = (Tensor, int, float, str, type(None))
        template = results[0]
        if not all(isinstance(leaf, plain) for leaf in leaves(template)):
            template = map_leaves(lambda leaf: leaf if isinstance(leaf, plain) else None, template)
        return with_tensors(template, joined)

    def _run_backward(self, losses: list[Tensor], seeds: Any) -> Iterator[tuple[list[Entry], int]]:
        outputs, cuts, views = self._outputs, self._cuts, self.ledger.views
        self._outputs = self._cuts = []
        torch.autograd.backward(losses, seeds)
        for first in range(0, len(outputs), views):
            pairs = [
                (output, cut.grad)
                for row in range(first, first + views)
                for output, cut in zip(outputs[row], cuts[row], strict=True)
                if cut.grad is not None
            ]
            with self.model.ordinary_gradients():
                grads = parameter_gradients(self.ledger.parameters, pairs)
            found = zip(self.ledger.parameters, grads, strict=True)
            path = "whole model, example by example"
            yield [Entry(p, None, Dense(g[None], path)) for p, g in found if g is not None], 1


def parameter_gradients(parameters: list[Tensor], seeded: list[Any]) -> list[Tensor | None]:
    """Like torch.autograd.grad, which reentrant checkpoints refuse, from (output, seed) pairs."""
    before = [p.grad for p in parameters]
    try:
        for p in parameters:
            p.grad = None
        if seeded:
            outputs, seeds = zip(*seeded, strict=True)
            torch.autograd.backward(outputs, seeds)
        return [None if p.grad is None else p.grad.to_dense() for p in parameters]
    finally:
        for p, grad in zip(parameters, before, strict=True):
            p.grad = grad
