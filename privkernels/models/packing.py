"""Runs a causal language model from transformers on rows that lie end to end, with no padding and
no logits. Nothing here checks that the model keeps the rows apart: `dp.packed` does."""

import contextlib
import functools
import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops import linear_cross_entropy
from ..ops.tokens import IGNORED, token_losses
from ..runtime.ranks import Ranks
from ..runtime.transfer import sent

ATTENTION = "privkernels_rows"  # its name in transformers' registries


class Unpackable(ValueError):
    """Says why a model cannot take its rows end to end."""


@dataclass(frozen=True)
class Pack:
    """Rows end to end. `ids`, `positions`, `targets` and `rows` have one value for each token."""

    host_lengths: list[int] | None  # None in a CUDA graph
    longest: int  # no row has more tokens
    ids: Tensor
    positions: Tensor  # which start anew in each row
    targets: Tensor  # the next token's label, within the row
    rows: Tensor  # which one the token is in
    offsets: Tensor  # int32 [rows + 1]
    labelled: Tensor  # each row's number of targets

    @classmethod
    def of(cls, rows: Sequence[np.ndarray], device: torch.device) -> "Pack":
        """Each row is its ids and its labels, [2, tokens], and has at least one token."""
        lengths = np.array([row.shape[1] for row in rows])
        (ids, labels), ends = np.hstack(rows), lengths.cumsum()
        owners, targets = np.arange(len(rows)).repeat(lengths), np.roll(labels, -1)
        targets[ends - 1] = IGNORED
        positions = np.arange(len(ids)) - (ends - lengths)[owners]
        parts = (
            ids,
            positions,
            targets,
            owners,
            np.r_[0, ends],
            np.bincount(owners, targets != IGNORED),
        )
        whole = sent(torch.from_numpy(np.concatenate(parts).astype(np.int64)), device)
        *tokens, offsets, labelled = whole.split([*map(len, parts)])
        return cls(lengths.tolist(), int(lengths.max()), *tokens, offsets.int(), labelled)  # type: ignore[call-arg]

    @property
    def lengths(self) -> list[int]:
        if self.host_lengths is None:
            raise RuntimeError(
                "it takes the rows one by one, as attention does in float32, with dropout or with "
                "a soft cap"
            )
        return self.host_lengths

    def means(self, losses: Tensor) -> Tensor:
        """Each row's mean loss over its labelled tokens, or zero if it has none."""
        totals = losses.new_zeros(len(self.labelled)).index_add(0, self.rows, losses)
        return totals / self.labelled.clamp(min=1)


def cut(sizes: np.ndarray, most: int, ranks: Ranks) -> list[np.ndarray]:
    """This rank's micro-batches, as places among units of these sizes. They are about equally
    large, and none is over `most` unless it is a single unit. All ranks get equally many."""
    order = (-sizes).argsort(kind="stable").tolist()
    count = max(1, math.ceil(np.minimum(sizes, most).sum() / most / ranks.size)) * ranks.size
    parts: list[list[int]] = [[] for _ in range(count)]
    loads = [(0, part) for part in range(count)]
    for unit in order:
        if loads[0][0] and loads[0][0] + sizes[unit] > most:
            for _ in range(ranks.size):
                heapq.heappush(loads, (0, len(parts)))
                parts.append([])
        load, part = loads[0]
        heapq.heapreplace(loads, (load + max(1, int(sizes[unit])), part))
        parts[part].append(unit)
    return [np.array(sorted(part), np.int64) for part in parts[ranks.rank :: ranks.size]]


class _Window(NamedTuple):
    """Stands for a causal mask. A token sees `size` tokens, itself among them, or else all."""

    size: int | None


