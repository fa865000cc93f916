"""TRL's losses, one for each record. Its own fuse the model's head into a function that the engine
cannot see into, and gather figures about the training data."""

import collections
import copy
import functools
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import trl
from torch import Tensor

from ...dp import PrivacyError
from ...dp.model.hugging_face import rows_apart
from ...dp.packed.batches import Rows, unpadded
from ...models.packing import Pack
from ...ops import _checks as check
from ...ops.tokens import IGNORED, example_means, shifted, token_losses
from ...runtime import torch_internals
from ...runtime.ranks import Ranks
from ..steps import with_rows
from .losses import is_learning, items
from .settings import TESTED

PAIRED = ("input_ids", "attention_mask", "completion_mask")  # of DPO's two answers


def _losses(model: Any, labels: Tensor, inputs: dict[str, Any]) -> Tensor:
    """The loss of predicting each position's next token."""
    logits = model(**inputs | {"use_cache": False}).logits
    return token_losses(logits, shifted(labels, logits.shape[1]), consume=True)


def _every_record(prepare: Callable[..., Any], dataset: Any, args: Any) -> Any:
    """TRL drops a record if truncation leaves it no label, which would show in the sampling rate.
    Without `max_length` it keeps them, and their loss is then a constant."""
    args = copy.copy(args)
    args.max_length = None
    prepared = prepare(args)
    if len(prepared) != len(dataset):
        raise PrivacyError(
            "this TRL drops some records by their content, so that their number would show: use "
            f"{TESTED}"
        )
    return prepared


def _truncated(record: dict[str, list[int]], kept: slice) -> dict[str, list[int]]:
    return {name: record[name][kept] for name in ("input_ids", "labels")}


class SFTTrainer(trl.SFTTrainer):
    HOOKS = ("compute_loss", "_prepare_dataset")

    def __init__(self, model: Any = None, args: Any = None, *more: Any, **options: Any) -> None:
        """TRL's own `padding_free` joins the rows before anyone knows whose they are."""
        if getattr(args, "padding_free", False):
            args = copy.copy(args)
            args.padding_free = False
        super().__init__(model, args, *more, **options)

    def unpadded(self, batch: Any) -> Rows | None:
        return unpadded(batch)

    def record_losses(self, pack: Pack, losses: Tensor, records: Iterable[Any]) -> Tensor:
        return pack.means(self._weighted(losses))

    def _weighted(self, losses: Tensor) -> Tensor:
        return losses * (-losses).exp().detach() if self.args.loss_type == "dft" else losses

    def _prepare_dataset(
        self,
        dataset: Any,
        processing_class: Any,
        args: Any,
        packing: bool,
        formatting_func: Any,
        dataset_name: str,
    ) -> Any:
        prepare = functools.partial(
            super()._prepare_dataset,
            dataset,
            processing_class,
            packing=packing,
            formatting_func=formatting_func,
            dataset_name=dataset_name,
        )
        if dataset_name != "train" or args.max_length is None:
            return prepare(args)
        prepared = _every_record(prepare, with_rows(dataset), args)
        ends = {"keep_start": slice(args.max_length), "keep_end": slice(-args.max_length, None)}
        check.one_of("truncation_mode", args.truncation_mode, tuple(ends))
        kept = {"kept": ends[args.truncation_mode]}
        return prepared.map(_truncated, fn_kwargs=kept, num_proc=args.dataset_num_proc)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if not is_learning(self):
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        inputs = dict(inputs)
        labels = inputs.pop("labels")
        if self.compute_loss_func or return_outputs:
            outputs = model(**inputs, **{} if self.compute_loss_func else {"labels": labels})
            own = self.compute_loss_func
            loss = own(outputs, labels, num_items_in_batch=items(labels)) if own else outputs.loss
            return (loss, outputs) if return_outputs else loss
        losses = self._weighted(_losses(model, labels, inputs))
        # The tokens are counted as TRL counts them, also under prompt tuning.
        return example_means(losses, shifted(labels)).mean()


def _paired(collate: Callable[[Any], Any], records: Any) -> dict[str, Tensor]:
    """TRL lists all chosen answers and then all rejected ones. Here a record is one row of two."""
    return {
        name: torch.stack(value.chunk(2), 1) if len(value) > len(records) else value
        for name, value in collate(records).items()
    }


