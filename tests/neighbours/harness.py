"""Runs one job on two data sets that differ by a unit, and holds it to what it reports.

The second run is handed the first one's noised releases in place of its own. If the job is private,
all that it publishes is a function of those, so not a byte may differ. Each exact value may have
moved by no more than it was charged for, and the charges must fit into the reported ε.

The secret draws are coupled by patches: both runs get the same keys and the same batches, and the
second also gets the hostile unit in every batch. That unit's rows stand first or last in the data.
"""

import contextlib
import copy
import hashlib
import itertools
import math
import operator
import os
import shutil
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from dp_accounting.pld.privacy_loss_distribution import from_gaussian_mechanism
from scipy import signal, stats

import privkernels as pk
from privkernels.data.examples import Examples
from privkernels.data.pairs.indexed import Indexed
from privkernels.dp.mechanism.gaussian import Mechanism
from privkernels.dp.mechanism.sampling import PoissonSampler
from privkernels.dp.mechanism.statistics import NoisedStatistics
from privkernels.ops import noise
from privkernels.report import Page

ROUNDING = 1e-3  # of a charge: the other units' float32 gradients round anew in another batch
PACKAGE = str(Path(pk.__file__).parent)


class Leak(AssertionError):
    pass


def require(holds, message):
    if not holds:
        raise Leak(message)


@dataclass
class Published:
    files: dict[str, bytes]
    epsilon: float
    delta: float


@dataclass
class Charge:
    """One step or statistic, as a Gaussian mechanism with a sensitivity of 1."""

    kind: str  # "preparation", "train" for a step, or "score" for a statistic after a step
    account: int  # numbers the mechanisms and the budgets for statistics, by their first use
    sigma: float
    rate: float
    where: str
    bands: tuple[float, ...] = ()  # of correlated noise
    moved: float = 0.0  # between the two runs, in deviations of the noise that was added


@dataclass
class Release:
    std: float
    exact: torch.Tensor
    noised: torch.Tensor


def flat(tensors):
    return torch.cat([tensor.detach().flatten().double() for tensor in tensors])


def fill(tensors, values):
    for tensor, own in zip(tensors, values.split([t.numel() for t in tensors]), strict=True):
        tensor.copy_(own.view(tensor.shape))


def callers():
    """The product's functions on the stack, the innermost first."""
    frame = sys._getframe(1)
    while frame:
        if frame.f_code.co_filename.startswith(PACKAGE):
            yield frame.f_code.co_qualname
        frame = frame.f_back


def grouping(labels):
    """Equal for two labellings that put the same places together."""
    _, firsts, groups = np.unique(labels, return_index=True, return_inverse=True)
    return firsts[groups].tolist()


def plotted(figure):
    """All that a figure shows, without the time that drawing it takes."""
    return [
        (
            axes.get_title(),
            axes.get_xlabel(),
            axes.get_ylabel(),
            [(line.get_label(), line.get_xydata().tolist()) for line in axes.lines],
            [patch.get_verts().tolist() for patch in axes.patches],
            [text.get_text() for text in axes.texts],
            [np.asarray(image.get_array()).tolist() for image in axes.images],
            [group.get_offsets().tolist() for group in axes.collections],
        )
        for axes in figure.axes
    ]


