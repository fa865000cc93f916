"""Checks on made-up rows that a row in a pack has the loss and the gradient that it has alone."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...models import quantized, rotary
from ...models.packing import Pack, Unpackable, find_head
from ...ops._dispatch import full_precision
from ...ops.layers.weights import Weights
from ...ops.tokens import IGNORED, token_losses
from ..checks.no_randomness import DisableRandomness
from ..checks.sandbox import Sandbox
from ..checks.tolerances import OWN_LOSS, PACKED_HALF, PACKED_SINGLE, change
from ..gradients import grouped_norms
from ..gradients.collector import Entry
from .passes import Runner, backward
from .terms import Segments
from .weights import replaced

BEFORE, OWN, AFTER = 7, 11, 5  # tokens. No model's width or number of heads is their sum.


def _check_settings(model: Any) -> None:
    """For what would show only in rows longer than the probe's, or be lost in its rounding."""
    config = model.config.get_text_config()
    if {*(getattr(config, "layer_types", None) or ())} - {"full_attention", "sliding_attention"}:
        raise Unpackable("it has layers that are not plain attention")
    if rotary.follows_length(model):
        raise Unpackable("its rotary positions depend on the longest row")
    if reason := quantized.shared_scales(model):
        raise Unpackable(reason)
    for adapter in getattr(model, "peft_config", {}).values():
        if adapter.is_prompt_learning or getattr(adapter, "alora_invocation_tokens", None):
            raise Unpackable("its adapter depends on where a row starts")


