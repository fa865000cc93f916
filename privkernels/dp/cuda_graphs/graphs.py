"""Keeps a graph for each kind of micro-batch, and replays it where no check is due."""

import warnings
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ...ops._gpu.capture import GraphRecorder
from ..checks.replay.verdict import Verdict
from ..errors import PrivacyError
from ..mechanism.clipping import AdaptiveClipping
from ..mechanism.gaussian import Mechanism
from ..mechanism.sampling import Piece
from ..mechanism.static_sums import StaticSums
from ..model.private_model import PrivateModel
from ..packed.model import PackedModel, Reduce
from ..packed.units import UnitRows
from ..python_state import PythonState
from ..trees import leaves, map_leaves, tensors
from .micro_batch import Losses, MicroBatchGraph, padded_size
from .packs import PackGraph, PackShape

MOST_KINDS = 32  # of micro-batches: shapes, rows for each unit, and the model's modes
PATIENCE = 100  # eager micro-batches in a row, before a warning
MOST_CHANGES = 4  # of the model's Python state, in steps that follow each other


@dataclass
class _Kind:
    verdict: Verdict | None = None  # that covered its latest eager pass
    graphs: dict[int, MicroBatchGraph] = field(default_factory=dict)  # by their number of units


def can_capture(model: PrivateModel) -> bool:
    return GraphRecorder.takes(model.parameters[0].device)


def users_code(module: nn.Module) -> str | None:
    """An obstacle in another's loop, whose state such code may read and a graph would freeze."""
    return "the model has code of your own" if PythonState(module).has_users_code else None