@dataclass
class Run:
    """What both runs share: the keys, the charges, and the patches that observe them."""

    seed: int
    first: bool  # or the differing rows are the last
    charges: list[Charge] = field(default_factory=list)

    def __post_init__(self):
        self._keys, self._accounts, self._charge, self._answer = Counter(), [], None, None

    def run(self, job, *arguments):
        """In an empty folder of the same name each time, on a machine that remembers nothing."""
        folder = Path("job").absolute()
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(folder)
            for name in ("XDG_STATE_HOME", "XDG_CACHE_HOME", "PRIVKERNELS_KEYS"):
                patch.setenv(name, str(folder / name))
            self._patch(patch)
            torch.manual_seed(self.seed)
            self.published = job(*arguments)

    def _patch(self, patch):
        def wrap(owner, name, wrapper):
            real = getattr(owner, name)
            patch.setattr(owner, name, lambda *args, **kwargs: wrapper(real, *args, **kwargs))

        wrap(os, "urandom", self._key)
        wrap(noise, "noise_kernels", self._kernels)
        wrap(noise.NoiseStream, "_noised", self._number)
        wrap(Mechanism, "release", self._step)
        wrap(NoisedStatistics, "_release", self._statistic)
        wrap(NoisedStatistics, "frequent", self.frequent)
        wrap(PoissonSampler, "sample", self.sample)
        wrap(Examples, "hashes", self.hashes)
        wrap(Indexed, "hold_out", self.hold_out)
        patch.setattr("privkernels.report.page.today", lambda: "2030-01-01")
        patch.setattr(Page, "figure", lambda page, _, figure: page.text(repr(plotted(figure))))

    def _key(self, urandom, size):
        """By who asks and how often, since a check that only one run makes takes a key too."""
        if not sys._getframe(2).f_code.co_filename.startswith(PACKAGE):
            return urandom(size)
        who = tuple(callers())[:3]
        self._keys[who] += 1
        return hashlib.shake_128(repr((self.seed, who, self._keys[who])).encode()).digest(size)

    @contextlib.contextmanager
    def _charging(self, kind, owner, sigma, rate):
        if owner not in self._accounts:
            self._accounts.append(owner)
        where = " in ".join(list(callers())[:4])
        self._charge = Charge(kind, self._accounts.index(owner), sigma, rate, where)
        self.charges.append(self._charge)
        yield
        self._charge = None

    def _step(self, release, mechanism, *args, **kwargs):
        with self._charging("train", mechanism, mechanism.noise_multiplier, mechanism.sampler.rate):
            return release(mechanism, *args, **kwargs)

    def _statistic(self, release, statistics, exact, bound, share):
        if self._answer:
            return self._answer(exact)
        kind = "score" if any(own.kind == "train" for own in self.charges) else "preparation"
        with self._charging(kind, statistics, 1 / (statistics._mu * math.sqrt(share)), 1.0):
            return release(statistics, exact, bound, share)

    def _kernels(self, noise_kernels, *args):
        backend = noise_kernels(*args)

        def add_noise(tensors, std, scale, key, start=0, earlier=()):
            require(self._charge, f"noise that nothing is charged for, in {next(callers())}")
            self._charge.bands, exact = tuple(weight for _, weight in earlier), flat(tensors)
            backend.add_noise(tensors, std, scale, key, start, earlier)
            fill(tensors, self.release(exact, flat(tensors), std, scale))

        return SimpleNamespace(add_noise=add_noise)

    def _number(self, noised, stream, value, std):
        exact, found = torch.tensor([[value], [noised(stream, value, std)]], dtype=torch.float64)
        return self.release(exact, found, std, 1.0).item()

    def candidates(self, frequent, statistics, *question):
        """The key behind each value that `frequent` releases, found by answering with places."""
        self._answer = lambda exact: 1e12 - np.arange(len(exact))
        found = list(frequent(copy.copy(statistics), *question))
        self._answer = None
        return found


