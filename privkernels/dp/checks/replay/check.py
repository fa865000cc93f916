"""The one check, from the loader's output to the loss: no unit may move another's gradient."""

import contextlib
from collections.abc import Hashable, Iterator
from functools import partial
from typing import Any

import numpy as np

from ....ops.noise import NoiseStream
from ...errors import PrivacyError
from ...mechanism.origin import Origin
from ...spending import modules, teachers
from ..model import CheckedModel, Replaying
from ..tape.nodes import constants
from ..tape.trace import Trace
from ..tape.tracked import SILENT
from .experiment import Experiment
from .verdict import MOST_TRIES, Verdict

Signature = frozenset[Hashable]

LONGEST_WINDOW = 1024  # backward passes, of which one is checked in secret


class Check:
    def __init__(self, model: CheckedModel) -> None:
        self._model = model
        self._verdicts: dict[Signature, Verdict] = {}
        secret = model.consumer.randomness
        words = (secret.stream._child("checks") if secret else NoiseStream())._words(4)
        self._random = np.random.default_rng(words)
        self.covered: Verdict | None = None  # the latest pass's, if it needed no check of its own
        self._passes, self._window_end, self._next_secret = 0, 4, 0
        self._choose_secret_pass()

    def _choose_secret_pass(self) -> None:
        """One in each window, and each window four times as long as all before it."""
        start = self._window_end
        self._window_end += min(4 * start, LONGEST_WINDOW)
        self._next_secret = int(self._random.integers(start, self._window_end))

    def knows(self, signature: Signature) -> bool:
        return signature in self._verdicts and self._passes < self._next_secret

    def waives(self, verdict: Verdict, units: int) -> bool:
        """Counts a pass that a CUDA graph repeats unseen, unless a check may be due on it."""
        if waived := self._passes < self._next_secret and verdict.covers_unseen(units):
            self._passes += 1
        return waived

    def reduction(self, trace: Trace, origin: Origin, signature: Signature) -> str:
        """Before the backward pass, on a few units: whether the loss is their mean or their sum."""
        verdict = self._verdicts.setdefault(signature, Verdict(self._model.loss_reduction))
        own_loss = origin.piece is not None and origin.piece.again is not None
        due = not (verdict.sized or own_loss or verdict.size_tries >= MOST_TRIES)
        self._jointly(due, trace, origin, signature, Experiment.remove_units)
        return self._verdicts[signature].reduction

    def independence(self, trace: Trace, origin: Origin, signature: Signature) -> None:
        """After it, so that a replay needs no more memory than the step did."""
        self._passes += 1
        secret = self._passes > self._next_secret and len(origin.counts) > 1
        if secret:
            self._choose_secret_pass()
        covered = self._verdicts[signature].covers(trace, origin)
        self.covered = self._verdicts[signature] if covered else None
        test = partial(Experiment.replace_units, routine=covered)
        self._jointly(secret or not covered, trace, origin, signature, test)

    def _jointly(
        self, due: bool, trace: Trace, origin: Origin, signature: Signature, test: Any
    ) -> None:
        def act() -> tuple[Signature, Verdict, dict[str, str], dict[str, Any] | None]:
            verdict = self._verdicts[signature]
            experiment = Experiment(self._model, trace, origin, verdict, self._random)
            try:
                with self._replaying(trace), teachers.parameters_in_use(self._model.module) as used:
                    test(experiment)
            except PrivacyError:
                del self._verdicts[signature]
                raise
            used.update(tensor for node in trace.nodes for tensor in constants(node))
            spent = teachers.spent_by(used, self._model.module)
            return signature, verdict, experiment.caveats, spent

        units = len(origin.counts) if len(origin.rows) > 1 else 0
        if found := self._model.jointly(units if due and units > 1 else 0, act):
            checked, verdict, caveats, spent = found
            try:
                for caveat, reason in caveats.items():
                    self._model.consumer.unchecked(caveat, reason)
                if spent:
                    modules.charge(self._model.module, spent)
            except PrivacyError:
                del self._verdicts[signature]
                raise
            if checked == signature:
                self._verdicts[signature] = verdict
                SILENT.update(verdict.silent)

    @contextlib.contextmanager
    def _replaying(self, trace: Trace) -> Iterator[None]:
        model, latest = self._model, self._model.latest
        model.replaying = Replaying(trace.takes_activations())
        try:
            yield
        finally:
            model.replaying, model.unknown, model.latest = None, None, latest
