"""CUDA graphs of a loss and its backward pass, for training without privacy.

A graph freezes Python's numbers, branches and draws. So a kind of micro-batch runs eagerly at
first, and is captured only if that changed nothing in the model's Python state, drew nothing on the
host and never waited for the card. Every one of those runs is a step's own work, so a loss may
move statistics or fit models of its own.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..dp.python_state import PythonState
from ..dp.randomness.holders import held_by
from ..dp.trees import map_leaves, tensors, with_tensors
from ..ops._gpu.capture import GraphRecorder
from ..runtime import torch_internals
from ..runtime.capturable import obstacles
from .optimizers import has_sparse_gradients

MOST_GRAPHS = 32  # further kinds of micro-batch run eagerly
MOST_CHANGES = 4  # of the model, in micro-batches that follow each other

Result = tuple[Tensor, list[Tensor]]  # the loss, and the weights that have a gradient


@dataclass
class _Kind:
    runs: int = 0
    inputs: list[Tensor] | None = None
    replay: Callable[[], Result] | None = None


def _obstacle_in(module: nn.Module) -> str | None:
    if has_sparse_gradients(module):
        return "the model has sparse gradients"
    return "the model has a generator of its own" if held_by(module) else None


def backward_eagerly(loss: Tensor, share: float) -> Tensor:
    """Adds `share` times the loss's gradient to each `grad`, and returns that share of the loss."""
    part = loss * share
    part.backward()
    return part.detach()


class LossGraphs:
    """`loss` takes a micro-batch's tensors. `obstacle` says why it runs eagerly for good."""

    def __init__(
        self, module: nn.Module, optimizer: Optimizer, loss: Callable[[Any], Tensor]
    ) -> None:
        self._module, self._optimizer, self._loss = module, optimizer, loss
        self._device = next(module.parameters()).device
        self.obstacle = _obstacle_in(module)
        self._changes = 0
        self._start_again()

    def _start_again(self) -> None:
        self._kinds: dict[Hashable, _Kind] = {}
        self._recorder = GraphRecorder(self._device)
        self._gradients: dict[Tensor, Tensor] = {}  # which all the graphs write to
        self._tensors = [*self._module.parameters(), *self._module.buffers()]
        self._addresses = [tensor.data_ptr() for tensor in self._tensors]
        self._state = PythonState(self._module, may_change=self._tensors)

    def _follow_model(self) -> None:
        if self._state.holds() and self._addresses == [t.data_ptr() for t in self._tensors]:
            self._changes = 0
            return
        self._changes += 1
        if self._changes >= MOST_CHANGES:
            self.obstacle = "the model changes from step to step"
        self._start_again()

    def backward(self, fetched: Any, phase: Hashable, share: float) -> Tensor:
        """As `backward_eagerly`, from a graph where possible. `phase` identifies the Python state
        that the loss branches on, and None forbids a graph."""
        if self.obstacle or phase is None:
            return backward_eagerly(self._loss(fetched), share)
        self._follow_model()
        groups = self._optimizer.param_groups
        trained = [p for group in groups for p in group["params"] if p.requires_grad]
        shapes = repr(map_leaves(lambda t: t if t is None else (t.shape, t.dtype), fetched))
        kind = self._kinds.setdefault((phase, shapes, *map(id, trained)), _Kind())
        kind.runs += 1
        if kind.replay:
            torch_internals.foreach_copy_(kind.inputs, tensors(fetched))
            return self._add(kind.replay(), share)
        if kind.runs == 1 or sum(bool(own.replay) for own in self._kinds.values()) >= MOST_GRAPHS:
            # The first run compiles and checks the kernels.
            return backward_eagerly(self._loss(fetched), share)
        if kind.runs == 2:
            with obstacles(self._device) as found:
                part = backward_eagerly(self._loss(fetched), share)
            self.obstacle = found[0] if found else self.obstacle
            return part
        return self._add(self._capture(kind, fetched, trained), share)

    def _capture(self, kind: _Kind, fetched: Any, trained: list[Tensor]) -> Result:
        """The result is that of the recorder's rehearsal, since a capture itself runs nothing."""
        kind.inputs = [tensor.clone() for tensor in tensors(fetched)]
        static, results = with_tensors(fetched, kind.inputs), list[Result]()

        def work() -> Result:
            results.append(self._differentiate(static, trained))
            return results[-1]

        try:
            kind.replay = self._recorder.record(work)
        except RuntimeError as error:
            if not results:
                raise
            self.obstacle = str(error).partition("\n")[0]
        return results[0]

    def _differentiate(self, fetched: Any, trained: list[Tensor]) -> Result:
        """Leaves the gradients in the shared buffers, and each `grad` as it was."""
        earlier = [p.grad for p in trained]
        try:
            self._optimizer.zero_grad()
            (loss := self._loss(fetched)).backward()
            found = {p: p.grad for p in trained if p.grad is not None}
        finally:
            for p, grad in zip(trained, earlier, strict=True):
                p.grad = grad
        self._gradients |= {p: torch.empty_like(p) for p in found if p not in self._gradients}
        torch_internals.foreach_copy_([self._gradients[p] for p in found], [*found.values()])
        return loss.detach(), [*found]

    def _add(self, result: Result, share: float) -> Tensor:
        loss, weights = result
        parts = torch_internals.foreach_mul([self._gradients[p] for p in weights], share)
        earlier = {p: p.grad for p in weights if p.grad is not None}
        for p, part in zip(weights, parts, strict=True):
            p.grad = part
        if earlier:
            torch_internals.foreach_add_([p.grad for p in earlier], [*earlier.values()])
        return loss * share
