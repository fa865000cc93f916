"""The replays of one check: units are removed, or replaced by copies of others."""

import contextlib
import random
import warnings
from collections.abc import Hashable, Iterator

import numpy as np
import torch

from ....runtime import torch_internals
from ...errors import PrivacyError
from ...gradients.divisors import DIVISIONS, settle
from ...gradients.precision import HALVES
from ...mechanism.origin import Origin
from ...mechanism.sampling import Draw, Piece, ranges
from ...trees import leaves, tensors
from .. import tolerances
from ..backward import unit_gradients
from ..model import CheckedModel
from ..no_randomness import DisableRandomness
from ..probe.probe import Mixing
from ..sandbox import Sandbox
from ..tape.batches import identified
from ..tape.nodes import Node
from ..tape.scaling import PRODUCTS
from ..tape.trace import Trace
from ..tape.tracked import listen
from . import rounding
from .program import Program
from .sketches import Replay, Scale, Sketcher, doubtful, reshaped_among
from .verdict import FEW, MOST_FAILURES, MOST_TRIES, Verdict

MOST_SEEDS, SEEDS_FOR_ORDER = 512, 24

_SIZE = "a row's share of the loss may depend on the batch's size, through a factor from Python"
_RANDOM = (
    "either it mixes rows on a random branch, or its random numbers change with the batch's size "
    "(draw them with torch.rand or torch.randn, or in the data set)"
)


class _Unreplayable(Exception):
    pass


