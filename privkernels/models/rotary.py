"""Keeps a row's rotary position embedding from depending on the other rows of its batch.

Under LongRoPE and dynamic NTK scaling, transformers picks the frequencies by the batch's longest
row, and may keep them for later batches. Here each row gets those that it would have had alone.
"""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class UnknownLengths(ValueError):
    """The rows are long enough for their lengths to matter, and nothing says where they end."""


def _reach(layer: nn.Module) -> int | None:
    """The length up to which a rotary layer's frequencies are fixed, unless they always are."""
    kinds, reaches = vars(layer).get("rope_type"), []
    for name, kind in kinds.items() if isinstance(kinds, dict) else [(None, kinds)]:
        config: Any = vars(layer).get("config")
        if config and "dynamic" in str(kind):
            reaches.append(config.max_position_embeddings)
        elif config and kind == "longrope":
            own = config.rope_parameters[name] if name else config.rope_parameters
            reaches.append(own["original_max_position_embeddings"])
    return min(reaches, default=None)


def follows_length(module: nn.Module) -> bool:
    """Whether the model's rotary frequencies depend on the length. It then needs an attention mask
    even for padding at the end."""
    return any(map(_reach, module.modules()))


class _RowByRow:
    """Takes the place of one rotary layer's forward. `holder` is the module that calls it."""

    def __init__(self, holder: nn.Module, layer: nn.Module) -> None:
        self.holder, self.layer, self._reach = holder, layer, _reach(layer) or 0
        self._signature = inspect.signature(type(holder).forward)
        self._given: dict[str, Any] = {}

    def note(self, holder: nn.Module, args: Any, kwargs: Any) -> None:
        self._given = self._signature.bind_partial(holder, *args, **kwargs).arguments

    def install(self, stack: contextlib.ExitStack) -> None:
        stack.enter_context(self.holder.register_forward_pre_hook(self.note, with_kwargs=True))
        attributes = vars(self.layer)
        if "forward" in attributes:  # as under a device_map
            stack.callback(attributes.update, forward=attributes["forward"])
        attributes["forward"] = self
        stack.callback(attributes.pop, "forward")
        stack.callback(setattr, self, "_given", {})

    def __call__(self, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        def alone(x: Tensor, positions: Tensor) -> Any:
            twin = copy.copy(self.layer)
            twin._buffers = {name: own.clone() for name, own in twin.named_buffers(recurse=False)}
            forward = functools.partial(type(twin).forward, twin, x)
            forward(torch.zeros_like(positions), *args, **kwargs)  # undoes any earlier scaling
            return forward(positions, *args, **kwargs)

        if not position_ids.numel():
            return alone(x, position_ids.new_zeros(1, position_ids.shape[-1]))
        if position_ids.max() < self._reach:
            return alone(x, position_ids)
        rows = [alone(x, own[None]) for own in self._own_positions(position_ids)]
        if isinstance(rows[0], Tensor):
            return torch.cat(rows)
        return tuple(torch.cat(parts) for parts in zip(*rows, strict=True))

    def _own_positions(self, positions: Tensor) -> Tensor:
        """[rows, tokens], in which no padding counts towards a row's length."""
        mask, tokens = self._given.get("attention_mask"), positions.shape[-1]
        if getattr(mask, "ndim", 0) != 2 or positions.ndim != 2:
            raise UnknownLengths(
                f"beyond {self._reach} tokens, this model scales its rotary positions by the "
                "batch's longest row. Pass an attention_mask of shape [rows, tokens], so that each "
                f"row can be scaled by its own length, or cut the rows to {self._reach} tokens."
            )
        real = torch.as_tensor(mask, device=positions.device).bool()
        if self._given.get("position_ids") is None:
            positions = (real.cumsum(1) - 1)[:, -tokens:]
        return positions.where(real[:, -tokens:], 0)


def rows_apart(module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    """`forward`, which runs `module`, with each row's positions scaled by its own length."""
    layers = [
        _RowByRow(holder, layer)
        for holder in module.modules()
        for layer in holder.children()
        if _reach(layer)
    ]

    @functools.wraps(forward, updated=())
    def run(*args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for own in layers:
                current = vars(own.layer).get("forward")
                if isinstance(current, _RowByRow):  # an outer call has put it there
                    own = current
                else:
                    own.install(stack)
                if own.holder is module:  # whose hooks have run by now
                    own.note(module, args, kwargs)
            return forward(*args, **kwargs)

    return run if layers else forward
