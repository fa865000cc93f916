"""A causal language model that takes its rows end to end, where its probe allows that."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...models.packing import Pack, Unpackable, cut
from ...ops._dispatch import full_precision
from ...runtime import torch_internals
from ...runtime.ranks import ALONE
from ..gradients.units import Gradients
from ..mechanism.gaussian import Mechanism
from ..mechanism.sampling import Piece, ranges
from ..model.forward_wrapper import private_models
from ..python_state import PythonState
from ..randomness.generators import SecretGenerators, reseeded
from .batches import Rows
from .passes import Runner
from .probe import probe
from .terms import ONE_BY_ONE
from .units import PackedUnits, UnitRows

# From a pack, its tokens' losses and its records' numbers, to one loss for each record. That must
# depend on the record's own tokens alone.
Reduce = Callable[[Pack, Tensor, np.ndarray], Tensor]

MOST_TOKENS = {"cpu": 2048, "cuda": 8192}  # more in a pack are no faster
MANY_UNITS = 32  # in a pack
MOST_CHANGES = 4  # of the model in a row, each of which takes a probe
# An estimate of the weights from which a pack keeps a card busy for longer than its host.
MOST_FOR_GRAPHS = 2 * 10**9


def row_means(pack: Pack, losses: Tensor, _: np.ndarray) -> Tensor:
    return pack.means(losses)


def _most_under_checkpoints(model: Any) -> float:
    """A pack keeps its layers' inputs and gradients until it is clipped, or else each unit's
    gradient. Whoever checkpoints has room for neither, so both are held to twice the weights."""
    room = max(2**28, 2 * sum(p.numel() for p in model.parameters()))
    tables = model.get_input_embeddings().weight.shape
    trained = [p.shape for p in model.parameters() if p.requires_grad and p.shape != tables]
    if MANY_UNITS * sum(shape.numel() for shape in trained) <= room:
        return float("inf")
    return room // sum(map(sum, trained))


class PackedModel:
    """Packs hold up to `tokens`, in rows of up to `longest`. A single unit may be larger.

    `bfloat16` runs the model under autocast, and `half` says that its own forward does.
    """

    def __init__(
        self, model: Any, tokens: int | None = None, longest: int | None = None,
        *, bfloat16: bool = False, half: bool = False,
    ) -> None:  # fmt: skip
        self.model, self._precision = model, {"bfloat16": bfloat16, "half": half}
        most = MOST_TOKENS["cpu" if model.device.type == "cpu" else "cuda"]
        if model.is_activation_checkpointing:
            most = int(min(most, _most_under_checkpoints(model)))
        self.tokens = min(tokens or most, most)
        context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        self._longest = min(filter(None, (longest, context, self.tokens)))
        self._probed: list[int] | None = None
        self._trained: dict[Tensor, Tensor] = {}
        self._found: Runner | str = ""
        self._python_state: PythonState | None = None
        self._changes, self._has_run = 0, False  # since a pass last left the model as it was

    def __getstate__(self) -> dict[str, Any]:
        """A copy probes its own model."""
        return vars(self) | {"_python_state": None, "_changes": 0}

    def obstacle(self) -> str | None:
        """Why the rows must be padded, if they must. Ask before each step, since the model is
        probed anew if other weights are trained, or if a hook or a setting has changed."""
        self._trained = {p: p for p in self.model.parameters() if p.requires_grad}
        trained = [*map(id, self._trained)]
        if self._probed == trained and self._python_state and self._python_state.holds():
            self._changes = 0 if self._has_run else self._changes
        elif self._changes < MOST_CHANGES:
            self._probed, self._found, self._changes = trained, self._probe(), self._changes + 1
            self._python_state = PythonState(self.model, modes=False)
        else:
            self._found, self._python_state = "it changes from step to step", None
        self._has_run = False
        return self._found if isinstance(self._found, str) else None

    def graph_obstacle(self) -> str | None:
        """Why no CUDA graph should be tried."""
        if self.model.get_input_embeddings().weight.requires_grad:
            return ONE_BY_ONE
        if self.model.num_parameters() > MOST_FOR_GRAPHS:
            return "a model of this size keeps the card busy without one"
        return None

    def _probe(self) -> Runner | str:
        if any(type(p) is not torch.nn.Parameter or p.is_meta for p in self._trained):
            return "its weights are sharded"
        if len({p.device for p in self.model.parameters()}) > 1:
            return "it is spread over several devices"
        try:
            with self._unwatched():
                return probe(self.model, self.tokens, self._longest, **self._precision)
        except Unpackable as reason:
            return str(reason)

    @property
    def _runner(self) -> Runner:
        assert isinstance(self._found, Runner), "ask obstacle() first"
        return self._found

    @contextlib.contextmanager
    def _unwatched(self) -> Iterator[None]:
        """The engine stands aside. A gradient that reaches a parameter still raises."""
        with contextlib.ExitStack() as stack:
            for private in private_models(self.model):
                private.grads.pause()
                stack.enter_context(private.inside())
            stack.enter_context(torch_internals.with_torch_function())  # for the followed weights
            yield
        self._has_run = True
        if self._python_state:
            self._python_state.accept_logs()

    def row_losses(self, pack: Pack) -> Tensor:
        """Each one's mean, for scores and for training that clips nothing."""
        with self._unwatched():
            return pack.means(self._runner.losses(pack))

    def cut(self, pieces: Sequence[Piece], rows: Rows, most_rows: int | None) -> Iterator[UnitRows]:
        """The pieces' units, a pack at a time. `rows` are their records' in order, equally many
        for each. No pack has more tokens than `most_rows` padded rows would."""
        counts = np.concatenate([piece.counts for piece in pieces])
        if not len(counts):
            return
        lengths = np.array([row.shape[1] for row in rows]).reshape(counts.sum(), -1)
        most, each, starts = self.tokens, lengths.shape[1], counts.cumsum() - counts
        if most_rows:
            most = min(most, most_rows * each * int(lengths.max()))
        for units in filter(len, cut(np.add.reduceat(lengths.sum(1), starts), most, ALONE)):
            records = ranges(starts[units], counts[units])
            own = [row for record in records for row in rows[record * each : (record + 1) * each]]
            yield UnitRows(own, counts[units], records)

    def gradients(self, packed: PackedUnits, reduce: Reduce) -> tuple[Gradients, Tensor]:
        """Each unit's, and the sum of the records' losses."""

        def each_record(pack: Pack, losses: Tensor) -> Tensor:
            return reduce(pack, losses, packed.records)

        with self._unwatched():
            entries, losses = self._runner.gradients(
                packed.pack, packed.segments, each_record, self._trained
            )
        return Gradients(entries, np.arange(len(packed.segments)), packed.means), losses.sum()

    def add(self, mechanism: Mechanism, units: UnitRows, reduce: Reduce) -> Tensor:
        """Clips them into the step, and returns the sum of their records' losses."""
        with SecretGenerators(mechanism.randomness.stream) as generators:
            gradients, total = self.gradients(PackedUnits.of(units, self.model.device), reduce)
            if generators.reseeded():
                raise reseeded()
        with torch.no_grad(), full_precision():
            mechanism.add(gradients)
        return total
