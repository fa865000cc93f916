"""Runs random number generators from the secret key.

One more record shifts the others along the batch. Whoever knew the random numbers of each place
could see that, so no number that meets a private batch may follow a public seed.
"""

import functools
import random
import threading
from collections.abc import Sequence
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from torch import Tensor

from ...ops._gpu.capture import REMEDY, captured_elsewhere, capturing
from ...ops.noise import NoiseStream
from ...runtime import torch_internals
from ..errors import PrivacyError
from ..trees import leaves
from .holders import Generator

TWISTER_WORDS = 624  # the state of a Mersenne Twister, in 32-bit words
LONGEST_SEARCH = 2**14  # twists of Python's generator, or ten million draws

# Held while generators change hands, since a loader may fetch in a thread of its own.
LOCK = threading.RLock()

_legacy: Any = np.random  # whose stubs leave out the two functions for its bit generator


class _Keyed(Protocol):
    """A generator that has been given a secret state."""

    def drawn(self) -> bool: ...

    def reseeded(self) -> bool: ...

    def restore(self) -> None: ...


@functools.cache
def _fresh_state() -> np.ndarray:
    """Its seed is one that no program uses, so that any reseeding shows."""
    seed = 0x9E37_79B9_7F4A_7C15
    return torch.Generator("cpu").manual_seed(seed).get_state().numpy().view(np.uint64)


