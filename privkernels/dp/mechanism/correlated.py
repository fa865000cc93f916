"""The second mechanism: balls-in-bins batches, and noise that takes back earlier steps' noise."""

import json
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ...ops.noise import NoiseStream
from ...runtime import storage
from ..accounting.correlation import Plan
from ..errors import PrivacyError
from . import order
from .clipping import AdaptiveClipping
from .gaussian import Mechanism
from .sampling import Draw, Piece, PoissonSampler


class BinSampler(PoissonSampler):
    """Each unit falls into one bin, once for all epochs. The steps take the bins in turn."""

    def __init__(self, like: PoissonSampler, bins: int) -> None:
        super().__init__(like.count, 1 / bins, units=like.units, views=like.views, ranks=like.ranks)
        self.steps = self.bins = bins
        self.seek(0)

    def assign(self, stream: NoiseStream) -> None:
        own = (stream._words(self.count) % np.uint64(self.bins)).astype(np.int64)
        self._members = own.argsort(kind="stable")
        self._ends = np.r_[0, np.bincount(own, minlength=self.bins).cumsum()]

    def seek(self, step: int) -> None:
        self.due = self._turn = self._handed = step  # the next to step on, draw and hand out
        self._epoch_end = -1

    def begin_epoch(self) -> None:
        """A loop may fetch ahead into the next epoch. One that broke off goes on where it was."""
        self._turn = self._handed if self._handed == self._epoch_end else self.due
        self._epoch_end = self._turn + self.steps

    def _units(self, stream: NoiseStream) -> np.ndarray:
        start, end = self._ends[self._turn % self.bins :][:2]
        self._turn += 1
        return self._members[start:end].copy()

    def pieces(self, parts: Any) -> list[Piece]:
        found = super().pieces(parts)
        found[0].draw.turn, found[0].draw.bins = self._turn - 1, self._members
        return found

    def hand_out(self, piece: Piece) -> None:
        super().hand_out(piece)
        self._handed = piece.draw.turn + 1

    def _is_due(self, draw: Draw) -> bool:
        return (
            draw.bins is self._members
            and not draw.stepped
            and not (draw.turn - self.due) % self.bins
        )

    def _in_turn(self) -> list[Draw]:
        return [*filter(self._is_due, super()._in_turn())]

    def settle(self, draw: Draw | None, rows: int) -> bool:
        if not (self._is_due(draw) if draw else any(d.size == rows for d in self._in_turn())):
            raise PrivacyError(
                "with correlated noise, each batch of the private data loader takes exactly one "
                "step, in order, even an empty one. This step's batch is not the next one. Step "
                'on every batch, or use noise="independent".'
            )
        return super().settle(draw, rows)


def key_folder() -> Path:
    """Apart from any output folder, which may be uploaded."""
    return Path(os.environ.get("PRIVKERNELS_KEYS") or storage.state_folder() / "keys")


