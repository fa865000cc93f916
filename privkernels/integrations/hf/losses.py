"""The loss of transformers' own trainers, with no count that belongs to the whole batch."""

import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers import Trainer

from ...dp.packed.batches import Rows, unpadded
from ...dp.trees import tensors
from ...models.packing import Pack
from .settings import is_library_class

_Base: Any = Trainer if TYPE_CHECKING else object
LOSS_HOOKS = {"compute_loss", "_compute_loss", "training_step", "_prepare_inputs", "_prepare_input"}


def own_step_reason(trainer: Any) -> str | None:
    """Why the trainer's `training_step` must run, and not only the library's loss."""
    theirs = [trainer, *(kind for kind in type(trainer).__mro__ if not is_library_class(kind))]
    if trainer.compute_loss_func or any(vars(own).keys() & LOSS_HOOKS for own in theirs):
        return "the trainer has a loss or a step of your own"
    if getattr(trainer.args, "activation_offloading", False):
        return "activations are offloaded"
    return None


def is_learning(trainer: Any) -> bool:
    return trainer.model.training and torch.is_grad_enabled()


def items(batch: Any) -> int:
    """What a user's loss gets as `num_items_in_batch`: the records, and never the tokens. A sum
    that is divided by it is then a mean over the records."""
    return max(1, next((len(own) for own in tensors(batch) if own.ndim), 1))


def _counting(function: Callable[..., Any], count: int, *arguments: Any, **_: Any) -> Any:
    return function(*arguments, num_items_in_batch=count)


class RecordMeans(_Base):
    HOOKS = ("compute_loss",)

    def unpadded(self, batch: Any) -> Rows | None:
        return unpadded(batch)

    def record_losses(self, pack: Pack, losses: Tensor, records: Iterable[Any]) -> Tensor:
        return pack.means(losses)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if not is_learning(self):
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        own: Any = self.compute_loss_func
        self.compute_loss_func: Any = own and functools.partial(_counting, own, items(dict(inputs)))
        try:
            return super().compute_loss(model, inputs, return_outputs, None)
        finally:
            self.compute_loss_func = own
