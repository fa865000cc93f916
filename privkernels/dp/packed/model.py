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
from ...runtime.transfer import sent
from ..gradients.units import Gradients
from ..mechanism.gaussian import Mechanism
from ..mechanism.origin import whole
from ..mechanism.sampling import Piece, ranges
from ..model.forward_wrapper import private_models
from ..randomness.generators import LOCK, SecretGenerators, reseeded
from .passes import Runner
from .probe import probe

# From a pack, its tokens' losses and its records' numbers, to one loss for each record. That must
# depend on the record's own tokens alone.
Reduce = Callable[[Pack, Tensor, np.ndarray], Tensor]

MOST_TOKENS = {"cpu": 2048, "cuda": 8192}  # more in a pack are no faster
MANY_UNITS = 32  # in a pack


def _means(pack: Pack, losses: Tensor, _: np.ndarray) -> Tensor:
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

    def obstacle(self) -> str | None:
        """Why the rows must be padded, if they must. Ask before each step, since another set of
        trained weights is probed anew."""
        self._trained = {p: p for p in self.model.parameters() if p.requires_grad}
        if self._probed != (trained := [*map(id, self._trained)]):
            self._probed, self._found = trained, self._probe()
        return self._found if isinstance(self._found, str) else None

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

    def row_losses(self, pack: Pack) -> Tensor:
        """Each one's mean, for scores and for training that clips nothing."""
        with self._unwatched():
            return pack.means(self._runner.losses(pack))

    def add_to(
        self, mechanism: Mechanism, pieces: Sequence[Piece], rows: Sequence[np.ndarray],
        reduce: Reduce = _means, most_rows: int | None = None,
    ) -> Tensor:  # fmt: skip
        """Clips the pieces' units into the step, and returns the sum of their records' losses.

        `rows` are those records' in their order, equally many for each. No pack has more tokens
        than `most_rows` padded rows would.
        """
        for piece in pieces:
            mechanism.admit(whole(piece))
        counts = np.concatenate([piece.counts for piece in pieces])
        total, starts = torch.zeros((), device=self.model.device), counts.cumsum() - counts
        if not len(counts):
            return total
        lengths = np.array([row.shape[1] for row in rows]).reshape(counts.sum(), -1)
        most, each = self.tokens, lengths.shape[1]
        if most_rows:
            most = min(most, most_rows * each * int(lengths.max()))
        for units in filter(len, cut(np.add.reduceat(lengths.sum(1), starts), most, ALONE)):
            records = ranges(starts[units], counts[units])
            own = [row for record in records for row in rows[record * each : (record + 1) * each]]
            pack = Pack.of(own, self.model.device)
            total += self._add_pack(mechanism, pack, counts[units], records, reduce)
        mechanism.finish(False)
        return total

    def _add_pack(
        self,
        mechanism: Mechanism,
        pack: Pack,
        counts: np.ndarray,
        records: np.ndarray,
        reduce: Reduce,
    ) -> Tensor:
        def each_record(pack: Pack, losses: Tensor) -> Tensor:
            return reduce(pack, losses, records)

        rows = counts * (len(pack.lengths) // len(records))
        with LOCK, self._unwatched(), SecretGenerators(mechanism.randomness.stream) as generators:
            entries, losses = self._runner.gradients(pack, rows, each_record, self._trained)
            if generators.reseeded():
                raise reseeded()
        means = sent(torch.from_numpy(1 / counts), pack.ids.device)  # over a unit's records
        with torch.no_grad(), full_precision():
            mechanism.add(Gradients(entries, np.arange(len(counts)), means))
        return losses.sum()