class CorrelatedMechanism(Mechanism):
    """`key` fixes the bins, and with a public name each step's draw. The ledger has the names of
    the latest draws, so the key is all the secret that a resumed run needs, and the draws to come
    get new names. Given the user's `dataset`, it saves that key itself, with marks of the order."""

    sampler: BinSampler

    def __init__(
        self, sampler: BinSampler, plan: Plan, key: NoiseStream, dataset: Any, **parts: Any
    ) -> None:
        if isinstance(parts["clipping"], AdaptiveClipping):
            raise PrivacyError("correlated noise needs a fixed bound: use flat clipping")
        self.plan, self._bound, self._dataset = plan, parts["max_grad_norm"], dataset
        super().__init__(sampler, noise_multiplier=plan.sigma, **parts)
        self._adopt(key)
        self.seek(0)

    def _adopt(self, key: NoiseStream) -> None:
        self._key, self.run = key, _name(key._child("name"))
        self.sampler.assign(key._child("bins"))

    def seek(self, step: int, recent: tuple[str, ...] = ()) -> None:
        """Without the `recent` draws, their noise stays in the weights. That never raises ε."""
        self.sampler.seek(step)
        self._recent = recent
        self._span: tuple[str, int] | None = None

    def _check_settings(self) -> None:
        super()._check_settings()
        if (self.noise_multiplier, self.max_grad_norm) != (self.plan.sigma, self._bound):
            raise PrivacyError(
                "with correlated noise, noise_multiplier and max_grad_norm cannot change: leave "
                'out their schedulers, or use noise="independent"'
            )

    def _charge(self, *, sampled: bool) -> NoiseStream:
        assert sampled
        assert self.plan.correlation
        step, name, weights = self.sampler.due, _name(self.stream), self.plan.correlation.weights()
        self._span = self._span or (name, step)
        self.accountant.cover(self.run, self.plan, *self._span, step + 1)
        if self.stream.seeded or self._key.seeded:
            self.note("seeded")
        own, *earlier = (self._key._child(f"noise {each}") for each in (name, *self._recent))
        own._earlier = [*zip(earlier, weights[1:].tolist(), strict=False)]
        self.sampler.due, self._recent = step + 1, (name, *self._recent)[: len(weights) - 1]
        self._note_position()
        if self.sampler.due == self.plan.steps and self._dataset is not None:
            _key_path(self.run).unlink(missing_ok=True)  # nothing is left to resume
        return own

    def _note_position(self) -> None:
        position = {"run": self.run, "step": self.sampler.due, "recent": [*self._recent]}
        self.position = self.accountant.position = position

    def secret(self) -> dict[str, Any]:
        """Whoever reads it can remove the noise."""
        sampler = self.sampler
        units = [sampler.units.fingerprint(), sampler.units.names()] if sampler.units else []
        marks = self._dataset is not None and order.marks(self._dataset)
        return {"key": self._key.state_dict(), "units": [sampler.count, *units], "order": marks}

    def load_secret(self, secret: Mapping[str, Any]) -> None:
        own = self.secret()
        moved = own["order"] and secret["order"] and not order.agree(secret["order"], own["order"])
        if list(secret["units"]) != own["units"] or moved:
            raise PrivacyError(
                "cannot resume a run with correlated noise on other rows or units, whose bins "
                "would differ: give the same data, in the same order"
            )
        (key := NoiseStream()).load_state_dict(secret["key"])
        self._adopt(key)

    def saving(self) -> None:
        path = _key_path(self.run)
        if (
            self._dataset is not None
            and 0 < self.sampler.due < self.plan.steps
            and not path.exists()
        ):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            storage.write_atomically(path, json.dumps(self.secret()).encode(), 0o600)

    def resume(self, ledger: Mapping[str, Any]) -> None:
        if not (position := ledger.get("position")):
            return
        run = self.accountant.runs[position["run"]]
        saved = run.plan
        if position["run"] != self.run:
            if run.is_finished():  # so its key is gone, and this is a new run
                return
            if not saved.is_like(self.plan):
                return warnings.warn(
                    "the saved run had another budget, batch size or length, so this is a new "
                    "run with correlated noise, whose ε adds to that of the saved run",
                    stacklevel=2,
                )
            self.load_secret(self.sampler.ranks.on_first(lambda: _read_key(position["run"])))
        self.plan, self.noise_multiplier = saved, saved.sigma
        self.seek(position["step"], tuple(position["recent"]))
        self._note_position()


def _key_path(run: str) -> Path:
    return key_folder() / f"{bytes.fromhex(run).hex()}.json"


def _name(stream: NoiseStream) -> str:
    return stream._words(2).tobytes().hex()


def _read_key(run: str) -> Any:
    path = _key_path(run)
    try:
        secret = json.loads(path.read_bytes())
        (key := NoiseStream()).load_state_dict(secret["key"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise PrivacyError(
            f"cannot resume a run with correlated noise without its key, {path} ({error}). Bring "
            "that file, or name its folder in PRIVKERNELS_KEYS. If the run has since finished, its "
            "key was deleted: go on from its last weights."
        ) from error
    if _name(key._child("name")) != run:
        raise PrivacyError(f"{path} holds another run's key: restore this run's key file")
    return secret


def mechanism_for(
    plan: Plan, sampler: PoissonSampler, key: NoiseStream, dataset: Any = None, **parts: Any
) -> Mechanism:
    if not plan.correlation:
        return Mechanism(sampler, noise_multiplier=plan.sigma, **parts)
    bins = BinSampler(sampler, plan.correlation.bins)
    return CorrelatedMechanism(bins, plan, key, dataset, **parts)