def _mask(*, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> _Window:
    if use_vmap:
        raise Unpackable("its attention has a mask of its own")
    return _Window(local_size)


def _attend_row(
    q: Tensor, k: Tensor, v: Tensor, window: int | None, scale: float | None,
    dropout: float, cap: float | None,
) -> Tensor:  # fmt: skip
    """Causal attention within one row. q, k and v are [1, heads, tokens, width]."""
    tokens, grouped = q.shape[2], q.shape[1] != k.shape[1]
    options: dict[str, Any] = {"dropout_p": dropout, "scale": scale, "enable_gqa": grouped}
    if cap is None and tokens <= (window or tokens):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, **options)
    seen = q.new_ones(tokens, tokens, dtype=torch.bool).tril().triu(1 - (window or tokens))
    if cap is None:
        return F.scaled_dot_product_attention(q, k, v, seen, **options)
    k, v = (own.repeat_interleave(q.shape[1] // k.shape[1], 1) for own in (k, v))
    scores = (q @ k.mT * ((scale or q.shape[3] ** -0.5) / cap)).tanh() * cap
    wide = torch.promote_types(scores.dtype, torch.float32)
    shares = scores.masked_fill(~seen, -math.inf).softmax(3, wide).to(v.dtype)
    return F.dropout(shares, dropout) @ v


def _flash_dtype(q: Tensor, v: Tensor) -> torch.dtype | None:
    """The dtype in which flash attention can take all rows in one call, or None if it cannot."""
    if not q.is_cuda or torch.cuda.get_device_capability(q.device) < (8, 0):
        return None
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else q.dtype
    fits = q.shape[3] == v.shape[3] <= 256 and not q.shape[3] % 8
    return dtype if fits and dtype.itemsize == 2 else None


def _attend(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: _Window, *, pack: Pack,
    dropout: float = 0.0, scaling: float | None = None, softcap: float | None = None, **more: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    """An attention function for transformers' AttentionInterface. q, k and v are [1, heads, tokens,
    width]."""
    if any(isinstance(own, Tensor) for name, own in more.items() if "position" not in name):
        raise Unpackable("its attention takes more than queries, keys and values")
    if not dropout and softcap is None and (dtype := _flash_dtype(q, v)):
        from torch.nn.attention.varlen import varlen_attn

        k, v = (own.repeat_interleave(q.shape[1] // own.shape[1], 1) for own in (k, v))
        q, k, v = (own[0].transpose(0, 1).to(dtype) for own in (q, k, v))
        sizes = pack.offsets, pack.offsets, pack.longest, pack.longest
        window = (mask.size - 1 if mask.size else -1, 0)
        output = varlen_attn(q, k, v, *sizes, scale=scaling, window_size=window)
        assert isinstance(output, Tensor)
        return output[None], None
    # Cut along the layout that the model uses, so that each gradient is put together in one copy.
    rows = zip(*(own.transpose(1, 2).split(pack.lengths, 1) for own in (q, k, v)), strict=True)
    options = mask.size, scaling, dropout, softcap
    outputs = [_attend_row(*(own.transpose(1, 2) for own in row), *options) for row in rows]  # type: ignore[call-arg]
    return torch.cat([own.transpose(1, 2) for own in outputs], 1), None


@contextlib.contextmanager
def _forward_of(layer: nn.Module, forward: Callable[[Tensor], Tensor]) -> Iterator[None]:
    own = vars(layer).get("forward")
    vars(layer)["forward"] = forward
    try:
        yield
    finally:
        del vars(layer)["forward"]
        if own:
            vars(layer)["forward"] = own


@dataclass(frozen=True)
class Head:
    """A model's last layer, and what the model then does to its logits."""

    layer: nn.Linear
    scale: float
    cap: float | None

    def squashed(self, logits: Tensor) -> Tensor:
        return (
            logits * self.scale
            if self.cap is None
            else (logits * (self.scale / self.cap)).tanh() * self.cap
        )

    def dtype(self, hidden: Tensor) -> torch.dtype:
        """The dtype in which the layer itself would multiply on a GPU."""
        cast = torch.is_autocast_enabled("cuda")
        return torch.get_autocast_dtype("cuda") if cast else hidden.dtype

    def losses(self, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        if not hidden.is_cpu:
            hidden, weight = (own.to(self.dtype(hidden)) for own in (hidden, weight))
        options: dict[str, Any] = {"logit_scale": self.scale, "softcap": self.cap}
        return linear_cross_entropy(hidden, weight, targets, bias=self.layer.bias, **options)


def find_head(model: Any) -> Head | None:
    """Each model names its scale and its cap in its own way, so they are measured: the layer gives
    known logits, and the model's answer must be the formula's."""
    layer = model.get_output_embeddings()
    if type(layer) is not nn.Linear or (layer.bias is not None and layer.bias.requires_grad):
        return None
    if layer._forward_hooks or layer.out_features < 3:
        return None
    given = torch.linspace(-50, 50, layer.out_features, dtype=torch.float64, device=model.device)
    given[:2] = given.new_tensor([2**-20, 2**40])
    with _forward_of(layer, lambda _: given[None, None].clone()), torch.no_grad():
        ids = given.new_zeros(1, 1, dtype=torch.int64)
        found = (
            model(input_ids=ids, attention_mask=ids + 1, use_cache=False).logits.flatten().double()
        )
    scale, cap = found[0].item() * 2**20, found[1].item()
    head = Head(layer, scale, cap if cap < 2**30 * scale else None)
    fits = scale > 0 and found.shape == given.shape and found.allclose(head.squashed(given))
    return head if fits else None


@contextlib.contextmanager
def attention_within_rows(model: Any) -> Iterator[None]:
    """Keeps each row of a pack from attending to the others. With gradient checkpointing, it must
    enclose the backward pass too."""
    _register()
    config = model.config.get_text_config()
    before, config._attn_implementation = config._attn_implementation, ATTENTION
    try:
        yield
    finally:
        config._attn_implementation = before


@functools.cache
def _register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(ATTENTION, _attend)
    AttentionMaskInterface.register(ATTENTION, _mask)


def inputs(pack: Pack) -> dict[str, Any]:
    """The model's keyword arguments. Without a mask, transformers would wait for the device to find
    the rows' ends."""
    ids, positions = pack.ids[None], pack.positions[None]
    tensors = {"input_ids": ids, "position_ids": positions, "attention_mask": torch.ones_like(ids)}
    return {**tensors, "pack": pack, "use_cache": False}


def pack_losses(
    model: Any, head: Head | None, pack: Pack,
    fused: Callable[[Head, Tensor, Tensor, Tensor], Tensor] = Head.losses,
) -> Tensor:  # fmt: skip
    """Each token's loss. Call it inside `attention_within_rows`. With a `head`, the full logits are
    never formed."""
    run = functools.partial(model, **inputs(pack))
    if head is None:
        return token_losses(run().logits, pack.targets[None])[0]
    found: list[Tensor] = []

    def score(hidden: Tensor) -> Tensor:
        found.append(fused(head, hidden[0], head.layer.weight, pack.targets))
        return hidden.detach()[..., :1]  # for the model to scale and return

    with _forward_of(head.layer, score):
        run()
    (losses,) = found
    return losses
