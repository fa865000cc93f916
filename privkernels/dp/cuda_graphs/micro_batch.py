"""The graph from a micro-batch to its clipped sum, for any number of examples up to its size."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...ops._gpu.capture import GraphRecorder
from ...runtime import torch_internals
from ...runtime.capturable import refuse_obstacles
from ..checks import tolerances
from ..checks.backward import unit_gradients
from ..checks.model import CheckedModel
from ..checks.tape.batches import identified
from ..checks.tape.trace import Trace
from ..errors import PrivacyError
from ..gradients.units import Gradients
from ..mechanism.gaussian import Mechanism
from ..mechanism.origin import Origin, whole
from ..mechanism.sampling import Draw, Piece
from ..mechanism.static_sums import StaticSums
from ..trees import tensors, with_tensors

# From a batch and its number of rows: the loss to differentiate, and each row's.
Losses = Callable[[Any, int], tuple[Tensor, Tensor]]


def padded_size(units: int, rows_each: int) -> int:
    """At most an eighth more, so that the sizes of Poisson batches share a few graphs."""
    step = max(1, 8 // rows_each, 2 ** (units.bit_length() - 4))
    return -(-units // step) * step


class MicroBatchGraph:
    """The places beyond the examples repeat them, so that they hold valid inputs, under a weight of
    zero. Their gradients are masked, as any example's is, if they are not finite."""

    def __init__(
        self,
        mechanism: Mechanism,
        model: CheckedModel,
        sums: StaticSums,
        recorder: GraphRecorder,
        losses: Losses,
        reduction: str,
        batch: Any,
        shape: tuple[int, int],
        *,
        tries_first: bool,
    ) -> None:
        """`shape` is the most units, and the rows of each. `batch` has at least two units. The sums
        stay as they are."""
        self._mechanism, self._model, self._sums = mechanism, model, sums
        size, rows_each = shape
        self._rows_each = rows_each
        given, device = tensors(batch), next(iter(sums.totals)).device
        self._inputs = [_room_for(size * rows_each, tensor, device) for tensor in given]
        self._batch = with_tensors(batch, self._inputs)
        self._counts = torch.zeros(2, dtype=torch.int64, device=device)  # filled and counted rows
        self._piece = Piece(
            Draw(size * rows_each), np.arange(size * rows_each), np.full(size, rows_each)
        )
        self._load(given)
        work = partial(self._work, losses, reduction)
        try:
            with sums.unchanged():
                if tries_first:
                    refuse_obstacles(work, device)
                self._replay = recorder.record(work)
                self._check_padding(len(given[0]) // rows_each)
        except RuntimeError as error:
            error.add_note(
                "This happened while the step was captured in a CUDA graph, where neither the "
                "model nor the loss may read a value back (.item(), a branch on a tensor, a "
                "boolean index) or copy one from the CPU."
            )
            raise

    def __call__(self, batch: Any, piece: Piece) -> Tensor:
        """Adds the piece to the mechanism's step, and returns the sum of its rows' losses."""
        self._mechanism.admit(whole(piece))
        self._load(tensors(batch))
        with self._mechanism.randomness:
            total, doubts = self._replay()
        self._mechanism.add(Gradients([], np.arange(len(piece.counts)), 1.0, doubts))
        return total

    def _load(self, given: list[Tensor]) -> None:
        for static, tensor in zip(self._inputs, given, strict=True):
            static[: len(tensor)].copy_(tensor, non_blocking=True)
        self._counts.fill_(len(given[0]))

    def _work(self, losses: Losses, reduction: str) -> tuple[Tensor, list[tuple[Tensor, str]]]:
        places = torch.arange(len(self._piece.rows), device=self._counts.device)
        sources, counted = places % self._counts[0], places < self._counts[1]
        weights, doubts = counted[:: self._rows_each].double(), []

        def add(gradients: Gradients) -> None:
            doubts.extend(gradients.doubts)
            if len(units := gradients.units):
                scale = weights[units[0] : units[-1] + 1] * gradients.scale
                self._mechanism.add_to(self._sums.totals, replace(gradients, scale=scale))

        padded = with_tensors(self._batch, [t[sources] for t in self._inputs])
        loss, each = losses(identified(padded, self._piece), len(places))
        with torch_internals.no_subclass_dispatch():
            trace = Trace([loss], None)
            try:
                origin = trace.origin(lambda rows: self._piece, self._mechanism.sampler.views)
                _check_repeatable(trace, origin)
                unit_gradients(self._model, trace, origin, reduction, add)
            finally:
                trace.spend()
            return each.detach().float().where(counted, 0).sum(), doubts

    def _check_padding(self, examples: int) -> None:
        """Libraries take other branches under capture than the eager checks saw. So half of the
        examples are counted twice: beside the other half, and beside copies of themselves."""
        half = examples // 2 * self._rows_each

        def replay(filled: int) -> None:
            self._counts.copy_(torch.tensor([filled, half], device="cpu"))
            self._replay()

        together, alone = self._sums.of_each(
            partial(replay, examples * self._rows_each), partial(replay, half)
        )
        if not tolerances.change(together, alone, together.norm()) <= tolerances.GRAPH:
            raise PrivacyError(
                "in the CUDA graph one example changes another's gradient, though not outside it: "
                "the model or the loss must not mix examples while it is captured"
            )


def _room_for(rows: int, like: Tensor, device: torch.device) -> Tensor:
    last = like.ndim == 4 and not like.is_contiguous() and like.stride(1) == 1
    layout = torch.channels_last if last else torch.contiguous_format
    shape = rows, *like.shape[1:]
    return torch.empty(shape, dtype=like.dtype, device=device, memory_format=layout)


def _check_repeatable(trace: Trace, origin: Origin) -> None:
    if any(node.statistics for node in trace.nodes):
        raise PrivacyError(
            "the loss takes a number that is computed from the whole batch, which must be checked "
            "in every step and so cannot be in a CUDA graph: compute it for each example"
        )
    if not origin.carried or len(origin.rows) != len(origin.owners):
        raise PrivacyError("loss_fn must pass every row of the batch that it is given to the model")
