"""What the checks know of a private model."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor, nn

from ...runtime import torch_internals
from ..errors import PrivacyError
from ..gradients.collector import Collector
from ..mechanism.consumer import GradientConsumer
from ..python_state import PythonState
from .dynamo import eagerly
from .tape.memory import holds_data
from .tape.nodes import Tape
from .tape.trace import Trace
from .tape.tracked import Tracked

T = TypeVar("T")


@dataclass
class Replaying:
    """Of a check in progress. It calls the model through the user's code, so it cannot pass these
    as arguments."""

    keeps_activations: bool  # the loss takes some, through a hook or an attribute
    without_autocast: bool = False
    results: dict[Any, Tensor] = field(default_factory=dict)  # of the model's latest call


class CheckedModel:
    """After each backward pass, `consumer` receives every unit's gradient."""

    may_run_alone = True  # without the other ranks

    def __init__(
        self,
        module: nn.Module,
        consumer: GradientConsumer,
        *,
        loss_reduction: str,
        batch_first: bool = True,
    ) -> None:
        self.module, self.consumer = module, consumer
        self.loss_reduction, self.batch_first = loss_reduction, batch_first
        self.parameters: list[Tensor] = []  # the trainable ones
        self.state: dict[int, Tensor] = {}  # all parameters and buffers
        self.modules: list[nn.Module] = []
        self.modes: tuple[bool, ...] = ()  # each module's `training`
        self.python_state: PythonState | None = None  # which held at the latest survey
        self.settings: Hashable = None  # the magnitudes of its numbers, at its latest call
        self.kept: set[tuple[nn.Module, str]] = set()  # attributes that forward() puts data in
        self.reused: set[int] = set()  # parameters that a checkpointed model uses more than once
        self.latest = Collector([], 0)  # of its latest call
        self.unknown: Tape | None = None  # for batches that carry no identity
        self.replaying: Replaying | None = None
        self.running = self.probing = self.takes_ordinary_gradients = False

    def stored_weights(self) -> dict[str, Tensor]:
        return dict(self.module.named_parameters())

    def plain_forwards(self) -> dict[nn.Module, Callable[..., Any]]:
        """What its trained parts' forward methods come to inside a call of the model."""
        return {}

    def check_state(self) -> None:
        """Refuses a model into which the loop has written from a batch."""
        with torch_internals.no_subclass_dispatch():
            written = next(
                (t for t in self.state.values() if holds_data(t) or tracks_data(t)), None
            )
        if written is not None:
            named = [*self.module.named_parameters(), *self.module.named_buffers()]
            raise PrivacyError(
                f"{next(name for name, t in named if t is written)} was written from the data, "
                "without noise, so this model must not be released. Start again, and take such "
                "values from public data."
            )

    def jointly(self, wish: int, action: Callable[[], T]) -> T | None:
        """Runs a check's `action` if `wish`, its number of units, is not zero."""
        return action() if wish else None

    def before_replayed_backward(self, trace: Trace) -> None:
        """A sharded model tells the other ranks."""

    @contextlib.contextmanager
    def ordinary_gradients(self) -> Iterator[None]:
        before, self.takes_ordinary_gradients = self.takes_ordinary_gradients, True
        try:
            yield
        finally:
            self.takes_ordinary_gradients = before

    @contextlib.contextmanager
    def inside(self) -> Iterator[None]:
        """The model's parts are plain modules, and its operations are not the loop's."""
        before, self.running = self.running, True
        try:
            with torch_internals.no_subclass_dispatch(), eagerly():
                yield
        finally:
            self.running = before


def tracks_data(tensor: Tensor) -> bool:
    return isinstance(tensor, Tracked) and tensor._ref.node.data
