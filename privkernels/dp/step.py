"""The one assembly of a private step: micro-batches, losses, clipping, noise and the update."""

import contextlib
import itertools
import random
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from ..ops.noise import NoiseStream
from ..runtime import torch_internals
from ..runtime.memory import rows_that_fit
from .checks.tape.batches import batch_leaves, identified, leaves_of
from .checks.tape.escapes import read_before
from .checks.tape.memory import last_write, mark_data
from .checks.tape.nodes import Node, Ref, Tape
from .checks.tape.tracked import Tracked, track
from .cuda_graphs.graphs import Graphs, can_capture, check_batch, users_code
from .cuda_graphs.micro_batch import MicroBatchGraph
from .cuda_graphs.packs import PackGraph
from .errors import PrivacyError
from .mechanism.gaussian import Mechanism
from .mechanism.origin import whole
from .mechanism.sampling import Piece
from .model.private_model import PrivateModel
from .packed import NextTokenLosses, PackedModel
from .packed.batches import Rows
from .packed.model import Reduce, row_means
from .randomness.generators import Lease, SecretGenerators, refuse_capture
from .randomness.holders import Generator, held_by

_MOVES = ("to", "cuda", "cpu", "pin_memory")


class PrivateOptimizer(Protocol):
    """What a step needs of the optimizer that `make_private` returned."""

    _mechanism: Mechanism
    _model: PrivateModel

    def _check_in_use(self) -> None: ...

    def zero_grad(self) -> None: ...

    def signal_skip_step(self) -> None: ...

    def step(self) -> Any: ...


