"""Batch gradients at fixed weights, one at a time or several in a pass."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn

from ...dp.errors import PrivacyError
from ...runtime.snapshot import Snapshot
from ...training.trainer import seeded

# Row numbers -> their loss, or parts that add up to it and are backpropagated one by one.
BatchLoss = Callable[[Tensor], Tensor | Iterable[Tensor]]


def _parts(loss: BatchLoss, rows: Tensor) -> Iterator[Tensor]:
    result = loss(rows)
    for part in (
        result if isinstance(result, Iterable) and not torch.is_tensor(result) else [result]
    ):
        if not isinstance(part, Tensor) or part.ndim:
            raise ValueError("loss must return a scalar tensor, or yield several")
        yield part


class _Holder(nn.Module):
    """Lets functional_call swap the weights under a closure that calls the model itself."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, loss: BatchLoss, rows: Tensor) -> Tensor:
        return torch.stack(list(_parts(loss, rows))).sum()


class BatchGradients:
    """Every batch of an attempt meets the same buffers and the same random state, so that its
    gradient does not depend on its turn."""

    def __init__(self, model: nn.Module, parameters: list[Tensor], loss: BatchLoss, seed: int):
        self._model, self._parameters, self._loss, self._seed = model, parameters, loss, seed
        self._snapshot = Snapshot(model)

    @contextlib.contextmanager
    def _isolated(self) -> Iterator[None]:
        try:
            with seeded(self._seed), torch.enable_grad():
                yield
        finally:
            for parameter in self._parameters:
                parameter.grad = None
            self._snapshot.restore_buffers()

    def check_parameters(self) -> None:
        """Refuses a loss that has written into them, and undoes that."""
        if written := self._snapshot.written():  # the buffers have been restored
            self._snapshot.restore()
            raise PrivacyError(
                f"the forward pass writes into {written[0]}, which would take in data without "
                "noise: initialise the model on public data first, and leave out max_norm"
            )

    def single(self, batches: Tensor) -> tuple[list[Tensor], Tensor]:
        """[1, B] rows -> each parameter's gradient as [1, ...], and the loss as [1]."""
        with self._isolated():
            values = []
            for part in _parts(self._loss, batches[0]):
                part.backward()
                values.append(part.detach())
            found = [
                torch.zeros_like(p) if p.grad is None else p.grad.to_dense()
                for p in self._parameters
            ]
        return [gradient[None] for gradient in found], torch.stack(values).sum()[None]

    def together(self, batches: Tensor) -> tuple[list[Tensor], Tensor]:
        """The same for [k, B] rows, in one vectorised pass."""
        holder = _Holder(self._model)
        names = {parameter: name for name, parameter in holder.named_parameters()}
        weights = {names[p]: p.detach() for p in self._parameters}  # type: ignore[index]

        def loss(weights: dict[str, Tensor], rows: Tensor) -> Tensor:
            return torch.func.functional_call(holder, weights, (self._loss, rows))

        mapped = torch.vmap(torch.func.grad_and_value(loss), (None, 0), randomness="same")
        try:
            with self._isolated(), torch.no_grad():
                found, values = mapped(weights, batches)
        except RuntimeError as error:
            raise ValueError(f"the loss fails under torch.vmap; try group=1: {error}") from error
        return list(found.values()), values
