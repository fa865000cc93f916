"""Lays a draw's rows end to end, where the loss is the library's own and the model allows it."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from ...dp.mechanism.gaussian import Mechanism
from ...dp.mechanism.sampling import Piece
from ...dp.packed import PackedModel
from ...dp.packed.batches import Rows, collates_each_alone
from ...dp.step import PrivateStep, loaded
from ...dp.trees import tensors
from ...models.packing import Pack
from ...runtime import torch_internals
from .losses import own_step_reason
from .settings import is_library_class

# These only pad, unless they mask at random.
PADDING_COLLATORS = (
    "DataCollatorForLanguageModeling", "DataCollatorForPreference", "DataCollatorForSeq2Seq",
    "DataCollatorWithPadding",
)  # fmt: skip


def generates_text(model: Any) -> bool:
    return hasattr(model, "can_generate") and model.can_generate()


class Packer:
    """Gathers a draw's micro-batches, and runs them as packs after the last one.

    The trainer says how its batches become rows, by `unpadded`, and how their tokens' losses
    become one for each record, by `record_losses`.
    """

    def __init__(self, trainer: Any, mechanism: Mechanism) -> None:
        self._trainer, self._mechanism, self._told = trainer, mechanism, ""
        self._pieces, self._rows, self._batches = list[Piece](), Rows(), list[Any]()
        kind, mlm = type(trainer.data_collator), getattr(trainer.data_collator, "mlm", False)
        self._only_pads = is_library_class(kind) and kind.__name__ in PADDING_COLLATORS and not mlm
        self._usable, self._packed = False, None
        if generates_text(model := trainer.model) and not model.config.is_encoder_decoder:
            longest = getattr(trainer.args, "max_length", None)
            half = trainer.accelerator.mixed_precision != "no"
            self._packed = PackedModel(model, longest=longest, half=half)

    def _obstacle(self, packed: PackedModel) -> str | None:
        if reason := own_step_reason(self._trainer):
            return reason
        if self._trainer.is_fsdp_enabled:
            return "the model's weights are sharded"
        return packed.obstacle()

    def begin_step(self) -> None:
        if self._packed is None:
            return
        obstacle = self._obstacle(self._packed)
        if obstacle and obstacle != self._told and self._trainer.is_world_process_zero():
            print(f"The model's rows stay padded, since {obstacle}.", file=sys.stderr)
        self._usable, self._told = not obstacle, obstacle or ""

    def graph_obstacle(self) -> str | None:
        return self._packed.graph_obstacle() if self._packed and self._usable else None

    def takes(self, batch: Any) -> bool:
        """Queues the batch for packing, if it can be packed. Otherwise returns False, and the batch
        goes through the trainer's own step, which is checked."""
        unpad = self._trainer.unpadded
        if not self._usable or (rows := unpad(batch)) is None:
            return False
        tape = loaded(tensors(batch)[0]).node.tape
        assert tape.piece is not None
        assert tape.piece.records is not None
        only_pads = self._only_pads and "attention_mask" in batch  # or the padding is kept as text
        only_pads = only_pads and tape.piece.records.fetches_by_row
        if not (only_pads or collates_each_alone(self._mechanism, tape.piece, rows, unpad)):
            return False
        tape.touch()
        self._pieces.append(tape.piece)
        self._rows += rows
        self._batches.append(batch)
        return True

    def add_to(self, step: PrivateStep) -> None:
        """Runs the queued records, and adds their gradients to `step`."""
        pieces, rows, batches = self._pieces, self._rows, self._batches
        self._pieces, self._rows, self._batches = [], [], []
        if not pieces or self._packed is None:
            return
        records = [
            (batch, i)
            for batch, piece in zip(batches, pieces, strict=True)
            for i in range(len(piece.rows))
        ]

        def reduce(pack: Pack, losses: Tensor, own: np.ndarray) -> Tensor:
            return self._trainer.record_losses(pack, losses, (_record(*records[i]) for i in own))

        step.add_packed(pieces, self._packed, rows, reduce)


def _record(batch: Mapping[str, Tensor], row: int) -> dict[str, Tensor]:
    """One row of a batch, as a batch of one."""
    with torch_internals.no_subclass_dispatch():
        return {name: own[row : row + 1] for name, own in batch.items()}
