"""Cuts each batch into micro-batches, and replays a graph for those on which no check is due."""

import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ...ops._gpu.capture import Recorder
from ..checks.replay.verdict import Verdict
from ..checks.tape.batches import identified
from ..checks.tape.nodes import Node
from ..checks.tape.trace import whole
from ..errors import PrivacyError
from ..mechanism.clipping import AdaptiveClipping
from ..mechanism.sampling import Piece
from ..randomness.generators import refuse_capture
from ..step import checked_losses, from_data, loaded
from ..trees import leaves, map_leaves, tensors, with_tensors
from .micro_batch import MicroBatchGraph
from .sums import StaticSums

if TYPE_CHECKING:
    from ..optimizer import DPOptimizer

MOST_KINDS = 32  # of micro-batches: shapes, and the model's modes
PATIENCE = 100  # eager micro-batches in a row, before a warning


@dataclass
class _Kind:
    verdict: Verdict | None = None  # that covered its latest eager pass
    graph: MicroBatchGraph | None = None


class GraphedStep:
    """What `DPOptimizer.graphed` returns. `replays` counts the micro-batches that graphs ran."""

    def __init__(
        self, optimizer: "DPOptimizer", loss_fn: Callable[[Any], Tensor], size: int
    ) -> None:
        if not callable(loss_fn):
            raise TypeError(f"loss_fn must be a function of a batch, not {type(loss_fn).__name__}")
        if not isinstance(size, int) or size < 2:
            raise ValueError("micro_batch_size must be an integer of at least 2")
        self._optimizer, self._loss_fn, self._size = optimizer, loss_fn, size
        self._mechanism, self._model = optimizer._mechanism, optimizer._model
        sampler = self._mechanism.sampler
        unsupported = {
            "several ranks, or a sharded model": sampler.ranks.size > 1
            or not self._model.may_run_alone,
            "adaptive clipping": isinstance(self._mechanism.clipping, AdaptiveClipping),
            "rows_per_unit above 1": sampler.units and sampler.units.rows_per_unit > 1,
        }
        for what in filter(unsupported.get, unsupported):
            raise PrivacyError(
                f"a graphed step does not support {what}: use the ordinary loop",
                section="cuda-graphs",
            )
        self._device = self._only_device()
        self.replays = self._eager_in_a_row = 0
        self._captured_for: Hashable = None
        self._kinds: dict[Hashable, _Kind] = {}

    def __call__(self, batch: Any) -> Tensor:
        refuse_capture()
        optimizer, mechanism = self._optimizer, self._mechanism
        optimizer._check_in_use()
        with torch._C.DisableTorchFunctionSubclass():
            source, given = _source(batch), [t.detach() for t in tensors(batch)]
            name = self._name(batch)
        piece = source.tape.piece
        assert piece is not None
        optimizer.zero_grad()
        total, start = torch.zeros((), dtype=torch.float32, device=self._device), 0
        try:
            self._follow_model()
            mechanism.gather_in(self._sums)
            for part in mechanism.cut(piece, self._size):
                if count := len(part.rows):
                    own = with_tensors(batch, [t[start : start + count] for t in given])
                    with torch.enable_grad():
                        total += self._micro_batch(name, own, part, source)
                    start += count
                else:
                    mechanism.admit(whole(part))
        except BaseException as error:
            self._captured_for = None
            mechanism.refuse(
                PrivacyError(f"this step was cut short by {error!r}", section="cuda-graphs")
            )
            raise
        optimizer.step()
        return from_data(total / start, source.tape)

    def _only_device(self) -> torch.device:
        devices = {p.device for p in self._model.module.parameters()}
        if len(devices) != 1 or not Recorder.takes(*devices):
            found = ", ".join(sorted(map(str, devices)))
            raise ValueError(f"a graphed step needs the model on one CUDA device, not on {found}")
        return devices.pop()

    def _follow_model(self) -> None:
        """A graph holds addresses and the clipping bound, and nothing else of the settings."""
        model, bound = self._model, self._mechanism.max_grad_norm
        model.survey()
        addresses = [tensor.data_ptr() for tensor in model.state.values()]
        state = (*map(id, model.parameters), *addresses)
        if state != self._captured_for:
            self._device, self._kinds, self._bound = self._only_device(), {}, bound
            self._recorder = Recorder(self._device)
            self._sums = StaticSums(model.parameters, self._recorder)
            self._captured_for = state
        elif bound != self._bound:
            self._kinds = {name: _Kind(kind.verdict) for name, kind in self._kinds.items()}
            self._bound = bound

    def _name(self, batch: Any) -> Hashable:
        def describe(tensor: Any) -> Any:
            return tensor if tensor is None else (*tensor.shape[1:], tensor.dtype)

        places = [loaded(tensor).place for tensor in tensors(batch)]
        autocast = torch.is_autocast_enabled(self._device.type)
        precision = autocast and torch.get_autocast_dtype(self._device.type)
        return repr(map_leaves(describe, batch)), *places, precision

    def _micro_batch(self, name: Hashable, batch: Any, piece: Piece, source: Node) -> Tensor:
        kind, loop = self._kinds.setdefault((name, self._model.modes), _Kind()), self._model.loop
        if len(self._kinds) > MOST_KINDS:
            raise ValueError(
                f"the batches have come in over {MOST_KINDS} shapes, each of which needs a graph: "
                "pad them to one length, or to a multiple of some"
            )
        examples = len(piece.counts)
        ready = kind.graph or examples > 1  # a new graph is tried on two halves of them
        if ready and kind.verdict and loop.check.waives(kind.verdict, examples):
            kind.graph = kind.graph or MicroBatchGraph(
                self._mechanism, loop, self._sums, self._recorder, self._losses,
                kind.verdict.reduction, batch, self._size,
            )  # fmt: skip
            self.replays, self._eager_in_a_row = self.replays + 1, 0
            return kind.graph(batch, piece)
        batch = identified(batch, piece, source.tape.lease)
        loss, each = self._losses(batch)
        loss.backward()
        if loop.check.covered is not kind.verdict:  # other code may have run
            kind.verdict, kind.graph = loop.check.covered, None
        self._eager_in_a_row += 1
        if self._eager_in_a_row == PATIENCE:
            warnings.warn(
                "the graphed step still runs eagerly, since each micro-batch has needed a check: "
                "the loop keeps changing, or a term of the loss has had no gradient",
                stacklevel=3,
            )
        with torch._C.DisableTorchFunctionSubclass():
            return each.detach().float().sum()

    def _losses(self, batch: Any) -> tuple[Tensor, Tensor]:
        moved = [tensor.to(self._device, non_blocking=True) for tensor in tensors(batch)]
        with torch._C.DisableTorchFunctionSubclass():  # the tape must not take this for the loop's
            rows = len(moved[0])
        each = self._loss_fn(with_tensors(batch, moved))
        checked_losses(each, rows, self._model)
        return getattr(each, self._model.loss_reduction)(), each


def _source(batch: Any) -> Node:
    """The node that stands for the loader's batch."""
    for leaf in leaves(batch):
        if leaf is not None and not isinstance(leaf, Tensor):
            raise PrivacyError(
                f"the batch holds a {type(leaf).__name__}, which a CUDA graph would keep for all "
                "later batches: have the collator return tensors alone",
                section="cuda-graphs",
            )
    nodes = {loaded(tensor).node for tensor in tensors(batch)}
    if len(nodes) != 1:
        raise PrivacyError(
            "a graphed step takes one batch of the private data loader", section="cuda-graphs"
        )
    node = nodes.pop()
    if any(tensor.shape[:1] != (node.tape.rows,) for tensor in tensors(batch)):
        raise PrivacyError(
            "every tensor of the batch must have its rows in the first dimension",
            section="cuda-graphs",
        )
    return node