class PrivateStep:
    """Takes one private step for each batch, from a function that gives each row's loss.

    The function may use any Python: it can read values, go through NumPy, tokenise and pad. To
    check that no row's loss depends on another row, the step calls it again on changed batches.
    So it must take all its data from its argument, and keep nothing from one call for the next.

    Args:
        optimizer: The optimizer that `make_private` returned.
        losses: From a batch to a tensor with one loss for each of its rows, in their order.
        micro_batch_size: The most units that go through the model at once. By default all, or on a
            GPU as many as fit, unless a collator of your own could change the rows' shapes.

    Raises:
        TypeError: The optimizer is not a private one, or `losses` is no function.
        ValueError: `micro_batch_size` is not a positive integer.
    """

    def __init__(
        self,
        optimizer: PrivateOptimizer,
        losses: Callable[[Any], Tensor],
        micro_batch_size: int | None = None,
    ) -> None:
        if not hasattr(optimizer, "signal_skip_step"):
            optimizer = getattr(optimizer, "optimizer", optimizer)  # Accelerate's, around ours
        if not hasattr(optimizer, "signal_skip_step"):
            raise TypeError("optimizer must be the one that make_private returned")
        if not callable(losses):
            raise TypeError(f"losses must be a function of a batch, not {type(losses).__name__}")
        if micro_batch_size is not None and (
            not isinstance(micro_batch_size, int) or micro_batch_size < 1
        ):
            raise ValueError("micro_batch_size must be a positive integer, or None")
        self._optimizer, self._losses, self._most = optimizer, losses, micro_batch_size
        self._mechanism, self._model = optimizer._mechanism, optimizer._model
        self._generators: list[Generator] = held_by(losses)
        self._graphs: Graphs | None = None
        self._must_capture = False
        alone = self._model.may_run_alone
        self._may_choose_size = micro_batch_size is None and alone and can_capture(self._model)
        if isinstance(losses, NextTokenLosses):
            self.try_graphs(losses.packed.graph_obstacle() or users_code(self._model.module))

    @classmethod
    def graphed(
        cls, optimizer: PrivateOptimizer, losses: Callable[[Any], Tensor], most: int
    ) -> Self:
        """A step that replays CUDA graphs, and raises where it cannot."""
        if not callable(losses):
            raise TypeError(f"loss_fn must be a function of a batch, not {type(losses).__name__}")
        if not isinstance(most, int) or most < 2:
            raise ValueError("micro_batch_size must be an integer of at least 2")
        step = cls(optimizer, losses, most)
        step._graphs = Graphs(step._mechanism, step._model, step._reduced, most, vouched=True)
        step._must_capture = True
        return step

    def try_graphs(self, obstacle: str | None = None) -> None:
        """For a loss that we own. On a GPU the step then replays CUDA graphs, or says why not."""
        if not can_capture(self._model):
            return
        if obstacle:
            return self._run_eagerly(obstacle)
        with self._or_eagerly():
            most = self._most or sys.maxsize
            self._graphs = Graphs(self._mechanism, self._model, self._reduced, most, vouched=False)

    @property
    def has_graphs(self) -> bool:
        return self._graphs is not None

    @property
    def replays(self) -> int:
        """The micro-batches that CUDA graphs have run."""
        return self._graphs.replays if self._graphs else 0

    @contextlib.contextmanager
    def _or_eagerly(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, ValueError) as error:
            if self._must_capture:
                raise
            self._run_eagerly(str(error).partition("\n")[0])

    def _run_eagerly(self, reason: str) -> None:
        self._graphs = None
        warnings.warn(f"the step runs eagerly, and not as a CUDA graph: {reason}", stacklevel=2)

    def __call__(self, batch: Any) -> Tensor:
        """Takes the step, after which each `p.grad` is the noised gradient.

        Args:
            batch: As the private loader gave it, on any device.

        Returns:
            The mean of the rows' losses, which has no noise. It is zero for an empty batch.

        Raises:
            PrivacyError: One row's loss depends on another row, or the batch is not the loader's.
        """
        tape = self._identify(batch)[0]
        with self.taking():
            self.add_batch(batch)
        return from_data(self.mean_loss(), tape)

    @contextlib.contextmanager
    def taking(self) -> Iterator[None]:
        """One step, on the micro-batches that are added within. It ends with the update."""
        self.begin()
        try:
            with torch.enable_grad():
                yield
        except BaseException as error:
            if self._graphs:
                self._graphs.forget()
            cut_short = PrivacyError(f"this step was cut short by {error!r}")
            self._mechanism.refuse(cut_short)
            raise
        self.end()

    def begin(self) -> None:
        """With `end`, for a trainer that spreads a step over several hooks."""
        refuse_capture()
        self._optimizer._check_in_use()
        self._optimizer.zero_grad()
        self._total, self._rows = torch.zeros((), device=self._model.parameters[0].device), 0
        if self._graphs:
            with self._or_eagerly():
                self._graphs.begin_step()

    def end_micro_batch(self) -> None:
        """After a trainer's own backward pass, if more will come. Until the step ends, the
        trainer's code can then neither discard the sums nor change the learning rate."""
        self._optimizer.signal_skip_step()
        self._optimizer.step()

    def end(self) -> None:
        """Charges the step, noises its sums and updates the weights."""
        self._optimizer.step()

    def add_batch(self, batch: Any) -> None:
        """Adds a batch as the private loader gave it, by the function of the losses."""
        tape, devices = self._identify(batch)
        piece = tape.piece
        assert piece is not None
        if self._graphs:
            with self._or_eagerly(), torch_internals.no_subclass_dispatch():
                check_batch(batch, tape.rows)
                devices = [self._graphs.device]
        if self._may_choose_size and len(piece.rows):
            self._may_choose_size, self._most = False, self._units_that_fit(batch, piece)
        tape.touch()
        if reason := read_before(tape):
            self._mechanism.unchecked("exported", reason)
        own = self._losses
        if isinstance(own, NextTokenLosses) and (rows := own.rows(self._mechanism, piece, batch)):
            return self.add_packed([piece], own.packed, rows)
        for part, own_rows in self._parts(batch, piece):
            part.loss = partial(self._loss, devices)
            self.add_rows(part, own_rows, tape.lease)

    def add_rows(self, piece: Piece, batch: Any, lease: Lease | None = None) -> None:
        """Adds a micro-batch by the function of the losses. Its piece can compute that again."""
        rows = len(piece.rows)
        if not rows and self._model.may_run_alone:
            return self._mechanism.admit(whole(piece))
        graph: MicroBatchGraph | None = None
        if self._graphs:
            with torch_internals.no_subclass_dispatch():
                plain = _map_tensors(Tensor.detach, batch)
            with self._or_eagerly():
                graph = self._graphs.graph_for(plain, piece)
        if graph:
            self._total += graph(plain, piece)
            self._rows += rows
            return
        batch = identified(batch, piece, lease)
        loss = piece.loss(batch, rows) if piece.loss else self._reduced(batch, rows)[0]
        self.add_loss(piece, loss)
        if self._graphs:
            self._graphs.ran_eagerly()

    def add_packed(
        self, pieces: list[Piece], model: PackedModel, rows: Rows, reduce: Reduce = row_means
    ) -> None:
        """Adds a language model's records, which it takes end to end."""
        for piece in pieces:
            self._mechanism.admit(whole(piece))
            self._rows += len(piece.rows)
        for units in model.cut(pieces, rows, self._most):
            graph: PackGraph | None = None
            if self._graphs:
                with self._or_eagerly():
                    graph = self._graphs.graph_for_pack(model, units, reduce)
            self._total += graph(units) if graph else model.add(self._mechanism, units, reduce)
        self._mechanism.finish(False)

    def add_loss(self, piece: Piece, loss: Tensor) -> None:
        """Adds a micro-batch by its loss, which is reduced as the model's `loss_reduction` says."""
        sampler = self._mechanism.sampler
        sampler.announced = piece  # the loss need not use any tensor of the batch
        try:
            loss.backward()
        finally:
            sampler.announced = None
        self.count_loss(loss, len(piece.rows))

    def count_loss(self, loss: Tensor, rows: int) -> None:
        """Towards `mean_loss`, for a micro-batch whose backward pass has run."""
        if rows:
            with torch_internals.no_subclass_dispatch():
                weight = rows if self._model.loss_reduction == "mean" else 1
                self._total.add_(loss.detach(), alpha=weight)
            self._rows += rows

    def mean_loss(self) -> Tensor:
        """Of the latest step's rows, with no noise."""
        return self._total / max(1, self._rows)

    def _units_that_fit(self, batch: Any, piece: Piece) -> int | None:
        """From passes on rows of zeros. None if those cannot tell."""

        def run(rows: int) -> None:
            self._losses(_map_tensors(lambda t: t.new_zeros(rows, *t.shape[1:]), batch))

        sampler = self._mechanism.sampler
        if not (piece.records and piece.records.collates_by_row):
            return None
        # The function may refuse zeros, or find more rows in the batch's lists.
        with self._model.inside(), contextlib.suppress(RuntimeError, ValueError, LookupError):
            rows_each = sampler.views * (sampler.units.rows_per_unit if sampler.units else 1)
            return max(1, rows_that_fit(self._model.module, run) // rows_each)
        return None

    def _identify(self, batch: Any) -> tuple[Tape, list[torch.device]]:
        """The batch's tape, and the device of each of its tensors."""
        found = [leaf for leaf in leaves_of(batch, 0) if isinstance(leaf, Tensor)]
        tapes = {loaded(tensor).node.tape for tensor in found}
        for draw in () if found else self._mechanism.sampler.waiting:
            tapes |= {tape for own, tape in draw.plain if own is batch}
        if len(tapes) != 1:
            raise _not_as_given()
        return tapes.pop(), [tensor.device for tensor in found]

    def _parts(self, batch: Any, piece: Piece) -> Iterator[tuple[Piece, Any]]:
        """Micro-batches of whole units. Any but the default collator must make each by itself,
        unless a graph wants them in the batch's shape."""
        most, ranks = self._most or max(1, len(piece.counts)), self._mechanism.sampler.ranks
        parts = self._mechanism.cut(piece, most, alike=self.has_graphs)
        records, start = piece.records, 0
        assert records is not None
        if not self._model.may_run_alone:  # every rank must take as many passes
            count = int(ranks.table(len(parts)).max())
            nothing = partial(replace, piece, rows=piece.rows[:0], counts=piece.counts[:0])
            parts += [nothing() for _ in range(count - len(parts))]
        for part in parts:
            rows = slice(start, start := start + len(part.rows))
            if len(parts) == 1:
                yield part, batch
            elif records.collates_by_row or self.has_graphs or not len(part.rows):
                with torch_internals.no_subclass_dispatch():
                    own = batch_leaves(itemgetter(rows), batch, len(piece.rows))
                yield part, own
            else:
                with SecretGenerators(self._mechanism.randomness.stream, records.generators):
                    own = records.collate(records.fetch(part.rows))
                yield part, own

    def _loss(self, devices: list[torch.device], batch: Any, rows: int) -> Tensor:
        """The check calls this too, on freshly collated rows."""
        # A batch that is a list of tensors has as many as it has rows.
        places = itertools.chain(devices, itertools.cycle(devices[-1:]))
        batch = _map_tensors(lambda tensor: tensor.to(next(places), non_blocking=True), batch)
        with self._own_generators():
            return self._reduced(batch, rows)[0]

    def _reduced(self, batch: Any, rows: int) -> tuple[Tensor, Tensor]:
        """The loss to differentiate, and each row's."""
        each = self._losses(batch)
        _check_losses(each, rows, self._model)
        return getattr(each, self._model.loss_reduction)(), each

    @contextlib.contextmanager
    def _own_generators(self) -> Iterator[None]:
        """Those that the function holds follow Python's global one, which is secret in a step and
        repeats itself in a check."""
        if not self._generators:
            yield
            return
        before = random.getstate()
        stream = NoiseStream(random.getrandbits(256))
        with SecretGenerators(stream, self._generators) as generators:
            yield
            drawn = generators.drawn()
        if not drawn:  # so that the check knows that nothing is random
            random.setstate(before)


class TrainerStep(PrivateStep):
    """For another library's trainer, which may also run a micro-batch's backward pass itself.

    Its `loss` is already the mean over the batch's rows. So in a CUDA graph, `mean_loss` counts
    twice the few rows that fill up a micro-batch.
    """

    def __init__(
        self, optimizer: PrivateOptimizer, loss: Callable[[Any], Tensor] | None, most: int | None
    ) -> None:
        super().__init__(optimizer, Tensor.mean, most or sys.maxsize)
        self._mean_loss = loss

    def _reduced(self, batch: Any, rows: int) -> tuple[Tensor, Tensor]:
        assert self._mean_loss is not None
        loss = self._mean_loss(batch)
        with torch_internals.no_subclass_dispatch():
            return loss, loss.detach().expand(rows)


def _map_tensors(function: Callable[[Tensor], Tensor], batch: Any) -> Any:
    return batch_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, batch, 0)


