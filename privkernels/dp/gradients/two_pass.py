"""The backward pass of a checkpointed model, which must not keep every layer's term.

A clipping factor needs all the layers' norms. So a first pass takes those and drops the terms, a
few at a time, and a second pass makes the terms again for their weighted sums.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ...ops.layers.weights import Weights
from ..checks.tape.shared import graph_leaves
from ..errors import PrivacyError
from . import grouped_norms
from .collector import Collector, Entry, Use, Weight
from .units import Gradients

LEAST_VALUES = 2**22  # in the checkpointed layers' inputs; fewer are not worth a second pass
WEIGHTS_HELD = 3  # matrices whose terms make one group

Uses = list[list[Use]]  # of each call of the model


def saves_memory(collectors: list[Collector]) -> bool:
    return sum(collector.recomputed for collector in collectors) >= LEAST_VALUES


def gradients_fit(collectors: list[Collector]) -> bool:
    """Whether all rows' whole gradients take less room than the checkpoints, as with LoRA."""
    trained = sum(p.numel() for p in collectors[0].parameters)
    return all(8 * collector.rows * trained <= collector.recomputed for collector in collectors)


@contextlib.contextmanager
def handing_over(
    collectors: list[Collector], context: Callable[[], Any], take: Callable[[Uses], None] | None
) -> Iterator[None]:
    """During a backward pass, `take` gets the terms so far. The last ones are not taken."""
    if take is None:
        yield
        return
    held = 0

    def before_term(source: Weight) -> None:
        nonlocal held
        if source.tensor.ndim > 1:
            if held == WEIGHTS_HELD:
                with context():
                    take([collector.uses() for collector in collectors])
                held = 0
            held += 1

    for collector in collectors:
        collector.before_term = before_term
    try:
        yield
    finally:
        for collector in collectors:
            collector.before_term = None


class TwoPass:
    """`run(take, retain)` is a backward pass under `handing_over`.

    `shared` holds the parameters that have several uses, whose norm needs them all at once. Their
    terms are kept. It is learnt here, at the price of one more pass.
    """

    def __init__(
        self,
        collectors: list[Collector],
        losses: list[Tensor],
        shared: set[int],
        run: Callable[[Callable[[Uses], None], bool], None],
        gather: Callable[[Uses], Gradients],
    ) -> None:
        self._collectors, self._shared, self._backward, self._gather = (
            collectors,
            shared,
            run,
            gather,
        )
        self._leaves, self._runs = graph_leaves(losses), 0
        self._measured: list[tuple[set[int], Tensor]] = []  # each group's parameters and norms
        self._kept: Uses = []

    def _run(self, take: Callable[[Uses], None], retain: bool) -> None:
        """An input that asks for its gradient gets it from the first pass alone."""
        grads = [(leaf, leaf.grad) for leaf in self._leaves] if self._runs else []
        self._runs += 1
        for leaf, _ in grads:
            leaf.grad = None
        self._backward(take, retain)
        for leaf, grad in grads:
            leaf.grad = grad

    def measure(self, context: Callable[[], Any]) -> None:
        while late := self._first_pass(context):
            self._shared |= late

    def _first_pass(self, context: Callable[[], Any]) -> set[int]:
        """Returns the parameters that came again after their norm was taken."""
        done: set[int] = set()
        late: set[int] = set()
        self._measured, self._kept = [], [[] for _ in self._collectors]

        def take(uses: Uses) -> None:
            for own, kept in zip(uses, self._kept, strict=True):
                kept += [use for use in own if use[0] in self._shared]
            roots, entries = self._unshared(uses)
            late.update(roots & done)
            done.update(roots)
            if entries:
                self._measured.append((roots, _sq_norms(entries)))

        self._run(take, retain=True)
        with context():
            for collector, kept in zip(self._collectors, self._kept, strict=True):
                kept += collector.uses()
        return late | (_roots(self._kept) & done)

    def kept(self) -> Gradients:
        """The terms that were not dropped, with the others as their rest."""
        gradients = self._gather(self._kept)
        gradients.rest = self if self._measured else None
        return gradients

    def _unshared(self, uses: Uses) -> tuple[set[int], list[Entry]]:
        for own in uses:
            own[:] = [use for use in own if use[0] not in self._shared]
        return _roots(uses), self._gather(uses).entries

    def sq_norms(self) -> Tensor:
        device = self._measured[0][1].device
        return torch.stack([norms.to(device) for _, norms in self._measured]).sum(0)

    def weigh(self, weights: Weights, add: Callable[[list[Entry], Weights], None]) -> None:
        self._weighing = weights, add

    def second_pass(self) -> tuple[Tensor, str]:
        """No group may count for more than it measured in the first, which keeps the bound
        even if the model does not repeat itself. Returns the doubt that it did not."""
        weights, add = self._weighing
        measured, drifts = iter(self._measured), []

        def take(uses: Uses) -> None:
            roots, entries = self._unshared(uses)
            if not entries:
                return
            expected, first = next(measured, (None, weights.factors))
            if roots != expected:
                raise PrivacyError(_UNREPEATABLE)
            first, second = (n.to(weights.factors.device) for n in (first, _sq_norms(entries)))
            shares = (first / second).sqrt().clamp(max=1).nan_to_num(0)
            finite = second.isfinite() & (True if weights.finite is None else weights.finite)
            mask = None if finite.is_cpu and finite.all() else finite
            add(entries, Weights((weights.factors * shares).to(weights.factors.dtype), mask))
            drifts.append(second - first)

        self._run(take, retain=False)
        for collector in self._collectors:
            collector.forget()
        if len(drifts) < len(self._measured):
            raise PrivacyError(_UNREPEATABLE)
        counted = weights.factors.double().square()
        drift = (torch.stack(drifts).abs().sum(0) * counted).nansum()
        size = (self.sq_norms().to(counted.device) * counted).nansum()
        return drift > 0.1 * size, _UNREPEATABLE


_UNREPEATABLE = (
    "a checkpointed model runs backward twice, to save memory, and this one gave other gradients "
    "the second time: keep preserve_rng_state on, and do not change saved tensors during the "
    "backward pass"
)


def _roots(uses: Uses) -> set[int]:
    return {root for own in uses for root, _, _ in own}


def _sq_norms(entries: list[Entry]) -> Tensor:
    return grouped_norms.sq_norms([entry.term for entry in entries])