class Graphs:
    """Raises where a graph cannot be made. `most` is the largest micro-batch, in units.

    A graph freezes Python's numbers, branches and random draws. With `vouched`, the user answers
    for those. Otherwise the model's latest call must have shown that none of them changes, and its
    attributes and settings must still be what they were.
    """

    def __init__(
        self, mechanism: Mechanism, model: PrivateModel, losses: Losses, most: int, *, vouched: bool
    ) -> None:
        self._mechanism, self._model, self._losses = mechanism, model, losses
        self._most, self._vouched = most, vouched
        unsupported = {
            "a sharded model": not model.may_run_alone,
            "adaptive clipping": isinstance(mechanism.clipping, AdaptiveClipping),
        }
        for what in filter(unsupported.get, unsupported):
            raise PrivacyError(
                f"a CUDA graph does not support {what}: use pk.PrivateStep or the ordinary loop"
            )
        self.device = self._only_device()
        self.replays = self._eager_in_a_row = self._changes = 0
        self._captured_for: Hashable = None
        self._python_state: PythonState | None = None
        self._kinds: dict[Hashable, _Kind] = {}
        self._packs: dict[Hashable, PackGraph | None] = {}  # None: the shape has come once

    def _only_device(self) -> torch.device:
        devices = {p.device for p in self._model.module.parameters()}
        if len(devices) != 1 or not GraphRecorder.takes(*devices):
            found = ", ".join(sorted(map(str, devices)))
            raise ValueError(f"a graphed step needs the model on one CUDA device, not on {found}")
        return devices.pop()

    def begin_step(self) -> None:
        """A graph holds addresses and the clipping bound, and nothing else of the settings."""
        model, bound = self._model, self._mechanism.max_grad_norm
        model.survey()
        addresses = [tensor.data_ptr() for tensor in model.state.values()]
        state = (*map(id, model.parameters), *addresses)
        if state != self._captured_for:
            self.device, self._kinds, self._packs, self._bound = self._only_device(), {}, {}, bound
            self._recorder = GraphRecorder(self.device)
            self._sums = StaticSums(model.parameters, self._recorder)
            self._captured_for = state
        elif bound != self._bound:
            self._kinds = {name: _Kind(kind.verdict) for name, kind in self._kinds.items()}
            self._packs, self._bound = {}, bound
        if not self._vouched:
            self._follow_python_state()
        self._mechanism.gather_in(self._sums)

    def _follow_python_state(self) -> None:
        """A callback may set a temperature or a rate of dropout between steps."""
        if self._python_state and self._python_state.holds():
            self._changes = 0
            return
        self._kinds, self._packs, self._changes = {}, {}, self._changes + 1
        self._python_state = PythonState(self._model.module, self._model.state.values())
        if self._changes > MOST_CHANGES:
            raise ValueError("the model changes from step to step")

    def forget(self) -> None:
        self._captured_for = None

    def graph_for(self, batch: Any, piece: Piece) -> MicroBatchGraph | None:
        """None if it must run eagerly, after which `ran_eagerly` is due. The piece's units all have
        the same number of rows."""
        self._kind = kind = self._kinds.setdefault(self._name(batch, piece), _Kind())
        if len(self._kinds) > MOST_KINDS:
            raise ValueError(
                f"the batches have come in over {MOST_KINDS} shapes, each of which needs a graph: "
                "pad them to one length, or to a few lengths"
            )
        units, rows_each = len(piece.counts), int(piece.counts[0])
        size = min(padded_size(units, rows_each), max(self._most, units))
        if size not in kind.graphs and units == 1:  # a new graph is tried on two halves of them
            return None
        if not (kind.verdict and self._model.loop.check.waives(kind.verdict, units)):
            return None
        if size not in kind.graphs:
            kind.graphs[size] = MicroBatchGraph(
                self._mechanism,
                self._model,
                self._sums,
                self._recorder,
                self._losses,
                kind.verdict.reduction,
                batch,
                (size, rows_each),
                tries_first=not (self._vouched or kind.graphs),
            )
        self.replays, self._eager_in_a_row = self.replays + 1, 0
        return kind.graphs[size]

    def graph_for_pack(
        self, model: PackedModel, units: UnitRows, reduce: Reduce
    ) -> PackGraph | None:
        """None if it must run eagerly, as the first of each shape does."""
        if len(units.rows) != len(units.records):
            raise ValueError("its loss takes a record's rows one by one")
        name = PackShape.around(units), self._model.modes
        if name not in self._packs:
            if len(self._packs) < MOST_KINDS:
                self._packs[name] = None
            return None
        self._packs[name] = graph = self._packs[name] or PackGraph(
            self._mechanism, model, self._sums, self._recorder, reduce, units
        )
        self.replays += 1
        return graph

    def ran_eagerly(self) -> None:
        kind, covered = self._kind, self._model.loop.check.covered
        if not (self._vouched or self._model.scripts.steady):
            covered = None
        if covered is not kind.verdict:  # other code may have run
            kind.verdict, kind.graphs = covered, {}
        self._eager_in_a_row += 1
        if self._eager_in_a_row == PATIENCE:
            warnings.warn(
                "the step still runs eagerly, and not as a CUDA graph: the model or the loss keeps "
                "changing or draws random numbers on the host, or a term has had no gradient",
                stacklevel=2,
            )

    def _name(self, batch: Any, piece: Piece) -> Hashable:
        def describe(tensor: Any) -> Any:
            return tensor if tensor is None else (*tensor.shape[1:], tensor.dtype)

        autocast = torch.is_autocast_enabled(self.device.type)
        precision = autocast and torch.get_autocast_dtype(self.device.type)
        return repr(map_leaves(describe, batch)), int(piece.counts[0]), precision, self._model.modes


def check_batch(batch: Any, rows: int) -> None:
    """Refuses a batch that a graph could not follow."""
    for leaf in leaves(batch):
        if leaf is not None and not isinstance(leaf, Tensor):
            raise PrivacyError(
                f"the batch holds a {type(leaf).__name__}, which a CUDA graph would keep for all "
                "later batches: have the collator return tensors alone"
            )
    if any(tensor.shape[:1] != (rows,) for tensor in tensors(batch)):
        raise PrivacyError(
            "every tensor of the batch must have its rows in the first dimension: change the "
            "collator, or use pk.PrivateStep"
        )