class Experiment:
    def __init__(
        self,
        model: CheckedModel,
        trace: Trace,
        origin: Origin,
        verdict: Verdict,
        generator: np.random.Generator,
    ) -> None:
        self._model, self._trace, self._origin = model, trace, origin
        self._verdict, self._random = verdict, generator
        self._counts = origin.counts
        self._starts = self._counts.cumsum() - self._counts
        self._grouped = bool((self._counts > 1).any())
        self._sandbox, self._sketcher = Sandbox(model.module), Sketcher(model.parameters)
        self.caveats: dict[str, str] = {}  # what could not be checked, and why
        self._listeners: dict[Hashable, Node] = {}
        self._seed: int | None = None  # with which a replay's coins fall as the step's did

    def _prepare(self) -> None:
        with self._attempt():
            self._program = Program(self._model, self._trace, self._origin)
        if self._program.untraced:
            self.caveats["identity"] = self._program.untraced
        if self._program.bypassed:
            self._give_up("a term of the loss reaches the model by a way that was not recorded")

    def _give_up(self, reason: object) -> None:
        self.caveats["replay"] = f"it could not be replayed on other rows ({reason})"

    def remove_units(self) -> None:
        verdict, count = self._verdict, min(len(self._counts), FEW)
        verdict.size_tries += 1
        try:
            self._prepare()
            more, fewer = self._comparable(np.arange(count), np.arange(count // 2), watching=True)
        except _Unreplayable:  # as a loop over the rows is, which has a call for each
            verdict.sized = verdict.size_tries >= MOST_FAILURES
            if self._trace.averages() != (verdict.reduction == "mean"):
                self.caveats["size"] = f"the loss cannot be shown to be a {verdict.reduction}"
            return
        if not fewer.sketches.any():
            return
        # By what each gradient must be multiplied if the loss reduces the other way.
        ratio = (more.rows / fewer.rows) ** (1 if verdict.reduction == "mean" else -1)
        if not self._moved(more, fewer, copies=False, may_reorder=True):
            verdict.sized = verdict.resizable = True
            self._check_rounding(more, fewer)
        elif self._scale(more, fewer).repeats(more, fewer.sketches * ratio):
            self._reduces_otherwise()
        elif doubtful(more, fewer):
            if not (more.guessed or fewer.guessed):
                verdict.sized, self.caveats["size"] = True, _RANDOM
            elif verdict.size_tries == MOST_TRIES:
                self.caveats["size"] = _SIZE
        else:  # the other replays may find a plainer cause first
            verdict.size_matters = not self._in_turn

    def _comparable(self, *sources: np.ndarray, watching: bool = False) -> list[Replay]:
        """Runs of different shapes. A model that would draw other numbers in each is evaluated."""
        runs = [self._run(each, watching=watching) for each in sources]
        if runs[0].random and self._model.may_run_alone:
            with contextlib.suppress(_Unreplayable):
                return [self._run(each, watching=watching, evaluating=True) for each in sources]
        return runs

    def _check_rounding(self, more: Replay, fewer: Replay) -> None:
        types = rounding.undivided(more.arrivals, fewer.arrivals, more.rows / fewer.rows)
        cause = (
            "the loss is divided by the batch's size in half precision, or cast to it afterwards"
        )
        remedy = "Call .float() on the model's output, and keep the loss in float32."
        if torch.float16 in types:
            raise PrivacyError(
                f"{cause}, so one more record could make all the gradients overflow. {remedy}"
            )
        if types:
            raise PrivacyError(
                f"{cause}, so one more record could move every gradient by 0.4%. {remedy}"
            )

    def _reduces_otherwise(self) -> None:
        verdict, declared = self._verdict, self._verdict.reduction
        found = "sum" if declared == "mean" else "mean"
        verdict.sized = True
        if self._scaled_by_python():
            self.caveats["size"] = (
                f"the loss looks like a {found} over the batch, but loss_reduction is "
                f"{declared!r}, and a factor in it may come from the batch's size"
            )
            return
        verdict.reduction, verdict.resizable = found, True
        warnings.warn(
            f"the loss looks like a {found} over the batch, but loss_reduction is {declared!r}. "
            f"It is clipped as a {found}.",
            stacklevel=10,
        )

    def _scaled_by_python(self) -> bool:
        """Whether a factor in the loss may have been computed from the batch's size."""
        if self._origin.piece and self._origin.piece.repeatable:
            return False
        scalings = [node for node in self._trace.nodes if node.func in PRODUCTS | DIVISIONS]
        factors = leaves([[node.args for node in scalings if node.loop], self._trace.seeds])
        rows = len(self._origin.owners)
        return (self._trace.tape.measured or not self._origin.carried) and any(
            isinstance(factor, torch.Tensor)
            or (isinstance(factor, float) and float(f"{factor:.1g}") != factor)
            or (isinstance(factor, int | float) and factor > 1 and factor % rows == 0)
            for factor in factors
        )

    def replace_units(self, routine: bool) -> None:
        verdict, count = self._verdict, len(self._counts)
        settle([doubt for call in self._trace.passes for doubt in call.collector.doubts])
        try:
            self._prepare()
            if self._program.trainers or (routine and verdict.units and verdict.resizable):
                with contextlib.suppress(PrivacyError, _Unreplayable):  # the whole batch decides
                    return self._replace_among(min(count, max(2 * FEW, count // 16)), routine)
            self._replace_among(count, routine)
            verdict.failures = 0
        except _Unreplayable as failure:
            verdict.failures += 1
            # Another batch may not have the sizes by which this one was misread.
            by_chance = routine or count < FEW or self._guessed()
            if verdict.failures == MOST_FAILURES or not by_chance:
                self._give_up(failure.__cause__ or failure)
        if verdict.size_matters and self._scaled_by_python():
            verdict.sized, verdict.size_matters, self.caveats["size"] = True, False, _SIZE
        if verdict.size_matters:
            raise PrivacyError(
                "a row's share of the gradient depends on the batch's size, so one more record "
                "would move them all. Make every term of the loss a mean, or every term a sum, of "
                "per-example losses, and say which in loss_reduction."
            )

    def _guessed(self) -> bool:
        return hasattr(self, "_program") and self._program.resizer.guessed

    def _replace_among(self, count: int, routine: bool) -> None:
        program, units = self._program, np.arange(count)
        sizes = self._sizes(count)
        halves = self._halves(count, sizes)
        if self._grouped and program.collation and not program.from_loader:
            self._check_order(halves)
        if program.collation and program.takes_sides:
            self._check_sides(halves)
        base = self._along_the_same_branches(units)
        faithful = program.faithful and not (base.random or self._in_turn)
        runs, reordered = [], False
        for sources in halves:
            runs.append(run := self._run(sources))
            reordered |= self._scale(base, run).moved(base, run, copies=faithful)
            if routine and not reordered:
                break
        if reordered and (
            self._grouped or self._in_turn or self._scale(base, *runs).unbalanced(base, runs)
        ):
            self._refuse(base, *runs)
        if not routine:
            runs += self._try_extremes(base, sizes, faithful=faithful, reordered=reordered)
            self._check_memory(base)
        self._remember(base, runs)

    def _along_the_same_branches(self, units: np.ndarray) -> Replay:
        """Mixing may lie behind a coin, so seeds are tried until the step's operations recur."""
        run, wanted = self._run(units, listening=True), self._trace.operations()
        if not run.flips_coins:
            return run
        if not (self._origin.piece and self._origin.piece.loss):  # the tape has the loop's choices
            wanted = {operation for operation in wanted if len(operation) > 1}
        wanted = {operation for operation in wanted if operation[0] != "unseen"}
        for seed in range(MOST_SEEDS):
            # Layers that are skipped at random can follow each other in too many ways to repeat.
            in_any_order = seed >= SEEDS_FOR_ORDER and _names(wanted) <= _names(run.operations)
            if wanted <= run.operations or in_any_order:
                return run
            self._seed = seed
            run = self._run(units, listening=True)
        self._give_up("no replay took the random branch that the step took")
        return run

    def _check_memory(self, base: Replay) -> None:
        """The step's batch is already in any running maximum, so only new values can show one."""
        collation, piece = self._program.collation, self._origin.piece
        if not (collation and piece):
            return
        with self._attempt():
            remembers = collation.remembers()
        if piece.loss and self._model.may_run_alone and not remembers:
            positions, counts = self._positions(np.arange(2))
            made_up = Piece(Draw(len(positions)), positions, counts, loss=piece.loss)
            with contextlib.suppress(_Unreplayable, PrivacyError), self._attempt():
                batch = identified(collation.exaggerated(positions), made_up)
                with torch.enable_grad(), torch_internals.with_torch_function():
                    Trace([piece.loss(batch, len(positions))], None).spend()
            again = self._run(np.arange(len(base.sources)))
            remembers = self._scale(base, again).moved(base, again, copies=False)
        if remembers:
            raise PrivacyError(
                "the collator or the loss function keeps something from one batch for the next, "
                "as a running scaler does, so one record can move every later gradient. Take "
                "such statistics from public data before training."
            )

    def _try_extremes(
        self, base: Replay, sizes: np.ndarray, *, faithful: bool, reordered: bool
    ) -> list[Replay]:
        verdict, program, count, runs = self._verdict, self._program, len(base.sources), []
        # A copy of a row stands for the row itself, where that is known to hold.
        few = faithful and verdict.resizable and not (sizes.size or self._grouped)
        custom = program.collation is not None and not program.collation.by_row
        may_reorder = reordered or count < (2 * FEW if custom else FEW)  # unseen so far
        places = min(count, FEW) if few else count
        extremes = [self._extreme(base, sizes, places)]
        if any(node.statistics for node in self._trace.nodes) and not self._in_turn:
            # The loop may trim the batch, to a length that only running it tells.
            extremes += [np.full(places, unit) for unit in range(min(count, 3))]
        for sources in extremes:
            runs.append(last := self._run(sources))
            if self._in_turn and self._draws_otherwise(sources):
                self.caveats["padding"] = (
                    "the collator draws random numbers that change with the padded length, so the "
                    "padding's effect cannot be measured (one fixed length avoids that)"
                )
            elif self._moved(base, last, copies=faithful, may_reorder=may_reorder):
                whole = base
                if base.random and reshaped_among(base, last):
                    whole, last = self._comparable(np.arange(count), sources)
                if self._moved(whole, last, copies=faithful, may_reorder=may_reorder):
                    self._refuse(whole, last)
        if sizes.size and count >= 4:
            self._try_padding_in_float32(sizes.sum(1))
        if program.cropped_values:
            self.caveats["padding"] = "it builds values from the batch's padded length"
        return runs

    def _try_padding_in_float32(self, sizes: np.ndarray) -> None:
        """Autocast's rounding hides an effect of a few percent, which every row may have."""
        short, long = sizes.argmin(), sizes.argmax()
        if self._in_turn or not any(n.autocast for n in self._trace.calls):
            return
        replaying = self._model.replaying
        assert replaying is not None
        replaying.without_autocast = True
        try:
            padded, alone = (self._run(np.array([short] * 3 + [last])) for last in (long, short))
        except _Unreplayable:  # as with a kernel that takes half precision alone
            return
        finally:
            replaying.without_autocast = False
        alone.sketches = alone.sketches[:3]
        if not doubtful(padded, alone) and self._scale(padded, alone).unexplained(padded, alone):
            raise _dependence(reshaped=True, grouped=False)

    def _remember(self, base: Replay, runs: list[Replay]) -> None:
        verdict = self._verdict
        if not base.sketches.any() or all(run.sketches.equal(base.sketches) for run in runs):
            verdict.blanks += 1  # no gradient, or no unit that differs from another
            return
        silent = {key for key, listener in self._listeners.items() if not listener.heard}
        verdict.silent = verdict.silent & silent if verdict.units else silent
        verdict.units = max(verdict.units, len(self._counts))
        verdict.note_lengths(self._trace.lengths())
        for part, values in self._trace.extent(len(self._origin.owners), set()).items():
            verdict.seen[part] |= values
            if any(
                not base.extent.get(part, values) & run.extent.get(part, values) for run in runs
            ):
                verdict.varied.add(part)

    @property
    def _in_turn(self) -> bool:
        """With a random collator, only the rows before the first change get the same numbers."""
        program = self._program
        return bool(program.from_loader and program.collation and program.collation.random)

    def _draws_otherwise(self, sources: np.ndarray) -> bool:
        assert self._program.collation is not None
        before, now = (self._positions(each)[0] for each in (np.arange(len(sources)), sources))
        with self._attempt():
            return self._program.collation.moved(before, now, np.arange(self._counts[0]))

    def _sizes(self, count: int) -> np.ndarray:
        """[units, tensors] for those of the batch's tensors that the collator pads or joins."""
        collation = self._program.collation
        if not collation or collation.by_row or not self._program.from_loader:
            return np.zeros((count, 0))
        with self._attempt():
            sizes = collation.sizes([self._positions(np.array([u]))[0] for u in range(count)])
        return sizes[:, sizes.min(0) < sizes.max(0)]

    def _halves(self, count: int, sizes: np.ndarray) -> list[np.ndarray]:
        """Each of a pair of units takes the other's place in turn. The longest stay, and so the
        batch's shape."""
        free = np.setdiff1d(np.arange(count), sizes.argmax(0) if count > 2 else [])
        program, half = self._program, len(free) // 2
        if self._in_turn:
            pairs = free[: 2 * half].reshape(2, half).T
        elif program.from_loader:
            pairs = self._random.permutation(free)[: 2 * half].reshape(half, 2)
        else:  # neighbours, which keeps sorted lengths sorted
            pairs = self._random.permuted(free[: 2 * half].reshape(half, 2), axis=1)
        halves = [np.arange(count), np.arange(count)]
        halves[0][pairs[:, 1]], halves[1][pairs[:, 0]] = pairs[:, 0], pairs[:, 1]
        return halves[:1] if self._in_turn else halves

    def _extreme(self, base: Replay, sizes: np.ndarray, count: int) -> np.ndarray:
        """Three units take all of `count` places. They need the least padding, or else have the
        largest gradients, so that a threshold from the batch comes to lie among them."""
        totals = sizes.sum(1) if sizes.size else -base.sketches.norm(dim=1).numpy()
        order = totals.argsort(kind="stable")[: min(3, len(totals) // 2)]
        if self._in_turn:
            return np.r_[0, order[:1].repeat(count - 1)]
        kept = np.sort(order[totals[order] < totals.max()] if sizes.size else order)
        kept = kept if len(kept) else np.sort(order)
        if count < len(totals):
            return np.sort(np.resize(kept, count))
        return kept[kept.searchsorted(np.arange(count)).clip(max=len(kept) - 1)]

    def _check_order(self, halves: list[np.ndarray]) -> None:
        collation, base = self._program.collation, self._positions(np.arange(len(halves[0])))[0]
        assert collation is not None
        for positions, _ in map(self._positions, halves):
            with self._attempt():
                moved = collation.moved(base, positions, np.flatnonzero(positions == base))
            if moved and not (collation.random or collation.unrepeatable):
                raise _dependence(reshaped=False, grouped=True)

    def _check_sides(self, halves: list[np.ndarray]) -> None:
        collation, base = self._program.collation, self._positions(np.arange(len(halves[0])))[0]
        assert collation is not None
        with self._attempt():
            mixes = any(collation.mixes_on_the_side(base, self._positions(h)[0]) for h in halves)
        if mixes:
            raise _dependence(reshaped=False, grouped=False)

    def _positions(self, sources: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows for these units. Each takes as many as the unit whose place it has."""
        counts = self._counts[: len(sources)]
        within = ranges(np.zeros_like(counts), counts) % self._counts[sources].repeat(counts)
        return self._starts[sources].repeat(counts) + within, counts

    @contextlib.contextmanager
    def _attempt(self, *, evaluating: bool = False) -> Iterator[None]:
        try:
            with self._sandbox.run(evaluating=evaluating), warnings.catch_warnings(action="ignore"):
                if self._seed is not None:
                    _seed_generators(self._seed)
                yield
        except Mixing:
            raise
        except Exception as error:  # the user's code, on rows that it was not written for
            raise _Unreplayable from error

    def _run(
        self,
        sources: np.ndarray,
        *,
        listening: bool = False,
        watching: bool = False,
        evaluating: bool = False,
    ) -> Replay:
        model, program = self._model, self._program
        program.evaluating = evaluating
        positions, counts = self._positions(sources)
        own = self._origin.piece
        piece = Piece(Draw(len(positions)), positions, counts, loss=own.loss if own else None)
        steady = DisableRandomness(lambda: model.probing, coins=self._seed is not None)
        sketches, trace, model.unknown = self._sketcher.blank(len(counts)), None, None
        try:
            with (
                self._attempt(evaluating=evaluating),
                steady,
            ):
                with torch.enable_grad(), torch_internals.with_torch_function():
                    trace = Trace(*program.run(positions, piece))
                for node, tensor in program.differentiable if listening else ():
                    listen(tensor, self._listeners.setdefault(node.key, Node(node.tape, node.name)))
                program.differentiable.clear()
                inputs = [t.shape for call in trace.passes for t in tensors(call.call)]
                origin = trace.origin(lambda rows: piece, model.consumer.sampler.views)
                model.before_replayed_backward(trace)
                with torch_internals.no_subclass_dispatch():
                    add = lambda gradients: self._sketcher.add(sketches, gradients)  # noqa: E731
                    watched = trace.losses if watching and trace.half_precision else []
                    with rounding.arrivals(watched) as arrivals:
                        unit_gradients(model, trace, origin, self._verdict.reduction, add)
                    extent, halves = trace.extent(len(positions), set()), trace.half_precision
                    operations = trace.operations()
        finally:
            program.differentiable.clear()
            if trace:
                trace.spend()
        sketches = sketches.flatten(1)
        sketches[~sketches.isfinite().all(1)] = 0  # as the mechanism counts them
        shapes = inputs, program.resizer.changed
        drew, guessed = self._sandbox.was_random, program.resizer.guessed
        sources = np.where(self._counts[sources] == counts, sources, -1)
        if self._in_turn:
            sources[(sources != np.arange(len(sources))).cumsum() > 0] = -1
        rows = len(origin.rows)
        return Replay(
            sources,
            sketches,
            rows,
            extent,
            shapes,
            guessed,
            drew,
            arrivals,
            halves,
            operations,
            drew or steady.met_coin,
        )

    def _scale(self, *runs: Replay) -> Scale:
        model, reshaped = self._model, reshaped_among(*runs)
        floor = tolerances.LEAST_GRADIENT * min(1.0, model.consumer.max_grad_norm)
        halves = any(run.half_precision for run in runs)
        if halves or any(p.dtype in HALVES for p in model.module.parameters()):
            most = tolerances.MOST_HALF_RESHAPED if reshaped else tolerances.MOST_HALF
            return Scale(most, tolerances.FEW_HALF, floor)
        return Scale(tolerances.MOST_SINGLE, tolerances.FEW_SINGLE, floor, tolerances.MOST_GAIN)

    def _moved(self, base: Replay, run: Replay, *, copies: bool, may_reorder: bool) -> bool:
        scale = self._scale(base, run)
        excused = may_reorder and not self._grouped
        return scale.moved(base, run, copies=copies) and (
            not excused or scale.unexplained(base, run)
        )

    def _refuse(self, *runs: Replay) -> None:
        if doubtful(*runs):
            raise _Unreplayable("its sizes or random numbers could not be carried over")
        raise _dependence(reshaped_among(*runs), self._grouped)


def _names(operations: set[tuple[str, ...]]) -> set[str]:
    return {name for operation in operations for name in operation}


def _seed_generators(seed: int) -> None:
    """Within a sandbox, which gives the user's states back."""
    random.seed(seed)
    np.random.set_state(np.random.RandomState(seed).get_state())
    torch.default_generator.manual_seed(seed)


def _dependence(reshaped: bool, grouped: bool) -> PrivacyError:
    padding = (
        "If rows are padded to the batch's longest, mask the padding in the model and divide each "
        "row's loss by its own length, or pad every batch to one fixed length. "
    )
    order = " The collator must keep the rows in their order."
    return PrivacyError(
        "one unit's rows change another's gradient, so clipping cannot bound its effect. "
        f"{padding if reshaped else ''}Compute nothing across the batch, in the collator, the "
        "loop, the model or the loss (statistics, mixup, resampling, ranks, pairs of rows): "
        "take constants from public data, and use a mean or a sum of per-example losses."
        f"{order if grouped else ''}"
    )