def _check_losses(each: Any, rows: int, model: PrivateModel) -> None:
    with torch_internals.no_subclass_dispatch():
        if not isinstance(each, Tensor) or each.shape != (rows,):
            found = list(each.shape) if isinstance(each, Tensor) else type(each).__name__
            raise ValueError(
                f"the function must return one loss for each of the batch's {rows} rows, as with "
                f"reduction='none', not {found}"
            )
    if not isinstance(each, Tracked) or each._ref.node.loop is not model.loop:
        raise PrivacyError(
            "the function must compute its losses from the private model's output: call the "
            "model that make_private returned"
        )


def loaded(tensor: Tensor) -> Ref:
    """Which of a loader's tensors this is. Any other operation would escape the step's checks."""
    with torch_internals.no_subclass_dispatch():
        ref = tensor._ref if isinstance(tensor, Tracked) and not last_write(tensor) else None
    while ref and ref.node.name in _MOVES and len(ref.node.parents) == 1:
        ref = getattr(ref.node.args[0], "ref", None)
    if not ref or ref.node.func or not ref.node.tape.piece:
        raise _not_as_given()
    return ref


def _not_as_given() -> PrivacyError:
    return PrivacyError(
        "the step takes one batch as the private data loader gave it, on any device: do "
        "everything else in the function that gives the losses"
    )


def from_data(loss: Tensor, tape: Tape) -> Tensor:
    """So that a later loss, a buffer or a learning rate that takes it is refused."""
    node = Node(tape, "loss")
    node.data = True
    node.spend()
    track(loss, Ref(node, 0))
    mark_data(loss)
    return loss
