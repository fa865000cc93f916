"""The Gaussian mechanism on sampled units. Nothing else adds noise to a gradient or spends ε."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...ops import _checks as check
from ...ops.noise import NoiseStream
from ..accounting import Accountant
from ..checks.tape.reads import Marked
from ..checks.tape.settings import from_the_data
from ..errors import PRIVATE_STEP, TRUST_LOOP, PrivacyError
from ..gradients.divisors import Doubts
from ..gradients.units import Gradients
from ..randomness.generators import SecretGenerators, refuse_capture
from .clipping import FlatClipping, example_weights
from .consumer import GradientConsumer
from .origin import Origin
from .sampling import Draw, Piece, Sampler, changes
from .static_sums import StaticSums
from .sums import Sums


class _Step:
    """What has been gathered since the last release."""

    def __init__(self) -> None:
        self.sums: dict[Tensor, Tensor] = {}
        self.static: StaticSums | None = None  # whose tensors those are, in a graphed step
        self.draw: Draw | None = None
        self.drawn_before: int | None = None  # the sampler's count at a batch with no identity
        self.used: dict[Piece, set[int] | None] = {}  # which of its units, if not all
        self.rows: dict[Piece | None, int] = {}
        self.excused: set[Piece] = set()
        self.units = 0
        self.bound = 0.0  # the largest that any of its units was clipped to
        self.refusal: PrivacyError | None = None

    @property
    def seen(self) -> int:
        return sum(len(p.rows) if p and p in self.excused else n for p, n in self.rows.items())


class Mechanism(GradientConsumer):
    """Binds the sampler, the bound on a unit, the noise and the ledger of what was spent.

    Its guarantee rests on each unit's gradient depending on that unit's rows alone, which the
    private model checks. `noise_multiplier` and `max_grad_norm` may be changed between steps.
    """

    randomness: SecretGenerators
    position: dict[str, Any] | None = None  # in a correlated run

    def __init__(
        self,
        sampler: Sampler,
        *,
        noise_multiplier: float,
        max_grad_norm: float,
        clipping: FlatClipping,
        accountant: Accountant,
        stream: NoiseStream,
    ) -> None:
        self.sampler, self.clipping, self.accountant = sampler, clipping, accountant
        self.noise_multiplier, self.max_grad_norm = noise_multiplier, max_grad_norm
        self.sums = Sums(sampler.ranks, clipping.group)
        self.doubts = Doubts()
        self.mid_batch = False  # a micro-batch has ended, and more of its draw will come
        self.on_backward: Callable[[bool], None] = lambda scaled: None
        self._step, self._stray = _Step(), list[PrivacyError]()
        self._check_settings()
        self.unit = "row" if sampler.units is None else sampler.units.kind
        accountant.protect(self.unit)
        self.use(stream)

    def use(self, stream: NoiseStream) -> None:
        """Takes the coming noise and dropout from this stream."""
        self.stream = stream
        self.randomness = SecretGenerators(stream._child(f"dropout {self.sampler.ranks.rank}"))

    def _check_settings(self) -> None:
        if isinstance(self.max_grad_norm, Marked) or isinstance(self.noise_multiplier, Marked):
            raise from_the_data("max_grad_norm or noise_multiplier")
        check.positive("max_grad_norm", check.number("max_grad_norm", self.max_grad_norm))
        check.non_negative(
            "noise_multiplier", check.number("noise_multiplier", self.noise_multiplier)
        )
        self.clipping.gradient_noise(self.noise_multiplier)

    def admit(self, origin: Origin) -> None:
        step, piece, sampler = self._step, origin.piece, self.sampler
        refuse_capture()
        self._check_settings()
        if piece and sampler.amplifies and step.draw not in (None, piece.draw):
            raise _two_batches()
        if len(origin.rows) and not (origin.carried or (piece and piece.repeatable)):
            self._admit_unidentified(origin)
        if piece and not sampler.amplifies and len(origin.owners) > len(piece.rows):
            raise _several_rows()
        if piece:
            step.draw = piece.draw
        elif sampler.amplifies and len(origin.rows):
            if step.drawn_before not in (None, sampler.drawn) and not self.mid_batch:
                raise _two_batches()
            step.drawn_before = sampler.drawn
        if piece and origin.whole:
            all_rows = len(origin.rows) == len(piece.rows)
            before = step.used.get(piece, set())
            units = None if all_rows else {*origin.owners[origin.rows].tolist()}
            if len(origin.rows) and (before is None or (before and (all_rows or before & units))):  # type: ignore[operator]
                raise _twice()
            step.used[piece] = None if units is None or before is None else before | units
            if origin.filtered:
                step.excused.add(piece)
        elif piece and sampler.units and sampler.units.rows_per_unit > 1:
            raise PrivacyError(
                f"the model saw {len(origin.rows)} rows of a batch of {len(piece.rows)}, and "
                "cannot tell whose they are. Pass each row exactly once, or use "
                "BatchMemoryManager."
            )
        step.rows[piece] = step.rows.get(piece, 0) + len(origin.rows)
        sampler.check_size(step.draw, sum(step.rows.values()))

    def _admit_unidentified(self, origin: Origin) -> None:
        sampler = self.sampler
        if 0 < sampler.most_rows < len(origin.owners) and not sampler.amplifies:
            raise _several_rows()
        reason = (
            "the model's inputs cannot be traced to a batch of the private data loader, the one "
            "that make_private returned. They come from another loader, were copied by "
            "torch.tensor() or Variable(), went through NumPy, or were tokenised in the loop "
            "(collate_fn can do such work)"
        )
        try:
            self.unchecked("identity", reason)
        except PrivacyError as refusal:
            if origin.piece or sampler.waiting:
                raise
            self.refuse(refusal)  # a pass on other data does no harm until it is stepped on

    def add(self, gradients: Gradients) -> None:
        step = self._step
        self.doubts.add(gradients.doubts)
        step.units += len(gradients.units)
        step.bound = max(step.bound, self.max_grad_norm)
        self._held = None if gradients.rest else _top_of_heap(gradients)
        self.add_to(step.sums, gradients)

    def add_to(self, sums: dict[Tensor, Tensor], gradients: Gradients) -> None:
        """The part of `add` that runs on the device."""
        entries = gradients.entries
        with torch.no_grad():
            bound = self.max_grad_norm
            weights = example_weights(gradients, self.clipping, bound) if entries else []
            self.sums.add(sums, entries, weights)
        if gradients.rest:
            gradients.rest.weigh(weights[0], lambda more, own: self.sums.add(sums, more, [own]))

    @property
    def takes_two_passes(self) -> bool:  # type: ignore[override]
        return self.clipping.whole

    def gather_in(self, static: StaticSums) -> None:
        """Keeps this step's sums where a graph finds them."""
        step = self._step
        if step.static is not static:
            static.clear()
            for parameter in step.sums.keys() & static.totals.keys():
                static.totals[parameter].copy_(step.sums[parameter])
            step.sums, step.static = dict(static.totals), static

    def cut(self, piece: Piece, most: int, *, alike: bool = False) -> list[Piece]:
        """Pieces of at most `most` units, to be admitted in this one's place. With `alike`, the
        units of each have the same number of rows."""
        if piece in self._step.used:
            raise _twice()
        self._step.used[piece] = None
        ends, units = np.r_[0, piece.counts.cumsum()], len(piece.counts)
        runs = itertools.pairwise([0, *(changes(piece.counts) if alike else ()), units])
        spans = [
            (a, min(a + most, end)) for start, end in runs for a in range(start, end or 1, most)
        ]
        return [
            replace(piece, rows=piece.rows[ends[a] : ends[b]], counts=piece.counts[a:b])
            for a, b in spans
        ]

    def finish(self, scaled: bool) -> None:
        self.on_backward(scaled)

    def refuse(self, refusal: PrivacyError) -> None:
        self._step.refusal = refusal

    def distrust(self, refusal: PrivacyError) -> None:
        self._stray = [refusal]

    def note(self, caveat: str) -> None:
        self.accountant.caveats.add(caveat)

    def trust(self) -> None:
        """Goes on from now where the loop cannot be checked."""
        self.sampler.trusted = True
        self.note("trusted")

    def unchecked(self, caveat: str, reason: str) -> None:
        exempt = caveat == "identity" and not self.sampler.amplifies
        if not (self.sampler.trusted or exempt):
            own_function = any(piece and piece.repeatable for piece in self._step.rows)
            remedy = TRUST_LOOP if own_function else f"{PRIVATE_STEP} {TRUST_LOOP}"
            raise PrivacyError(f"the loop cannot be checked: {reason}. {remedy}")
        self.note(caveat)

    def check_skipped(self, *, stepping: bool = False) -> None:
        """The number of steps is public, so it must not depend on the batches."""
        if self.sampler.take_skipped(self._step.draw, stepping=stepping):
            self.note("skipped")  # the refusal may be caught
            if not self.sampler.trusted:
                raise _skipped("a batch was taken from the private data loader and got no step")

    def zero_grad(self) -> None:
        self._stray = []
        if not self.mid_batch:
            self.reset()

    def reset(self) -> None:
        self._step, self.mid_batch = _Step(), False
        self.clipping.reset()

    def check_sound(self) -> None:
        """Raises what has been held against this step."""
        if self._stray:
            self._step.refusal = self._stray.pop()
        if self._step.refusal:
            raise self._step.refusal

    @torch.no_grad()
    def release(self, trainable: list[Tensor], *, mean: bool) -> list[Tensor]:
        """Charges the step, and returns its noised sum; with `mean`, over the expected units."""
        step, sampler = self._step, self.sampler
        self.check_sound()
        self.doubts.check()
        self._check_settings()
        if not step.rows and sampler.amplifies and sampler.waiting:
            step.draw = sampler.next_empty()
            if not (step.draw or sampler.trusted):
                raise _skipped(
                    "this step saw none of its batch: backward() was left out, or ran on another "
                    "model, such as a copy of the private one. Compute the loss with the model "
                    "that make_private returned, and call backward() before step()."
                )
        for piece in step.rows if not sampler.amplifies else ():
            if piece:
                piece.draw.stepped = True
        votes = sampler.ranks.table(
            sampler.settle(step.draw, step.seen),
            step.bound,
            self.clipping.tally(step.units),
            self.noise_multiplier,
            self.max_grad_norm,
            len(trainable),
            sampler.drawn,
            sampler.settled,
        )
        self.check_skipped(stepping=True)
        if (votes[:, 3:7] != votes[0, 3:7]).any() or _differ(votes[:, 7]):
            raise PrivacyError(
                "the ranks differ in noise_multiplier, max_grad_norm, trainable parameters or "
                "the batches drawn: every rank must run the same loop, on the private loader"
            )
        stream = self._charge(sampled=bool(votes[:, 0].all()))
        bound = float(votes[:, 1].max()) or self.max_grad_norm
        std = self.clipping.gradient_noise(self.noise_multiplier) * bound
        scale = 1 / sampler.expected if mean else 1.0
        if step.static:
            sampler.ranks.sum_([*step.static.totals.values()])
            noised = step.static.noised(trainable, std, scale, stream)
        else:
            noised = self.sums.noised(trainable, step.sums, std, scale, stream)
        self.max_grad_norm = self.clipping.next_bound(
            self.max_grad_norm, float(votes[:, 2].sum()), sampler.expected, self.stream
        )
        return noised

    def _charge(self, *, sampled: bool) -> NoiseStream:
        """Returns where the step's noise comes from."""
        sigma, rate = self.noise_multiplier, self.sampler.rate
        if not sampled:
            sigma, rate = sigma / unsampled_sensitivity(self.sampler), 1.0
            self.note("unsampled")
        if self.stream.seeded:
            self.note("seeded")
        self.accountant.step(noise_multiplier=sigma, sample_rate=rate)
        self.accountant.position = None
        return self.stream

    def saving(self) -> None:
        """Called as the ledger is saved."""

    def resume(self, ledger: Mapping[str, Any]) -> None:
        """Called with the ledger of a state that was loaded, once its steps are charged."""