@dataclass
class Original(Run):
    """The run without the hostile unit. Where the number of rows is public, `stand_ins` harmless
    rows keep its place, and are never drawn."""

    stand_ins: int = 0

    def __post_init__(self):
        super().__post_init__()
        self.releases, self.draws, self.key_lists, self.splits = [], [], [], []
        self._residuals, self._surplus, self._variance = [], 0.0, 0.0

    def release(self, exact, noised, std, scale):
        self.releases.append(Release(std, exact, noised))
        deviation = std * math.hypot(1, *self._charge.bands)
        self._residuals.append((noised / scale - exact) / deviation)
        return noised

    def frequent(self, frequent, statistics, keys, *rest, **options):
        question = keys, *rest, *options.values()
        self.key_lists.append((keys, self.candidates(frequent, statistics, *question)))
        return frequent(statistics, *question)

    def sample(self, sample, sampler, stream):
        rows, counts = sample(sampler, stream)
        self._surplus += len(counts) - sampler.count * sampler.rate
        self._variance += sampler.count * sampler.rate * (1 - sampler.rate)
        owners = owners_of(sampler)
        start = self.stand_ins if self.first else 0
        common = range(start, start + len(owners) - self.stand_ins)
        units = [own - start for own in np.split(rows, counts.cumsum())[:-1] if own[0] in common]
        self.draws.append((units, owners[common]))
        return batch_of([own + start for own in units])

    def hashes(self, hashes, examples, purpose):
        self.splits.append(len(examples))
        return hashes(examples, purpose)

    def hold_out(self, hold_out, pairs, share, purpose):
        self.splits.append(digests_of(pairs))
        return hold_out(pairs, share, purpose)

    def check_draws(self):
        """The noise is as large, and the batches as small, as was charged."""
        residuals = torch.cat(self._residuals)
        least = stats.chi2.ppf(1e-9, len(residuals)) / len(residuals)
        require(residuals.square().mean() > 0.99 * least, "there is less noise than was charged")
        require(self._surplus <= 6 * self._variance**0.5, "more units were drawn than was charged")


def owners_of(sampler):
    return np.arange(sampler.count) if sampler.units is None else sampler.units.codes


def digests_of(pairs):
    return pairs.seeds(np.arange(len(pairs)))


def batch_of(units):
    return np.concatenate([np.zeros(0, int), *units]), np.array([*map(len, units)], int)


