"""What a private model hands its gradients to."""

from ..errors import PrivacyError
from ..gradients.units import Gradients
from ..randomness.generators import SecretGenerators
from .origin import Origin
from .sampling import Sampler


class GradientConsumer:
    """`Mechanism` is the one that gives a guarantee. Others only look at the gradients."""

    sampler = Sampler()
    max_grad_norm = 1.0  # the scale on which the check measures a change
    randomness: SecretGenerators | None = None  # for the model's own random numbers
    takes_two_passes = False  # of a checkpointed model's gradients, as `Gradients.rest`

    def admit(self, origin: Origin) -> None:
        """Before each backward pass."""

    def add(self, gradients: Gradients) -> None:
        """During it, once or for each unit."""
        raise NotImplementedError

    def finish(self, scaled: bool) -> None:
        """After it. `scaled` says that a GradScaler will take the step."""

    def refuse(self, refusal: PrivacyError) -> None:
        """The step must not be taken."""

    def distrust(self, refusal: PrivacyError) -> None:
        """The step must not be taken before the next zero_grad()."""

    def unchecked(self, caveat: str, reason: str) -> None:
        """Something could not be checked. statement.py words the caveats."""

    def zero_grad(self) -> None:
        pass