def unsampled_sensitivity(sampler: Sampler) -> int:
    """In a batch of fixed size one record replaces another, which doubles the sensitivity, and
    nothing keeps a record from being in every rank's batch."""
    return 2 * sampler.ranks.size


def _top_of_heap(gradients: Gradients) -> Tensor | None:
    """A step frees all its terms at once. glibc would hand that memory back, for the next step to
    fault in again at 5% of a ViT's time, unless the last block stays. It maps larger ones apart."""
    if not (gradients.entries and gradients.entries[0].parameter.is_cpu):
        return None
    held = (
        value
        for entry in gradients.entries
        for value in vars(entry.term).values()
        if type(value) is Tensor and 2**18 <= value.nbytes < 2**25
    )
    return max(held, key=Tensor.data_ptr, default=None)


def _differ(draws: np.ndarray) -> bool:
    """Zero stands for a draw that is known by its size alone."""
    return len(set(draws) - {0}) > 1


def _two_batches() -> PrivacyError:
    return PrivacyError(
        "two Poisson batches were accumulated before one step(), which the accounting does "
        "not cover: raise batch_size and use BatchMemoryManager"
    )


def _skipped(what: str) -> PrivacyError:
    return PrivacyError(
        f"{what}. Skipping a batch for its loss, its size or its content reveals that. Step on "
        "every batch, as pk.PrivateStep does: an example whose gradient is not finite counts as "
        "zero, and an empty batch needs only optimizer.step(). Evaluate with another loader. If "
        "nothing about the batch decided it, pass trust_loop=True."
    )


def _several_rows() -> PrivacyError:
    return PrivacyError(
        "the model saw more rows than the batch has records, so a record would count several "
        "times. Pass each record through the model exactly once, as one row, or use "
        "augmentation_multiplicity for several views of it."
    )


def _twice() -> PrivacyError:
    return PrivacyError(
        "backward() ran twice on the same rows, which would count them twice. Pass each through "
        "the model exactly once, or add its losses and call it once."
    )