def _as_from_fused_head(log_probs: Tensor) -> Any:
    """Mimics the output of TRL's fused head, with zeros for the figures that are only logged."""
    unknown = torch.zeros(log_probs.shape, device=log_probs.device)
    return SimpleNamespace(
        log_probs=log_probs, entropy=unknown, mean_logits=unknown, is_top1=unknown.bool()
    )


class DPOTrainer(trl.DPOTrainer):
    HOOKS = ("_compute_loss", "_precompute_ref_logps", "compute_ref_log_probs", "_prepare_dataset")

    def __init__(
        self, model: Any = None, ref_model: Any = None, args: Any = None, *more: Any, **options: Any
    ) -> None:
        """The reference's answers are computed once, and are then a part of each record."""
        args = copy.copy(args) or trl.DPOConfig()
        args.precompute_ref_log_probs, args.padding_free = True, False
        super().__init__(model, ref_model, args, *more, **options)

    def _prepare_dataset(
        self, dataset: Any, processing_class: Any, args: Any, dataset_name: str
    ) -> Any:
        """The collator truncates."""
        prepare = functools.partial(
            super()._prepare_dataset, dataset, processing_class, dataset_name=dataset_name
        )
        return (
            _every_record(prepare, with_rows(dataset), args)
            if dataset_name == "train"
            else prepare(args)
        )

    def _precompute_ref_logps(self, dataset: Any, name: str, batch_size: int) -> Any:
        """TRL goes through a file, which the ranks do not share if the data is in memory."""
        ranks, own = Ranks.current(), dict[int, list[float]]()
        reference = self.ref_model or self.model
        score = rows_apart(reference, self.compute_ref_log_probs)
        for part in ranks.cut(np.arange(len(with_rows(dataset))), batch_size):
            rows = part.tolist() or [0]  # a sharded reference needs every rank
            batch = self._prepare_inputs(self.data_collator([dataset[row] for row in rows]))
            pair = score(reference, batch)
            own.update(zip(rows, torch.stack(pair, 1).tolist(), strict=True))
        found = collections.ChainMap(*ranks.gather(own))
        for side, column in enumerate(("ref_chosen_logps", "ref_rejected_logps")):
            dataset = dataset.add_column(column, [found[row][side] for row in range(len(dataset))])
        return dataset

    def by_record(self, collate: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return functools.partial(_paired, collate)

    def _by_formulas(self, pairs: dict[str, Tensor], head: Callable[..., Any]) -> Tensor:
        """TRL's DPO loss, computed on a copy of the trainer that discards the logged figures."""
        inputs = {k: torch.cat([v[:, 0], v[:, 1]]) if v.ndim > 1 else v for k, v in pairs.items()}
        twin: Any = copy.copy(self)
        twin._metrics = collections.defaultdict(lambda: collections.defaultdict(list))
        twin.accelerator = SimpleNamespace(
            device=inputs["input_ids"].device, gather=_nothing, gather_for_metrics=_nothing
        )
        return trl.DPOTrainer._compute_loss(twin, head, inputs, False)

    def _compute_loss(self, model: Any, inputs: Any, return_outputs: bool) -> Any:
        if not is_learning(self):
            return super()._compute_loss(model, inputs, return_outputs)

        def head(*, labels: Tensor, fused_lm_head: bool, **rest: Any) -> Any:
            return _as_from_fused_head(-_losses(model, labels, rest)[:, :-1])

        return self._by_formulas(inputs, head)

    def unpadded(self, batch: Any) -> Rows | None:
        """Each record's chosen row, and then its rejected one."""
        if batch.keys() != {*PAIRED, "ref_chosen_logps", "ref_rejected_logps"}:
            return None
        with torch_internals.no_subclass_dispatch():
            ids, real, answer = (batch[name].flatten(0, 1) for name in PAIRED)
            labels = ids.where(answer != 0, IGNORED)
        return unpadded({"input_ids": ids, "attention_mask": real, "labels": labels})

    def record_losses(self, pack: Pack, losses: Tensor, records: Iterable[Any]) -> Tensor:
        """One record at a time, so that no formula can mix two. The CPU suits their size."""
        rows, found = iter((-losses).cpu().split(pack.lengths)), []
        for record in records:
            real = record["attention_mask"][0].bool()
            pair = torch.cat([next(rows), next(rows)])
            outputs = _as_from_fused_head(
                pair.new_zeros(real.shape).masked_scatter(real, pair)[:, :-1]
            )
            found.append(self._by_formulas(record, lambda outputs=outputs, **_: outputs))
        return torch.stack(found).to(losses.device)


def _nothing(_: Tensor) -> Tensor:
    return torch.zeros(())
