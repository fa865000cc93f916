"""Runs a model on a loader's batches, and finds the samples in its layers' outputs."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..models.blocks import tap


def _inputs(batch: Any) -> Any:
    return batch[0] if isinstance(batch, tuple | list) else batch


def call(model: nn.Module, batch: Any) -> Any:
    device = next(model.parameters(), torch.empty(0)).device
    if isinstance(batch, Mapping):
        return model(**{k: v.to(device) if torch.is_tensor(v) else v for k, v in batch.items()})
    return model(_inputs(batch).to(device))


def _has_rows(value: Any) -> bool:
    return isinstance(value, list) or (torch.is_tensor(value) and value.ndim > 0)


def _size(batch: Any) -> int:
    values = batch.values() if isinstance(batch, Mapping) else [_inputs(batch)]
    return next((len(value) for value in values if _has_rows(value)), 0)


def _resized(batch: Any, old: int, new: int) -> Any:
    def resize(value: Any) -> Any:
        if not _has_rows(value) or len(value) != old:
            return value
        rows = [i % old for i in range(new)]
        return [value[i] for i in rows] if isinstance(value, list) else value[rows]

    if isinstance(batch, Mapping):
        return {name: resize(value) for name, value in batch.items()}
    return resize(_inputs(batch))


class LayerReader:
    """The named layers' outputs, samples first. A shape alone cannot tell a batch of T samples from
    T time steps, so where it leaves a doubt the model runs once more on another number of them."""

    def __init__(self, model: nn.Module, names: Sequence[str]) -> None:
        self._model, self._names = model, names
        self._axes: list[int] | None = None

    def __call__(self, batch: Any) -> list[Tensor]:
        layers = self._outputs(batch)
        if self._axes is None:
            if not _size(batch):
                return layers
            self._axes = self._sample_axes(batch, layers)
        return [layer.movedim(axis, 0) for layer, axis in zip(layers, self._axes, strict=True)]

    def _outputs(self, batch: Any) -> list[Tensor]:
        return tap(self._model, self._names, lambda: call(self._model, batch), stop=True)[0]

    def _sample_axes(self, batch: Any, layers: list[Tensor]) -> list[int]:
        old = _size(batch)
        if not any(old in layer.shape[1:] for layer in layers):
            return [0] * len(layers)
        new = 3 if old == 2 else 2
        try:
            others = self._outputs(_resized(batch, old, new))
        except (RuntimeError, ValueError, AssertionError, IndexError) as error:
            warnings.warn(
                f"the model does not run on {new} samples ({error}), so each layer's first "
                "dimension is taken for the batch",
                stacklevel=1,
            )
            return [0] * len(layers)
        axes = []
        for name, layer, other in zip(self._names, layers, others, strict=True):
            sizes = list(zip(layer.shape, other.shape, strict=False))
            if (old, new) not in sizes and layer.shape[:1] == other.shape[:1]:
                raise ValueError(f"layer {name} has no dimension for the batch")
            axes.append(sizes.index((old, new)) if (old, new) in sizes else 0)
        return axes