class _Probe:
    def __init__(self, model: Any, bfloat16: bool, half: bool) -> None:
        self._model, self._sandbox, self._random = model, Sandbox(model), np.random.default_rng(0)
        half |= bfloat16 or model.get_input_embeddings().weight.itemsize == 2
        self._tolerance = PACKED_HALF if half else PACKED_SINGLE
        self._vocabulary = len(model.get_input_embeddings().weight)
        self._own = self._row(OWN, labelled=True)
        # A weight that starts at zero, as half of LoRA's do, would hide all that lies before it.
        noise = torch.Generator(model.device).manual_seed(0)
        self._weights: dict[Tensor, Tensor] = {
            p: p.detach() if p.any() else torch.empty_like(p).normal_(0, 0.02, generator=noise)
            for p in model.parameters()
            if p.requires_grad
        }
        with self._sandbox.run(evaluating=True):
            self.runner = Runner(model, find_head(model), bfloat16)

    @contextlib.contextmanager
    def _trial(self, *, training: bool) -> Iterator[None]:
        """With no dropout, and the same noise for every token, so that two shapes compare."""
        with self._sandbox.run(), DisableRandomness(lambda: False):
            self._model.train(training)
            yield

    def _row(self, tokens: int, *, labelled: bool = False) -> np.ndarray:
        ids = self._random.integers(self._vocabulary, size=tokens)
        return np.stack([ids, ids if labelled else np.full_like(ids, IGNORED)])

    def _between_others(self, *, labelled: bool = False) -> Pack:
        before, after = (self._row(tokens, labelled=labelled) for tokens in (BEFORE, AFTER))
        return Pack.of([before, self._own, after], self._model.device)

    def _gradients(self, pack: Pack) -> tuple[list[Entry], Tensor]:
        """With each row as a unit, and each token's loss."""
        rows = Segments.of(np.array(pack.lengths), self._model.device)
        return self.runner.gradients(pack, rows, lambda _, each: each, self._weights, learn=True)

    def _compare(self, found: Tensor, expected: Tensor, tolerance: float, fault: str) -> None:
        """The last token has no loss. All the others' are near ln(vocabulary) in a new model."""
        found, expected = found[: OWN - 1], expected[: OWN - 1]
        if not change(expected, found, (expected - expected.mean()).norm()) <= tolerance:
            raise Unpackable(fault)

    def check_neighbours(self) -> None:
        """In training, with the same dropout. No rounding can excuse a gradient that crosses."""
        with self._sandbox.run():
            self._model.train()
            entries, losses = self._gradients(self._between_others())
            norms = grouped_norms.sq_norms([entry.term for entry in entries]) if entries else None
        if self._sandbox.changed_buffers or self._sandbox.changed_attributes:
            raise Unpackable("its forward pass writes into the model")
        if norms is not None and norms[::2].any():
            raise Unpackable("it mixes tokens across the end of a row")
        with self._sandbox.run():
            self._model.train()
            others = self._gradients(self._between_others())[1]
        # Equal shapes round alike, but an expert's share of the tokens changes with the neighbours.
        routed = any("expert" in name for name, _ in self._model.named_parameters())
        tolerance = self._tolerance if routed else PACKED_SINGLE
        self._compare(
            others[BEFORE:], losses[BEFORE:], tolerance, "a row's loss depends on its neighbours"
        )

    def _alone(self) -> tuple[Tensor, dict[Tensor, Tensor]]:
        """By the model's own attention and logits, and ordinary autograd."""
        pack = Pack.of([self._own], self._model.device)
        leaves = {p: values.detach().requires_grad_() for p, values in self._weights.items()}
        ids, mask = pack.ids[None], torch.ones_like(pack.ids[None])
        with replaced(self._model, leaves):
            with self.runner.autocast():
                inputs = {"input_ids": ids, "attention_mask": mask, "use_cache": False}
                outputs = self._model(**inputs, labels=ids)
            losses = token_losses(outputs.logits, pack.targets[None])[0]
            if not math.isclose(outputs.loss.item(), pack.means(losses).item(), rel_tol=OWN_LOSS):
                raise Unpackable("its loss is not the next token's cross-entropy alone")
            backward([losses.sum()])
        return losses.detach(), {p: own.grad for p, own in leaves.items() if own.grad is not None}

    def check_gradient(self, *, training: bool) -> Tensor:
        """Returns the losses of the row's tokens."""
        with self._trial(training=training):
            expected, grads = self._alone()
            entries, losses = self._gradients(self._between_others(labelled=True))
            self._compare(
                losses[BEFORE:], expected, self._tolerance, "a row's loss changes when it is packed"
            )
            if {entry.parameter for entry in entries} != grads.keys():
                raise Unpackable("a fused layer hides its use of a trained weight")
            with torch.no_grad(), full_precision():
                size = torch.nn.utils.get_total_norm([g.float() for g in grads.values()])
                norm = grouped_norms.sq_norms([entry.term for entry in entries])[1].sqrt()
                pick = Weights(size.new_tensor([0, 1, 0]), None)
                errors = [(term.weighted_sum(pick) - grads.pop(p)).norm() for p, _, term in entries]
        if not max(torch.stack(errors).norm(), abs(norm - size)) <= self._tolerance * size:
            raise Unpackable("a row's gradient changes when it is packed")
        return expected

    @torch.no_grad()
    def check_far(self, expected: Tensor, tokens: int, longest: int) -> None:
        """At the end of the largest pack, after the longest rows."""
        before = [self._row(longest) for _ in range(max(1, (tokens - OWN) // longest))]
        before += [self._row(rest)] if (rest := tokens - OWN - longest * len(before)) > 0 else []
        pack = Pack.of([*before, self._own], self._model.device)
        with self._trial(training=True), replaced(self._model, self._weights):
            losses = self.runner.losses(pack)[-OWN:]
        fault = "a row's loss depends on its place, or on the longest row"
        self._compare(losses, expected, self._tolerance, fault)


def probe(model: Any, tokens: int, longest: int, *, bfloat16: bool, half: bool) -> Runner:
    """For packs of so many `tokens`, in rows of up to `longest`. It reads no record, so its verdict
    is public. Raises Unpackable."""
    _check_settings(model)
    quantized.keep_trainable(model)
    try:
        with torch.enable_grad():
            own = _Probe(model, bfloat16, half)
            own.check_neighbours()
            own.check_gradient(training=False)
            own.check_far(own.check_gradient(training=True), tokens, longest)
    except Unpackable:
        raise
    except Exception as error:  # the model is another's code, and the padded path will try it anew
        raise Unpackable(f"it fails on packed rows, with {error!r:.200}") from error
    return own.runner