@dataclass
class Replay(Run):
    """The run with the hostile unit, which a trainer's split puts into `part`."""

    original: Original = None
    part: str = "train"

    def __post_init__(self):
        super().__post_init__()
        own = self.original
        self._left = {
            name: list(getattr(own, name)) for name in ("releases", "draws", "key_lists", "splits")
        }
        self._places = None

    def _next(self, name):
        require(self._left[name], f"one unit led to more {name}")
        return self._left[name].pop(0)

    def _common(self, total, common):
        start = total - common if self.first else 0
        require(total >= common, "one more unit left fewer rows")
        return np.arange(start, start + common)

    def release(self, exact, noised, std, scale):
        charge, answer, shared = self._charge, exact.clone(), slice(None)
        if self._places is not None:
            # A key that only this unit brings into play gets the luckiest noise that δ allows.
            answer += std * stats.norm.isf(self.original.published.delta)
            if not (shared := self._places):
                return answer
        before = self._next("releases")
        require(std == before.std, f"one unit changed the noise of {charge.where}")
        require(exact[shared].shape == before.exact.shape, f"one unit resized {charge.where}")
        answer[shared], moved = before.noised, exact[shared] - before.exact
        charge.moved = math.hypot(charge.moved, moved.norm().item() / std)
        return answer

    def frequent(self, frequent, statistics, keys, *rest, **options):
        question = keys, *rest, *options.values()
        keys_before, candidates_before = self._next("key_lists")
        common = keys[self._common(len(keys), len(keys_before))]
        require(grouping(common) == grouping(keys_before), "one unit changed the others' keys")
        renumbered = dict(zip(keys_before.tolist(), common.tolist(), strict=True))
        places = {key: i for i, key in enumerate(self.candidates(frequent, statistics, *question))}
        self._places = [places.get(renumbered[key]) for key in candidates_before]
        require(None not in self._places, "one unit put another's key out of play")
        found = frequent(statistics, *question)
        self._places = None
        return found

    def sample(self, sample, sampler, stream):
        """The hostile unit comes last, so that the other rows keep their random seeds."""
        sample(sampler, stream)  # a correlated run's goes on to the next bin
        (units, owners_before), owners = self._next("draws"), owners_of(sampler)
        common = self._common(len(owners), len(owners_before))
        require(grouping(owners[common]) == grouping(owners_before), "one unit regrouped others")
        hostile = np.unique(np.delete(owners, common))
        require(not np.isin(hostile, owners[common]).any(), "one unit was merged with another")
        rows, counts = batch_of(hostile[:, None])
        if sampler.units is not None and len(hostile):
            rows, counts = sampler.units.choose(hostile, pk.NoiseStream(self.seed))
        return batch_of([*(common[own] for own in units), *np.split(rows, counts.cumsum())[:-1]])

    def hashes(self, hashes, examples, purpose):
        found = hashes(examples, purpose).copy()
        hostile = np.delete(np.arange(len(found)), self._common(len(found), self._next("splits")))
        require(len(set(found[hostile])) <= 1, "one unit's rows can fall into two parts")
        found[hostile] = 0.0 if purpose.startswith(self.part) else 1.0
        return found

    def hold_out(self, hold_out, pairs, share, purpose):
        """Images with captions go by their digests, so the hostile one is moved to the end."""
        known = self._next("splits")
        hostile = pairs.spans[~np.isin(digests_of(pairs), known)]
        parts = hold_out(pairs, share, purpose)
        spans = [part.spans[np.isin(digests_of(part), known)] for part in parts]
        held = purpose.startswith((self.part, "scored"))
        spans[held] = np.r_[hostile, spans[held]] if self.first else np.r_[spans[held], hostile]
        return tuple(replace(pairs, spans=own) for own in spans)

    def check(self):
        """Returns the kinds of release that the unit moved."""
        require(not self._left["releases"], "one unit led to fewer releases")
        before, after = self.original.published, self.published
        for name in sorted(before.files.keys() | after.files.keys()):
            ours, theirs = before.files.get(name, b""), after.files.get(name, b"")
            if ours != theirs:
                equal = itertools.takewhile(bool, map(operator.eq, ours, theirs))
                start = max(0, sum(equal) - 80)
                shown = [own[start : start + 160] for own in (ours, theirs)]
                raise Leak(f"one unit changed {name} from {shown[0]} to {shown[1]}")
        for charge in self.charges:
            share = charge.moved * charge.sigma
            require(share <= 1 + ROUNDING, f"{charge.where} moved by {share:.4g} times its charge")
        # A unit pays for every budget that it touches: it is either trained on or held out.
        moved = [charge for charge in self.charges if charge.moved * charge.sigma > ROUNDING]
        touched = {charge.account for charge in moved}
        spent = least_epsilon([own for own in self.charges if own.account in touched], after.delta)
        require(spent <= after.epsilon, f"ε is {spent:.4g} or more, not {after.epsilon:.4g}")
        return {charge.kind for charge in moved}


def least_epsilon(charges, delta):
    """A lower bound on the charges' ε, from dp-accounting alone."""
    accounts, events, precision = defaultdict(list), Counter(), 0.0
    for charge in charges:
        accounts[charge.account].append(charge)
    for own in accounts.values():
        if bands := max((charge.bands for charge in own), key=len):
            # Against the best test for one bin, the whole run is one sampled Gaussian release.
            turns = np.arange(len(own)) % round(1 / own[0].rate) == 0
            norm = np.linalg.norm(signal.lfilter([1], [1, *bands], turns * 1.0))
            events[own[0].sigma / norm, own[0].rate] += 1
        else:
            events.update((charge.sigma, charge.rate) for charge in own if charge.rate < 1)
            precision += sum(charge.sigma**-2 for charge in own if charge.rate == 1)
    if precision:
        events[precision**-0.5, 1.0] += 1
    options = {
        "pessimistic_estimate": False,
        "use_connect_dots": False,
        "value_discretization_interval": 0.004,
    }
    total = None
    for (sigma, rate), count in events.items():
        losses = from_gaussian_mechanism(sigma, sampling_prob=rate, **options).self_compose(count)
        total = total.compose(losses) if total else losses
    return total.get_epsilon_for_delta(delta) if total else 0.0