def _words(stream: NoiseStream, generators: int) -> np.ndarray:
    """A Mersenne Twister's whole state for each, in one draw."""
    words = stream._words(generators * TWISTER_WORDS // 2).view(np.uint32)
    return words.reshape(generators, TWISTER_WORDS)


def _twister(words: np.ndarray) -> Tensor:
    """For torch's CPU generator, whose seed keeps only 32 bits."""
    state = _fresh_state().copy()
    state[3 : 3 + TWISTER_WORDS] = words
    return torch.from_numpy(state.view(np.uint8))


def secret_generator(stream: NoiseStream) -> torch.Generator:
    return torch.Generator("cpu").set_state(_twister(_words(stream, 1)[0]))


class _Torch:
    def __init__(self, generator: torch.Generator, words: np.ndarray) -> None:
        self._generator, self._own = generator, generator.get_state()
        if generator.device.type == "cpu":
            self._secret = _twister(words)
        else:
            seed = int(words.view(np.uint64)[0])
            self._secret = torch.Generator(generator.device).manual_seed(seed).get_state()
        generator.set_state(self._secret)
        self._seed = generator.initial_seed()

    def drawn(self) -> bool:
        return self._generator.get_state().numpy().tobytes() != self._secret.numpy().tobytes()

    def reseeded(self) -> bool:
        return self._generator.initial_seed() != self._seed

    def restore(self) -> None:
        self._generator.set_state(self._own)


class _Python:
    def __init__(self, generator: Any, words: np.ndarray) -> None:
        """`generator` may be the module `random` itself."""
        self._generator, self._own = generator, generator.getstate()
        self._secret = self._own[0], (*words.tolist(), TWISTER_WORDS), None
        generator.setstate(self._secret)

    def drawn(self) -> bool:
        return self._generator.getstate() != self._secret

    def reseeded(self) -> bool:
        """It keeps no seed, so its state is sought among those that follow the secret one."""
        words = self._generator.getstate()[1][:4]
        if words == self._secret[1][:4]:
            return False
        twin = random.Random(0)
        twin.setstate(self._secret)
        for _ in range(LONGEST_SEARCH):
            twin.getrandbits(32 * TWISTER_WORDS)
            if twin.getstate()[1][:4] == words:
                return False
        return True

    def restore(self) -> None:
        self._generator.setstate(self._own)


class _GlobalNumPy:
    """Swaps the bit generator, which is far quicker than copying its state."""

    _spare: ClassVar[list[np.random.MT19937]] = []

    def __init__(self, words: np.ndarray) -> None:
        self._bits = self._spare.pop() if self._spare else np.random.MT19937(0)
        self._words = words
        state: Any = {"key": self._words.tolist(), "pos": TWISTER_WORDS}
        self._bits.state = {"bit_generator": "MT19937", "state": state}
        self._own = _legacy.get_bit_generator()
        _legacy.set_bit_generator(self._bits)

    def drawn(self) -> bool:
        return not np.array_equal(self._bits.state["state"]["key"], self._words)

    def reseeded(self) -> bool:
        return self._bits.seed_seq is None  # as np.random.seed leaves it

    def restore(self) -> None:
        _legacy.set_bit_generator(self._own)
        if not self.reseeded():
            self._spare.append(self._bits)


class _NumPy:
    """One that an object holds. It keeps no trace of a new seed."""

    def __init__(self, generator: Any, words: np.ndarray) -> None:
        self._bits = getattr(generator, "_bit_generator", generator)
        self._own = self._bits.state
        self._bits.state = self._secret = type(self._bits)(words[:8]).state

    def drawn(self) -> bool:
        return not all(map(np.array_equal, leaves(self._bits.state), leaves(self._secret)))

    def reseeded(self) -> bool:
        return False

    def restore(self) -> None:
        self._bits.state = self._own


def key_generators(
    stream: NoiseStream, held: Sequence[Generator] = (), *, torch_only: bool = False
) -> list[_Keyed]:
    """Gives new, secret states to the global generators and to the `held` ones. The states are
    ChaCha20's output, so one that leaks says nothing of the key or of the others."""
    gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    everything = [torch.default_generator, *gpus, *(() if torch_only else (random, _legacy)), *held]
    return [*map(_keyed, everything, _words(stream, len(everything)))]


def _keyed(generator: Any, words: np.ndarray) -> _Keyed:
    if generator is _legacy:
        return _GlobalNumPy(words)
    if generator is random or isinstance(generator, random.Random):
        return _Python(generator, words)
    if isinstance(generator, np.random.RandomState | np.random.BitGenerator):
        return _NumPy(generator, words)
    return _Torch(generator, words)


class SecretGenerators:
    """A context in which the generators run from `stream`, and after which they are as they were.

    `held` are generators beside the global ones.
    """

    def __init__(
        self, stream: NoiseStream, held: Sequence[Generator] = (), *, torch_only: bool = False
    ) -> None:
        self.stream, self._held, self._torch_only = stream, held, torch_only
        self._keyed: list[_Keyed] = []

    def __enter__(self) -> "SecretGenerators":
        if capturing():  # a graph takes the generators' state as it is replayed
            refuse_capture()
        else:
            LOCK.acquire()
            self._keyed = key_generators(self.stream, self._held, torch_only=self._torch_only)
        return self

    def drawn(self) -> bool:
        return any(each.drawn() for each in self._keyed)

    def reseeded(self) -> bool:
        return any(each.reseeded() for each in self._keyed)

    def __exit__(self, *_: object) -> None:
        if self._keyed:
            while self._keyed:
                self._keyed.pop().restore()
            LOCK.release()


class Lease:
    """One batch's hold on the global generators, from when the loop gets it until its step.

    A loop has no block to put a context around, and may hold several batches. They share the
    secret states that were set last.
    """

    _keyed: ClassVar[list[_Keyed]] = []
    _holders: ClassVar[list["Lease"]] = []
    _fetcher: ClassVar[threading.Thread | None] = None

    def __init__(self, stream: NoiseStream, held: Sequence[Generator] = ()) -> None:
        self._stream, self._held = stream, held
        self.active = self._drawn = self._reseeded = False

    def begin(self) -> None:
        exporting = (
            torch_internals.get_dispatch_mode(torch_internals.DispatchModeKey.FAKE) is not None
        )
        if self.active or capturing() or exporting:
            return
        with LOCK:
            Lease._keyed = Lease._keyed or key_generators(self._stream, self._held)
            Lease._holders.append(self)
            self.active = True

    def begin_afresh(self) -> None:
        with LOCK:
            Lease.end()
            self.begin()

    def drawn(self) -> bool:
        """Whether random numbers were drawn while it was held."""
        return self._drawn or (self.active and any(each.drawn() for each in Lease._keyed))

    def reseeded(self) -> bool:
        seen = Lease._keyed if self.active and not Lease._fetcher else ()
        return self._reseeded or any(each.reseeded() for each in seen)

    @staticmethod
    def begin_fetch(stream: NoiseStream, held: Sequence[Generator]) -> None:
        """For the data set and the collator, until their batch is handed out."""
        with LOCK:
            Lease.end()
            Lease._keyed, Lease._fetcher = key_generators(stream, held), threading.current_thread()

    @staticmethod
    def end(*, stepped: bool = False) -> None:
        """Gives the user's own states back. A seed that the loop has set is the user's newest,
        whereas a data set may seed for its own ends."""
        with LOCK:
            fetcher = Lease._fetcher
            if stepped and fetcher not in (None, threading.current_thread()):
                return  # a loader is fetching ahead
            keyed, holders = Lease._keyed, Lease._holders
            Lease._keyed, Lease._holders, Lease._fetcher = [], [], None
            drawn = bool(holders) and not stepped and any(each.drawn() for each in keyed)
            reseeded = [] if fetcher else [each for each in keyed if each.reseeded()]
            for each in reversed(keyed):
                if each not in reseeded:
                    each.restore()
            for lease in holders:
                lease.active = False
                lease._drawn = drawn or (lease._drawn and not stepped)
                lease._reseeded |= bool(reseeded)


def reseeded() -> PrivacyError:
    return PrivacyError(
        "the loop or the model seeds a global random generator while a private batch is in use. "
        "The random numbers must stay secret, because adding one record changes which of them "
        "the other records get. Set seeds before the loop. To repeat a run in a test, pass "
        "noise_generator."
    )


def refuse_capture() -> None:
    if captured_elsewhere():
        raise PrivacyError(
            "a private step cannot be part of this CUDA graph, whose replays would go unchecked "
            f"and uncharged. {REMEDY}"
        )
